"""Tracing a network into one graph of torch's own operators, for any number of rows and ids."""

import traceback
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim, ExportedProgram
from torch.nn import functional
from torch.overrides import TorchFunctionMode

import rec


def trace(network: rec.PortableNetwork, example: dict[str, Tensor]) -> ExportedProgram:
    """The first size of every input stays open. torch refuses a model whose code would fix one."""
    sizes = {name: {0: Dim.DYNAMIC} for name in example}
    program = torch.export.export(_Traced(network), (example,), dynamic_shapes=(sizes,))
    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            node.meta.pop("stack_trace", None)  # It quotes source files, with their paths.
    return program


class _Traced(torch.nn.Module):
    def __init__(self, network: rec.PortableNetwork) -> None:
        super().__init__()
        self.network = network

    def forward(self, tensors: dict[str, Tensor]) -> Any:
        with _PortableOperators():
            return self.network(tensors)


class _PortableOperators(TorchFunctionMode):
    """Replaces the operators that would fix a size in the graph, or that run badly as ONNX."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is Tensor.__len__ and args[0].ndim and isinstance(args[0].shape[0], torch.SymInt):
            raise _fixed_by_len()
        if function is functional.batch_norm and not kwargs["training"]:
            # torch's operator asks whether there are any rows.
            values, mean, variance = args
            normal = (values.movedim(1, -1) - mean) * (variance + kwargs["eps"]).rsqrt()
            normal = normal if kwargs["weight"] is None else normal * kwargs["weight"]
            return (normal if kwargs["bias"] is None else normal + kwargs["bias"]).movedim(-1, 1)
        if function is torch.repeat_interleave and len(args) == 1 and kwargs.keys() == {"output_size"}:
            # Its translation to ONNX compares every item with every row.
            ends = args[0].cumsum(0)
            marks = ends.new_zeros(kwargs["output_size"] + 1).scatter_add(0, ends, torch.ones_like(ends))
            return marks.cumsum(0).narrow(0, 0, kwargs["output_size"])
        if function is Tensor.index_add_ and len(args) == 4 and args[1] == 0 and not kwargs:
            # It would become ScatterND, whose threads in ONNX Runtime may write one row at once.
            target, _, index, source = args
            index = index.view(-1, *[1] * (source.ndim - 1)).expand_as(source)
            return target.scatter_add_(0, index, source)
        return function(*args, **kwargs)


def _fixed_by_len() -> rec.RecError:
    """Python's `len` can give only a plain number, which would be that of the example."""
    in_torch = Path(torch.__file__).parent
    caller = next(
        frame
        for frame in reversed(traceback.extract_stack())
        if frame.filename != __file__ and not Path(frame.filename).is_relative_to(in_torch)
    )
    return rec.RecError(
        f"{Path(caller.filename).name}:{caller.lineno} takes the len of a tensor, which would fix the "
        "portable network to one size of batch",
        where="export.network",
        remedy="Write tensor.shape[0] in place of len(tensor).",
    )

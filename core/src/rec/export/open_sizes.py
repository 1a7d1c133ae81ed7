"""Stand-ins, while a network is traced, for what would fix a size in its graph or run badly as ONNX."""

import builtins
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rec.nn.jagged import Jagged
from rec.nn.norms import BatchNorm


@contextmanager
def open_sizes() -> Iterator[None]:
    with (
        patch.object(BatchNorm, "forward", _normalized),
        patch.object(Jagged, "padded", _padded),
        patch.object(builtins, "len", _length),
        _PlainOperators(),
    ):
        yield


def _length(sized: Any, length: Callable[[Any], int] = len) -> int:
    """The real `len` makes a plain number of a symbolic size, and any model may call it."""
    return sized.shape[0] if isinstance(sized, Tensor) else length(sized)


def _normalized(norm: Any, values: Tensor) -> Tensor:
    """Both rec's layer and torch's ask how many rows there are, which matters only in training."""
    normal: Tensor = (values.movedim(1, -1) - norm.running_mean) * (norm.running_var + norm.eps).rsqrt()
    return (normal * norm.weight + norm.bias if norm.affine else normal).movedim(-1, 1)


def _padded(items: Jagged) -> tuple[Tensor, Tensor]:
    """A little longer than needed, since tracing treats sizes of 0 and 1 apart."""
    longest: Any = items.lengths.max().clamp(min=2).item()
    torch._check(longest >= 2)
    padded = items.values.new_zeros(items.lengths.shape[0], longest, items.values.shape[1])
    is_item = torch.arange(longest) < items.lengths.unsqueeze(1)
    return padded.index_put((items.owners, items.positions), items.values), is_item


class _PlainOperators(TorchFunctionMode):
    """Replaces the two operators behind `Jagged` that ONNX serves badly."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is torch.repeat_interleave and len(args) == 1 and kwargs.keys() == {"output_size"}:
            # Its translation compares every item with every row.
            ends = args[0].cumsum(0)
            marks = ends.new_zeros(kwargs["output_size"] + 1).scatter_add(0, ends, torch.ones_like(ends))
            return marks.cumsum(0).narrow(0, 0, kwargs["output_size"])
        if function is Tensor.index_add_ and len(args) == 4 and args[1] == 0 and not kwargs:
            # It would become ScatterND, whose threads in ONNX Runtime may write one row at once.
            target, _, index, source = args
            index = index.view(-1, *[1] * (source.ndim - 1)).expand_as(source)
            return target.scatter_add_(0, index, source)
        return function(*args, **kwargs)

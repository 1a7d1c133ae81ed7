"""Writing a portable network, and checking that it gives rec's own scores."""

import importlib
import logging
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr
from io import StringIO
from pathlib import Path

import torch
from torch import Tensor
from torch.export import ExportedProgram

import rec
from rec_serve.portable.tracing import trace

Score = Callable[[dict[str, Tensor]], Mapping[str, Tensor]]

_TRACED = [3, 0, 2, 5, 1]
_CHECKED = [[2], [1], [0], [0, 0], [60, 0, 1], [row % 7 for row in range(131)]]
"""Batches, as the number of items in each row."""
_REMEDY = "Remove export.network. The manual's page on exports lists what a portable network cannot hold."


def write_network(job: rec.Job, network: rec.PortableNetwork, file: Path) -> None:
    for spec in network.specs:
        # torch writes the names into Python source.
        if not spec.name.isprintable() or set(spec.name) & set("'\"\\"):
            what = f"a portable network cannot take a name with a quote or a backslash, as {spec.name!r}"
            raise rec.RecError(what, where="export.network", remedy="Rename the feature.")
    is_onnx = job.export.network == "onnx"
    if is_onnx:
        _require_onnx()
    with _explained(job), torch.no_grad():
        program = trace(network, _made_up_rows(network, _TRACED))
        score = _write_onnx(program, network, file) if is_onnx else _write_pt2(program, file)
        batches = [_made_up_rows(network, counts) for counts in _CHECKED]
        results = [(score(batch), network.usual_scores(batch)) for batch in batches]
    for scores, usual in results:
        for name in network.outputs:
            _require_equal(scores[name], usual[name])


def _require_onnx() -> None:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    for module in ("onnx", "onnxscript", "onnxruntime"):
        try:
            importlib.import_module(module)
        except ImportError as error:
            what = f"this needs {module}, which does not load ({error})"
            raise rec.RecError(what, where="export.network", remedy="pip install 'rec-core[onnx]'") from None


def _write_pt2(program: ExportedProgram, file: Path) -> Score:
    """The program is checked as it is in memory, since loading the file would unpickle it."""
    with file.open("wb") as stream:
        torch.export.save(program, stream)
    return program.module()


def _write_onnx(program: ExportedProgram, network: rec.PortableNetwork, file: Path) -> Score:
    import onnxruntime  # type: ignore[import-untyped]

    model = torch.onnx.export(
        program, input_names=network.inputs, output_names=network.outputs, opset_version=18, verbose=False
    )
    assert model is not None
    for node in model.model.graph.all_nodes():
        node.metadata_props.clear()
    model.save(file)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])

    def score(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        arrays = session.run(network.outputs, {name: tensor.numpy() for name, tensor in tensors.items()})
        return dict(zip(network.outputs, map(torch.from_numpy, arrays), strict=True))

    return score


def _made_up_rows(network: rec.PortableNetwork, counts: Sequence[int]) -> dict[str, Tensor]:
    """A row for each of `counts`, with that many items in a history, and about as many ids elsewhere."""
    generator = torch.Generator().manual_seed(len(counts))
    tensors: dict[str, Tensor] = {}
    for spec in network.specs:
        name, lengths = spec.name, torch.tensor(counts, dtype=torch.int32)
        if name not in network.history_features and any(counts):
            lengths = lengths[torch.randperm(len(counts), generator=generator)]
            lengths += torch.randint(3, lengths.shape, generator=generator, dtype=torch.int32)
        tensors[f"{name}.lengths"] = lengths
        size = int(lengths.sum()) if f"{name}.lengths" in network.inputs else len(counts)
        if f"{name}.key_lengths" in network.inputs:
            tensors[f"{name}.key_lengths"] = torch.randint(4, [size], generator=generator, dtype=torch.int32)
            size = int(tensors[f"{name}.key_lengths"].sum())
        if spec.embedding:
            tensors[f"{name}.values"] = torch.randint(network.table_rows[name], [size], generator=generator)
            tensors[f"{name}.weights"] = torch.rand(size, generator=generator)
        else:
            tensors[f"{name}.values"] = torch.rand(size, spec.value_dim, generator=generator)
            if spec.marks_missing:
                tensors[f"{name}.values"][1::3] = torch.nan
    return {name: tensors[name] for name in network.inputs}


def _require_equal(scores: Tensor, usual: Tensor) -> None:
    if scores.shape != usual.shape:
        found = f"have shape {list(scores.shape)} instead of {list(usual.shape)}"
    elif not scores.allclose(usual, rtol=1e-4, atol=1e-5 * max(1, float(usual.abs().max()))):
        found = f"differ from rec's by {float((scores - usual).abs().max()):.2g}"
    else:
        return
    what = f"on {len(usual)} row(s), the portable network's scores {found}"
    raise rec.RecError(what, where="export.network", remedy=_REMEDY)


@contextmanager
def _explained(job: rec.Job) -> Iterator[None]:
    """Silence the pages that torch prints while it exports, and turn a failure into one line."""
    disabled = logging.root.manager.disable
    logging.disable()
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(StringIO()):
            yield
    except (OSError, MemoryError):
        raise
    except Exception as error:
        if isinstance(error, rec.RecError) and error.where == "export.network":
            raise
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        reason = f"{type(cause).__name__}: {str(cause).strip().partition(chr(10))[0][:200]}"
        what = f"this {job.model.type} model cannot be written as {job.export.network} ({reason})"
        raise rec.RecError(what, where="export.network", remedy=_REMEDY) from error
    finally:
        logging.disable(disabled)

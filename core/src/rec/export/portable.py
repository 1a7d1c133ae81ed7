"""The network as a file for other runtimes, written only if it gives rec's own scores."""

import importlib
import logging
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stderr
from io import StringIO
from pathlib import Path

import torch
from torch import Tensor
from torch.export import ExportedProgram

from rec.embedding.plain_lookups import PlainLookups
from rec.errors import RecError
from rec.export.format import ExportedNetwork
from rec.export.precision import StoredTable, narrowed
from rec.export.signature import input_names, made_up_rows, used_specs
from rec.export.tracing import trace
from rec.job.assemble import create_layout, create_network, create_parser
from rec.job.schema import Job
from rec.model.network import Network

Score = Callable[[dict[str, Tensor]], Mapping[str, Tensor]]

_TRACED = [3, 0, 2, 5, 1]
_CHECKED = [[2], [1], [0], [0, 0], [60, 0, 1], [row % 7 for row in range(131)]]
"""Batches, as the number of items in each row."""
_TRIAL_ROWS = 64
_REMEDY = "Remove export.network. The manual's page on exports lists what a portable network cannot hold."


def try_portable(job: Job) -> None:
    """Before training, write the job's network with small random tables, and throw it away."""
    if not job.export.network:
        return
    layout = create_layout(job, create_parser(job, "predict").specs)
    with torch.random.fork_rng(devices=[]), tempfile.TemporaryDirectory() as folder:
        torch.manual_seed(0)
        tables = {
            table.name: StoredTable(narrowed(table, 10 * table.draw(_TRIAL_ROWS, ""), job.export.tables))
            for table in layout.tables
        }
        weights = {name: table(torch.arange(_TRIAL_ROWS)) for name, table in tables.items()}
        network = create_network(job, layout, PlainLookups(layout.tables, weights), torch.device("cpu"))
        write_portable(job, network.eval(), tables, Path(folder), _TRIAL_ROWS)


def write_portable(
    job: Job, network: Network, tables: Mapping[str, StoredTable], folder: Path, id_limit: int | None = None
) -> ExportedNetwork:
    _require_support(job, network)
    layout, parser = network.head.layout, create_parser(job, "predict")
    outputs = [task.qualify("score") for task in network.tasks]
    written = ExportedNetwork(
        file=f"network.{job.export.network}", inputs=input_names(layout), outputs=outputs
    )

    def inputs_among(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: tensors[name] for name in written.inputs}

    batches = [made_up_rows(layout, counts, id_limit) for counts in _CHECKED]
    with _explained(job), torch.no_grad():
        program = trace(network.head, tables, inputs_among(made_up_rows(layout, _TRACED, id_limit)))
        score = (_write_onnx if job.export.network == "onnx" else _write_pt2)(program, folder, written)
        results = [
            (score(inputs_among(each)), network.predictions(parser.to_batch(each))) for each in batches
        ]
    for scores, ordinary in results:
        for name, own in zip(outputs, ordinary, strict=True):
            _require_equal(scores[name], own)
    return written


def _require_support(job: Job, network: Network) -> None:
    if job.retrieval:
        what = "a retrieval model has no portable network"
        raise RecError(what, where="export.network", remedy="Remove it. Use the export's item vectors.")
    for name in network.id_maps.by_table:
        what = f"a portable network cannot hold the zero-collision table {name!r}"
        raise RecError(what, where="export.network", remedy="Remove it, or use a vocabulary.")
    for name in (spec.name for spec in used_specs(network.head.layout)):
        if not name.isprintable() or set(name) & set("'\"\\"):  # torch writes them into Python source.
            what = f"a portable network cannot take a name with a quote or a backslash, as {name!r}"
            raise RecError(what, where="export.network", remedy="Rename the feature.")
    if job.export.network == "onnx":
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        for module in ("onnx", "onnxscript", "onnxruntime"):
            try:
                importlib.import_module(module)
            except ImportError as error:
                what = f"this needs {module}, which does not load ({error})"
                raise RecError(what, where="export.network", remedy="pip install 'rec-core[onnx]'") from None


def _write_pt2(program: ExportedProgram, folder: Path, network: ExportedNetwork) -> Score:
    """The program is checked as it is in memory. Loading the file would unpickle it."""
    with (folder / network.file).open("wb") as file:
        torch.export.save(program, file)
    return program.module()


def _write_onnx(program: ExportedProgram, folder: Path, network: ExportedNetwork) -> Score:
    import onnxruntime  # type: ignore[import-untyped]

    model = torch.onnx.export(
        program, input_names=network.inputs, output_names=network.outputs, opset_version=18, verbose=False
    )
    assert model is not None
    for node in model.model.graph.all_nodes():
        node.metadata_props.clear()
    model.save(folder / network.file)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    session = onnxruntime.InferenceSession(folder / network.file, options, ["CPUExecutionProvider"])

    def score(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        arrays = session.run(network.outputs, {name: tensor.numpy() for name, tensor in tensors.items()})
        return dict(zip(network.outputs, map(torch.from_numpy, arrays), strict=True))

    return score


def _require_equal(scores: Tensor, own: Tensor) -> None:
    if scores.shape != own.shape:
        found = f"have shape {list(scores.shape)} instead of {list(own.shape)}"
    elif not scores.allclose(own, rtol=1e-4, atol=1e-5 * max(1, float(own.abs().max()))):
        found = f"differ from rec's by {float((scores - own).abs().max()):.2g}"
    else:
        return
    what = f"on {len(own)} row(s), the portable network's scores {found}"
    raise RecError(what, where="export.network", remedy=_REMEDY)


@contextmanager
def _explained(job: Job) -> Iterator[None]:
    """One line in place of the pages that torch prints, on failure and on success."""
    disabled = logging.root.manager.disable
    logging.disable()
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(StringIO()):
            yield
    except (OSError, MemoryError):
        raise
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        reason = f"{type(cause).__name__}: {str(cause).strip().partition(chr(10))[0][:200]}"
        what = f"this {job.model.type} model cannot be written as {job.export.network} ({reason})"
        raise RecError(what, where="export.network", remedy=_REMEDY) from error
    finally:
        logging.disable(disabled)

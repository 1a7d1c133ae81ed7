"""Scoring raw rows with an export."""

import logging
import os
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import torch
from safetensors.torch import load_file

from rec.data.batch import Batch
from rec.data.unknown_ids import describe_out_of_range
from rec.errors import RecError, suggest
from rec.export.format import JOB, LAYERS, Manifest, read_manifest
from rec.features.fitting.fit import load_fitted
from rec.job.assemble import create_layout, create_network, create_parser
from rec.job.fitting import FITTED
from rec.job.load import load_as
from rec.job.schema import ModelJob
from rec.model.plain_lookups import PlainLookups
from rec.plugins.registry import Plugins
from rec.ranks import local_device

logger = logging.getLogger(__name__)

_ROWS_AT_A_TIME = 8192


def load_model(
    path: str | os.PathLike[str], *, trust_plugins: bool = False, input_tile: Literal[2, 3] = 3
) -> "ExportedModel":
    """Open an export. The Python files that it may carry are run only with `trust_plugins`.

    `input_tile` says whether one user's ids are looked up once (3) or for each item (2).
    """
    folder = Path(path).expanduser()
    manifest = read_manifest(folder)
    if manifest.plugins and not trust_plugins:
        raise RecError(
            f"the model needs code that came with the export: {', '.join(manifest.plugins)}",
            where=str(folder),
            remedy="If you trust it, pass --trust-plugins, or trust_plugins=True in Python.",
        )
    plugins = Plugins([str(folder / file) for file in manifest.plugins])
    job = load_as(ModelJob, folder / JOB, plugins=plugins)
    if FITTED in manifest.checksums:
        job = job.knowing(load_fitted((folder / FITTED).read_bytes()))
    return ExportedModel(folder, manifest, job, input_tile)


class ExportedModel:
    """A trained model with its feature generation. Get one from `load_model`."""

    def __init__(self, folder: Path, manifest: Manifest, job: ModelJob, input_tile: int) -> None:
        self.job = job
        self.parser = create_parser(job, "predict", input_tile)
        self._mode_hint = (
            f"This export reads fg_mode {job.data.fg_mode}. For raw rows, export with data.fg_mode=dag."
            if job.data.fg_mode in ("none", "bucketize")
            else ""
        )
        self._device = _device_for(
            sum((folder / table.file).stat().st_size for table in manifest.tables.values())
        )
        layout = create_layout(job, self.parser.specs)
        weights = {
            name: load_file(folder / table.file)["weight"].to(self._device)
            for name, table in manifest.tables.items()
        }
        self._network = create_network(job, layout, PlainLookups(layout.tables, weights), self._device).eval()
        self._network.load_layer_state(load_file(folder / LAYERS), str(folder))
        self.schema = pa.schema(
            (task.qualify("score"), pa.list_(pa.float32()) if task.loss.kind == "classes" else pa.float32())
            for task in self._network.tasks
        )

    def predict(self, rows: Any, *, user: Mapping[str, Any] | None = None) -> pa.Table:
        """Scores, in row order, for an Arrow table or a DataFrame of raw columns.

        `user` gives the values that all the rows share, by column. Their features are computed once.
        """
        if not hasattr(rows, "column_names") and not hasattr(rows, "keys"):
            raise TypeError(f"predict takes an Arrow table or a DataFrame, not {type(rows).__name__}")
        names = rows.column_names if isinstance(rows, pa.Table | pa.RecordBatch) else list(rows.keys())
        shared = {
            name: _to_column(name, [value])
            for name, value in (user or {}).items()
            if name in self.parser.columns
        }
        for name in self.parser.columns:
            if name in names and name in shared:
                raise RecError(f"{name!r} is given for both the user and the rows", remedy="Give it once.")
            if name not in names and name not in shared:
                raise RecError(
                    f"the {'user and the ' * bool(user)}rows have no column {name!r}",
                    remedy=self._mode_hint or suggest(name, map(str, [*names, *(user or ())])),
                )
        # Only what is needed is converted, since Arrow may refuse a DataFrame's other columns.
        needed = [name for name in names if name in self.parser.columns] or names[:1]
        table = pa.table({str(name): _to_column(name, rows[name]) for name in needed})

        scored, out_of_range = [], Counter[str]()
        for start in range(0, len(table), _ROWS_AT_A_TIME):
            part = table.slice(start, _ROWS_AT_A_TIME)
            batch = self.parser.to_batch(
                self.parser.parse(dict(zip(part.column_names, part.columns, strict=True)) | shared)
            )
            out_of_range.update(batch.out_of_range)
            scored.append(self.score(batch))
        for note in describe_out_of_range(out_of_range):
            logger.warning("%s", note)
        return pa.Table.from_batches(scored, self.schema)

    @torch.no_grad()
    def score(self, batch: Batch) -> pa.RecordBatch:
        """Scores for a batch that `self.parser` made."""
        predictions = self._network.predictions(batch.to(self._device))
        return pa.record_batch([_to_arrow(scores.cpu().numpy()) for scores in predictions], self.schema)


def _device_for(table_bytes: int) -> torch.device:
    device = local_device()
    if device.type == "cuda" and table_bytes > 0.8 * torch.cuda.mem_get_info(device)[0]:
        logger.info("The tables do not fit in the GPU's memory, so scoring runs on the CPU.")
        return torch.device("cpu")
    return device


def _to_column(name: str, values: Any) -> pa.ChunkedArray:
    try:
        if isinstance(values, list) and any(map(_is_map, values)):
            values = _as_map([value and dict(value) for value in values])
        elif isinstance(values, list) and any(isinstance(value, int) and value >= 2**63 for value in values):
            values = [value if value is None else str(value) for value in values]
        return pa.table({"values": values})["values"]
    except (pa.ArrowException, OverflowError) as error:
        raise RecError(
            f"the values do not fit one Arrow type ({error})",
            where=f"column {name!r}",
            remedy="Convert the column to text, or to one number type.",
        ) from error


def _is_map(value: Any) -> bool:
    return isinstance(value, dict) or (
        isinstance(value, list) and any(isinstance(each, tuple) for each in value)
    )


def _as_map(rows: list[dict[Any, Any] | None]) -> pa.Array:
    """Arrow would take dictionaries for structs."""
    keys = pa.array([key for row in rows for key in row or ()] or [""])
    values = pa.array([value for row in rows for value in (row or {}).values()] or [""])
    return pa.array(rows, pa.map_(keys.type, values.type))


def _to_arrow(scores: np.ndarray) -> pa.Array:
    if scores.ndim == 1:
        return pa.array(scores)
    offsets = np.arange(0, scores.size + 1, scores.shape[1], dtype=np.int32)
    return pa.ListArray.from_arrays(offsets, scores.ravel())

"""Scoring raw rows with an export."""

import logging
import os
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from safetensors.torch import load_file

from rec.data.batch import Batch
from rec.data.unknown_ids import describe_out_of_range
from rec.errors import RecError, suggest
from rec.export.format import JOB, LAYERS, Manifest, read_manifest
from rec.job.assemble import create_layout, create_network, create_parser
from rec.job.load import load_as
from rec.job.schema import ModelJob
from rec.model.lookups import Lookups
from rec.plugins.registry import Plugins
from rec.ranks import local_device

logger = logging.getLogger(__name__)

_ROWS_AT_A_TIME = 8192


def load_model(path: str | os.PathLike[str], *, trust_plugins: bool = False) -> "ExportedModel":
    """Open an export. The Python files that it may carry are run only with `trust_plugins`."""
    folder = Path(path).expanduser()
    manifest = read_manifest(folder)
    if manifest.plugins and not trust_plugins:
        raise RecError(
            f"the model needs code that came with the export: {', '.join(manifest.plugins)}",
            where=str(folder),
            remedy="If you trust it, pass --trust-plugins, or trust_plugins=True in Python.",
        )
    plugins = Plugins([str(folder / file) for file in manifest.plugins])
    return ExportedModel(folder, manifest, load_as(ModelJob, folder / JOB, plugins=plugins))


class ExportedModel:
    """A trained model with its feature generation. Get one from `load_model`."""

    def __init__(self, folder: Path, manifest: Manifest, job: ModelJob) -> None:
        self.job = job
        self.parser = create_parser(job, "predict")
        layout = create_layout(job, self.parser.specs)
        lookups = Lookups(layout.tables, replicated=())
        for table, collection, weight in lookups.places():
            saved = load_file(folder / manifest.tables[table.name].file)["weight"]
            collection.load_state_dict({weight: saved}, strict=False, assign=True)
        self._device = local_device()
        self._network = create_network(job, layout, lookups)
        self._network.load_layer_state(load_file(folder / LAYERS), str(folder))
        self._network.to(self._device).eval()
        self.schema = pa.schema(
            (task.qualify("score"), pa.list_(pa.float32()) if task.loss.kind == "classes" else pa.float32())
            for task in self._network.tasks
        )

    def predict(self, rows: Any) -> pa.Table:
        """Scores, in row order, for an Arrow table or a DataFrame of raw columns."""
        scored, out_of_range = [], Counter[str]()
        for part in self._needed_columns(rows).combine_chunks().to_batches(_ROWS_AT_A_TIME):
            if part.num_rows:
                batch = self.parser.to_batch(self.parser.parse(part))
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

    def _needed_columns(self, rows: Any) -> pa.Table:
        """Only those are converted, since Arrow may refuse a DataFrame's other columns."""
        if not hasattr(rows, "column_names") and not hasattr(rows, "keys"):
            raise TypeError(f"predict takes an Arrow table or a DataFrame, not {type(rows).__name__}")
        names = rows.column_names if isinstance(rows, pa.Table | pa.RecordBatch) else list(rows.keys())
        columns = {}
        for name in self.parser.columns:
            if name not in names:
                raise RecError(f"the rows have no column {name!r}", remedy=suggest(name, map(str, names)))
            try:
                columns[name] = pa.table({name: rows[name]})[name]
            except (pa.ArrowException, OverflowError) as error:
                raise RecError(
                    f"the values do not fit one Arrow type ({error})",
                    where=f"column {name!r}",
                    remedy="Convert the column to text, or to one number type.",
                ) from error
        return pa.table(columns)


def _to_arrow(scores: np.ndarray) -> pa.Array:
    if scores.ndim == 1:
        return pa.array(scores)
    offsets = np.arange(0, scores.size + 1, scores.shape[1], dtype=np.int32)
    return pa.ListArray.from_arrays(offsets, scores.ravel())

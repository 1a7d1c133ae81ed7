"""Scoring raw rows with an export."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import pyarrow as pa
import torch

from rec.columns.column import ArrowColumn
from rec.data.unknown_ids import describe_out_of_range
from rec.errors import RecError, suggest
from rec.export.columns import as_rows, names_of, slices_of, to_arrow, to_column
from rec.export.format import ITEM_VECTORS, Manifest, read_job, read_manifest
from rec.export.inputs import InputColumn, inputs_of
from rec.export.items import EncodedItems
from rec.export.network import open_network, twin_of
from rec.export.recommend import Index, Search
from rec.export.towers import Towers
from rec.features.fitting.fit import load_fitted
from rec.job.assemble import create_parser
from rec.job.encoded import require_rows_encoded_alike
from rec.job.fitting import FITTED
from rec.job.schema import ModelJob
from rec.model.unknown import UnknownCounts, UnknownWatch, count_unknown
from rec.parsing.batch import Batch
from rec.parsing.parser import DataParser
from rec.plugins.registry import Plugins
from rec.runtime.ranks import local_device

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
    job = read_job(folder, manifest, plugins)
    if FITTED in manifest.checksums:
        job = job.knowing(load_fitted((folder / FITTED).read_bytes()))
    return ExportedModel(folder, manifest, job, input_tile)


class ExportedModel:
    """A trained model with its feature generation. Get one from `load_model`."""

    def __init__(self, folder: Path, manifest: Manifest, job: ModelJob, input_tile: int) -> None:
        self.job = job
        self.step = manifest.step
        """The training step whose weights it has."""
        self.on_out_of_range: Callable[[Mapping[str, int]], None] = _warn_of_out_of_range
        """Is told, by feature, how many of a call's ids lay outside their table. It logs a warning."""
        self.on_unknown: Callable[[UnknownCounts], None] = UnknownWatch()
        """Is told, by feature, how many of a batch's values were unknown and how many there were in all. It
        logs a warning the first time that most of a feature's recent values are."""
        self._input_tile = input_tile
        self.parser = create_parser(job, "predict", input_tile)
        self._mode_hint = (
            f"This export reads fg_mode {job.data.fg_mode}. For raw rows, export with data.fg_mode=dag."
            if job.data.fg_mode in ("none", "bucketize")
            else ""
        )
        files = [table.file for table in manifest.tables.values()] + [ITEM_VECTORS] * bool(job.retrieval)
        self._device = _device_for(sum((folder / file).stat().st_size for file in files))
        self._network = open_network(folder, manifest.tables, job, self.parser, self._device)
        self._towers = None
        if job.retrieval:
            self._towers = Towers(folder, job.retrieval, self.parser, self._network, self._device)
        self.schema = pa.schema(
            (task.qualify("score"), pa.list_(pa.float32()) if task.loss.kind == "classes" else pa.float32())
            for task in self._network.tasks
        )

    @cached_property
    def inputs(self) -> dict[str, InputColumn]:
        """The columns that `predict` reads, by name."""
        return inputs_of(self.parser)

    @cached_property
    def recommend_inputs(self) -> dict[str, InputColumn]:
        """The columns that `recommend` reads, that of seen items among them."""
        towers = towers_of(self)
        inputs, seen = inputs_of(towers.parsers["user"]), towers.config.seen_field
        if seen and seen not in inputs:
            inputs[seen] = InputColumn(seen, "user", "values", (towers.config.seen_delimiter,))
        return inputs

    def encode_items(self, rows: Any, id_column: str) -> EncodedItems:
        """Generate the features of a table of items once, for `predict`. The user's columns are left out."""
        rows = as_rows(rows)
        if id_column not in (names := names_of(rows)):
            remedy = suggest(id_column, map(str, names))
            raise RecError(f"the items have no column {id_column!r}", remedy=remedy)
        own = [name for name in names if name in self.inputs and self.inputs[name].side == "item"]
        table = pa.table({name: to_column(name, rows[name]) for name in [id_column, *own]})
        items = EncodedItems(self.job, self.parser, table, id_column, self._input_tile)
        if items._out_of_range:
            self.on_out_of_range(items._out_of_range)
        return items

    def predict(
        self, rows: Any, *, user: Mapping[str, Any] | None = None, items: EncodedItems | None = None
    ) -> pa.Table:
        """Scores, in row order, for an Arrow table or a DataFrame of raw columns.

        `user` gives the values that all the rows share, by column. Their features are computed once.
        With `items`, a row's id stands for their columns, which for an unknown id are missing.
        """
        parts = self._batches(self.parser, as_rows(rows), user, (), _ROWS_AT_A_TIME, items)
        return pa.Table.from_batches([self.score(batch) for batch, _ in parts], self.schema)

    def recommend(
        self,
        rows: Any,
        k: int = 10,
        *,
        exclude_seen: bool | None = None,
        index: Index = "exact",
        probes: int | None = None,
    ) -> pa.Table:
        """A retrieval model's best `k` items for each row of a user's raw columns, as `rec recommend`.

        The columns are `row`, counted from 0, the user's id if given, `rank`, the item's id and `score`.
        """
        rows = as_rows(rows)
        search = Search(towers_of(self), k, exclude_seen, index, probes)
        kept = [name for name in names_of(rows) if name == search.towers.config.user_id_field]
        found, start = [], 0
        for batch, columns in self._batches(
            search.parser, rows, None, [*kept, *search.columns], search.most_rows
        ):
            owners, best = search.best(batch, columns)
            own = [owners + start, *(columns[name].take(owners) for name in kept), *best.columns]
            found.append(pa.table(own, ["row", *kept, *best.schema.names]))
            start += batch.size
        if not found:
            ids = [(name, pa.table({name: rows[name]})[name].type) for name in kept]
            return pa.schema([("row", pa.int64()), *ids, *search.schema]).empty_table()
        return pa.concat_tables(found)

    @torch.inference_mode()
    def score(self, batch: Batch) -> pa.RecordBatch:
        """Scores for a batch that `self.parser` made."""
        predictions = self._network.predictions(
            batch if self._device.type == "cpu" else batch.to(self._device)
        )
        return pa.record_batch([to_arrow(scores.cpu().numpy()) for scores in predictions], self.schema)

    def count_unknown(self, batch: Batch) -> UnknownCounts:
        """By feature, how many of a batch's values the model does not know, and how many there are in all."""
        return count_unknown(batch, self._network)

    def _batches(
        self,
        parser: DataParser,
        rows: Any,
        user: Mapping[str, Any] | None,
        also: Sequence[str],
        size: int,
        items: EncodedItems | None = None,
    ) -> Iterator[tuple[Batch, dict[str, ArrowColumn]]]:
        require_rows_encoded_alike(self.job, rows, parser.columns)
        out_of_range, size = Counter[str](), min(size, _ROWS_AT_A_TIME)
        wanted = (
            [*parser.columns, *also] if items is None else items._needs(parser, names_of(rows), user or {})
        )
        for columns in slices_of(rows, user, wanted, size, self._mode_hint):
            batch = parser.to_batch(parser.parse(columns) if items is None else items._parse(columns))
            out_of_range.update(batch.out_of_range)
            self.on_unknown(self.count_unknown(batch))
            yield batch, columns
        if out_of_range:
            self.on_out_of_range(out_of_range)


def _warn_of_out_of_range(counts: Mapping[str, int]) -> None:
    for note in describe_out_of_range(counts):
        logger.warning("%s", note)


def copies_for_threads(model: ExportedModel) -> list[ExportedModel]:
    """The model, and a second that can score beside it where that is faster."""
    if model._device.type != "cpu" or torch.get_num_threads() == 1:
        return [model]
    twin = copy(model)
    twin._network = twin_of(model._network, model.job, model._device)
    return [model, twin]


def towers_of(model: ExportedModel) -> Towers:
    if model._towers is None:
        raise RecError(
            f"{model.job.model.type} is a ranking model, so its export has no catalogue and no vectors",
            remedy="Score pairs with predict, or train a retrieval model such as dssm or sasrec.",
        )
    return model._towers


def _device_for(table_bytes: int) -> torch.device:
    device = local_device()
    if device.type == "cuda" and table_bytes > 0.8 * torch.cuda.mem_get_info(device)[0]:
        logger.info("The tables do not fit in the GPU's memory, so scoring runs on the CPU.")
        return torch.device("cpu")
    return device

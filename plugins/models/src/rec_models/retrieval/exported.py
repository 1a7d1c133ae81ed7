"""The exports of retrieval models: each user's best items in raw ids, and the vectors of two towers."""

import copy
import logging
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from numbers import Integral
from typing import TYPE_CHECKING, Any, Literal, Self, cast, get_args

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from safetensors.torch import load_file

from rec import Batch, Catalogue, DataParser, Export, InputColumn, Measuring, Query, RecError
from rec.task import Int64s, NetworkExport, Results, inputs_of, suggest, to_arrow
from rec_models.retrieval.approximate import PROBES, Clusters
from rec_models.retrieval.catalogue import ITEMS
from rec_models.retrieval.export_measuring import CatalogueMeasuring, EvaluationItems
from rec_models.retrieval.filters import Found, ItemTable, Search, Selection
from rec_models.retrieval.item_table import ITEM_TABLE
from rec_models.retrieval.measurement import best_in_sample
from rec_models.retrieval.network import MatchNetwork, catalogue_vectors
from rec_models.retrieval.parsers import TowerParser
from rec_models.retrieval.search import ItemLists, exact_search, searching, singly
from rec_models.retrieval.seen import seen_in
from rec_models.retrieval.several_items import listed_items

if TYPE_CHECKING:
    from rec_models.retrieval.base import CatalogueTask
    from rec_models.retrieval.towers import RetrievalTask

logger = logging.getLogger("rec.models")

ITEM_VECTORS = "items.safetensors"

Index = Literal["exact", "faiss"]
Find = Callable[[Batch, Any, ItemLists | None], Search]
"""From a batch, its columns and the items to leave out, to a search of its rows."""

_RESULTS_AT_A_TIME = 1 << 20
_VECTOR = pa.field("vector", pa.list_(pa.float32()))


def similar_query(selection: Selection, find: Callable[[Int64s, int], Found], k: int) -> Query:
    """The query of `similar`. `find` gives so many neighbours of some items. An unknown item has none."""
    table, k = selection.table, min(k, len(selection.table))
    schema = _list_schema(table).insert(0, pa.field("similar_to", table.ids.type))

    def answer(batch: Batch, given: Any) -> Results:
        found = table.index.find(given[table.id_field])
        if not len(known := np.flatnonzero(found >= 0)):
            return known, pa.RecordBatch.from_pylist([], schema)
        items = found[known]
        best = selection.best(lambda rows, depth: find(items[rows], depth), len(items), k)
        rows, columns = _listed(table, *best)
        return known[rows], pa.record_batch([table.ids.take(items[rows]), *columns], schema)

    return Query(DataParser([]), schema, answer, [table.id_field], max(1, _RESULTS_AT_A_TIME // k))


def _list_schema(table: ItemTable) -> pa.Schema:
    return pa.schema([("rank", pa.int64()), (table.id_field, table.ids.type), ("score", pa.float32())])


def _listed(table: ItemTable, item_index: Int64s, scores: NDArray[Any]) -> tuple[Int64s, list[Any]]:
    """The row of each entry of some lists, and the columns of `_list_schema`."""
    rows, ranks = filled = np.nonzero(item_index >= 0)
    return rows, [ranks + 1, table.ids.take(item_index[filled]), scores[filled]]


class Recommender:
    """Turns a search of the catalogue into the query of `recommend`."""

    def __init__(self, task: "CatalogueTask", table: ItemTable) -> None:
        self._task, self._config, self.table = task, task.config, table
        self.selection = Selection.of(table, task.config)
        """The items that the job's filter allows."""

    def inputs(self, parser: DataParser) -> dict[str, InputColumn]:
        inputs, seen = inputs_of(parser), self._config.seen_field
        if seen and seen not in inputs:
            inputs[seen] = InputColumn(seen, "user", "values", (self._task.seen_delimiter,))
        return inputs

    def query(
        self,
        parser: DataParser,
        find: Find,
        selection: Selection,
        k: int,
        exclude_seen: bool | None,
        columns: Sequence[str] = (),
    ) -> Query:
        """`columns` are those that `find` reads."""
        config, table, k = self._config, self.table, min(k, len(self.table))
        if exclude_seen and not config.seen_field:
            remedy = "Set retrieval.seen_field in the job, and export again."
            raise RecError("the model's job names no column of seen items", remedy=remedy)
        seen_field = (
            config.seen_field if (config.exclude_seen if exclude_seen is None else exclude_seen) else None
        )
        schema = _list_schema(table)

        def answer(batch: Batch, given: Any) -> Results:
            seen = seen_in(given, seen_field, table.index, self._task.seen_delimiter) if seen_field else None
            rows, found = _listed(table, *selection.best(find(batch, given, seen), batch.size, k))
            return rows, pa.record_batch(found, schema)

        needed = list(dict.fromkeys([*columns, *filter(None, [seen_field])]))
        return Query(parser, schema, answer, needed, max(1, _RESULTS_AT_A_TIME // k))


class _Vectors:
    """The items' vectors, and what is made of them at first use."""

    def __init__(self, plain: torch.Tensor) -> None:
        self.plain = plain

    @cached_property
    def clusters(self) -> Clusters:
        return Clusters(self.plain)

    @cached_property
    def directions(self) -> torch.Tensor:
        return torch.nn.functional.normalize(self.plain.float())


class TowerExport(NetworkExport):
    """Scores pairs, recommends, and gives the vectors of each tower."""

    network: MatchNetwork

    def __init__(self, task: "RetrievalTask", export: Export) -> None:
        has_catalogue = ITEMS in export.names
        super().__init__(task, export, [ITEM_VECTORS] if has_catalogue else [])
        config, towers, conventions = task.config, self.parser, task.job.data.conventions
        assert isinstance(towers, TowerParser)
        self.targets, self.excludes_seen = (), config.exclude_seen
        self.user_id_field = config.user_id_field
        self._task, self._parsers = task, {"user": towers.users, "item": towers.items}
        self._evaluation_items = EvaluationItems.load(export)
        if config.several_items:
            self.schema, cuts = pa.schema([("score", pa.list_(pa.float32()))]), (config.item_id_delim,)
            of_items = {name: InputColumn(name, "item", "sequence", cuts) for name in towers.items.columns}
            self.inputs = inputs_of(towers.users) | of_items
            self._scoring = Query(towers.users, self.schema, self._score_lists, list(of_items))
        if not has_catalogue:
            return
        if ITEM_TABLE in export.names:
            table = ItemTable.load(export, conventions)
        else:  # An older export has only the columns that its features read.
            table = ItemTable(
                pa.ipc.open_file(pa.memory_map(str(export.file(ITEMS)))).read_all(), None, conventions
            )
        self._items = _Vectors(load_file(export.file(ITEM_VECTORS))["vectors"].to(self.device))
        self._offer(table)

    @cached_property
    def recommend_inputs(self) -> dict[str, InputColumn]:
        return self._recommender.inputs(self._parsers["user"])

    def recommending(
        self,
        k: int,
        exclude_seen: bool | None = None,
        index: Index = "exact",
        probes: int | None = None,
        only: Any = None,
        exclude: Any = None,
        where: Any = None,
        cap: Any = None,
    ) -> Query:
        if probes is not None and (
            isinstance(probes, bool) or not isinstance(probes, Integral) or probes < 1
        ):
            raise RecError(f"probes must be a whole number above 0, not {probes!r}")
        if index not in get_args(Index):
            raise RecError(f"there is no index {index!r}", remedy=suggest(str(index), get_args(Index)))
        if probes is not None and index == "exact":
            raise RecError("probes has no effect on an exact search", remedy="Choose the index faiss.")
        selection = self._recommender.selection.narrowed(only, exclude, where, cap)
        clusters = self._items.clusters if index == "faiss" else None

        def find(batch: Batch, columns: Any, seen: ItemLists | None) -> Search:
            users, allowed = self._vectors("user", batch), selection.allowed
            if clusters:
                return searching(
                    partial(clusters.top_k, probes=int(probes or PROBES), allowed=allowed), users, seen
                )
            return exact_search(users, self._items.plain, seen, allowed)

        return self._recommender.query(self._parsers["user"], find, selection, k, exclude_seen)

    def neighbouring(
        self, k: int, only: Any = None, exclude: Any = None, where: Any = None, cap: Any = None
    ) -> Query:
        """Items are as near as the cosine of their vectors."""
        selection = self._recommender.selection.narrowed(only, exclude, where, cap)

        def find(items: Int64s, depth: int) -> Found:
            vectors = self._items.directions
            search = exact_search(vectors[items].unsqueeze(1), vectors, singly(items), selection.allowed)
            return search(np.arange(len(items)), depth)

        return similar_query(selection, find, k)

    def with_items(self, rows: pa.Table) -> Self:
        """Items get new vectors from the table's columns. New items need all that the item tower reads."""
        if self.item_id_field is None:
            return self._with_first_items(rows)
        old, parser, fresh = self._recommender.table, self._parsers["item"], copy.copy(self)
        described = {*parser.columns} - {old.id_field}
        lacking = sorted(described - {*rows.column_names})
        table = old.joined(rows, add_new=bool(described) and not lacking)
        item_index = table.index.find(rows[table.id_field])
        if unreached := np.count_nonzero(item_index < 0):
            cause = f"the table lacks {', '.join(lacking)}" if lacking else "the model knows items only by id"
            logger.warning("%s new item(s) cannot be recommended, as %s.", f"{unreached:,}", cause)
        if changed := described & {*rows.column_names}:
            for name in sorted(described - {*table.rows.column_names}):
                what = f"the table changes {min(changed)!r}, but lacks the item tower's {name!r}"
                raise RecError(what, remedy="Add that column.")
            listed = item_index[item_index >= 0]
            with torch.no_grad():
                own = catalogue_vectors(self.network, parser, table.rows.take(listed), self.device)
            _require_finite(own, "item")
            vectors = torch.cat([self._items.plain, own.new_empty(len(table) - len(old), own.shape[1])])
            vectors[listed] = own
            fresh._items = _Vectors(vectors)
        fresh._offer(table)
        return fresh

    def measuring(self, metrics: Sequence[Any] | None = None) -> Measuring:
        def sampled(batch: Batch, sample: Int64s, depth: int, seen: ItemLists | None, own: Int64s) -> Int64s:
            return best_in_sample(self._vectors("user", batch), self._items.plain, sample, depth, seen, own)

        task, selection = cast("CatalogueTask", self._task), self._recommender.selection
        return CatalogueMeasuring(self, metrics, task, selection, self._evaluation_items, sampled=sampled)

    def embedding(self, side: Literal["user", "item"]) -> Query:
        schema = pa.schema([("interest", pa.int64()), _VECTOR] if side == "user" else [_VECTOR])

        def answer(batch: Batch, given: Any) -> Results:
            found = self._vectors(side, batch).cpu()
            owners, interests = np.indices(found.shape[:2]).reshape(2, -1)
            columns = {"interest": interests + 1, _VECTOR.name: to_arrow(found.flatten(0, 1).numpy())}
            return owners, pa.record_batch(columns).select(schema.names)

        return Query(self._parsers[side], schema, answer)

    def item_vectors(self) -> NDArray[Any]:
        return self._items.plain.cpu().numpy()

    @cached_property
    def _recommender(self) -> Recommender:
        """This and `_items` are set where there is a catalogue."""
        raise self._no_catalogue()

    @cached_property
    def _items(self) -> _Vectors:
        raise self._no_catalogue()

    def _no_catalogue(self) -> RecError:
        return RecError(
            "the export's weights came without a table of items, so it only scores pairs",
            remedy="To recommend, give a row for each item with --items, or call with_items.",
        )

    def _offer(self, table: ItemTable) -> None:
        self.item_id_field, self.item_ids = table.id_field, table.ids
        self._recommender = Recommender(cast("CatalogueTask", self._task), table)

    def _with_first_items(self, rows: pa.Table) -> Self:
        name, parser = cast("CatalogueTask", self._task).config.item_id_field, self._parsers["item"]
        for lacking in (each for each in (name, *parser.columns) if each not in rows.column_names):
            remedy = suggest(lacking, rows.column_names)
            raise RecError(f"the items have no column {lacking!r}", remedy=remedy)
        rows = rows.select(list(dict.fromkeys([name, *rows.column_names])))
        items = Catalogue(name, rows, origin="the table of items", conventions=self.job.data.conventions)
        fresh = copy.copy(self)
        fresh._items = _Vectors(catalogue_vectors(self.network, parser, items.rows, self.device))
        _require_finite(fresh._items.plain, "item")
        fresh._offer(ItemTable(items.rows, items.index, is_listed=True))
        return fresh

    def _score_lists(self, batch: Batch, columns: Any) -> Results:
        """Each row's user is encoded once for all of its items. What all rows share comes as one row."""
        parser, delimiter = self._parsers["item"], cast("CatalogueTask", self._task).config.item_id_delim
        rows = max(batch.size, *(len(columns[name]) for name in parser.columns))
        full = {name: columns[name].take(np.arange(rows) % len(columns[name])) for name in parser.columns}
        items, counts = listed_items(full, parser.columns, delimiter)
        scores = torch.empty(0)
        if counts.any():
            users = self._vectors("user", batch)[np.arange(rows).repeat(counts) % batch.size]
            scores = (users * self._vectors("item", parser.to_batch(parser.parse(items)))).sum(2).amax(1)
        offsets = np.concatenate([[0], counts.cumsum()]).astype(np.int32)
        lists = pa.ListArray.from_arrays(to_arrow(offsets), to_arrow(scores.cpu().numpy()))
        return None, pa.record_batch([lists], self.schema)

    @torch.no_grad()
    def _vectors(self, side: str, batch: Batch) -> torch.Tensor:
        """[rows, interests, dim], for a batch of that tower's parser. An item has one interest."""
        network, batch = self.network, batch.to(self.device)
        vectors = network.user_vectors(batch) if side == "user" else network.item_vectors(batch).unsqueeze(1)
        _require_finite(vectors, side)
        return vectors


def _require_finite(vectors: torch.Tensor, side: str) -> None:
    if not vectors.isfinite().all():
        remedy = "Look for extreme values among the numbers in the input."
        raise RecError(f"some {side}s' vectors are NaN or infinite", remedy=remedy)

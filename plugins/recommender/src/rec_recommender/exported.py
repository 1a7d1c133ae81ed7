"""An opened recommender: lists by a user's id, and similar items."""

import copy
import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rec import Batch, Catalogue, DataParser, Export, ExportedModel, Measuring, Query, RecError
from rec.task import Int64s, ItemIndex, Results, id_keys, suggest
from rec_models.retrieval.exported import similar_query
from rec_models.retrieval.filters import Found, ItemTable, Selection
from rec_recommender.dataset import Dataset, load_arrays
from rec_recommender.fitting import COUNTERS, LOG, NEW_ITEMS, RANKER
from rec_recommender.histories import Histories, events_of
from rec_recommender.later_events import LaterEvents
from rec_recommender.parts import NEIGHBOURS, Parts
from rec_recommender.sources import Counting
from rec_recommender.stage import Candidates
from rec_tools.logs import CounterState, Events, positives, weights

logger = logging.getLogger("rec.recommender")

_USERS_AT_A_TIME = 512
_RESULTS_AT_A_TIME = 1 << 18


class RecommenderExport(ExportedModel):
    user_id_field: str
    item_id_field: str

    def __init__(self, job: Any, export: Export) -> None:
        super().__init__(job, export)
        folder = export.folder
        self.dataset = dataset = Dataset.load(folder / LOG)
        self._parts = parts = Parts(job, dataset)
        self.user_id_field, self.item_id_field = dataset.users.column_names[0], dataset.items.column_names[0]
        self.excludes_seen = dataset.settings.exclude_seen
        self._users = ItemIndex(dataset.users.column(0))
        self._counters = CounterState.from_arrays(dataset.settings.counters, load_arrays(folder / COUNTERS))
        self._models = parts.models("final", lambda name: folder / "sources" / name)
        self.stage = parts.stage(self._counters, self._models, None, np.load(folder / COUNTERS / NEW_ITEMS))
        self._ranker = parts.ranker(folder / RANKER)
        self._parser = DataParser([])
        self._take_up(dataset.item_table())

    def recommending(
        self,
        k: int,
        exclude_seen: bool | None = None,
        events: Any = None,
        explain: bool = False,
        only: Any = None,
        exclude: Any = None,
        where: Any = None,
        cap: Any = None,
    ) -> Query:
        """`events` is a table of those since the export, with the log's columns and the oldest first."""
        events = None if events is None else pa.table(events)
        selection, ids = self.selection.narrowed(only, exclude, where, cap), self.item_ids
        k, fresh = min(k, len(ids)), None if events is None or not len(events) else self._fresh(events)
        excludes = self.excludes_seen if exclude_seen is None else exclude_seen
        schema = pa.schema([("rank", pa.int64()), (self.item_id_field, ids.type), ("score", pa.float32())])
        schema = schema.append(pa.field("source", pa.string())) if explain else schema

        def answer(batch: Batch, given: Any) -> Results:
            names, own = given[self.user_id_field], None
            if fresh:
                owners = pc.index_in(id_keys(names), fresh[0]).fill_null(-1)
                own = events_of(fresh[1], np.asarray(owners, np.int64))
            users = self.stage.histories(self._indices(self._users, names, self.user_id_field), own)
            candidates, (items, scores) = self._ranked(users, k, excludes, selection)
            rows, ranks = at = np.nonzero(items >= 0)
            sources = [self.stage.proposers(candidates, rows, items[at])] if explain else []
            return rows, pa.record_batch([ranks + 1, ids.take(items[at]), scores[at], *sources], schema)

        most_rows = max(1, min(_USERS_AT_A_TIME, _RESULTS_AT_A_TIME // k))
        return Query(self._parser, schema, answer, [self.user_id_field], most_rows)

    def neighbouring(
        self, k: int, only: Any = None, exclude: Any = None, where: Any = None, cap: Any = None
    ) -> Query:
        """Items are as near as `item_knn` finds them: by their users' other events, and by their content."""
        selection, source = self.selection.narrowed(only, exclude, where, cap), self._models[NEIGHBOURS]
        assert isinstance(source, Counting)
        model = source.model
        return similar_query(
            selection, lambda items, depth: model.similar(items, depth, selection.allowed), k
        )

    def with_items(self, rows: pa.Table) -> Self:
        """Filters read the fresh table. The ranker keeps the columns that it was fitted with."""
        key, fresh, parts = self.dataset.settings.item_key, copy.copy(self), self._parts
        if key in rows.column_names and self.item_id_field not in rows.column_names:
            rows = rows.rename_columns({key: self.item_id_field})
        old = self.selection.table
        table = old.joined(rows, add_new=parts.has_content)
        if unreached := np.count_nonzero(table.index.find(rows[table.id_field]) < 0):
            logger.warning(
                "%s new item(s) cannot be recommended without text or attributes.", f"{unreached:,}"
            )
        if len(table) > len(old):
            catalogue = Catalogue(table.id_field, table.rows)
            fresh._models = {name: model.with_items(catalogue) for name, model in self._models.items()}
            is_new = np.arange(len(table)) >= len(self.dataset.items)
            fresh.stage = parts.stage(self._counters, fresh._models, None, is_new)
        fresh._take_up(table)
        return fresh

    def measuring(self, metrics: Sequence[Any] | None = None) -> Measuring:
        return LaterEvents(self, metrics)

    def lists_for(self, ids: pa.Array, k: int) -> tuple[Histories, Candidates, Int64s]:
        """The lists that `recommend` gives these users by default, as item indices, and their candidates."""
        users = self.stage.histories(self._indices(self._users, ids, self.user_id_field))
        candidates, (items, _) = self._ranked(users, k, self.excludes_seen, self.selection)
        return users, candidates, items

    def known_ids(self, column: str) -> pa.Array:
        return self.dataset.users.column(0).combine_chunks()

    def _indices(self, index: ItemIndex, ids: Any, column: str) -> Int64s:
        """Unknown ids are reported, since ids that are spelt otherwise would all get popular items."""
        found, is_given = index.find(ids), np.asarray(pc.binary_length(id_keys(ids))) > 0
        if total := int(is_given.sum()):
            self.on_unknown({column: (int((is_given & (found < 0)).sum()), total)})
        return found

    def _take_up(self, table: ItemTable) -> None:
        self.item_ids, self.selection = table.ids, Selection.of(table, self.job.model)

    def _ranked(
        self, users: Histories, k: int, excludes: bool, selection: Selection
    ) -> tuple[Candidates, Found]:
        stage, ranker, allowed = self.stage, self._ranker, selection.allowed
        excluded = users.seen if excludes else None
        candidates = stage.candidates(users, max(k, self.job.model.candidates), excluded, allowed)
        features = stage.features(users, candidates) if ranker.reads_features else candidates.ranks
        scores = stage.with_room_for_new(users, candidates, ranker.score(users, candidates, features))

        def search(rows: Int64s, depth: int) -> Found:
            own = np.isin(candidates.rows, rows)
            some = replace(candidates[own], rows=np.searchsorted(rows, candidates.rows[own]))
            return stage.lists(
                some, scores[own], (len(rows), depth), excluded and excluded.take(rows), allowed
            )

        return candidates, selection.best(search, len(users), k)

    def _fresh(self, rows: pa.Table) -> tuple[pa.Array, Events]:
        """The ids of the events' users, and the events by position in those. Unknown items are ignored."""
        settings, names = self.dataset.settings, rows.column_names
        for name in (name for name in (self.user_id_field, self.item_id_field) if name not in names):
            raise RecError(f"they have no column {name!r}", where="events", remedy=suggest(name, names))
        # An event that does not say what kind it is counts as a plain positive one.
        weight = settings.weight
        weight = (
            weight if weight and {*([weight] if isinstance(weight, str) else weight)} <= {*names} else None
        )
        try:
            positive = positives(rows, {name: x for name, x in settings.positive.items() if name in names})
            counted = weights(rows, weight, positive)
        except RecError as error:
            raise error.within("events") from None
        users = id_keys(rows[self.user_id_field]).dictionary_encode()
        index = self.selection.table.index
        items = self._indices(index, rows[self.item_id_field], self.item_id_field).astype(np.int32)
        now = np.full(len(rows), np.nextafter(self._counters.at, -np.inf))
        events = Events(np.asarray(users.indices), items, now, counted, positive)[items >= 0]
        return users.dictionary, events[np.argsort(events.user, kind="stable")]

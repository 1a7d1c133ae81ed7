"""The first stage as it stood at one moment: candidates, their features, and lists from their scores."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from rec import Ragged
from rec.task import Int64s
from rec_models.counts.item_knn import ItemKNN
from rec_models.counts.ranking import Popularity, spread
from rec_models.retrieval.filters import Found
from rec_recommender.dataset import Dataset, Mask
from rec_recommender.histories import Histories, is_among, pair_keys
from rec_recommender.measures import K
from rec_recommender.sources import Counting, Source, as_lists, keys_of
from rec_tools.logs import CounterState, Events

Matrix = NDArray[np.float32]

POPULAR = "popular"
NEW = "new"
"""The name of the source that proposes items without events, by their text and attributes."""

_NEW_CANDIDATES = 10
_CLOSE_MATCH = 0.5
"""A likeness to a history, on a scale where a twin of its newest item has 1."""
_FEW = 0.05
_COMPARISONS = 5


@dataclass(frozen=True)
class Candidates:
    """Pairs of a row and an item that some source proposed, in order of their `pair_keys`."""

    rows: Int64s
    items: Int64s
    ranks: Matrix
    """[pairs, sources]: each source's rank of the item, from 1, or NaN."""
    scores: Matrix

    def __getitem__(self, chosen: Any) -> "Candidates":
        return Candidates(self.rows[chosen], self.items[chosen], self.ranks[chosen], self.scores[chosen])


@dataclass(frozen=True)
class Stage:
    """Everything here was computed from the events before `counters.at`."""

    dataset: Dataset
    counters: CounterState
    sources: Mapping[str, Source]
    popularity: Popularity
    """The order that breaks ties and fills short lists."""
    new_items: Mask | None
    """The items that the source `new` chooses from, if there are any."""
    existing: Mask | None
    """The items that were known at that moment, unless all were. Any other would reveal later events."""

    def histories(self, users: Int64s, fresh: Events | None = None) -> Histories:
        return Histories.of(self.counters.events, users, self.dataset.settings.profile, fresh)

    def excluded(self, users: Histories) -> Ragged[Int64s] | None:
        return users.seen if self.dataset.settings.exclude_seen else None

    def candidates(
        self, users: Histories, k: int, excluded: Ragged[Int64s] | None, allowed: Mask | None
    ) -> Candidates:
        """The union of each source's k best items."""
        found = []
        for number, (name, source) in enumerate(self.sources.items()):
            if name != NEW:
                items, scores = source.propose(users, k, excluded, allowed)
            elif self.new_items is not None:
                among = self.new_items if allowed is None else self.new_items & allowed
                items, scores = source.propose(users, _NEW_CANDIDATES, excluded, among)
            else:
                continue
            rows, places = at = np.nonzero(items >= 0)
            found.append((pair_keys(rows, items[at]), np.full(len(rows), number), places + 1, scores[at]))
        proposed, numbers, places, values = map(np.concatenate, zip(*found, strict=True))
        keys, pairs = np.unique(proposed, return_inverse=True)
        ranks, scores = np.full((2, len(keys), len(self.sources)), np.nan, np.float32)
        ranks[pairs, numbers], scores[pairs, numbers] = places, values
        return Candidates(keys >> 32, keys & 0xFFFFFFFF, ranks, scores)

    @property
    def are_categories(self) -> list[bool]:
        """For each column of `features`, whether it holds codes."""
        tables = [*self.dataset.user_columns.are_categories, *self.dataset.item_columns.are_categories]
        return [False] * (2 * len(self.sources) + len(self.counters.names) + _COMPARISONS) + tables

    def features(self, users: Histories, candidates: Candidates) -> Matrix:
        """A row for each candidate: its ranks and scores, the counters, and the tables' columns."""
        dataset, owners = self.dataset, users.users[candidates.rows]
        counted = self._counted(users, candidates.rows, candidates.items)
        tables = dataset.user_columns.take(owners), dataset.item_columns.take(candidates.items)
        scores = candidates.scores.copy()
        for number, source in enumerate(self.sources.values()):
            if (whole := source.scores_of(users, candidates.rows, candidates.items)) is not None:
                scores[:, number] = whole
        return np.hstack([candidates.ranks, scores, counted, self._comparisons(counted), *tables])

    def _counted(self, users: Histories, rows: Int64s, items: Int64s) -> Matrix:
        """Counting many users together takes a pass over the log, which one user must not wait for."""
        counters, fresh = self.counters, users.fresh
        if len(users) == 1:
            return counters.values_for(int(users.users[0]), items, fresh)
        counted = counters.values(users.users[rows], items)
        if fresh is not None:
            for row in np.unique(fresh.user).tolist():
                own = slice(*np.searchsorted(rows, [row, row + 1]))
                counted[own] = counters.values_for(int(users.users[row]), items[own], fresh.of_user(row))
        return counted

    def _comparisons(self, counted: Matrix) -> Matrix:
        """Ratios and differences of counters, which trees can only approximate."""
        column, period = (
            dict(zip(self.counters.names, counted.T, strict=True)),
            self.dataset.settings.profile.period,
        )
        windows = (each for each in self.dataset.settings.counters if each.distinct == "user" and each.window)
        short, middle, long = (column[each.column] for each in windows)
        return np.column_stack(
            [
                column["user_item_count"]
                / column["user_times"].clip(min=1),  # The share of the user's visits.
                column["user_item_count"] / (column["user_item_first"] / period + 1),  # How often it is had.
                column["user_item_last"] - column["user_last"],  # How long the user has gone on without it.
                (short + 1) / (middle + 4),  # The item's trends.
                (middle + 1) / (long + 3),
            ]
        )

    def with_room_for_new(self, users: Histories, candidates: Candidates, scores: NDArray[Any]) -> Matrix:
        """Raise each user's likeliest new item to at least tenth place, or it might never get an event.

        Unless it was added after the export, it must be a close match, and one of few. Where much of a table
        has no events, those items are more likely unwanted than new.
        """
        scores, source = scores.astype(np.float32), self.sources.get(NEW)
        if self.new_items is None or not (isinstance(source, Counting) and isinstance(source.model, ItemKNN)):
            return scores
        number = list(self.sources).index(NEW)
        is_close = candidates.scores[:, number] >= _CLOSE_MATCH * source.model.weights[0]
        is_close &= np.count_nonzero(self.new_items) <= max(_NEW_CANDIDATES, _FEW * len(self.new_items))
        is_raised = (candidates.ranks[:, number] == 1) & (
            is_close | (candidates.items >= len(self.dataset.items))
        )
        if is_raised.any():
            best = as_lists(
                candidates.rows, candidates.items, scores, self.popularity.ranks, (len(users), K)
            )[1]
            tenth = np.nextafter(best[candidates.rows[is_raised], -1], np.float32(np.inf))
            scores[is_raised] = np.maximum(scores[is_raised], tenth)
        return scores

    def lists(
        self,
        candidates: Candidates,
        scores: NDArray[Any],
        shape: tuple[int, int],
        excluded: Ragged[Int64s] | None,
        allowed: Mask | None,
    ) -> Found:
        """Each row's best candidates, and then popular items, which each score 1 less than the last."""
        items, values = as_lists(candidates.rows, candidates.items, scores, self.popularity.ranks, shape)
        lengths = np.count_nonzero(items >= 0, axis=1)
        if (lengths == shape[1]).all():
            return items, values
        order = (
            self.popularity.order
            if allowed is None
            else self.popularity.order[allowed[self.popularity.order]]
        )
        taken, needed = pair_keys(candidates.rows, candidates.items), np.full(shape[0], shape[1])
        if excluded is not None:
            taken, needed = np.union1d(taken, keys_of(excluded)), needed + excluded.lengths
        rows, ranks = spread(np.where(lengths < shape[1], needed.clip(max=len(order)), 0))
        is_free = ~is_among(pair_keys(rows, order[ranks]), taken)
        rows, steps = spread(np.bincount(rows[is_free], minlength=shape[0]))
        fits = lengths[rows] + steps < shape[1]
        rows, steps, fill = rows[fits], steps[fits], order[ranks[is_free][fits]]
        last = np.where(lengths > 0, values[np.arange(shape[0]), lengths - 1], 0)
        items[rows, lengths[rows] + steps], values[rows, lengths[rows] + steps] = fill, last[rows] - 1 - steps
        return items, values

    def lists_of_source(
        self, users: Histories, candidates: Candidates, number: int, k: int, allowed: Mask | None
    ) -> Int64s:
        """Each user's list if only one of the sources had a say."""
        ranks = candidates.ranks[:, number]
        own = ranks <= k
        return self.lists(candidates[own], -ranks[own], (len(users), k), self.excluded(users), allowed)[0]

    def proposers(self, candidates: Candidates, rows: Int64s, items: Int64s) -> pa.Array:
        """For each pair, the sources that proposed it, from the one that ranked it highest, joined by `;`."""
        keys, wanted = pair_keys(candidates.rows, candidates.items), pair_keys(rows, items)
        is_candidate = is_among(wanted, keys)
        ranks = np.full((len(rows), len(self.sources) + 1), np.nan, np.float32)
        ranks[is_candidate, :-1] = candidates.ranks[np.searchsorted(keys, wanted[is_candidate])]
        ranks[~is_candidate, -1] = 1
        order = ranks.argsort(axis=1, kind="stable")
        proposed = ~np.isnan(np.take_along_axis(ranks, order, 1))
        names = pa.array([*self.sources, POPULAR]).take(order[proposed])
        offsets = np.append(0, proposed.sum(axis=1).cumsum()).astype(np.int32)
        return pc.binary_join(pa.ListArray.from_arrays(offsets, names), ";")

"""Ranking the catalogue for each evaluation row, by the model and by popularity."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Literal

import numpy as np
import torch

from rec import Batch, Evaluation, Outcome, Ragged, World
from rec.task import Floats, Int64s, Loader, Measurement, Target, ranking_outcome
from rec_models.retrieval.catalogue import most_popular_first
from rec_models.retrieval.filters import Found, Selection
from rec_models.retrieval.search import ItemLists, best_of, exact_search, lists_at, top_k
from rec_models.retrieval.seen import seen_in

if TYPE_CHECKING:
    from rec_models.retrieval.base import CatalogueTask


Best = Callable[[ItemLists | None, Int64s | None], Int64s]
"""From a batch's seen items, and with a sample each row's own candidates, to its best items."""


class ListJudge:
    """Sets each row's best items beside its relevant ones, for one evaluation of a run or of an export."""

    def __init__(
        self,
        task: "CatalogueTask",
        target: Target,
        selection: Selection,
        depth: int,
        popularity: Floats | None,
        sample: Int64s | None,
    ) -> None:
        """With each item's `popularity`, the most popular items are a baseline.

        With a `sample`, a row's candidates are only those items and its own relevant ones.
        """
        self._task, self._target, self._selection = task, target, selection
        self._depth, self._sample, self._table = depth, sample, selection.table
        pool = sample if selection.allowed is None else np.flatnonzero(selection.allowed)
        self._popular = None
        if popularity is not None:
            self._popular = _Popular(most_popular_first(self._table, popularity), pool)
        self._oddities = Counter[str]()

    def outcome(self, batch: Batch, best: Best, others: Mapping[str, Int64s] | None = None) -> Outcome:
        """`others` are the lists of more baselines."""
        config, columns, index = self._task.config, batch.kept_columns, self._table.index
        assert columns is not None
        wanted, weights = self._target.in_space(batch), self._target.sample_weights(batch)
        relevant, seen = index.find_lists(columns[config.item_id_field], config.item_id_delim), None
        for name in self._task.seen_columns:
            seen = seen_in(columns, name, index, self._task.seen_delimiter)
        was_seen = np.isin(self._keys_of(relevant), [] if seen is None else self._keys_of(seen))
        is_wanted = np.ones(len(columns), bool) if wanted is None else wanted.numpy()
        counts, allowed = is_wanted[_owners(relevant)], self._selection.allowed
        is_barred = (
            False if allowed is None else (relevant.values >= 0) & ~was_seen & ~allowed[relevant.values]
        )
        for what, marks in {
            "rows name no item, and are left out": is_wanted & (relevant.lengths == 0),
            "items to find are not in the catalogue, and count as misses": counts & (relevant.values < 0),
            "items to find were seen before, and count as misses": counts & (relevant.values >= 0) & was_seen,
            "items to find do not pass the filter, and count as misses": counts & is_barred,
        }.items():
            self._oddities[what] += int(marks.sum())

        own = None if self._sample is None else _padded(relevant.keep(~was_seen))
        baselines = dict(others or {})
        if self._popular:
            baselines["popular"] = self._most_popular(self._popular, len(columns), seen, own)
        return ranking_outcome(
            best(seen, own),
            relevant,
            len(self._table),
            columns,
            wanted=is_wanted,
            weights=None if weights is None else weights.numpy(),
            baselines=baselines,
        )

    def notes(self, world: World) -> list[str]:
        """What was ranked, and what could not be found. Every rank calls this."""
        selection, oddities = self._selection, sum(world.gather(self._oddities), Counter[str]())
        among = "all" if self._sample is None else f"a fixed sample of {len(self._sample):,} of the"
        less = ", less the seen ones" if self._task.config.exclude_seen else ""
        passing = " that pass the filter" if selection.allowed is not None else ""
        capped = ", within the caps" if selection.is_capped else ""
        own = [f"ranked among {among} {selection.count:,} items{passing}{less}{capped}"]
        return own + [f"{count:,} {what}" for what, count in oddities.items()]

    def _most_popular(
        self, popular: "_Popular", rows: int, seen: ItemLists | None, own: Int64s | None
    ) -> Int64s:
        if not self._selection.is_capped:
            return popular.best(rows, self._depth, seen, own)

        def search(some: Int64s, depth: int) -> Found:
            best = popular.best(len(some), depth, lists_at(seen, some), None)
            return best, np.zeros(best.shape, np.float32)

        return self._selection.best(search, rows, self._depth)[0]

    def _keys_of(self, items: ItemLists) -> Int64s:
        """One number for each pair of a row and an item."""
        return _owners(items) * (len(self._table) + 1) + items.values


class ListMeasurement(Measurement, ABC):
    """Measures each row's best items against its relevant ones. A subclass finds the best items."""

    def __init__(self, task: "CatalogueTask", popularity: Floats | None, step: int) -> None:
        """With each item's `popularity`, it also measures a list of the most popular items."""
        super().__init__(task.job, task.create_targets(), step)
        ((target, metrics),) = self.metrics
        self.depth, self.selection, self.sample = metrics.depth, task.selection, task.eval_sample
        self._judge = ListJudge(task, target, self.selection, self.depth, popularity, self.sample)

    @abstractmethod
    def best(
        self, batch: Batch, predictions: Sequence[torch.Tensor], seen: ItemLists | None, own: Int64s | None
    ) -> Int64s:
        """[rows, depth] item indices, padded with -1. With a `sample`, `own` has more candidates."""

    def add(self, batch: Batch, predictions: Sequence[torch.Tensor] = ()) -> None:
        ((_, metrics),) = self.metrics
        self.rows += len(batch.kept_columns or ())
        metrics.add(self._judge.outcome(batch, partial(self.best, batch, predictions)))

    def result(self, key: Literal["eval", "test"], loader: Loader, notes: Sequence[str] = ()) -> Evaluation:
        return super().result(key, loader, [*notes, *self._judge.notes(loader.dataset.world)])


class VectorMeasurement(ListMeasurement):
    """Searches by dot product. It serves one evaluation, since it holds the present vectors of the items."""

    def __init__(
        self, task: "CatalogueTask", popularity: Floats | None, step: int, items: torch.Tensor
    ) -> None:
        super().__init__(task, popularity, step)
        self.require_finite(items)
        self._items = items

    def best(
        self, batch: Batch, predictions: Sequence[torch.Tensor], seen: ItemLists | None, own: Int64s | None
    ) -> Int64s:
        (users,), sample = predictions, self.sample
        self.require_finite(users)
        if sample is None or own is None:
            search = exact_search(users, self._items, seen, self.selection.allowed)
            return self.selection.best(search, len(users), min(self.depth, len(self._items)))[0]
        return best_in_sample(users, self._items, sample, self.depth, seen, own)


def best_in_sample(
    users: torch.Tensor, items: torch.Tensor, sample: Int64s, depth: int, seen: ItemLists | None, own: Int64s
) -> Int64s:
    """Each user's best items among those of the `sample` and its `own`."""
    if seen is not None:
        at = np.searchsorted(sample, seen.values).clip(max=len(sample) - 1)
        seen = Ragged(np.where(sample[at] == seen.values, at, -1), seen.lengths)
    found = top_k(users, items[sample], depth, seen)[0].cpu().numpy()
    candidates = torch.from_numpy(np.hstack([np.where(found < 0, -1, sample[found]), own])).to(users.device)
    return best_of(users, items, candidates, min(depth, candidates.shape[1]))[0].cpu().numpy()


class _Popular:
    """The most popular items that each row has not seen. Within it, an item is named by its rank from 0."""

    def __init__(self, order: Int64s, sample: Int64s | None) -> None:
        self._none = len(order)
        # The last entry of each array serves the item index -1, and the rank that stands for no item.
        self._items, self._ranks = np.append(order, -1), np.append(np.argsort(order), self._none)
        self._pool = np.arange(len(order)) if sample is None else np.sort(self._ranks[sample])
        self._in_pool = np.full(len(order) + 1, self._none)
        self._in_pool[order[self._pool]] = np.arange(len(self._pool))

    def best(self, rows: int, depth: int, seen: ItemLists | None, own: Int64s | None) -> Int64s:
        ranks = np.tile(self._pool[: depth + (0 if seen is None else seen.lengths.max(initial=0))], (rows, 1))
        if seen is not None:
            is_listed = (at := self._in_pool[seen.values]) < ranks.shape[1]
            ranks[_owners(seen)[is_listed], at[is_listed]] = self._none
        if own is not None:
            ranks = np.hstack(
                [ranks, np.where(self._in_pool[own] < self._none, self._none, self._ranks[own])]
            )
        return self._items.take(np.sort(ranks)[:, :depth])


def _owners(items: ItemLists) -> Int64s:
    return np.arange(len(items)).repeat(items.lengths)


def _padded(items: ItemLists) -> Int64s:
    """[rows, the most items in a row], filled up with -1."""
    rows, padded = _owners(items), np.full((len(items), items.lengths.max(initial=0)), -1)
    padded[rows, np.arange(len(rows)) - items.offsets[rows]] = items.values
    return padded

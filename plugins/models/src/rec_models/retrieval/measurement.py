"""Ranking the catalogue for each evaluation row, by the model and by popularity."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Literal

import numpy as np
import torch

from rec import Batch, Evaluation, Ragged
from rec.task import Floats, Int64s, Loader, Measurement, as_ranking, as_truth, metrics_of
from rec_models.retrieval.catalogue import most_popular_first
from rec_models.retrieval.filters import Found
from rec_models.retrieval.search import ItemLists, best_of, exact_search, lists_at, top_k
from rec_models.retrieval.seen import seen_in

if TYPE_CHECKING:
    from rec_models.retrieval.base import CatalogueTask


class ListMeasurement(Measurement, ABC):
    """Measures each row's best items against its relevant ones. A subclass finds the best items."""

    def __init__(self, task: "CatalogueTask", popularity: Floats | None, step: int) -> None:
        """With each item's `popularity`, it also measures a list of the most popular items."""
        super().__init__(task.job, task.create_targets(), step)
        catalogue = task.catalogue
        self._task, self._catalogue, ((target, metrics),) = task, catalogue, self.metrics
        self.depth, self.selection = metrics.depth, task.selection
        self.sample: Int64s | None = None
        """If set, a row's candidates are only these items and its own relevant ones."""
        if wanted := task.config.eval_negatives:
            random = np.random.default_rng(task.job.seed)
            self.sample = np.sort(random.choice(len(catalogue), min(len(catalogue), wanted), replace=False))
        pool = self.sample if self.selection.allowed is None else np.flatnonzero(self.selection.allowed)
        self._popular = (
            None if popularity is None else _Popular(most_popular_first(catalogue, popularity), pool)
        )
        self._baseline = metrics_of(task.job, target)
        self._oddities = Counter[str]()

    @abstractmethod
    def best(
        self, batch: Batch, predictions: Sequence[torch.Tensor], seen: ItemLists | None, own: Int64s | None
    ) -> Int64s:
        """[rows, depth] item indices, padded with -1. With a `sample`, `own` has more candidates."""

    def add(self, batch: Batch, predictions: Sequence[torch.Tensor] = ()) -> None:
        config, columns, ((target, metrics),) = self._task.config, batch.kept_columns, self.metrics
        assert columns is not None
        self.rows += len(columns)
        index, wanted = self._catalogue.index, target.in_space(batch)
        relevant, seen = index.find_lists(columns[config.item_id_field], config.item_id_delim), None
        if config.exclude_seen and config.seen_field:
            seen = seen_in(columns, config.seen_field, index, self._task.seen_delimiter)
        was_seen = np.isin(self._keys_of(relevant), [] if seen is None else self._keys_of(seen))
        is_wanted = np.ones(len(columns), bool) if wanted is None else wanted.numpy()
        is_kept, counts = is_wanted & (relevant.lengths > 0), is_wanted[_owners(relevant)]
        allowed = self.selection.allowed
        is_barred = (
            False if allowed is None else (relevant.values >= 0) & ~was_seen & ~allowed[relevant.values]
        )
        for what, marks in {
            "rows name no item, and are left out": is_wanted & ~is_kept,
            "items to find are not in the catalogue, and count as misses": counts & (relevant.values < 0),
            "items to find were seen before, and count as misses": counts & (relevant.values >= 0) & was_seen,
            "items to find do not pass the filter, and count as misses": counts & is_barred,
        }.items():
            self._oddities[what] += int(marks.sum())

        own = None if self.sample is None else _padded(relevant.keep(~was_seen))
        lists = [(metrics, self.best(batch, predictions, seen, own))]
        if self._popular:
            lists.append((self._baseline, self._most_popular(self._popular, len(columns), seen, own)))
        truth, weights = (
            as_truth(relevant.lengths[is_kept], len(self._catalogue)),
            target.sample_weights(batch),
        )
        kept = truth, columns.filter(is_kept), None if weights is None else weights.numpy()[is_kept]
        for measured, best in lists:
            hits = (best >= 0) & np.isin(
                self._keys(np.arange(len(best))[:, None], best), self._keys_of(relevant)
            )
            measured.update(as_ranking(best[is_kept], hits[is_kept]), *kept)

    def result(self, key: Literal["eval", "test"], loader: Loader, notes: Sequence[str] = ()) -> Evaluation:
        world, ((target, _),) = loader.dataset.world, self.metrics
        among = "all" if self.sample is None else f"a fixed sample of {len(self.sample):,} of the"
        less = ", less the seen ones" if self._task.config.exclude_seen else ""
        oddities = sum(world.gather(self._oddities), Counter[str]())
        passing = " that pass the filter" if self.selection.allowed is not None else ""
        capped = ", within the caps" if self.selection.is_capped else ""
        own = [f"ranked among {among} {self.selection.count:,} items{passing}{less}{capped}"]
        own += [f"{count:,} {what}" for what, count in oddities.items()]
        evaluation = super().result(key, loader, [*notes, *own])
        if not self._popular:
            return evaluation
        values = self._baseline.compute(world)[0]
        popular = {target.qualify(name): values[name] for name in self._baseline.names}
        return replace(evaluation, baselines={"popular": popular})

    def _most_popular(
        self, popular: "_Popular", rows: int, seen: ItemLists | None, own: Int64s | None
    ) -> Int64s:
        if not self.selection.is_capped:
            return popular.best(rows, self.depth, seen, own)

        def search(some: Int64s, depth: int) -> Found:
            best = popular.best(len(some), depth, lists_at(seen, some), None)
            return best, np.zeros(best.shape, np.float32)

        return self.selection.best(search, rows, self.depth)[0]

    def _keys_of(self, items: ItemLists) -> Int64s:
        return self._keys(_owners(items), items.values)

    def _keys(self, rows: Int64s, item_index: Int64s) -> Int64s:
        """One number for each pair of a row and an item."""
        return rows * (len(self._catalogue) + 1) + item_index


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
        if seen is not None:
            at = np.searchsorted(sample, seen.values).clip(max=len(sample) - 1)
            seen = Ragged(np.where(sample[at] == seen.values, at, -1), seen.lengths)
        found = top_k(users, self._items[sample], self.depth, seen)[0].cpu().numpy()
        candidates = torch.from_numpy(np.hstack([np.where(found < 0, -1, sample[found]), own])).to(
            users.device
        )
        return best_of(users, self._items, candidates, min(self.depth, candidates.shape[1]))[0].cpu().numpy()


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

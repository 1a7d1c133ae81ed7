"""Ranking the catalogue for each evaluation row."""

from collections import Counter
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

from rec.columns.ragged import Ragged
from rec.data.seen import find_seen
from rec.errors import RecError
from rec.job.catalogue import catalogue_vectors
from rec.job.parsing import tower_parser
from rec.job.schema import Job
from rec.metrics.ranking import as_ranking, as_truth
from rec.model.search import best_of, top_k
from rec.model.task import Task
from rec.model.towers import MatchNetwork
from rec.parsing.batch import Batch
from rec.runtime.world import World

Places = Ragged[NDArray[np.int64]]


class Ranker:
    """Serves one evaluation, since it holds the item vectors of the weights as they are."""

    def __init__(self, job: Job, network: MatchNetwork, device: torch.device, depth: int) -> None:
        assert job.retrieval is not None
        self._config, self._catalogue, self._depth = job.retrieval, job.catalogue, depth
        self.items = catalogue_vectors(
            network, tower_parser(job, training=False).items, job.catalogue.rows, device
        )
        size, wanted = len(self.items), job.retrieval.eval_negatives
        self._sample = None
        if wanted:
            self._sample = np.sort(
                np.random.default_rng(job.seed).choice(size, min(size, wanted), replace=False)
            )
        self._oddities = Counter[str]()

    def notes(self, world: World) -> list[str]:
        among = "all" if self._sample is None else f"a fixed sample of {len(self._sample):,} of the"
        less = ", less the seen ones" if self._config.exclude_seen else ""
        oddities = sum(world.gather(self._oddities), Counter[str]())
        return [
            f"ranked among {among} {len(self.items):,} items{less}",
            *(f"{count:,} {what}" for what, count in oddities.items()),
        ]

    def rank(self, users: torch.Tensor, batch: Batch, task: Task) -> tuple[Any, Any, Any, Any]:
        """What metrics take, for the positive rows that name an item."""
        config, columns, wanted = self._config, batch.kept_columns, task.in_space(batch)
        assert columns is not None
        relevant = self._catalogue.index.find_lists(columns[config.item_id_field], config.item_id_delim)
        seen = self._seen(columns, config.seen_field) if config.exclude_seen and config.seen_field else None
        if self._sample is None:
            best = top_k(users, self.items, self._depth, seen)[0].cpu().numpy()
        else:
            best = self._best_of_sample(users, relevant, seen)
        hits = (best >= 0) & np.isin(self._keys(np.arange(len(best))[:, None], best), self._keys_of(relevant))
        is_wanted = np.ones(len(best), bool) if wanted is None else wanted.numpy()
        is_kept, counts = is_wanted & (relevant.lengths > 0), is_wanted[_owners(relevant)]
        self._oddities["rows name no item, and are left out"] += int((is_wanted & ~is_kept).sum())
        self._oddities["items to find are not in the catalogue, and count as misses"] += int(
            (counts & (relevant.values < 0)).sum()
        )
        self._oddities["items to find were seen before, and count as misses"] += int(
            (counts & (relevant.values >= 0) & self._among(relevant, seen)).sum()
        )
        truth = as_truth(relevant.lengths[is_kept], len(self.items))
        weights = task.sample_weights(batch)
        kept_weights = None if weights is None else weights.numpy()[is_kept]
        return as_ranking(best[is_kept], hits[is_kept]), truth, columns.filter(is_kept), kept_weights

    def _best_of_sample(
        self, users: torch.Tensor, relevant: Places, seen: Places | None
    ) -> NDArray[np.int64]:
        """A row's candidates are the sample and its own relevant items."""
        sample = self._sample
        assert sample is not None
        skipped = None
        if seen:
            at = np.searchsorted(sample, seen.values).clip(max=len(sample) - 1)
            skipped = Ragged(np.where(sample[at] == seen.values, at, -1), seen.lengths)
        found = top_k(users, self.items[sample], self._depth, skipped)[0].cpu().numpy()
        added = relevant.keep(~self._among(relevant, seen))
        rows = _owners(added)
        own = np.full((len(users), added.lengths.max(initial=0)), -1)
        own[rows, np.arange(len(rows)) - added.offsets[rows]] = added.values
        places = torch.from_numpy(np.hstack([np.where(found < 0, -1, sample[found]), own])).to(users.device)
        return best_of(users, self.items, places, min(self._depth, places.shape[1]))[0].cpu().numpy()

    def _seen(self, columns: pa.RecordBatch, name: str) -> Places:
        try:
            return find_seen(self._catalogue.index, columns[name], self._config.seen_delimiter)
        except RecError as error:
            raise error.within(f"column {name!r}") from None

    def _among(self, places: Places, others: Places | None) -> NDArray[np.bool_]:
        return np.isin(self._keys_of(places), [] if others is None else self._keys_of(others))

    def _keys_of(self, places: Places) -> NDArray[np.int64]:
        return self._keys(_owners(places), places.values)

    def _keys(self, rows: NDArray[np.int64], places: NDArray[np.int64]) -> NDArray[np.int64]:
        """One number for each pair of a row and a place."""
        return rows * (len(self.items) + 1) + places


def _owners(places: Places) -> NDArray[np.int64]:
    return np.arange(len(places)).repeat(places.lengths)

"""The sources of candidates: how each kind is fitted on the events before a moment, and how it proposes."""

import json
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from scipy import sparse

from rec import Catalogue, ExportedModel, Ragged
from rec.task import Int64s
from rec_models.counts import events as counted
from rec_models.counts.base import CountingModel
from rec_models.counts.ease import EASE
from rec_models.counts.item_knn import ItemKNN
from rec_models.counts.popular import Popular
from rec_models.counts.ranking import largest, spread
from rec_models.retrieval.filters import Found, deepened
from rec_models.retrieval.history import Measure
from rec_recommender.config import HISTORY
from rec_recommender.dataset import Dataset, Mask, load_arrays, save_arrays
from rec_recommender.histories import Histories, is_among, pair_keys
from rec_recommender.profile import DAY, is_text
from rec_tools.logs import Events

_OPTIONS = "options.json"
_HALF_LIVES = (1.0, 0.25, 4.0, 16.0)
"""The half-lives that `popular` tries, in periods. Of equally good ones, the first wins."""
_LEAST_CONTENT_WEIGHT = 0.001
_WEIGHT_OF_A_LEAD = 0.25
_SEEN = np.iinfo(np.int32).max


class Source(ABC):
    @abstractmethod
    def propose(
        self, users: Histories, k: int, excluded: Ragged[Int64s] | None, allowed: Mask | None
    ) -> Found:
        """Each user's k best items that are `allowed`. A source that has nothing to go by proposes none."""

    def scores_of(self, users: Histories, rows: Int64s, items: Int64s) -> NDArray[np.float32] | None:
        """Its scores of any pairs, if they cost little. A ranker then has them for others' candidates too."""
        return None

    def with_items(self, catalogue: Catalogue) -> "Source":
        """The source for a catalogue that has new items after its own."""
        return self


@dataclass(frozen=True)
class OwnItems(Source):
    """The source `repeat`."""

    now: float
    half_life: float
    tie_ranks: Int64s

    def propose(
        self, users: Histories, k: int, excluded: Ragged[Int64s] | None, allowed: Mask | None
    ) -> Found:
        events = users.events[users.events.positive | users.profile.has_leads]
        if allowed is not None:
            events = events[allowed[events.item]]
        if excluded is not None:
            events = events[~is_among(pair_keys(events.user, events.item), keys_of(excluded))]
        # The floor keeps an old event above 0 in float32.
        halvings = ((self.now - events.time) / self.half_life).clip(0, 100)
        weights = np.where(events.positive, events.weight, _WEIGHT_OF_A_LEAD) * 0.5**halvings
        keys, pairs = np.unique(pair_keys(events.user, events.item), return_inverse=True)
        rows, items, scores = keys >> 32, keys & 0xFFFFFFFF, np.bincount(pairs, weights, len(keys))
        return as_lists(rows, items, scores, self.tie_ranks, (len(users), k))


@dataclass(frozen=True)
class Counting(Source):
    """A model such as `ease`, fitted in this process straight from the log."""

    model: CountingModel

    @staticmethod
    def fit(
        config: Any,
        dataset: Dataset,
        events: Events,
        measure: Measure | None,
        earlier: Path | None,
        folder: Path,
    ) -> None:
        """The first stage chooses unset options by `measure`. Later ones read its `earlier` folder."""
        if earlier:
            config = config.model_copy(update=json.loads((earlier / _OPTIONS).read_text()))
        options: dict[str, Any] = {}
        if config.component is Popular:
            model, options = _fit_popular(config, dataset, events, measure)
        else:
            options = (
                _content_fields(dataset) if config.component is ItemKNN and not config.item_columns else {}
            )
            model = config.component(config.model_copy(update=options), dataset.catalogue)
            model.fit_events(_counted(dataset, events), measure)
        if isinstance(model, ItemKNN) and model.config.item_columns:
            # Content always breaks ties, so that an item without events can be reached.
            content, bridge = max(model.weights[0], _LEAST_CONTENT_WEIGHT), model.weights[1]
            model.weights = (content if config.content_weight is None else config.content_weight, bridge)
            options = model.config.model_dump(
                include={"text_fields", "attribute_fields", "attribute_delimiter"}
            )
            options |= dict(zip(("content_weight", "bridge_weight"), model.weights, strict=True))
        save_arrays(folder, model.state())
        (folder / _OPTIONS).write_text(json.dumps(options))

    @classmethod
    def load(cls, config: Any, dataset: Dataset, folder: Path) -> "Counting":
        options = json.loads((folder / _OPTIONS).read_text())
        model = config.component(config.model_copy(update=options), dataset.catalogue)
        model.load(load_arrays(folder))
        return cls(model)

    def propose(
        self, users: Histories, k: int, excluded: Ragged[Int64s] | None, allowed: Mask | None
    ) -> Found:
        size = len(self.model.catalogue)
        top_k = self.model.among(None if allowed is None else allowed[:size])
        items, scores = top_k(_within(users.items, size), min(k, size), excluded and _within(excluded, size))
        # These models fill a list with popular items, which they give no score.
        return np.where(scores > 0, items, -1), scores

    def scores_of(self, users: Histories, rows: Int64s, items: Int64s) -> NDArray[np.float32] | None:
        if not isinstance(self.model, EASE):
            return None
        size = len(self.model.catalogue)
        scores = self.model.scores_of(_within(users.items, size), rows, items.clip(max=size - 1))
        return np.where(items < size, scores, np.float32(0))

    def with_items(self, catalogue: Catalogue) -> Source:
        model = self.model.with_items(catalogue)
        assert isinstance(model, CountingModel)
        return Counting(model)


@dataclass(frozen=True)
class Trained(Source):
    """The export of a retrieval job that `jobs.train_source` has run, whose ids are item indices."""

    model: ExportedModel

    def propose(
        self, users: Histories, k: int, excluded: Ragged[Int64s] | None, allowed: Mask | None
    ) -> Found:
        histories = pa.LargeListArray.from_arrays(users.items.offsets, users.items.values)
        seen = np.empty(0, np.int64) if excluded is None else keys_of(excluded)
        asked = np.flatnonzero(users.items.lengths)

        def search(some: Int64s, depth: int) -> Found:
            rows = asked[some]
            given = {"user": pa.array(users.users[rows]), HISTORY: histories.take(rows)}
            found = self.model.recommend(given, depth)
            at = np.asarray(found["row"]), np.asarray(found["rank"]) - 1
            items, scores = empty_lists((len(rows), depth))
            items[at], scores[at] = np.asarray(found["item"].cast(pa.int64())), np.asarray(found["score"])
            # A seen item is marked by an index past the end, since -1 would say that the list has run out.
            is_seen = is_among(pair_keys(rows[:, None], items).ravel(), seen).reshape(items.shape)
            return np.where(is_seen, _SEEN, items), scores

        def keep(items: Int64s) -> Mask:
            is_item = (items >= 0) & (items != _SEEN)
            return np.asarray(is_item if allowed is None else is_item & allowed[np.where(is_item, items, 0)])

        items, scores = empty_lists((len(users), k))
        size = len(self.model.item_ids)
        enough = size if allowed is None else int(np.count_nonzero(allowed))
        items[asked], scores[asked] = deepened(search, keep, len(asked), k, 2 * k, size, enough)
        return items, scores


def is_counting(config: Any) -> bool:
    return issubclass(config.component, CountingModel)


def keys_of(lists: Ragged[Int64s]) -> Int64s:
    """The `pair_keys` of each row and its items, in order."""
    return np.sort(pair_keys(spread(lists.lengths)[0], lists.values))


def empty_lists(shape: tuple[int, int]) -> Found:
    return np.full(shape, -1, np.int64), np.full(shape, -np.inf, np.float32)


def as_lists(rows: Int64s, items: Int64s, scores: Any, tie_ranks: Int64s, shape: tuple[int, int]) -> Found:
    """Each row's best items, from scored pairs that are in order of row."""
    offsets = np.searchsorted(rows, np.arange(shape[0] + 1))
    best = largest(
        sparse.csr_array((scores, items, offsets), (shape[0], len(tie_ranks))), shape[1], tie_ranks
    )
    rows, places = spread(np.diff(best.indptr))
    order = np.lexsort((tie_ranks[best.indices], -best.data, rows))
    lists, values = empty_lists(shape)
    lists[rows, places], values[rows, places] = best.indices[order], best.data[order]
    return lists, values


def _within(lists: Ragged[Int64s], size: int) -> Ragged[Int64s]:
    return lists.keep(lists.values < size)


def _counted(dataset: Dataset, events: Events) -> counted.Events:
    times = events.time / DAY if dataset.settings.clock.dated else events.time
    users, items = events.user.astype(np.int64), events.item.astype(np.int64)
    return counted.Events.of_log(len(dataset.items), users, items, times, events.weight.astype(np.float64))


def _fit_popular(
    config: Any, dataset: Dataset, events: Events, measure: Measure | None
) -> tuple[Popular, dict[str, Any]]:
    """Count each user once for an item, by their newest event, so that no one user makes it popular."""
    events = events[events.positive][::-1]
    pairs = _counted(dataset, events[np.unique(pair_keys(events.user, events.item), return_index=True)[1]])
    period = dataset.settings.profile.period / (DAY if dataset.settings.clock.dated else 1)
    models = []
    for half_life in [config.half_life] if config.half_life else np.multiply(_HALF_LIVES, period).tolist():
        models.append(Popular(config.model_copy(update={"half_life": half_life}), dataset.catalogue))
        models[-1].fit_events(pairs)
    best = max(models, key=lambda model: measure(model.top_k) if measure else 0.0)
    return best, {"half_life": best.config.half_life}


def _content_fields(dataset: Dataset) -> dict[str, Any]:
    """The options by which `item_knn` reads the items' text and attributes."""
    settings = dataset.settings
    texts = [column for name in settings.attribute_fields if is_text(column := dataset.items[name])]
    uses = {mark: sum(pc.sum(pc.match_substring(x, mark)).as_py() or 0 for x in texts) for mark in ";|"}
    return {
        "text_fields": settings.text_fields,
        "attribute_fields": settings.attribute_fields,
        "attribute_delimiter": max(uses, key=uses.__getitem__),
    }

"""Which models a recommender is made of, and how their saved folders become a stage and a ranker."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

import rec
from rec.task import validate
from rec_models.counts.item_knn import ItemKNN
from rec_models.counts.ranking import Popularity
from rec_recommender.config import Recommender, Repeat
from rec_recommender.dataset import Dataset, Mask
from rec_recommender.histories import shows_interest
from rec_recommender.rankers import NETWORK, TREES, WEIGHTS, Fusion, Network, Ranker, Trees
from rec_recommender.sources import Counting, OwnItems, Source, Trained, is_counting
from rec_recommender.stage import NEW, POPULAR, Stage
from rec_tools.logs import CounterState, Events

NEIGHBOURS = "item_knn"

_REPEAT_HALF_LIFE = 3
"""In periods."""


@dataclass(frozen=True)
class Parts:
    job: Any
    dataset: Dataset

    @cached_property
    def sources(self) -> list[Any]:
        """The job's sources. `repeat` is left out where all that it could propose is excluded."""
        settings, listed = self.dataset.settings, self.job.model.sources
        if settings.exclude_seen and not settings.profile.has_leads:
            listed = [source for source in listed if source.component is not Repeat]
        if not listed:
            remedy = "Add another source, or set model.exclude_seen to false."
            raise rec.RecError(
                "repeat proposes only items that are excluded as seen", where="model.sources", remedy=remedy
            )
        return list(listed)

    @property
    def has_content(self) -> bool:
        settings = self.dataset.settings
        own = any(each.component is ItemKNN and each.item_columns for each in self.sources)
        return bool(own or settings.text_fields or settings.attribute_fields)

    def fitted(self, stage: str) -> dict[str, Any]:
        """The models that a stage saves, by name. Whatever the sources, `popular` fills lists, and `item_knn`
        finds new items and an export's similar ones."""
        helpers = [POPULAR, *([NEIGHBOURS] if self.has_content or stage == "final" else [])]
        configs = [
            *validate(Recommender.Config, {"sources": helpers}, self.job.registry).sources,
            *self.sources,
        ]
        return {config.type: config for config in configs if config.component is not Repeat}

    def existing(self, events: Events) -> Mask:
        """The items that are known from these events or from the table."""
        return self.dataset.listed | (np.bincount(events.item, minlength=len(self.dataset.items)) > 0)

    def models(self, stage: str, folder_of: Callable[[str], Path]) -> dict[str, Source]:
        """Open what `fitted` lists."""
        return {
            name: Counting.load(config, self.dataset, folder_of(name))
            if is_counting(config)
            else Trained(self._opened(folder_of(name)))
            for name, config in self.fitted(stage).items()
        }

    def stage(
        self, counters: CounterState, models: dict[str, Source], existing: Mask | None, new: Mask
    ) -> Stage:
        """`new` marks the items that have no events to go by."""
        popular = models[POPULAR]
        assert isinstance(popular, Counting)
        popularity, period = popular.model.popularity, self.dataset.settings.profile.period
        if len(new) > len(popularity.order):
            popularity = Popularity(np.append(popularity.order, np.arange(len(popularity.order), len(new))))
        sources: dict[str, Source] = {
            config.type: OwnItems(
                counters.at, config.half_life or _REPEAT_HALF_LIFE * period, popularity.ranks
            )
            if config.component is Repeat
            else models[config.type]
            for config in self.sources
        }
        sources |= {NEW: models[NEIGHBOURS]} if self.has_content else {}
        new = new if existing is None else new & existing
        existing = None if existing is None or existing.all() else existing
        return Stage(self.dataset, counters, sources, popularity, new if new.any() else None, existing)

    def without_interest(self, events: Events) -> Mask:
        """The items that the sources have no event of."""
        counted = events.item[shows_interest(events, self.dataset.settings.profile)]
        return np.asarray(np.bincount(counted, minlength=len(self.dataset.items)) == 0)

    def ranker(self, folder: Path) -> Ranker:
        if (folder / WEIGHTS).exists():
            return Fusion(np.load(folder / WEIGHTS))
        return Trees(folder / TREES) if (folder / TREES).exists() else Network(self._opened(folder / NETWORK))

    def _opened(self, export: Path) -> rec.ExportedModel:
        # A part has plugins only if the whole has, and then those have been trusted.
        return rec.load_model(export, trust_plugins=bool(self.job.plugins))

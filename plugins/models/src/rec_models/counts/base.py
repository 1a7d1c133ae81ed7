"""What the counting models share."""

import copy
from abc import abstractmethod

from rec_models.counts.events import Events
from rec_models.counts.ranking import Popularity
from rec_models.counts.rows import read_events
from rec_models.retrieval.filters import Mask
from rec_models.retrieval.history import HistoryModel, Measure, TopK, TrainingData


class CountingModel(HistoryModel):
    """A model that is fitted on `Events`, which may come from training rows or straight from a log."""

    popularity: Popularity

    def fit(self, data: TrainingData) -> None:
        self.fit_events(read_events(data, self.catalogue), data.measure)

    def among(self, allowed: Mask | None) -> TopK:
        """A subclass whose `top_k` does not take its lists from `popularity` must replace this."""
        if allowed is None:
            return self.top_k
        narrowed = copy.copy(self)
        narrowed.popularity = self.popularity.among(allowed)
        return narrowed.top_k

    @abstractmethod
    def fit_events(self, events: Events, measure: Measure | None = None) -> None:
        """`measure` judges lists on validation rows, for a model that has weights to choose."""

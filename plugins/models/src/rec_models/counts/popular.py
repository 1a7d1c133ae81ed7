"""The most popular items, as a baseline and as a fallback for unknown users."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator
from scipy import sparse

from rec import Ragged
from rec_models.counts.base import CountingModel
from rec_models.counts.events import Events, Indices
from rec_models.counts.ranking import Lists, Popularity
from rec_models.counts.rows import read_events
from rec_models.retrieval.history import Measure, TrainingData


class Popular(CountingModel):
    """Gives every user the items that have the most events."""

    class Config(CountingModel.Config):
        """How old events fade."""

        reads_history: ClassVar[bool] = False

        half_life: float | None = Field(None, gt=0, allow_inf_nan=False)
        """The age at which an event counts half. It is in days if `time_field` holds dates, and in the
        column's own unit if it holds numbers. Without a `time_field`, it is in rows from the end of
        `data.train`."""
        time_field: str | None = None
        """The column of `data.train` that says when each row happened."""

        @property
        def row_columns(self) -> list[str]:
            return [self.time_field] if self.time_field else []

        @model_validator(mode="after")
        def _check_time(self) -> Self:
            if self.time_field and not self.half_life:
                raise ValueError("time_field has no effect without a half_life")
            return self

    config: Config

    @classmethod
    def search_space(cls, config: Config) -> dict[str, Any]:
        if config.half_life:
            return {"half_life": {"low": config.half_life / 10, "high": config.half_life * 10, "log": True}}
        return {"half_life": [10**power for power in range(8)]}  # Its unit may be days, seconds or rows.

    def fit(self, data: TrainingData) -> None:
        self.fit_events(read_events(data, self.catalogue, self.config.time_field))

    def fit_events(self, events: Events, measure: Measure | None = None) -> None:
        if self.config.half_life is None:
            counts = events.counts()
        else:
            timed = ~np.isnan(events.times)
            ages = np.nanmax(events.times) - events.times[timed]
            weights = events.weights[timed] * 0.5 ** (ages / self.config.half_life)
            counts = np.bincount(events.items[timed], weights, events.item_count).astype(np.float64)
        self.popularity, self.counts = Popularity.of(self.catalogue, counts), counts.astype(np.float32)

    def top_k(self, histories: Ragged[Indices], k: int, excluded: Ragged[Indices] | None) -> Lists:
        items, _ = self.popularity.best(sparse.csr_array((len(histories), len(self.counts))), k, excluded)
        return items, np.where(items < 0, np.float32(-np.inf), self.counts[items])

    def state(self) -> dict[str, NDArray[Any]]:
        return {"order": self.popularity.order, "counts": self.counts}

    def load(self, state: Mapping[str, NDArray[Any]]) -> None:
        self.popularity, self.counts = Popularity(state["order"]), state["counts"]

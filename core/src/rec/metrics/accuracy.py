"""The share of rows whose class is predicted."""

from typing import Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pydantic import Field, PositiveInt, model_validator

from rec.errors import RecError
from rec.metrics.base import (
    MetricConfig,
    MetricValue,
    PredictionKind,
    Weights,
    weights_or_ones,
)
from rec.metrics.summed import SummedMetric, Sums


class Accuracy(SummedMetric):
    """The share of rows on the right side of a threshold, or whose class is among the likeliest."""

    class Config(MetricConfig):
        threshold: float | None = Field(None, ge=0, le=1)
        """For binary predictions: a score above this predicts 1. Unset, 0.5."""
        top_k: PositiveInt | None = None
        """For classes: how many of the likeliest count as predicted. Unset, 1."""

        @model_validator(mode="after")
        def _for_one_kind(self) -> Self:
            if self.threshold is not None and self.top_k is not None:
                raise RecError(
                    "threshold is for binary predictions, and top_k for classes", remedy="Remove one."
                )
            return self

    config: Config
    higher_is_better = True
    kinds: tuple[PredictionKind, ...] = ("probability", "classes")

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        if config.threshold is not None:
            self.kinds = ("probability",)
        elif config.top_k is not None:
            self.kinds = ("classes",)

    def measure(
        self,
        predictions: NDArray[Any],
        labels: NDArray[Any],
        columns: pa.RecordBatch,
        weights: Weights = None,
    ) -> Sums:
        binary = predictions.ndim == 1
        valid = np.isin(labels, np.arange(2 if binary else predictions.shape[1]))
        predictions, classes = predictions[valid], labels[valid].astype(np.intp)
        if binary:
            threshold = 0.5 if self.config.threshold is None else self.config.threshold
            right = (predictions > threshold) == classes
        else:
            right = _classes_ahead(predictions, classes) < (self.config.top_k or 1)
        counts = weights_or_ones(weights, len(labels))[valid]
        return float(counts[right].sum()), float(counts.sum()), len(labels) - len(right)

    def finish(self, state: Sums) -> MetricValue:
        right, rows, bad_labels = state
        if bad_labels:
            return MetricValue.undefined(f"{bad_labels:,.0f} labels are outside the model's classes")
        return MetricValue(right / rows)


def _classes_ahead(chances: NDArray[Any], classes: NDArray[np.intp]) -> NDArray[Any]:
    """How many classes beat each row's own. The higher class wins a tie, as in scikit-learn's top k."""
    own = np.take_along_axis(chances, classes[:, None], axis=1)
    higher = np.arange(chances.shape[1]) > classes[:, None]
    return np.asarray(np.where(higher, chances >= own, chances > own).sum(axis=1))

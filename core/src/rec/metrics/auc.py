"""The area under the ROC curve, exactly."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rec.metrics.base import BaseMetric, MetricValue


@dataclass(frozen=True)
class ScoresByClass:
    positive: NDArray[Any]
    negative: NDArray[Any]
    soft_labels: int
    """Rows of neither class."""


class AUC(BaseMetric[ScoresByClass]):
    """The chance that a positive row scores above a negative one. A tie counts half."""

    higher_is_better = True
    kinds = ("probability",)

    def measure(
        self, predictions: NDArray[Any], labels: NDArray[Any], columns: pa.RecordBatch
    ) -> ScoresByClass:
        positive, negative = predictions[labels == 1], predictions[labels == 0]
        return ScoresByClass(positive, negative, len(labels) - len(positive) - len(negative))

    def merge(self, states: Sequence[ScoresByClass]) -> ScoresByClass:
        return ScoresByClass(
            np.concatenate([state.positive for state in states]),
            np.concatenate([state.negative for state in states]),
            sum(state.soft_labels for state in states),
        )

    def finish(self, state: ScoresByClass) -> MetricValue:
        if state.soft_labels:
            return MetricValue.undefined(f"{state.soft_labels:,} labels are neither 0 nor 1")
        if not len(state.positive) or not len(state.negative):
            return MetricValue.undefined(f"every label is {1 if len(state.positive) else 0}")
        return MetricValue(area_under_roc(state.positive, state.negative))


def area_under_roc(positive: NDArray[Any], negative: NDArray[Any]) -> float:
    """The AUC of the scores of two classes, neither of them empty."""
    # Sorted queries walk through `negative` in order, which spares the cache.
    positive, negative = np.sort(positive), np.sort(negative)
    below = int(np.searchsorted(negative, positive, side="left").sum())
    below_or_tied = int(np.searchsorted(negative, positive, side="right").sum())
    return (below + below_or_tied) / (2 * len(positive) * len(negative))

"""The area under the ROC curve, exactly."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rec.metrics.base import BaseMetric, MetricValue, Weights, joined_weights, weights_of


@dataclass(frozen=True)
class Scores:
    """The scores of the rows of one class."""

    values: NDArray[Any]
    weights: Weights

    @classmethod
    def of(cls, scores: NDArray[Any], weights: Weights, rows: NDArray[np.bool_]) -> "Scores":
        return cls(scores[rows], weights_of(weights, rows))

    @classmethod
    def concat(cls, parts: Sequence["Scores"]) -> "Scores":
        weights = joined_weights([part.weights for part in parts])
        return cls(np.concatenate([part.values for part in parts]), weights)

    def __len__(self) -> int:
        return len(self.values)

    @property
    def total_weight(self) -> float:
        return len(self) if self.weights is None else float(self.weights.sum(dtype=np.float64))

    def ascending(self) -> "Scores":
        if self.weights is None:
            return Scores(np.sort(self.values), None)
        order = np.argsort(self.values)
        return Scores(self.values[order], self.weights[order])

    def weight_before(self, scores: NDArray[Any], side: Literal["left", "right"] = "left") -> NDArray[Any]:
        """Of ascending rows, the weight of those below each score. With `right`, ties count too."""
        rows = np.searchsorted(self.values, scores, side=side)
        return rows if self.weights is None else np.append(0, self.weights.cumsum(dtype=np.float64))[rows]

    def weighted_sum(self, per_row: NDArray[Any]) -> float:
        return float((per_row if self.weights is None else per_row * self.weights).sum())


@dataclass(frozen=True)
class ScoresByClass:
    positive: Scores
    negative: Scores
    soft_labels: int
    """Rows of neither class."""


class AUC(BaseMetric[ScoresByClass]):
    """The chance that a positive row scores above a negative one. A tie counts half."""

    higher_is_better = True
    kinds = ("probability",)

    def measure(
        self,
        predictions: NDArray[Any],
        labels: NDArray[Any],
        columns: pa.RecordBatch,
        weights: Weights = None,
    ) -> ScoresByClass:
        positive, negative = (Scores.of(predictions, weights, labels == label) for label in (1, 0))
        return ScoresByClass(positive, negative, len(labels) - len(positive) - len(negative))

    def merge(self, states: Sequence[ScoresByClass]) -> ScoresByClass:
        return ScoresByClass(
            Scores.concat([state.positive for state in states]),
            Scores.concat([state.negative for state in states]),
            sum(state.soft_labels for state in states),
        )

    def finish(self, state: ScoresByClass) -> MetricValue:
        if state.soft_labels:
            return MetricValue.undefined(f"{state.soft_labels:,} labels are neither 0 nor 1")
        if not len(state.positive) or not len(state.negative):
            return MetricValue.undefined(f"every label is {1 if len(state.positive) else 0}")
        return MetricValue(area_under_roc(state.positive, state.negative))


def area_under_roc(positive: Scores, negative: Scores) -> float:
    """The AUC of the scores of two classes, neither of them empty."""
    # Sorted queries walk through `negative` in order, which spares the cache.
    positive, negative = positive.ascending(), negative.ascending()
    below = positive.weighted_sum(negative.weight_before(positive.values, "left"))
    below_or_tied = positive.weighted_sum(negative.weight_before(positive.values, "right"))
    return (below + below_or_tied) / (2 * positive.total_weight * negative.total_weight)

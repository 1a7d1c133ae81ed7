"""The mean negative log-likelihood of the labels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rec.metrics.base import BaseMetric, MetricValue


@dataclass(frozen=True)
class LossSum:
    total: float
    rows: int
    bad_labels: int


class LogLoss(BaseMetric[LossSum]):
    """Cross-entropy in nats, of binary or multi-class predictions."""

    higher_is_better = False
    kinds = ("probability", "classes")

    def measure(self, predictions: NDArray[Any], labels: NDArray[Any], columns: pa.RecordBatch) -> LossSum:
        # A probability that rounded to 0 or 1 would make the loss infinite.
        margin = float(np.finfo(predictions.dtype).eps)
        chances = np.clip(predictions.astype(np.float64), margin, 1 - margin)
        if chances.ndim == 1:
            valid = (labels >= 0) & (labels <= 1)
            chances, targets = chances[valid], labels[valid].astype(np.float64)
            likelihoods = targets * np.log(chances) + (1 - targets) * np.log1p(-chances)
        else:
            valid = np.isin(labels, np.arange(chances.shape[1]))
            likelihoods = np.log(chances[valid, labels[valid].astype(np.intp)])
        return LossSum(-float(likelihoods.sum()), len(likelihoods), len(labels) - len(likelihoods))

    def merge(self, states: Sequence[LossSum]) -> LossSum:
        return LossSum(
            math.fsum(state.total for state in states),
            sum(state.rows for state in states),
            sum(state.bad_labels for state in states),
        )

    def finish(self, state: LossSum) -> MetricValue:
        if state.bad_labels:
            return MetricValue.undefined(f"{state.bad_labels:,} labels are outside the model's classes")
        return MetricValue(state.total / state.rows)

"""The mean negative log-likelihood of the labels, plain and normalized."""

import math
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rec.metrics.base import MetricValue, PredictionKind, Weights, weights_or_ones
from rec.metrics.summed import SummedMetric, Sums


class LogLoss(SummedMetric):
    """Cross-entropy in nats, of binary or multi-class predictions."""

    higher_is_better = False
    kinds: tuple[PredictionKind, ...] = ("probability", "classes")

    def measure(
        self,
        predictions: NDArray[Any],
        labels: NDArray[Any],
        columns: pa.RecordBatch,
        weights: Weights = None,
    ) -> Sums:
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
        counts = weights_or_ones(weights, len(labels))[valid]
        return -float((counts * likelihoods).sum()), float(counts.sum()), len(labels) - len(likelihoods)

    def finish(self, state: Sums) -> MetricValue:
        total, rows, bad_labels = state
        if bad_labels:
            return MetricValue.undefined(f"{bad_labels:,.0f} labels are outside the model's classes")
        return MetricValue(total / rows)


class NormalizedEntropy(LogLoss):
    """Log loss over that of always predicting the mean label (He et al., 2014). Below 1 beats that guess."""

    kinds = ("probability",)

    def measure(
        self,
        predictions: NDArray[Any],
        labels: NDArray[Any],
        columns: pa.RecordBatch,
        weights: Weights = None,
    ) -> Sums:
        counts = weights_or_ones(weights, len(labels))
        loss = super().measure(predictions, labels, columns, weights)
        return float((counts * labels).sum()), float(counts.sum()), *loss

    def finish(self, state: Sums) -> MetricValue:
        rate, loss = state[0] / state[1], super().finish(state[2:])
        if math.isnan(loss.value):
            return loss
        if rate in (0, 1):
            return MetricValue.undefined(f"every label is {rate:.0f}")
        return MetricValue(loss.value / -(rate * math.log(rate) + (1 - rate) * math.log1p(-rate)))

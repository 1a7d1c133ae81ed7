"""Metrics that keep a few sums, and nothing for each row."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pydantic import Field, PositiveInt, model_validator

import rec
from rec_models.metrics.weights import Weights, weights_or_ones

Sums = tuple[float, ...]


class SummedMetric(rec.BaseMetric[Sums]):
    """A metric whose state is a tuple of sums over the rows."""

    def merge(self, states: Sequence[Sums]) -> Sums:
        return tuple(math.fsum(terms) for terms in zip(*states, strict=True))

    def finish_subsets(self, states: Sequence[Sums], subsets: NDArray[np.bool_]) -> NDArray[np.float64]:
        totals = zip((subsets @ np.array(states, float)).tolist(), subsets.sum(axis=1), strict=True)
        return np.array(
            [self.finish(tuple(sums)).value if has_rows else math.nan for sums, has_rows in totals]
        )


class Accuracy(SummedMetric):
    """The share of rows that are classified correctly, by a `threshold` or by the `top_k` classes."""

    class Config(rec.MetricConfig):
        threshold: float | None = Field(None, ge=0, le=1)
        """For binary predictions: a score above this predicts 1. By default, 0.5."""
        top_k: PositiveInt | None = None
        """For multi-class predictions: a row is correct if its class is among this many likeliest. By
        default, 1."""

        @model_validator(mode="after")
        def _for_one_kind(self) -> Self:
            if self.threshold is not None and self.top_k is not None:
                raise rec.RecError(
                    "threshold is for binary predictions, and top_k for classes", remedy="Remove one."
                )
            return self

    config: Config
    higher_is_better = True
    kinds: tuple[rec.PredictionKind, ...] = ("probability", "classes")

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

    def finish(self, state: Sums) -> rec.MetricValue:
        right, rows, bad_labels = state
        if bad_labels:
            return rec.MetricValue.undefined(f"{bad_labels:,.0f} labels are outside the model's classes")
        return rec.MetricValue(right / rows)


def _classes_ahead(chances: NDArray[Any], classes: NDArray[np.intp]) -> NDArray[Any]:
    """How many classes beat each row's own. The higher class wins a tie, as in scikit-learn's top k."""
    own = np.take_along_axis(chances, classes[:, None], axis=1)
    higher = np.arange(chances.shape[1]) > classes[:, None]
    return np.asarray(np.where(higher, chances >= own, chances > own).sum(axis=1))


class CalibrationRatio(SummedMetric):
    """The sum of the predictions divided by the sum of the labels. Above 1, the model predicts too high."""

    higher_is_better = None
    kinds = ("probability", "value")

    def measure(
        self,
        predictions: NDArray[Any],
        labels: NDArray[Any],
        columns: pa.RecordBatch,
        weights: Weights = None,
    ) -> Sums:
        counts = weights_or_ones(weights, len(labels))
        return float((counts * predictions).sum()), float((counts * labels).sum())

    def finish(self, state: Sums) -> rec.MetricValue:
        predicted, observed = state
        return (
            rec.MetricValue(predicted / observed)
            if observed
            else rec.MetricValue.undefined("the labels sum to 0")
        )


class LogLoss(SummedMetric):
    """Cross-entropy in nats, of binary or multi-class predictions."""

    higher_is_better = False
    kinds: tuple[rec.PredictionKind, ...] = ("probability", "classes")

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

    def finish(self, state: Sums) -> rec.MetricValue:
        total, rows, bad_labels = state
        if bad_labels:
            return rec.MetricValue.undefined(f"{bad_labels:,.0f} labels are outside the model's classes")
        return rec.MetricValue(total / rows)


class NormalizedEntropy(LogLoss):
    """The log loss divided by that of always predicting the mean label (He et al., 2014).

    Below 1, the model is better than that constant prediction.
    """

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

    def finish(self, state: Sums) -> rec.MetricValue:
        rate, loss = state[0] / state[1], super().finish(state[2:])
        if math.isnan(loss.value):
            return loss
        if rate in (0, 1):
            return rec.MetricValue.undefined(f"every label is {rate:.0f}")
        return rec.MetricValue(loss.value / -(rate * math.log(rate) + (1 - rate) * math.log1p(-rate)))


class _MeanError(SummedMetric):
    higher_is_better = False
    kinds = ("probability", "value")
    power: ClassVar[int]

    def measure(
        self,
        predictions: NDArray[Any],
        labels: NDArray[Any],
        columns: pa.RecordBatch,
        weights: Weights = None,
    ) -> Sums:
        distances = np.abs(predictions.astype(np.float64) - labels)
        counts = weights_or_ones(weights, len(labels))
        return float(np.sum(counts * distances**self.power)), float(counts.sum())

    def finish(self, state: Sums) -> rec.MetricValue:
        total, rows = state
        return rec.MetricValue(total / rows)


class MAE(_MeanError):
    """The mean absolute error."""

    power = 1


class MSE(_MeanError):
    """The mean squared error. For probabilities, this is the Brier score."""

    power = 2

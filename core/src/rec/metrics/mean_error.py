"""How far predictions lie from their labels."""

from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rec.metrics.base import MetricValue, Weights, weights_or_ones
from rec.metrics.summed import SummedMetric, Sums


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

    def finish(self, state: Sums) -> MetricValue:
        total, rows = state
        return MetricValue(total / rows)


class MAE(_MeanError):
    """The mean absolute error."""

    power = 1


class MSE(_MeanError):
    """The mean squared error. Of probabilities, it is the Brier score."""

    power = 2

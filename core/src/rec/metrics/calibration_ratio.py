"""Whether predictions are right on average."""

from typing import Any

import pyarrow as pa
from numpy.typing import NDArray

from rec.metrics.base import MetricValue, Weights, weights_or_ones
from rec.metrics.summed import SummedMetric, Sums


class CalibrationRatio(SummedMetric):
    """The sum of the predictions over that of the labels. Above 1, the model predicts too much."""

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

    def finish(self, state: Sums) -> MetricValue:
        predicted, observed = state
        return MetricValue(predicted / observed) if observed else MetricValue.undefined("the labels sum to 0")

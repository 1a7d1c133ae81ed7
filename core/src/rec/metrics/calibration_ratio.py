"""Whether predictions are right on average."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rec.metrics.base import MetricValue
from rec.metrics.summed import SummedMetric, Sums


class CalibrationRatio(SummedMetric):
    """The sum of the predictions over that of the labels. Above 1, the model predicts too much."""

    higher_is_better = None
    kinds = ("probability", "value")

    def measure(self, predictions: NDArray[Any], labels: NDArray[Any], columns: pa.RecordBatch) -> Sums:
        return float(predictions.sum(dtype=np.float64)), float(labels.sum(dtype=np.float64))

    def finish(self, state: Sums) -> MetricValue:
        predicted, observed = state
        return MetricValue(predicted / observed) if observed else MetricValue.undefined("the labels sum to 0")

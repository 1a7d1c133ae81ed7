"""The AUC of each class against the rest, averaged."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rec.metrics.auc import area_under_roc
from rec.metrics.base import BaseMetric, MetricConfig, MetricValue


@dataclass(frozen=True)
class ClassScores:
    chances: NDArray[Any]
    labels: NDArray[Any]


class MulticlassAUC(BaseMetric[ClassScores]):
    """The mean AUC of each class against all others. Classes with no row are skipped."""

    class Config(MetricConfig):
        average: Literal["macro", "weighted"] = "macro"
        """Whether classes count equally in the mean, or by their number of rows."""

    config: Config
    higher_is_better = True
    kinds = ("classes",)

    def measure(
        self, predictions: NDArray[Any], labels: NDArray[Any], columns: pa.RecordBatch
    ) -> ClassScores:
        return ClassScores(predictions, labels)

    def merge(self, states: Sequence[ClassScores]) -> ClassScores:
        return ClassScores(
            np.concatenate([state.chances for state in states]),
            np.concatenate([state.labels for state in states]),
        )

    def finish(self, state: ClassScores) -> MetricValue:
        classes = state.chances.shape[1]
        if bad_labels := np.count_nonzero(~np.isin(state.labels, np.arange(classes))):
            return MetricValue.undefined(f"{bad_labels:,} labels are outside the model's classes")
        present, rows = np.unique(state.labels.astype(np.intp), return_counts=True)
        if len(present) == 1:
            return MetricValue.undefined(f"every label is {present[0]}")
        aucs = [
            area_under_roc(
                state.chances[state.labels == each, each], state.chances[state.labels != each, each]
            )
            for each in present
        ]
        absent = classes - len(present)
        return MetricValue(
            float(np.average(aucs, weights=rows if self.config.average == "weighted" else None)),
            f"skipped {absent:,} of {classes:,} classes that have no row" if absent else "",
        )

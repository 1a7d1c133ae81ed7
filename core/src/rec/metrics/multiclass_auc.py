"""The AUC of each class against the rest, averaged."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rec.metrics.auc import Scores, area_under_roc
from rec.metrics.base import (
    BaseMetric,
    MetricConfig,
    MetricValue,
    Weights,
    joined_weights,
)


@dataclass(frozen=True)
class ClassScores:
    chances: NDArray[Any]
    labels: NDArray[Any]
    weights: Weights


class MulticlassAUC(BaseMetric[ClassScores]):
    """The mean AUC of each class against all others. Classes with no row are skipped."""

    class Config(MetricConfig):
        average: Literal["macro", "weighted"] = "macro"
        """Whether classes count equally in the mean, or by the weight of their rows."""

    config: Config
    higher_is_better = True
    kinds = ("classes",)

    def measure(
        self,
        predictions: NDArray[Any],
        labels: NDArray[Any],
        columns: pa.RecordBatch,
        weights: Weights = None,
    ) -> ClassScores:
        return ClassScores(predictions, labels, weights)

    def merge(self, states: Sequence[ClassScores]) -> ClassScores:
        return ClassScores(
            np.concatenate([state.chances for state in states]),
            np.concatenate([state.labels for state in states]),
            joined_weights([state.weights for state in states]),
        )

    def finish(self, state: ClassScores) -> MetricValue:
        classes = state.chances.shape[1]
        if bad_labels := np.count_nonzero(~np.isin(state.labels, np.arange(classes))):
            return MetricValue.undefined(f"{bad_labels:,} labels are outside the model's classes")
        by_class = np.bincount(state.labels.astype(np.intp), state.weights)
        present = np.flatnonzero(by_class)
        if len(present) == 1:
            return MetricValue.undefined(f"every label is {present[0]}")
        aucs = [
            area_under_roc(
                Scores.of(state.chances[:, each], state.weights, state.labels == each),
                Scores.of(state.chances[:, each], state.weights, state.labels != each),
            )
            for each in present
        ]
        absent = classes - len(present)
        return MetricValue(
            float(np.average(aucs, weights=by_class[present] if self.config.average == "weighted" else None)),
            f"skipped {absent:,} of {classes:,} classes that have no row" if absent else "",
        )

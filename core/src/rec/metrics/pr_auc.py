"""The area under the precision-recall curve, exactly."""

import numpy as np

from rec.metrics.auc import AUC, ScoresByClass
from rec.metrics.base import MetricValue


class PRAUC(AUC):
    """Average precision: the mean, over positive rows, of the precision among rows that score as high."""

    def finish(self, state: ScoresByClass) -> MetricValue:
        if state.soft_labels:
            return MetricValue.undefined(f"{state.soft_labels:,} labels are neither 0 nor 1")
        if not len(state.positive):
            return MetricValue.undefined("every label is 0")
        positive, negative = np.sort(state.positive), np.sort(state.negative)
        hits = len(positive) - np.searchsorted(positive, positive)
        false_alarms = len(negative) - np.searchsorted(negative, positive)
        return MetricValue(float(np.mean(hits / (hits + false_alarms))))

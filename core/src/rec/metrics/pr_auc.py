"""The area under the precision-recall curve, exactly."""

from rec.metrics.auc import AUC, ScoresByClass
from rec.metrics.base import MetricValue


class PRAUC(AUC):
    """Average precision: the mean, over positive rows, of the precision among rows that score as high."""

    def finish(self, state: ScoresByClass) -> MetricValue:
        if state.soft_labels:
            return MetricValue.undefined(f"{state.soft_labels:,} labels are neither 0 nor 1")
        if not len(state.positive):
            return MetricValue.undefined("every label is 0")
        positive, negative = state.positive.ascending(), state.negative.ascending()
        hits = positive.total_weight - positive.weight_before(positive.values)
        false_alarms = negative.total_weight - negative.weight_before(positive.values)
        return MetricValue(positive.weighted_sum(hits / (hits + false_alarms)) / positive.total_weight)

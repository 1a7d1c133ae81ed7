"""Exact areas under the ROC curve and the precision-recall curve."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

import rec
from rec_models.metrics.weights import Weights, joined_weights, weights_of, weights_or_ones


@dataclass(frozen=True)
class Scores:
    """The scores of the rows of one class."""

    values: NDArray[Any]
    weights: Weights

    @classmethod
    def of(cls, scores: NDArray[Any], weights: Weights, rows: NDArray[np.bool_]) -> "Scores":
        return cls(scores[rows], weights_of(weights, rows))

    @classmethod
    def concat(cls, parts: Sequence["Scores"]) -> "Scores":
        weights = joined_weights([part.weights for part in parts])
        return cls(np.concatenate([part.values for part in parts]), weights)

    def __len__(self) -> int:
        return len(self.values)

    @property
    def total_weight(self) -> float:
        return len(self) if self.weights is None else float(self.weights.sum(dtype=np.float64))

    def ascending(self) -> "Scores":
        if self.weights is None:
            return Scores(np.sort(self.values), None)
        order = np.argsort(self.values)
        return Scores(self.values[order], self.weights[order])

    def weight_before(self, scores: NDArray[Any], side: Literal["left", "right"] = "left") -> NDArray[Any]:
        """The weight of the rows below each score, and with `right` of ties too. Rows must be ascending."""
        rows = np.searchsorted(self.values, scores, side=side)
        return rows if self.weights is None else np.append(0, self.weights.cumsum(dtype=np.float64))[rows]

    def weighted_sum(self, per_row: NDArray[Any]) -> float:
        return float((per_row if self.weights is None else per_row * self.weights).sum())


@dataclass(frozen=True)
class ScoresByClass:
    positive: Scores
    negative: Scores
    soft_labels: int
    """How many labels are neither 0 nor 1."""


class _AreaUnderCurve(rec.BaseMetric[ScoresByClass]):
    higher_is_better = True
    kinds = ("probability",)

    def measure(
        self,
        predictions: NDArray[Any],
        labels: NDArray[Any],
        columns: pa.RecordBatch,
        weights: Weights = None,
    ) -> ScoresByClass:
        positive, negative = (Scores.of(predictions, weights, labels == label) for label in (1, 0))
        return ScoresByClass(positive, negative, len(labels) - len(positive) - len(negative))

    def merge(self, states: Sequence[ScoresByClass]) -> ScoresByClass:
        return ScoresByClass(
            Scores.concat([state.positive for state in states]),
            Scores.concat([state.negative for state in states]),
            sum(state.soft_labels for state in states),
        )


class AUC(_AreaUnderCurve):
    """The area under the ROC curve: the chance that a positive row scores above a negative one.

    A tie counts half.
    """

    def finish(self, state: ScoresByClass) -> rec.MetricValue:
        if state.soft_labels:
            return rec.MetricValue.undefined(f"{state.soft_labels:,} labels are neither 0 nor 1")
        if not len(state.positive) or not len(state.negative):
            return rec.MetricValue.undefined(f"every label is {1 if len(state.positive) else 0}")
        return rec.MetricValue(area_under_roc(state.positive, state.negative))

    def finish_subsets(
        self, states: Sequence[ScoresByClass], subsets: NDArray[np.bool_]
    ) -> NDArray[np.float64]:
        """The rows are sorted once, to count the pairs that each state wins against each other."""
        positives, negatives = [state.positive for state in states], [state.negative for state in states]
        pairs = np.outer([x.total_weight for x in positives], [x.total_weight for x in negatives])
        if sum(map(len, positives)) <= sum(map(len, negatives)):
            wins = _wins_by_part(positives, negatives)
        else:
            wins = pairs - _wins_by_part(negatives, positives).T
        won, played = (((subsets @ counts.astype(float)) * subsets).sum(axis=1) for counts in (wins, pairs))
        is_defined = (played > 0) & (subsets @ np.array([state.soft_labels for state in states]) == 0)
        return np.asarray(won / np.where(is_defined, played, np.nan))


def _wins_by_part(own: Sequence[Scores], rivals: Sequence[Scores]) -> NDArray[np.float64]:
    """[own, rivals]: the weight of the pairs in which the own row scores higher. A tie counts half."""
    rows = Scores.concat(own)
    order = np.argsort(rows.values)
    scores, weights = rows.values[order], weights_or_ones(rows.weights, len(rows))[order]
    parts = np.repeat(np.arange(len(own)), [len(each) for each in own])[order]
    wins = np.zeros((len(own), len(rivals)))
    for index, rival in enumerate(each.ascending() for each in rivals):
        # A rival counts half from the first score that ties with it, and whole from the first above it.
        steps = np.append(
            scores.searchsorted(rival.values, "left"), scores.searchsorted(rival.values, "right")
        )
        halves = np.tile(weights_or_ones(rival.weights, len(rival)) / 2, 2)
        beaten = np.bincount(steps, halves, len(scores) + 1)[:-1].cumsum()
        wins[:, index] = np.bincount(parts, beaten * weights, len(own))
    return wins


def area_under_roc(positive: Scores, negative: Scores) -> float:
    """The AUC of the scores of two classes, neither of them empty."""
    # Sorted queries walk through `negative` in order, which is fast in the CPU's cache.
    positive, negative = positive.ascending(), negative.ascending()
    below = positive.weighted_sum(negative.weight_before(positive.values, "left"))
    below_or_tied = positive.weighted_sum(negative.weight_before(positive.values, "right"))
    return (below + below_or_tied) / (2 * positive.total_weight * negative.total_weight)


class PRAUC(_AreaUnderCurve):
    """Average precision, which summarizes the precision-recall curve.

    It is the mean, over positive rows, of the precision among the rows that score at least as high.
    """

    def finish(self, state: ScoresByClass) -> rec.MetricValue:
        if state.soft_labels:
            return rec.MetricValue.undefined(f"{state.soft_labels:,} labels are neither 0 nor 1")
        if not len(state.positive):
            return rec.MetricValue.undefined("every label is 0")
        positive, negative = state.positive.ascending(), state.negative.ascending()
        hits = positive.total_weight - positive.weight_before(positive.values)
        false_alarms = negative.total_weight - negative.weight_before(positive.values)
        return rec.MetricValue(positive.weighted_sum(hits / (hits + false_alarms)) / positive.total_weight)


@dataclass(frozen=True)
class ClassScores:
    chances: NDArray[Any]
    labels: NDArray[Any]
    weights: Weights


class MulticlassAUC(rec.BaseMetric[ClassScores]):
    """The mean AUC of each class against all others. Classes with no row are skipped."""

    class Config(rec.MetricConfig):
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

    def finish(self, state: ClassScores) -> rec.MetricValue:
        classes = state.chances.shape[1]
        if bad_labels := np.count_nonzero(~np.isin(state.labels, np.arange(classes))):
            return rec.MetricValue.undefined(f"{bad_labels:,} labels are outside the model's classes")
        by_class = np.bincount(state.labels.astype(np.intp), state.weights)
        present = np.flatnonzero(by_class)
        if len(present) == 1:
            return rec.MetricValue.undefined(f"every label is {present[0]}")
        aucs = [
            area_under_roc(
                Scores.of(state.chances[:, each], state.weights, state.labels == each),
                Scores.of(state.chances[:, each], state.weights, state.labels != each),
            )
            for each in present
        ]
        absent = classes - len(present)
        return rec.MetricValue(
            float(np.average(aucs, weights=by_class[present] if self.config.average == "weighted" else None)),
            f"skipped {absent:,} of {classes:,} classes that have no row" if absent else "",
        )

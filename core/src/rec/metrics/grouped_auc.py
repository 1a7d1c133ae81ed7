"""AUC within each group of rows, averaged over the groups."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rec.metrics.base import (
    BaseMetric,
    MetricConfig,
    MetricValue,
    Weights,
    joined_weights,
    weights_of,
)
from rec.metrics.groups import NO_GROUP, Groups


@dataclass(frozen=True)
class GroupedScores:
    groups: Groups
    scores: NDArray[Any]
    positive: NDArray[np.bool_]
    weights: Weights
    soft_labels: int
    """Rows of neither class."""


class GroupedAUC(BaseMetric[GroupedScores]):
    """The mean AUC within groups of rows, such as each user's. Groups of one class are skipped."""

    class Config(MetricConfig):
        grouping_key: str
        """The input column whose raw value names a row's group. It need not be a feature."""
        weighting: Literal["equal", "rows"] = "equal"
        """Whether groups count equally in the mean, or by the weight of their rows."""

    config: Config
    higher_is_better = True
    kinds = ("probability",)

    @property
    def columns(self) -> tuple[str, ...]:
        return (self.config.grouping_key,)

    def measure(
        self,
        predictions: NDArray[Any],
        labels: NDArray[Any],
        columns: pa.RecordBatch,
        weights: Weights = None,
    ) -> GroupedScores:
        positive = labels == 1
        soft_labels = int(np.count_nonzero(~positive & (labels != 0)))
        groups = Groups.of(columns, self.config.grouping_key)
        return GroupedScores(groups, predictions, positive, weights, soft_labels)

    def merge(self, states: Sequence[GroupedScores]) -> GroupedScores:
        return GroupedScores(
            Groups.concat([state.groups for state in states]),
            np.concatenate([state.scores for state in states]),
            np.concatenate([state.positive for state in states]),
            joined_weights([state.weights for state in states]),
            sum(state.soft_labels for state in states),
        )

    def finish(self, state: GroupedScores) -> MetricValue:
        if state.soft_labels:
            return MetricValue.undefined(f"{state.soft_labels:,} labels are neither 0 nor 1")
        keyed = state.groups.codes != NO_GROUP
        if not keyed.any():
            return MetricValue.undefined(f"no row has a value for {self.config.grouping_key!r}")
        wins, positives, negatives = _count_pairs(
            state.groups.codes[keyed],
            state.scores[keyed],
            state.positive[keyed],
            weights_of(state.weights, keyed),
        )
        mixed = (positives > 0) & (negatives > 0)
        if not mixed.any():
            return MetricValue.undefined(f"none of the {len(mixed):,} groups holds both classes")

        aucs = wins[mixed] / (positives * negatives)[mixed]
        weights = (positives + negatives)[mixed] if self.config.weighting == "rows" else np.ones(len(aucs))
        notes = []
        if skipped := len(mixed) - len(aucs):
            notes.append(f"skipped {skipped:,} of {len(mixed):,} groups that hold one class")
        if unkeyed := np.count_nonzero(~keyed):
            notes.append(f"left out {unkeyed:,} rows with no {self.config.grouping_key!r}")
        # The order of the groups follows that of the rows, and fsum does not depend on it.
        return MetricValue(math.fsum(aucs * weights) / float(weights.sum()), "; ".join(notes))


def _count_pairs(
    codes: NDArray[np.int32], scores: NDArray[Any], positive: NDArray[np.bool_], weights: Weights
) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """For each group, by weight: the pairs that the positive wins (a tie is half), positives, negatives."""
    order = np.lexsort((scores, codes))
    codes, scores, positive = codes[order], scores[order], positive[order]
    opens_group = np.append(True, codes[1:] != codes[:-1])
    ties = np.flatnonzero(opens_group | np.append(True, scores[1:] != scores[:-1]))
    counts = True if weights is None else weights[order]
    tie_positives = np.add.reduceat(positive * counts, ties, dtype=np.float64)
    tie_negatives = np.add.reduceat(~positive * counts, ties, dtype=np.float64)

    groups = np.flatnonzero(opens_group[ties])
    below = np.cumsum(tie_negatives) - tie_negatives
    below -= np.repeat(below[groups], np.diff(groups, append=len(ties)))
    wins = np.add.reduceat(tie_positives * (2 * below + tie_negatives), groups) / 2
    return wins, np.add.reduceat(tie_positives, groups), np.add.reduceat(tie_negatives, groups)

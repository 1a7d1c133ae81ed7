"""Metrics that are measured within each group of rows, and averaged over the groups."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pydantic import PositiveInt

import rec
from rec_models.metrics.weights import Weights, joined_weights, weights_of, weights_or_ones

_EXACT_RANKS = 1 << 20


@dataclass(frozen=True)
class GroupedScores:
    groups: rec.Groups
    scores: NDArray[Any]
    positive: NDArray[np.bool_]
    weights: Weights
    soft_labels: int
    """How many labels are neither 0 nor 1."""


@dataclass(frozen=True)
class GroupedGains:
    groups: rec.Groups
    scores: NDArray[Any]
    gains: NDArray[Any]
    weights: Weights


State = TypeVar("State", bound=GroupedScores | GroupedGains)


class MeanOverGroups(rec.BaseMetric[State]):
    higher_is_better = True

    @property
    def columns(self) -> tuple[str, ...]:
        return (self.config.grouping_key,)

    @abstractmethod
    def weighted_mean(self, state: State) -> tuple[rec.MetricValue, float]:
        """The mean over the groups, and the weight of those that count in it."""

    def finish(self, state: State) -> rec.MetricValue:
        return self.weighted_mean(state)[0]

    def finish_subsets(self, states: Sequence[State], subsets: NDArray[np.bool_]) -> NDArray[np.float64]:
        """Where no group is spread over several states, a subset's mean follows from the states' means."""
        keys = pa.concat_arrays([state.groups.keys for state in states])
        if len(keys.unique()) < len(keys) or math.isnan(self.finish(self.merge(states)).value):
            return super().finish_subsets(states, subsets)
        means = [self.weighted_mean(state) for state in states]
        totals = subsets @ np.array([mean.value * weight if weight else 0.0 for mean, weight in means])
        weights = subsets @ np.array([weight for _, weight in means], float)
        return np.asarray(totals / np.where(weights > 0, weights, math.nan))


class GroupedAUC(MeanOverGroups[GroupedScores]):
    """The mean AUC within groups of rows, such as each user's. Groups with only one class are skipped."""

    class Config(rec.MetricConfig):
        grouping_key: str
        """The input column that says which group a row belongs to, by its raw value. It need not be a
        feature."""
        weighting: Literal["equal", "rows"] = "equal"
        """Whether groups count equally in the mean, or by the weight of their rows."""

    config: Config
    kinds = ("probability",)

    def measure(
        self,
        predictions: NDArray[Any],
        labels: NDArray[Any],
        columns: pa.RecordBatch,
        weights: Weights = None,
    ) -> GroupedScores:
        positive = labels == 1
        soft_labels = int(np.count_nonzero(~positive & (labels != 0)))
        groups = rec.Groups.of(columns, self.config.grouping_key)
        return GroupedScores(groups, predictions, positive, weights, soft_labels)

    def merge(self, states: Sequence[GroupedScores]) -> GroupedScores:
        return GroupedScores(
            rec.Groups.concat([state.groups for state in states]),
            np.concatenate([state.scores for state in states]),
            np.concatenate([state.positive for state in states]),
            joined_weights([state.weights for state in states]),
            sum(state.soft_labels for state in states),
        )

    def weighted_mean(self, state: GroupedScores) -> tuple[rec.MetricValue, float]:
        if state.soft_labels:
            return rec.MetricValue.undefined(f"{state.soft_labels:,} labels are neither 0 nor 1"), 0
        keyed = state.groups.codes != rec.Groups.NONE
        if not keyed.any():
            return rec.MetricValue.undefined(f"no row has a value for {self.config.grouping_key!r}"), 0
        wins, positives, negatives = _count_pairs(
            state.groups.codes[keyed],
            state.scores[keyed],
            state.positive[keyed],
            weights_of(state.weights, keyed),
        )
        mixed = (positives > 0) & (negatives > 0)
        if not mixed.any():
            return rec.MetricValue.undefined(f"none of the {len(mixed):,} groups holds both classes"), 0

        aucs = wins[mixed] / (positives * negatives)[mixed]
        weights = (positives + negatives)[mixed] if self.config.weighting == "rows" else np.ones(len(aucs))
        notes = []
        if skipped := len(mixed) - len(aucs):
            notes.append(f"skipped {skipped:,} of {len(mixed):,} groups that hold one class")
        if unkeyed := np.count_nonzero(~keyed):
            notes.append(f"left out {unkeyed:,} rows with no {self.config.grouping_key!r}")
        # The order of the groups follows that of the rows, and fsum does not depend on it.
        weight = float(weights.sum())
        return rec.MetricValue(math.fsum(aucs * weights) / weight, "; ".join(notes)), weight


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


class MeanOverGains(MeanOverGroups[GroupedGains]):
    """A mean over groups whose labels are numbers. Its state holds every row."""

    def measure(
        self,
        predictions: NDArray[Any],
        labels: NDArray[Any],
        columns: pa.RecordBatch,
        weights: Weights = None,
    ) -> GroupedGains:
        return GroupedGains(rec.Groups.of(columns, self.config.grouping_key), predictions, labels, weights)

    def merge(self, states: Sequence[GroupedGains]) -> GroupedGains:
        return GroupedGains(
            rec.Groups.concat([state.groups for state in states]),
            np.concatenate([state.scores for state in states]),
            np.concatenate([state.gains for state in states]),
            joined_weights([state.weights for state in states]),
        )


class NDCG(MeanOverGains):
    """The mean NDCG within groups of rows. The label is a row's gain, and groups with no gain are skipped."""

    class Config(rec.MetricConfig):
        grouping_key: str
        """The input column that says which group a row belongs to, by its raw value. It need not be a
        feature."""
        k: PositiveInt | None = None
        """How many of each group's top rows count. By default, all."""

    config: Config
    kinds = ("probability", "value")

    def weighted_mean(self, state: GroupedGains) -> tuple[rec.MetricValue, float]:
        if negative := np.count_nonzero(state.gains < 0):
            return rec.MetricValue.undefined(f"{negative:,} labels are negative"), 0
        keyed = state.groups.codes != rec.Groups.NONE
        if not keyed.any():
            return rec.MetricValue.undefined(f"no row has a value for {self.config.grouping_key!r}"), 0
        codes, gains = state.groups.codes[keyed], state.gains[keyed].astype(np.float64)
        spans, group_weights = _spans(codes, gains, weights_or_ones(state.weights, len(keyed))[keyed])
        achieved = _discounted_gains(codes, state.scores[keyed], gains, spans, self.config.k)
        ideal = _discounted_gains(codes, gains, gains, spans, self.config.k)
        relevant = ideal > 0
        if not relevant.any():
            return rec.MetricValue.undefined(f"none of the {len(ideal):,} groups has a label above 0"), 0

        ratios, notes = achieved[relevant] / ideal[relevant], []
        if skipped := len(ideal) - len(ratios):
            notes.append(f"skipped {skipped:,} of {len(ideal):,} groups whose labels are all 0")
        if unkeyed := np.count_nonzero(~keyed):
            notes.append(f"left out {unkeyed:,} rows with no {self.config.grouping_key!r}")
        counts = group_weights[relevant]
        weight = math.fsum(counts)
        return rec.MetricValue(math.fsum(ratios * counts) / weight, "; ".join(notes)), weight


def _spans(
    codes: NDArray[np.int32], gains: NDArray[np.float64], weights: NDArray[np.float64]
) -> tuple[NDArray[Any], NDArray[Any]]:
    """How many ranks each row takes up, and each group's weight, which is the mean of its relevant rows'.

    A negative that stands for ten rows pushes those below it down by ten ranks. Scaling all weights by
    one factor changes nothing.
    """
    gain, weighted_gain = np.bincount(codes, gains), np.bincount(codes, gains * weights)
    group_weights = np.divide(weighted_gain, gain, out=np.ones(len(gain)), where=gain > 0)
    return weights / group_weights[codes], group_weights[np.bincount(codes) > 0]


def _discounted_gains(
    codes: NDArray[np.int32],
    scores: NDArray[Any],
    gains: NDArray[np.float64],
    spans: NDArray[Any],
    k: int | None,
) -> NDArray[Any]:
    """Each group's DCG. Tied rows share their mean gain, which averages over all their orders."""
    order = np.lexsort((-scores, codes))
    codes, scores, gains, spans = codes[order], scores[order], gains[order], spans[order]
    opens_group = np.append(True, codes[1:] != codes[:-1])
    ties = np.flatnonzero(opens_group | np.append(True, scores[1:] != scores[:-1]))
    groups, widths = np.flatnonzero(opens_group[ties]), np.add.reduceat(spans, ties)
    starts = np.cumsum(widths) - widths
    starts -= np.repeat(starts[groups], np.diff(groups, append=len(ties)))

    ranks, sums = _summed_discounts(min(k or math.inf, (starts + widths).max()))
    discounts = np.interp(starts + widths, ranks, sums) - np.interp(starts, ranks, sums)
    return np.add.reduceat(np.add.reduceat(gains * spans, ties) / widths * discounts, groups)


def _summed_discounts(depth: float) -> tuple[NDArray[Any], NDArray[Any]]:
    """Ranks from 0 to `depth`, and the sum of the discounts up to each. Very deep ranks go in strides."""
    ranks = np.arange(min(math.ceil(depth), _EXACT_RANKS) + 1.0)
    if depth > _EXACT_RANKS:
        ranks = np.append(ranks[:-1], np.geomspace(_EXACT_RANKS, depth, _EXACT_RANKS))
    middles = (ranks[:-1] + ranks[1:]) / 2
    return ranks, np.append(0, np.cumsum(np.diff(ranks) / np.log2(middles + 1.5)))

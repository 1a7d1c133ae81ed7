"""AUC for labels that are numbers, such as watch time: how often scores order two rows as their labels do."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

import rec
from rec.task import Kernel
from rec_models.metrics.grouped import GroupedGains, MeanOverGains
from rec_models.metrics.weights import Weights, joined_weights, weights_or_ones

Ints = Annotated[NDArray[np.int64], "int64", "read"]
IntsOut = Annotated[NDArray[np.int64], "int64", "write"]
Floats = Annotated[NDArray[np.float64], "float64", "read"]
FloatsOut = Annotated[NDArray[np.float64], "float64", "write"]
Rows = tuple[NDArray[Any], NDArray[Any], Weights]
"""Scores, labels and weights."""


class XAUC(rec.BaseMetric[Rows]):
    """The chance that, of two rows with different labels, the one with the higher label scores higher."""

    class Config(rec.MetricConfig):
        ties: Literal["fair", "wrong"] = "fair"
        """`fair` skips pairs with equal labels and counts equal scores half. `wrong` counts both as wrong."""

    config: Config
    higher_is_better = True
    kinds = ("value", "probability")

    def measure(
        self,
        predictions: NDArray[Any],
        labels: NDArray[Any],
        columns: pa.RecordBatch,
        weights: Weights = None,
    ) -> Rows:
        return predictions, labels, weights

    def merge(self, states: Sequence[Rows]) -> Rows:
        scores, labels, weights = zip(*states, strict=True)
        return np.concatenate(scores), np.concatenate(labels), joined_weights(weights)

    def finish(self, state: Rows) -> rec.MetricValue:
        scores, labels, weights = state
        codes, weights = np.zeros(len(scores), np.int32), weights_or_ones(weights, len(scores))
        (right,), (pairs,), _ = _count_pairs(codes, scores, labels, weights, self.config.ties)
        if pairs <= 0:
            return rec.MetricValue.undefined("no two rows have different labels")
        return rec.MetricValue(float(right / pairs))


class GroupedXAUC(MeanOverGains):
    """The mean XAUC within groups of rows, such as each user's. Groups with no pair to order are skipped."""

    class Config(XAUC.Config):
        grouping_key: str
        """The input column that says which group a row belongs to, by its raw value. It need not be a
        feature."""
        weighting: Literal["equal", "rows"] = "rows"
        """Whether groups count equally in the mean, or by the weight of their rows."""

    config: Config
    kinds = XAUC.kinds

    def weighted_mean(self, state: GroupedGains) -> tuple[rec.MetricValue, float]:
        keyed = state.groups.codes != rec.Groups.NONE
        if not keyed.any():
            return rec.MetricValue.undefined(f"no row has a value for {self.config.grouping_key!r}"), 0
        rows = state.groups.codes, state.scores, state.gains, weights_or_ones(state.weights, len(keyed))
        codes, scores, labels, weights = (each[keyed] for each in rows)
        right, pairs, sizes = _count_pairs(codes, scores, labels, weights, self.config.ties)
        if not (has_pairs := pairs > 0).any():
            return rec.MetricValue.undefined(f"none of the {len(pairs):,} groups has a pair to order"), 0

        shares, notes = right[has_pairs] / pairs[has_pairs], []
        counts = sizes[has_pairs] if self.config.weighting == "rows" else np.ones(len(shares))
        if skipped := len(pairs) - len(shares):
            notes.append(f"skipped {skipped:,} of {len(pairs):,} groups that have no pair to order")
        if unkeyed := np.count_nonzero(~keyed):
            notes.append(f"left out {unkeyed:,} rows with no {self.config.grouping_key!r}")
        weight = math.fsum(counts)
        return rec.MetricValue(math.fsum(shares * counts) / weight, "; ".join(notes)), weight


def _count_pairs(
    codes: NDArray[np.int32], scores: NDArray[Any], labels: NDArray[Any], weights: NDArray[Any], ties: str
) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """For each group, by weight: the pairs that are in the right order, all that count, and the rows."""
    labels = labels.astype(np.float64)
    # With equal scores the higher label comes first, so such a pair is never counted as in order.
    order = np.lexsort((-labels, scores, codes))
    codes, scores, labels, weights = codes[order], scores[order], labels[order], weights[order]
    bounds = np.flatnonzero(np.diff(codes, prepend=-1, append=-1))
    counts, ranks, tree = np.zeros(4 * (len(bounds) - 1)), np.empty_like(order), np.empty(len(order) + 1)
    _sum_by_label(bounds, np.lexsort((labels, codes)), labels, weights, ranks, counts)
    _sum_by_score(bounds, scores.astype(np.float64), ranks, weights, tree, counts)
    different, every, in_order, tied = counts.reshape(-1, 4).T
    sizes = np.add.reduceat(weights, bounds[:-1])
    return (in_order + tied / 2, different, sizes) if ties == "fair" else (in_order, every, sizes)


@Kernel
def _sum_by_label(
    bounds: Ints, by_label: Ints, labels: Floats, weights: Floats, ranks: IntsOut, counts: FloatsOut
) -> None:
    """Rank each group's labels from 1. Its first two counts are its pairs with different labels, and all."""
    for group in range(len(bounds) - 1):
        rank, lower, seen = 0, 0.0, 0.0
        for place in range(bounds[group], bounds[group + 1]):
            row = by_label[place]
            if rank == 0 or labels[row] != labels[by_label[place - 1]]:
                rank, lower = rank + 1, seen
            ranks[row] = rank
            counts[4 * group] += weights[row] * lower
            counts[4 * group + 1] += weights[row] * seen
            seen += weights[row]


@Kernel
def _sum_by_score(
    bounds: Ints, scores: Floats, ranks: Ints, weights: Floats, tree: FloatsOut, counts: FloatsOut
) -> None:
    """A group's last two counts are its pairs in order, and those with equal scores and different labels.

    `tree` is a Fenwick tree of the weight of the rows so far, by the rank of their label.
    """
    for group in range(len(bounds) - 1):
        start, stop = bounds[group], bounds[group + 1]
        for node in range(stop - start + 1):
            tree[node] = 0.0
        of_score = of_higher_labels = 0.0
        for row in range(start, stop):
            if row == start or scores[row] != scores[row - 1]:
                of_score = of_higher_labels = 0.0
            elif ranks[row] != ranks[row - 1]:
                of_higher_labels = of_score
            counts[4 * group + 3] += weights[row] * of_higher_labels
            of_score += weights[row]
            node = ranks[row] - 1
            while node > 0:
                counts[4 * group + 2] += weights[row] * tree[node]
                node -= node & -node
            node = ranks[row]
            while node <= stop - start:
                tree[node] += weights[row]
                node += node & -node

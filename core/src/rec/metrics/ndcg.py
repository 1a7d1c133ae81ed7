"""Normalized discounted cumulative gain within each group of rows, averaged over the groups."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pydantic import PositiveInt

from rec.metrics.base import BaseMetric, MetricConfig, MetricValue
from rec.metrics.groups import NO_GROUP, Groups


@dataclass(frozen=True)
class GroupedGains:
    groups: Groups
    scores: NDArray[Any]
    gains: NDArray[Any]


class NDCG(BaseMetric[GroupedGains]):
    """The mean NDCG within groups of rows. A label is a row's gain, and groups with none are skipped."""

    class Config(MetricConfig):
        grouping_key: str
        """The input column whose raw value names a row's group. It need not be a feature."""
        k: PositiveInt | None = None
        """How many of each group's top rows count. Unset, all."""

    config: Config
    higher_is_better = True
    kinds = ("probability", "value")

    @property
    def columns(self) -> tuple[str, ...]:
        return (self.config.grouping_key,)

    def measure(
        self, predictions: NDArray[Any], labels: NDArray[Any], columns: pa.RecordBatch
    ) -> GroupedGains:
        return GroupedGains(Groups.of(columns, self.config.grouping_key), predictions, labels)

    def merge(self, states: Sequence[GroupedGains]) -> GroupedGains:
        return GroupedGains(
            Groups.concat([state.groups for state in states]),
            np.concatenate([state.scores for state in states]),
            np.concatenate([state.gains for state in states]),
        )

    def finish(self, state: GroupedGains) -> MetricValue:
        if negative := np.count_nonzero(state.gains < 0):
            return MetricValue.undefined(f"{negative:,} labels are negative")
        keyed = state.groups.codes != NO_GROUP
        if not keyed.any():
            return MetricValue.undefined(f"no row has a value for {self.config.grouping_key!r}")
        codes, gains = state.groups.codes[keyed], state.gains[keyed].astype(np.float64)
        achieved = _discounted_gains(codes, state.scores[keyed], gains, self.config.k)
        ideal = _discounted_gains(codes, gains, gains, self.config.k)
        relevant = ideal > 0
        if not relevant.any():
            return MetricValue.undefined(f"none of the {len(ideal):,} groups has a label above 0")

        ratios, notes = achieved[relevant] / ideal[relevant], []
        if skipped := len(ideal) - len(ratios):
            notes.append(f"skipped {skipped:,} of {len(ideal):,} groups whose labels are all 0")
        if unkeyed := np.count_nonzero(~keyed):
            notes.append(f"left out {unkeyed:,} rows with no {self.config.grouping_key!r}")
        return MetricValue(math.fsum(ratios) / len(ratios), "; ".join(notes))


def _discounted_gains(
    codes: NDArray[np.int32], scores: NDArray[Any], gains: NDArray[np.float64], k: int | None
) -> NDArray[Any]:
    """Each group's DCG. Tied rows share their mean gain, which averages over all their orders."""
    order = np.lexsort((-scores, codes))
    codes, scores, gains = codes[order], scores[order], gains[order]
    opens_group = np.append(True, codes[1:] != codes[:-1])
    groups = np.flatnonzero(opens_group)
    places = np.arange(len(codes)) - np.repeat(groups, np.diff(groups, append=len(codes)))
    discounts = (places < (k or len(codes))) / np.log2(places + 2)

    ties = np.flatnonzero(opens_group | np.append(True, scores[1:] != scores[:-1]))
    mean_gains = np.add.reduceat(gains, ties) / np.diff(ties, append=len(codes))
    return np.add.reduceat(mean_gains * np.add.reduceat(discounts, ties), np.flatnonzero(opens_group[ties]))

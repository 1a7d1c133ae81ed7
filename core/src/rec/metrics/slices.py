"""Metrics broken down by the raw value of a column."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rec.errors import RecError
from rec.metrics.base import BaseMetric, MetricValue, Weights, weights_of
from rec.metrics.groups import NO_GROUP, Groups
from rec.metrics.tally import Tally
from rec.runtime.world import World

MAX_SLICES = 100
_NULL = "null"


class Slices:
    """The metrics that one column slices, tallied for each of its values."""

    def __init__(self, column: str, metrics: Mapping[str, BaseMetric[Any]]) -> None:
        self._column, self._metrics = column, metrics
        self._tallies: dict[str, dict[str, Tally]] = {}
        self._too_many = False

    def update(
        self, predictions: NDArray[Any], labels: NDArray[Any], columns: pa.RecordBatch, weights: Weights
    ) -> None:
        if self._too_many:
            return
        groups = Groups.of(columns, self._column)
        order = np.argsort(groups.codes, kind="stable")
        codes, starts = np.unique(groups.codes[order], return_index=True)
        values = [_NULL if code == NO_GROUP else _shown(groups.keys[code].as_py()) for code in codes]
        if len(self._tallies.keys() | values) > MAX_SLICES:
            # The error waits for `compute`, where all ranks can raise it together.
            self._too_many, self._tallies = True, {}
            return
        for value, rows in zip(values, np.split(order, starts[1:]), strict=True):
            part = predictions[rows], labels[rows], columns.take(rows)
            for tally in self._tallies_of(value).values():
                tally.add(*part, weights_of(weights, rows))

    def compute(self, world: World) -> dict[str, dict[str, MetricValue]]:
        """By metric, each slice's value under its full name, in the same order on every rank."""
        seen = world.gather((self._too_many, list(self._tallies)))
        values = sorted({value for _, own in seen for value in own}, key=_in_reading_order)
        if len(values) > MAX_SLICES or any(too_many for too_many, _ in seen):
            raise RecError(
                f"the column {self._column!r} has more than {MAX_SLICES} values, the limit for slice_by",
                where=f"metric {next(iter(self._metrics))!r}",
                remedy="Slice by a column with fewer values. For a mean over many groups, use grouped_auc.",
            )
        results = {}
        for name in self._metrics:
            tallies = [self._tallies_of(value)[name] for value in values]
            shares = zip(*world.gather([tally.share() for tally in tallies]), strict=True)
            results[name] = {
                f"{name}/{self._column}={value}": tally.total(of_ranks)
                for value, tally, of_ranks in zip(values, tallies, shares, strict=True)
            }
        return results

    def _tallies_of(self, value: str) -> dict[str, Tally]:
        if value not in self._tallies:
            self._tallies[value] = {name: Tally(metric) for name, metric in self._metrics.items()}
        return self._tallies[value]


def _shown(key: bytes) -> str:
    """A key as text, in quotes where it could pass for another or cannot be printed."""
    text = key.decode(errors="surrogateescape")
    return text if text.isprintable() and text != _NULL and not text.startswith('"') else json.dumps(text)


def _in_reading_order(value: str) -> tuple[bool, bool, int, str]:
    """Whole numbers by size, then text, then null."""
    return value == _NULL, not value.isdigit(), len(value) if value.isdigit() else 0, value

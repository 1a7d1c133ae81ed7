"""Gathering metrics' states for each block of clusters, as batches of rows stream past."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

import rec
from rec.task import splitmix, suggest
from rec_tools.bootstrap.estimate import BLOCKS, HALVES, Estimate

Array = NDArray[Any]

_BUFFER_BYTES = 32 << 20
"""Rows wait until there are this many, since measuring each block of each small batch would be slow."""
_STATES_PER_MERGE = 32


class Bootstrap:
    """Resamples the rows of one model.

    A row's block depends only on the seed and on its value of `by`, or else its position. Models that are
    given the same rows in the same order therefore get the same replicates, and their estimates are paired.
    """

    def __init__(
        self,
        metrics: Mapping[str, rec.BaseMetric[Any]],
        by: str | None = None,
        slice_by: Sequence[str] = (),
        seed: int = 0,
    ) -> None:
        """Without `by`, a metric that has a `grouping_key` resamples its groups, and any other the rows."""
        self._metrics = metrics
        self._salt = np.random.SeedSequence(seed % 2**64).generate_state(1, np.uint64)
        self._plans: dict[tuple[str | None, str | None], list[str]] = defaultdict(list)
        """The metrics' names, by the column of their clusters and that of their slices."""
        for name, metric in metrics.items():
            clusters = by or getattr(metric.config, "grouping_key", None)
            for column in dict.fromkeys([None, metric.config.slice_by, *slice_by]):
                self._plans[clusters, column].append(name)
        self._blocks: dict[tuple[str, str | None, str], _Blocks] = {}
        """By the metric's name, and the slice's column and value."""
        self._slices: dict[str, set[str]] = defaultdict(set)
        self._waiting: list[_Rows] = []
        self._waiting_bytes = self._rows_done = 0

    @property
    def columns(self) -> list[str]:
        """The input columns that `add` needs."""
        measured = [column for metric in self._metrics.values() for column in metric.columns]
        return list(dict.fromkeys([*measured, *(each for plan in self._plans for each in plan if each)]))

    def add(
        self,
        predictions: Array,
        labels: Array,
        columns: pa.RecordBatch | None = None,
        weights: Array | None = None,
    ) -> None:
        if not len(labels):
            return
        columns = pa.record_batch({}) if columns is None else columns
        for name in self.columns:
            if name not in columns.schema.names:
                remedy = suggest(name, columns.schema.names)
                raise rec.RecError(f"the data has no column {name!r}", remedy=remedy)
        if not predictions.dtype.names and not np.isfinite(predictions).all():
            raise rec.RecError("some predictions are NaN or infinite")
        # The caller may reuse the arrays.
        weights = None if weights is None else weights.copy()
        rows = _Rows(predictions.copy(), labels.copy(), columns.select(self.columns), weights)
        self._waiting.append(rows)
        self._waiting_bytes += predictions.nbytes + labels.nbytes + rows.columns.nbytes
        if self._waiting_bytes >= _BUFFER_BYTES:
            self._measure_waiting()

    def estimates(self, deadline: float = math.inf) -> dict[tuple[str, str | None], Estimate]:
        """By the metric's name and the slice, which is None for all rows and otherwise `column=value`.

        A metric whose replicates might not be done by the `deadline`, in `time.monotonic`, gets no interval.
        """
        self._measure_waiting()
        found: dict[tuple[str, str | None], Estimate] = {}
        for name, metric in self._metrics.items():
            found[name, None] = self._blocks.get((name, None, ""), _Blocks(metric)).estimate(deadline)
            for column, values in self._slices.items():
                for value in sorted(values, key=rec.Groups.reading_order):
                    if blocks := self._blocks.get((name, column, value)):
                        found[name, f"{column}={value}"] = blocks.estimate(deadline)
        return found

    def _measure_waiting(self) -> None:
        if not self._waiting:
            return
        rows, self._waiting, self._waiting_bytes = _Rows.concat(self._waiting), [], 0
        block_of = {by: self._deal(rows, by) for by in {by for by, _ in self._plans}}
        for (by, column), names in self._plans.items():
            for value, members in self._slices_of(rows, column).items():
                parts = list(rows.by_block(members, block_of[by][members]))
                for name in names:
                    blocks = self._blocks.setdefault((name, column, value), _Blocks(self._metrics[name]))
                    for block, part in parts:
                        blocks.add(block, part)
        self._rows_done += len(rows.labels)

    def _deal(self, rows: "_Rows", by: str | None) -> NDArray[np.uint8]:
        """Each row's block. A row with no value of `by` is a cluster of its own."""
        hashes = np.arange(self._rows_done, self._rows_done + len(rows.labels), dtype=np.uint64)
        if by:
            groups = rec.Groups.of(rows.columns, by)
            is_keyed = groups.codes != rec.Groups.NONE
            hashes[is_keyed] = _hashed(groups.keys)[groups.codes[is_keyed]]
        return (splitmix(hashes + self._salt) % BLOCKS).astype(np.uint8)

    def _slices_of(self, rows: "_Rows", column: str | None) -> dict[str, Array]:
        if column is None:
            return {"": np.arange(len(rows.labels))}
        groups, limit = rec.Groups.of(rows.columns, column), rec.Groups.MAX_SLICES
        if len(groups.keys) <= limit:
            slices = groups.slices()
            self._slices[column].update(slices)
            if len(self._slices[column]) <= limit:
                return slices
        raise rec.RecError(
            f"the column {column!r} has more than {limit} values, the limit for slices",
            remedy="Slice by a column with fewer values.",
        )


def estimate_mean(values: Array, weights: Array | None = None) -> Estimate:
    """The mean of one value for each cluster, for a figure that no metric gives."""
    blocks = (splitmix(np.arange(len(values), dtype=np.uint64)) % BLOCKS).astype(np.uint8)
    weights = np.ones(len(values)) if weights is None else weights
    totals, counts = (np.bincount(blocks, each, BLOCKS) for each in (values * weights, weights))
    with np.errstate(invalid="ignore"):
        mean, replicates = totals.sum() / counts.sum(), (HALVES @ totals) / (HALVES @ counts)
    return Estimate.of(rec.MetricValue(mean), replicates, np.bincount(blocks[weights > 0], minlength=BLOCKS))


@dataclass(frozen=True)
class _Rows:
    predictions: Array
    labels: Array
    columns: pa.RecordBatch
    weights: Array | None

    @classmethod
    def concat(cls, parts: Sequence["_Rows"]) -> "_Rows":
        weights = [part.weights for part in parts if part.weights is not None]
        return cls(
            np.concatenate([part.predictions for part in parts]),
            np.concatenate([part.labels for part in parts]),
            pa.concat_batches([part.columns for part in parts]),
            np.concatenate(weights) if weights else None,
        )

    def take(self, rows: Array) -> "_Rows":
        return _Rows(
            self.predictions[rows],
            self.labels[rows],
            self.columns.take(rows) if self.columns.num_columns else self.columns,
            None if self.weights is None else self.weights[rows],
        )

    def by_block(self, members: Array, blocks: Array) -> Iterator[tuple[int, "_Rows"]]:
        """The rows `members`, divided by their `blocks`."""
        ends = np.bincount(blocks, minlength=BLOCKS).cumsum()
        for block, own in enumerate(np.split(members[np.argsort(blocks, kind="stable")], ends[:-1])):
            if len(own):
                yield block, self.take(own)


class _Blocks:
    """One metric's states for each block of one slice."""

    def __init__(self, metric: rec.BaseMetric[Any]) -> None:
        self._metric, self._is_weighted = metric, metric.config.weighted and metric.takes_weights
        self._states: dict[int, list[Any]] = defaultdict(list)
        self._rows = np.zeros(BLOCKS, np.int64)

    def add(self, block: int, rows: _Rows) -> None:
        """As in evaluation, a row of weight 0 never reaches a metric that follows weights."""
        measure: Callable[..., Any] = self._metric.measure
        options = {}
        if self._is_weighted and rows.weights is not None:
            if not rows.weights.any():
                return
            rows = rows if rows.weights.all() else rows.take(np.flatnonzero(rows.weights))
            options["weights"] = rows.weights
        states = self._states[block]
        states.append(measure(rows.predictions, rows.labels, rows.columns, **options))
        self._rows[block] += len(rows.labels)
        if len(states) == _STATES_PER_MERGE:
            states[:] = [self._metric.merge(states)]

    def estimate(self, deadline: float) -> Estimate:
        metric, filled = self._metric, sorted(self._states)
        if not filled:
            nothing = rec.MetricValue.undefined("there are no rows")
            return Estimate.of(nothing, np.full(len(HALVES), np.nan), self._rows.copy())
        pieces = [self._states[block] for block in filled]
        states = [own[0] if len(own) == 1 else metric.merge(own) for own in pieces]
        start = time.monotonic()
        whole = metric.finish(metric.merge(states))
        # At worst, each replicate costs half as much as the whole did.
        if start + (time.monotonic() - start) * len(HALVES) / 2 > deadline:
            unknown, why = np.full(len(HALVES), np.nan), "resampling would take too long"
            return Estimate(float(whole.value), whole.note, unknown, self._rows.copy(), why)
        replicates = metric.finish_subsets(states, HALVES[:, filled])
        return Estimate.of(whole, replicates, self._rows.copy(), metric.grows_with_rows)


def _hashed(keys: pa.LargeBinaryArray) -> NDArray[np.uint64]:
    """A hash of each key, none of them empty: the sum of a hash of each of its bytes with its position."""
    text = rec.Text.from_arrow(keys)
    positions = np.arange(len(text.data)) - np.repeat(text.starts, text.ends - text.starts)
    return np.add.reduceat(splitmix((positions * 256 + text.data).astype(np.uint64)), text.starts)

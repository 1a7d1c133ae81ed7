"""Summaries of a stream of words or numbers, in bounded memory."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from rec.columns.text import Int64s
from rec.columns.values import Numbers, as_float32

_SCHEMA = pa.schema({"word": pa.large_binary(), "count": pa.int64(), "credit": pa.int64()})
_FEWEST_TO_MERGE = 1 << 16


class WordCounts:
    """Exact up to `capacity` distinct words, and a Misra-Gries summary beyond.

    After n words, no count is too high, or more than n / (capacity + 1) too low, so every word more frequent
    than that is present. It holds at most twice `capacity` entries and one batch.

    `credit` is the summary's counter, which decides what is dropped. `count` is how often a word has been
    seen since it last entered, which is never further from the truth.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.is_exact = True
        self._merged = _SCHEMA.empty_table()
        self._pending: list[pa.Table] = []
        self._pending_size = 0

    def add(self, words: pa.Array) -> None:
        distinct, counts = pc.value_counts(words).flatten()
        self._pending.append(pa.table([distinct, counts, counts], schema=_SCHEMA))
        self._pending_size += len(distinct)
        # Waiting for as many entries as are merged keeps the work per word constant.
        if self._pending_size >= min(self.capacity, max(len(self._merged), _FEWEST_TO_MERGE)):
            self._merge()

    def most_frequent(self, min_count: int) -> pa.Array:
        """The words seen at least so often, by falling count and then by their bytes."""
        self._merge()
        frequent = self._merged.filter(pc.greater_equal(self._merged["count"], min_count))
        return frequent.sort_by([("count", "descending"), ("word", "ascending")])["word"].combine_chunks()

    def _merge(self) -> None:
        groups = pa.concat_tables([self._merged, *self._pending]).group_by("word", use_threads=False)
        sums = groups.aggregate([("count", "sum"), ("credit", "sum")])
        merged = pa.table([sums["word"], sums["count_sum"], sums["credit_sum"]], schema=_SCHEMA)
        self._merged = self._pruned(merged) if len(merged) > self.capacity else merged
        self._pending, self._pending_size = [], 0

    def _pruned(self, table: pa.Table) -> pa.Table:
        self.is_exact = False
        credits = np.asarray(table["credit"])
        order = np.lexsort((-np.asarray(table["count"]), -credits))
        kept, toll = order[: self.capacity], credits[order[self.capacity]]
        return table.take(kept).set_column(2, "credit", pa.array(credits[kept] - toll))


Floats = NDArray[np.float64]


class Moments(NamedTuple):
    """A summary that merges without the cancellation of a sum of squares."""

    size: int = 0
    mean: float = 0.0
    variance: float = 0.0
    low: float = math.inf
    high: float = -math.inf

    def including(self, numbers: Floats) -> "Moments":
        if not len(numbers):
            return self
        size = self.size + len(numbers)
        share, gap = len(numbers) / size, float(numbers.mean()) - self.mean
        variance = (1 - share) * (self.variance + share * gap * gap) + share * float(numbers.var())
        low, high = min(self.low, float(numbers.min())), max(self.high, float(numbers.max()))
        return Moments(size, self.mean + share * gap, variance, low, high)


class Sample(NamedTuple):
    """Numbers that each stand for `weights` of the stream's."""

    numbers: Floats
    weights: Int64s


class NumberSketch:
    """Takes numbers in blocks of one size, so its answers do not depend on how the stream was cut.

    Quantiles follow Munro and Paterson: level i holds a sorted block whose numbers weigh 2^i, and two blocks
    of a level are halved into one of the next. Below two blocks they are exact. With n numbers, a rank is off
    by at most n * log2(n / block) / (2 * block), and memory is a block for each doubling of n.
    """

    def __init__(self, block: int = 1 << 16) -> None:
        self._block = block
        self._rest: Floats = np.empty(0)
        self._moments = Moments()
        self._levels: dict[int, Floats] = {}
        self._blocks = 0

    def add(self, numbers: Numbers) -> None:
        """Add these numbers, except any that is not a finite float32."""
        rest = np.concatenate([self._rest, numbers[np.isfinite(as_float32(numbers))]], dtype=np.float64)
        whole = len(rest) - len(rest) % self._block
        for block in rest[:whole].reshape(-1, self._block):
            self._moments = self._moments.including(block)
            self._carry(np.sort(block))
        self._rest = rest[whole:].copy()

    @property
    def moments(self) -> Moments:
        return self._moments.including(self._rest)

    @property
    def sample(self) -> Sample:
        parts = [(0, self._rest), *self._levels.items()]
        weights = np.repeat([2**level for level, _ in parts], [len(numbers) for _, numbers in parts])
        return Sample(np.concatenate([numbers for _, numbers in parts]), weights)

    def _carry(self, block: Floats) -> None:
        level = 0
        while level in self._levels:
            both = np.sort(np.concatenate([self._levels.pop(level), block]))
            level += 1
            # Each level keeps odd and even positions by turns, so that its errors tend to cancel.
            block = both[(self._blocks >> level) % 2 :: 2].copy()
        self._levels[level] = block
        self._blocks += 1


def quantile_cuts(samples: Sequence[Sample], buckets: int) -> tuple[float, ...]:
    """Distinct boundaries for at most so many left-closed buckets, of which none is empty.

    Cut i is the number of rank `n * i // buckets`. A number that several cuts land on, or the least, gets a
    bucket to itself: otherwise a column of mostly zeros would have all its values in one.
    """
    numbers = as_float32(np.concatenate([sample.numbers for sample in samples]))
    if not len(numbers):
        return ()
    distinct, places = np.unique(numbers, return_inverse=True)
    reached = np.bincount(places, np.concatenate([sample.weights for sample in samples])).cumsum()
    ranks = int(reached[-1]) * np.arange(buckets) // buckets
    cuts, hits = np.unique(np.searchsorted(reached, ranks, side="right"), return_counts=True)
    cuts = np.union1d(cuts, cuts[hits > 1] + 1)
    return tuple(distinct[cuts[(cuts > 0) & (cuts < len(distinct))]].tolist())

"""Counts a stream of words in bounded memory."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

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

"""Where the terms of a query occur in a title."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rec.columns.jit import Ints, IntsOut, Kernel
from rec.columns.limits import check_size
from rec.columns.ragged import Ragged, sum_runs
from rec.columns.text import Int64s, Lengths
from rec.columns.values import Conventions, Values, as_text

_MAX_COMPARISONS = 1 << 31
"""In one batch, by the methods whose time grows with the product of the lengths."""


class Gaps(NamedTuple):
    """For each cell, the distances between pairs of distinct shared terms, each pair at its closest."""

    pairs: Int64s
    least: Int64s
    greatest: Int64s
    total: Int64s


class Matches:
    """Cells of query terms against cells of title terms, compared as text.

    A term is reduced to its slot: the index in the flat query values where its own cell's query first has
    it. A title term that the query lacks has slot -1.
    """

    def __init__(
        self, query: Ragged[Values], title: Ragged[Values], conventions: Conventions = "rec"
    ) -> None:
        query_words = as_text(query.values, conventions).to_arrow().dictionary_encode()
        title_codes = pc.index_in(as_text(title.values, conventions).to_arrow(), query_words.dictionary)
        query_keys = _keys(query_words.indices, query.lengths)
        self.query = Ragged(_places(query_keys, query_keys), query.lengths)
        self.title = Ragged(_places(_keys(title_codes, title.lengths), query_keys), title.lengths)

    def shared_in_query(self) -> Lengths:
        """How many of the query's terms the title has."""
        return sum_runs(np.isin(self.query.values, self.title.values), self.query.lengths)

    def shared_in_title(self) -> Lengths:
        """How many of the title's terms the query has."""
        return sum_runs(self.title.values >= 0, self.title.lengths)

    def starts(self) -> Int64s:
        """Where the whole query first occurs in the title, unbroken, or -1."""
        self._check_comparisons(self.title.lengths)
        starts = np.full(len(self.query), -1, np.int64)
        find_runs(*self._arrays(), starts)
        return starts

    def covers(self) -> Int64s:
        """The length of the shortest stretch of the title that has every query term, or 0."""
        covers = np.zeros(len(self.query), np.int64)
        find_covers(*self._arrays(), np.zeros_like(self.query.values), covers)
        return covers

    def gaps(self) -> Gaps:
        self._check_comparisons(self.query.lengths + self.title.lengths)
        gaps = Gaps(*np.zeros((4, len(self.query)), np.int64))
        measure_gaps(*self._arrays(), np.empty_like(self.query.values), *gaps)
        return gaps

    def _check_comparisons(self, per_query_term: Lengths) -> None:
        count = int(self.query.lengths.astype(np.int64) @ per_query_term)
        check_size(count, _MAX_COMPARISONS, "comparisons of terms")

    def _arrays(self) -> tuple[Int64s, Int64s, Int64s, Int64s]:
        return self.query.values, self.query.offsets, self.title.values, self.title.offsets


def _keys(codes: pa.Array, lengths: Lengths) -> pa.Array:
    """A number for each term that only the same term in the same cell has."""
    return pc.add(codes, pa.array(np.repeat(np.arange(len(lengths), dtype=np.int64) << 32, lengths)))


def _places(keys: pa.Array, among: pa.Array) -> Int64s:
    return np.array(pc.index_in(keys, among).fill_null(-1), np.int64)


@Kernel
def find_runs(query: Ints, query_offsets: Ints, title: Ints, title_offsets: Ints, starts: IntsOut) -> None:
    for cell in range(len(starts)):
        first, size = query_offsets[cell], query_offsets[cell + 1] - query_offsets[cell]
        for start in range(title_offsets[cell], title_offsets[cell + 1] - size + 1):
            same = 0
            while same < size and title[start + same] == query[first + same]:
                same += 1
            if same == size:
                starts[cell] = start - title_offsets[cell]
                break


@Kernel
def find_covers(
    query: Ints, query_offsets: Ints, title: Ints, title_offsets: Ints, seen: IntsOut, covers: IntsOut
) -> None:
    """Slides a window along each title. `seen` counts each slot's terms inside it."""
    for cell in range(len(covers)):
        missing = 0
        for slot in range(query_offsets[cell], query_offsets[cell + 1]):
            if query[slot] == slot:
                missing += 1
        left = title_offsets[cell]
        for right in range(title_offsets[cell], title_offsets[cell + 1]):
            if title[right] < 0:
                continue
            if seen[title[right]] == 0:
                missing -= 1
            seen[title[right]] += 1
            while missing == 0:
                if covers[cell] == 0 or right - left + 1 < covers[cell]:
                    covers[cell] = right - left + 1
                if title[left] >= 0:
                    seen[title[left]] -= 1
                    if seen[title[left]] == 0:
                        missing += 1
                left += 1


@Kernel
def measure_gaps(
    query: Ints,
    query_offsets: Ints,
    title: Ints,
    title_offsets: Ints,
    nearest: IntsOut,
    pairs: IntsOut,
    least: IntsOut,
    greatest: IntsOut,
    total: IntsOut,
) -> None:
    """For each slot in turn, `nearest` holds how close the other slots' terms come to it."""
    for cell in range(len(pairs)):
        start, end, last_slot = title_offsets[cell], title_offsets[cell + 1], query_offsets[cell + 1]
        far = end - start
        for slot in range(query_offsets[cell], last_slot):
            if query[slot] != slot:
                continue
            for other in range(slot + 1, last_slot):
                nearest[other] = far
            for backwards in range(2):
                gap = far
                for step in range(far):
                    at = end - 1 - step if backwards else start + step
                    gap = 0 if title[at] == slot else gap + 1
                    if title[at] > slot:
                        nearest[title[at]] = min(nearest[title[at]], gap)
            for other in range(slot + 1, last_slot):
                gap = nearest[other]
                if gap < far:
                    least[cell] = min(least[cell], gap) if pairs[cell] else gap
                    greatest[cell] = max(greatest[cell], gap)
                    total[cell] += gap
                    pairs[cell] += 1

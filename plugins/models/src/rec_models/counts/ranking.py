"""The best entries of each row of sparse scores, with ties that follow no order in the data."""

import copy
from collections.abc import Callable, Iterator
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from rec import Catalogue, Ragged
from rec_models.counts.events import Floats, Indices
from rec_models.retrieval.catalogue import most_popular_first

Lists = tuple[Indices, NDArray[np.float32]]
"""Items and their scores, both [rows, k] and best first. A short list ends in -1 and -inf."""

_ENTRIES_AT_A_TIME = 1 << 22


class Popularity:
    """An order of the whole catalogue, which breaks ties and fills short lists."""

    def __init__(self, order: Indices) -> None:
        self.order = order
        self.ranks = np.empty(len(order), np.int64)
        self.ranks[order] = np.arange(len(order))
        self._allowed: NDArray[np.bool_] | None = None

    @classmethod
    def of(cls, catalogue: Catalogue, counts: Floats) -> "Popularity":
        return cls(most_popular_first(catalogue, counts))

    def among(self, allowed: NDArray[np.bool_]) -> "Popularity":
        """The same order, whose lists hold only the `allowed` items."""
        narrowed = copy.copy(self)
        narrowed._allowed = allowed
        return narrowed

    def best(
        self, scores: sparse.csr_array, k: int, excluded: Ragged[Indices] | None, spare: Indices | None = None
    ) -> Lists:
        """Each row's k best items. The `spare` items, by default all, score 0 where a row has no entry."""
        rows, items = scores.shape
        spare = self.order if spare is None else spare
        if self._allowed is not None:
            spare, kept = spare[self._allowed[spare]], self._allowed[scores.indices]
            offsets = np.append(0, kept.cumsum())[scores.indptr]
            scores = sparse.csr_array((scores.data[kept], scores.indices[kept], offsets), scores.shape)
        if excluded is None:
            excluded = Ragged(spare[:0], np.zeros(rows, np.int32))
        # Even if all of a row's excluded items lead both lists, k others remain.
        wanted = k + excluded.lengths.astype(np.int64)
        scored = largest(scores, wanted, self.ranks).tocoo()
        fill_rows, fill_ranks = spread(wanted.clip(max=len(spare)))

        # Of several entries for one cell the first counts, so an exclusion hides a score and a score a 0.
        row = np.concatenate([spread(excluded.lengths)[0], scored.row, fill_rows])
        item = np.concatenate([excluded.values, scored.col, spare[fill_ranks]])
        score = np.concatenate(
            [np.full(len(excluded.values), -np.inf), scored.data, np.zeros(len(fill_rows))]
        )
        first = np.unique(row * items + item, return_index=True)[1]
        first = first[first >= len(excluded.values)]
        first = first[np.lexsort((self.ranks[item[first]], -score[first], row[first]))]
        position = spread(np.bincount(row[first], minlength=rows))[1]
        first, position = first[position < k], position[position < k]

        best, best_scores = np.full((rows, k), -1, np.int64), np.full((rows, k), -np.inf, np.float32)
        best[row[first], position], best_scores[row[first], position] = item[first], score[first]
        return best, best_scores

    def best_in_blocks(
        self,
        scores: Callable[[slice], sparse.csr_array],
        entries: Indices,
        k: int,
        excluded: Ragged[Indices] | None,
        spare: Indices | None = None,
    ) -> Lists:
        """As `best`, in bounded memory. `scores` scores a run of rows, each with at most its `entries`."""
        lists = []
        for block in blocks(entries + k):
            own = None
            if excluded is not None:
                start, stop = excluded.offsets[[block.start, block.stop]]
                own = Ragged(excluded.values[start:stop], excluded.lengths[block])
            lists.append(self.best(scores(block), k, own, spare))
        return np.vstack([items for items, _ in lists]), np.vstack([values for _, values in lists])


def largest(matrix: sparse.csr_array, count: int | Indices, ranks: Indices) -> sparse.csr_array:
    """The `count` largest entries of each row, as float32. Of equal ones, the column of lower rank stays."""
    values, lengths = matrix.data.astype(np.float32, copy=False), np.diff(matrix.indptr)
    rows, kept = np.arange(len(lengths)).repeat(lengths), np.minimum(lengths, count)

    # One plain sort of integers finds every row's cut-off, several times as fast as sorting by three keys.
    bits = values.view(np.int32)
    keys = (rows << 32) - np.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
    cutoffs = np.sort(keys)[(matrix.indptr[:-1] + kept - 1)[kept > 0]].repeat(lengths[kept > 0])
    keep, tied = keys < cutoffs, np.flatnonzero(keys == cutoffs)
    tied = tied[np.argsort(rows[tied] * len(ranks) + ranks[matrix.indices[tied]])]
    room = kept - np.bincount(rows[keep], minlength=len(lengths))
    tied_rows, position = spread(np.bincount(rows[tied]))
    keep[tied[position < room[tied_rows]]] = True

    offsets = np.append(0, kept.cumsum()).astype(matrix.indptr.dtype)
    return sparse.csr_array((values[keep], matrix.indices[keep], offsets), matrix.shape)


def spread(lengths: NDArray[np.integer]) -> tuple[Indices, Indices]:
    """For cells of these lengths laid end to end, each value's cell and its position within the cell."""
    cells = np.arange(len(lengths)).repeat(lengths)
    return cells, np.arange(len(cells)) - (lengths.cumsum() - lengths)[cells]


def blocks(entries: Floats | Indices) -> Iterator[slice]:
    """Runs of rows that fit in memory together, given how many entries each row will have at most."""
    block = (entries.cumsum() - entries) // _ENTRIES_AT_A_TIME
    cuts = [0, *np.flatnonzero(np.diff(block)) + 1, len(entries)]
    return (slice(start, stop) for start, stop in pairwise(cuts))

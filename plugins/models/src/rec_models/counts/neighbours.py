"""Each item's nearest other items: by order of events, by shared users, and by shared words."""

from collections.abc import Callable, Sequence
from math import exp

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from scipy import sparse

from rec_models.counts.events import REACH, Events, Floats, Indices
from rec_models.counts.ranking import blocks, largest

_PRIOR_COUNT = 10
"""Is added to an item's count before dividing by it, so that one chance pair of rare items weighs little."""
_BACKWARD_SHARE = 0.5
_SHARPNESS = 1.5
"""The power of a cosine of words. It makes one close match outweigh several loose ones."""
_PRODUCTS = 500_000_000
"""About how many products a search by cosine may take before it narrows its commonest columns."""


def by_order(events: Events, decay: float, count: int, ranks: Indices) -> sparse.csr_array:
    """How much each item leads to each other one, from pairs of one user's events that lie close together."""
    items, weights = events.items.astype(np.int32), events.weights.astype(np.float32)
    by_item, successors = _grouped(items, events.item_count), _grouped(events.previous, len(items))

    def pairs(block: slice) -> sparse.csr_array:
        """Walk both ways from the events of these items. A pair has the weight of its later event."""
        starts = by_item[block].tocoo()
        found = []
        rows, at = starts.row, starts.col
        for distance in range(REACH):
            step = successors[at]
            rows, at = rows.repeat(np.diff(step.indptr)), step.indices
            found.append((rows, items[at], weights[at] * exp(-distance / decay)))
        rows, at, weight = starts.row, starts.col, _BACKWARD_SHARE * weights[starts.col]
        for distance in range(REACH):
            at = events.previous[at]
            goes_on = (at >= 0) & (weight > 0)
            rows, at, weight = rows[goes_on], at[goes_on], weight[goes_on]
            found.append((rows, items[at], weight * exp(-distance / decay)))
        rows, columns, values = map(np.concatenate, zip(*found, strict=True))
        shape = (starts.shape[0], events.item_count)
        return sparse.coo_array((values, (rows, columns)), shape).tocsr()

    counts = events.counts() + _PRIOR_COUNT
    entries = REACH * np.bincount(events.items, minlength=events.item_count)
    damping = counts**-0.25
    nearest = _nearest(lambda block: _scaled(pairs(block), damping), entries, count, ranks)
    nearest.data *= (counts**-0.5).astype(np.float32).repeat(np.diff(nearest.indptr))
    return nearest


def by_users(events: Events, count: int, ranks: Indices) -> sparse.csr_array:
    """The cosine of two items' sets of users."""
    return _by_cosine(events.pairs().T.tocsr(), count, ranks, widest=max(1000, count))


def by_words(words: sparse.csr_array, count: int, ranks: Indices) -> sparse.csr_array:
    """The cosine of two items' sets of words, in which rare words weigh more, to a power."""
    having = np.bincount(words.indices, minlength=words.shape[1])
    weighted = _scaled(words, np.log(words.shape[0] / having))
    weighted.eliminate_zeros()
    nearest = _by_cosine(weighted, count, ranks, widest=count)
    nearest.data **= _SHARPNESS
    return nearest


def words_of(
    items: pa.Table, text_fields: Sequence[str], attribute_fields: Sequence[str], delimiter: str
) -> sparse.csr_array:
    """Items by words, with a 1 where the item has the word. Each value of an attribute is a word too."""
    texts = [_pieces(items[name]) for name in text_fields]
    groups = [[_split(rows, pc.utf8_lower(text), r"[^\p{L}\p{M}\p{N}]+") for rows, text in texts]]
    escaped = rf"\x{{{ord(delimiter):x}}}"
    for name in attribute_fields:
        rows, values = _pieces(items[name])
        is_list = pa.types.is_nested(items[name].type)
        groups.append([(rows, values) if is_list else _split(rows, values, escaped)])

    parts = []
    for group in filter(None, groups):
        rows = np.concatenate([rows for rows, _ in group])
        words = pc.utf8_trim_whitespace(pa.concat_arrays([words for _, words in group]))
        filled = pc.not_equal(words, "").fill_null(False)
        codes = words.filter(filled).dictionary_encode()
        cells = (rows[np.asarray(filled)], np.asarray(codes.indices))
        parts.append(
            sparse.csr_array((np.ones(len(codes), np.bool_), cells), (len(items), len(codes.dictionary)))
        )
    return sparse.hstack(parts, format="csr").astype(np.float32)


def _grouped(groups: NDArray[np.integer], count: int) -> sparse.csr_array:
    """A row for each group, whose columns are the positions of its members. -1 is no group."""
    members = np.flatnonzero(groups >= 0).astype(np.int32)
    cells = (groups[members].astype(np.int32), members)
    return sparse.csr_array((np.ones(len(members), np.bool_), cells), (count, len(groups)))


def _pieces(column: pa.ChunkedArray) -> tuple[Indices, pa.Array]:
    """The text of each cell, or of each value of a list, beside its row."""
    values, rows = column.combine_chunks(), np.arange(len(column))
    if pa.types.is_nested(values.type):
        rows, values = rows.repeat(np.asarray(pc.list_value_length(values).fill_null(0))), values.flatten()
    return rows, values.cast(pa.large_string())


def _split(rows: Indices, text: pa.Array, pattern: str) -> tuple[Indices, pa.Array]:
    lists = pc.split_pattern_regex(text.fill_null(""), pattern)
    return rows.repeat(np.asarray(lists.value_lengths())), lists.flatten()


def _by_cosine(vectors: sparse.csr_array, count: int, ranks: Indices, widest: int) -> sparse.csr_array:
    """A column that n items share costs n² products, so the commonest lead only to a limited number of items.

    Those are the items in which the column weighs most. The limit is `widest`, or more where that is cheap.
    """
    lengths = np.sqrt(vectors.power(2).sum(axis=1))
    unit = sparse.csr_array(sparse.diags_array(1 / np.where(lengths > 0, lengths, 1)) @ vectors)
    having = np.bincount(unit.indices, minlength=unit.shape[1])
    while widest < having.max(initial=0) and having @ having.clip(max=2 * widest) <= _PRODUCTS:
        widest *= 2
    columns = largest(unit.T.tocsr(), widest + 1, ranks)
    entries = (unit.astype(np.bool_) @ np.diff(columns.indptr).astype(np.int64)).clip(max=len(ranks))
    return _nearest(lambda block: unit[block] @ columns, entries, count, ranks)


def _nearest(
    similarity: Callable[[slice], sparse.csr_array], entries: Indices, count: int, ranks: Indices
) -> sparse.csr_array:
    """Compute a block of items at a time, and keep each one's `count` nearest others."""
    parts = []
    for block in blocks(entries):
        part = similarity(block)
        part.data[part.indices == np.arange(block.start, block.stop).repeat(np.diff(part.indptr))] = 0
        part.eliminate_zeros()
        part = largest(part, count, ranks)
        part.indices, part.indptr = sparse.safely_cast_index_arrays(part, np.int32)
        parts.append(part)
    return sparse.vstack(parts, format="csr")


def _scaled(matrix: sparse.csr_array, columns: Floats) -> sparse.csr_array:
    values = (matrix.data * columns[matrix.indices]).astype(np.float32)
    return sparse.csr_array((values, matrix.indices.copy(), matrix.indptr.copy()), matrix.shape)

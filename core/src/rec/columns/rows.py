"""Cells arranged in the rows of a batch."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from rec.columns.limits import MAX_COPIES_PER_BATCH, MAX_TEXT_BYTES_PER_BATCH, check_size, most_values
from rec.columns.ragged import Ragged, positions, sum_runs
from rec.columns.text import Int64s, Lengths, Mask, Text, offsets_of
from rec.columns.values import Values, as_text
from rec.errors import RecError

_COPIES_AT_A_TIME = 1 << 21


class RowCells(NamedTuple):
    """A cell for each row, or in a sequence for each item."""

    cells: Ragged[Values]
    items: Lengths | None = None
    """In a sequence, the items per row."""

    @property
    def rows(self) -> int:
        return len(self.cells if self.items is None else self.items)

    def broadcast(self, rows: int) -> "RowCells":
        """Repeat a single row."""
        if self.rows == rows:
            return self
        check_size(len(self.cells) * rows, most_values(rows))
        items = None if self.items is None else np.repeat(self.items, rows)
        return RowCells(self.cells.take(np.tile(np.arange(len(self.cells)), rows)), items)

    def nulled(self, mask: Mask) -> "RowCells":
        """Empty the rows that `mask` marks."""
        cells, items = self.broadcast(len(mask))
        if items is None:
            return RowCells(cells.emptied(mask))
        return RowCells(cells.take(np.flatnonzero(np.repeat(~mask, items))), items * ~mask)

    def head(self, limit: int | None) -> "RowCells":
        """The first `limit` items of each row."""
        if not limit or self.items is None or self.items.max(initial=0) <= limit:
            return self
        items = np.minimum(self.items, limit)
        return RowCells(self.cells.take(positions(offsets_of(self.items)[:-1], items)), items)

    def between(self, start: int, stop: int) -> "RowCells":
        """The rows from `start` to `stop`. A single row stands for every row, and so is kept."""
        if self.rows == 1:
            return self
        if self.items is None:
            return RowCells(self.cells.take(np.arange(start, stop)))
        offsets = offsets_of(self.items)
        return RowCells(self.cells.take(np.arange(offsets[start], offsets[stop])), self.items[start:stop])

    def merged(self) -> Ragged[Values]:
        """One cell for each row, with the values of all its items."""
        if self.items is None:
            return self.cells
        return Ragged(self.cells.values, sum_runs(self.cells.lengths, self.items), self.cells.paired)


def computed(
    inputs: Sequence[RowCells], rows: int, compute: Callable[[list[Ragged[Values]]], Ragged[Values]]
) -> RowCells:
    """What `compute` gives for the inputs, once each has a cell for every row or item.

    A user's map is copied for each candidate, and a row's map for each item of its history. Where such
    copies are many, the rows are computed a slice at a time.
    """
    parts: list[RowCells] = []
    bounds, values, text_bytes = _slice_bounds(inputs, rows), 0, 0
    for start, stop in pairwise(bounds):
        own = inputs if len(bounds) == 2 else [given.between(start, stop) for given in inputs]
        cells, items = aligned([given.broadcast(stop - start) for given in own])
        result = compute(cells)
        if len(bounds) == 2:
            return RowCells(result, items)
        check_size(values := values + len(result.values), most_values(rows))
        if isinstance(result.values, Text):
            text_bytes += result.values.total_bytes()
            check_size(text_bytes, MAX_TEXT_BYTES_PER_BATCH, "bytes of text")
        parts.append(RowCells(result, items))
    return _concatenated(parts)


def _slice_bounds(inputs: Sequence[RowCells], rows: int) -> list[int]:
    sequences = [items for _, items in inputs if items is not None]
    copied = [given for given in inputs if given.rows != rows or (sequences and given.items is None)]
    if not copied or not rows:
        return [0, rows]
    items: Int64s = np.ones(rows, np.int64)
    for own in sequences:
        items = np.maximum(items, own)
    copies = sum(
        given.merged().lengths * (items if given.items is None else np.ones_like(items)) for given in copied
    )
    totals = np.cumsum(copies)
    check_size(totals.item(-1), MAX_COPIES_PER_BATCH, "copies of its inputs' values")
    if totals[-1] <= _COPIES_AT_A_TIME:
        return [0, rows]
    return [0, *(np.flatnonzero(np.diff(totals // _COPIES_AT_A_TIME)) + 1).tolist(), rows]


def _concatenated(parts: Sequence[RowCells]) -> RowCells:
    cells = [part.cells for part in parts]
    paired = [each.paired for each in cells if each.paired is not None]
    items = [part.items for part in parts if part.items is not None]
    values, lengths = (
        _joined([each.values for each in cells]),
        np.concatenate([each.lengths for each in cells]),
    )
    return RowCells(
        Ragged(values, lengths, _joined(paired) if paired else None), np.concatenate(items) if items else None
    )


def _joined(parts: Sequence[Values]) -> Values:
    numbers = [part for part in parts if not isinstance(part, Text)]
    if len(numbers) == len(parts):
        return np.concatenate(numbers)
    return Text.joined(*(part if isinstance(part, Text) else as_text(part) for part in parts))


def aligned(inputs: Sequence[RowCells]) -> tuple[list[Ragged[Values]], Lengths | None]:
    """Give every input the same number of cells. Also give the items per row, if any is a sequence.

    A row has at least one item. Where an input's row has none, it gets empty ones.
    """
    counts = [items for _, items in inputs if items is not None]
    if not counts:
        return [cells for cells, _ in inputs], None
    items = np.maximum(np.maximum.reduce(counts), 1)
    return [_by_item(given, items) for given in inputs], items


def _by_item(given: RowCells, items: Lengths) -> Ragged[Values]:
    cells, own = given
    if own is None:
        return cells.take(np.repeat(np.arange(len(items)), items))
    if not (differs := own != items).any():
        return cells
    if own[differs].any():
        row = np.argmax(differs & (own > 0))
        what = f"a row's sequences differ in length: one has {items[row]} items, and another {own[row]}"
        raise RecError(what, remedy="Give each the same number of items.")
    lengths = np.zeros(items.sum(), np.int32)
    lengths[np.repeat(~differs, items)] = cells.lengths
    return Ragged(cells.values, lengths, cells.paired)

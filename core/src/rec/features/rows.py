"""Cells arranged in the rows of a batch."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rec.errors import RecError
from rec.features.ragged import Ragged, positions, sum_runs
from rec.features.text import Lengths, Mask, offsets_of
from rec.features.values import Values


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
        items = None if self.items is None else np.repeat(self.items, rows)
        return RowCells(self.cells.take(np.tile(np.arange(len(self.cells)), rows)), items)

    def nulled(self, mask: Mask) -> "RowCells":
        """With nothing in the rows that `mask` marks."""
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

    def merged(self) -> Ragged[Values]:
        """One cell for each row, with the values of all its items."""
        if self.items is None:
            return self.cells
        return Ragged(self.cells.values, sum_runs(self.cells.lengths, self.items), self.cells.paired)


def aligned(inputs: Sequence[RowCells]) -> tuple[list[Ragged[Values]], Lengths | None]:
    """Inputs of equal rows as equally many cells, and the items per row if any of them is a sequence.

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

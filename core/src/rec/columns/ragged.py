"""What operators take and give: any number of values for each cell."""

from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from rec.columns.limits import MAX_VALUES_PER_BATCH, check_size
from rec.columns.text import Int64s, Lengths, Mask, offsets_of
from rec.columns.values import Numbers, Values, as_numbers, as_numbers_with_gaps, compressed

V = TypeVar("V", bound=Values, covariant=True)


@dataclass(slots=True)
class Ragged(Generic[V]):
    """A column whose cells each hold any number of values.

    A cell is a row, or one item of a sequence. An empty cell has length 0. Never write to the arrays: they
    may belong to Arrow, or be shared with other features.
    """

    values: V
    """Every cell's values, end to end: `Text`, or an int64, float32 or float64 array."""
    lengths: Lengths
    """The number of values in each cell, as int32."""
    paired: Values | None = None
    """A second array parallel to `values`: the values of a map, or the weights of weighted ids."""

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def offsets(self) -> Int64s:
        """Cell i is `values[offsets[i]:offsets[i + 1]]`."""
        return offsets_of(self.lengths)

    @property
    def has_empty_cells(self) -> bool:
        return bool(np.count_nonzero(self.lengths) < len(self.lengths))

    @property
    def is_flat(self) -> bool:
        """Whether every cell has exactly one value."""
        return len(self.values) == len(self.lengths) and not self.has_empty_cells

    def keep(self, mask: Mask) -> "Ragged[V]":
        """The same cells, with only the values that `mask` marks."""
        if np.count_nonzero(mask) == len(mask):
            return self
        lengths = mask.astype(np.int32) if self.is_flat else sum_runs(mask, self.lengths)
        paired = None if self.paired is None else compressed(self.paired, mask)
        return Ragged(compressed(self.values, mask), lengths, paired)

    def head(self, limit: int | None) -> "Ragged[V]":
        """The first `limit` values of each cell. None and 0 keep all."""
        if not limit or self.lengths.max(initial=0) <= limit:
            return self
        lengths = np.minimum(self.lengths, limit)
        return self._select(positions(self.offsets[:-1], lengths), lengths)

    def take(self, cells: Int64s) -> "Ragged[V]":
        """The cells at these positions."""
        lengths = self.lengths[cells]
        check_size(int(lengths.sum()), max(MAX_VALUES_PER_BATCH, 2 * len(self.values)))
        return self._select(positions(self.offsets[cells], lengths), lengths)

    def emptied(self, cells: Mask) -> "Ragged[V]":
        """A copy in which the cells that `cells` marks are empty."""
        return self.keep(np.repeat(~cells, self.lengths))

    def to_numbers(self) -> "Ragged[Numbers]":
        """Parse text, and leave out NaN as missing."""
        cells = Ragged(as_numbers(self.values), self.lengths, self.paired)
        return cells.keep(cells.values == cells.values) if cells.values.dtype.kind == "f" else cells

    def to_vectors(self) -> "Ragged[Numbers]":
        """Parse text, with NaN for each missing value. A cell with only missing values becomes empty."""
        numbers = as_numbers_with_gaps(self.values)
        cells = Ragged(numbers, self.lengths, self.paired)
        if numbers.dtype.kind != "f" or (known := numbers == numbers).all():
            return cells
        return cells.keep(known) if self.is_flat else cells.emptied(sum_runs(known, self.lengths) == 0)

    def fill(self: "Ragged[Numbers]", default: Numbers) -> "Ragged[Numbers]":
        """Give each empty cell the values of `default`, each with a weight of 1 if there are weights."""
        if not len(default) or not self.has_empty_cells:
            return self
        empty = self.lengths == 0
        lengths = self.lengths + empty * np.int32(len(default))
        size = int(lengths.sum())
        is_default = empty if size == len(lengths) else np.repeat(empty, lengths)
        values = np.empty(size, default.dtype)
        if len(default) == 1:
            values.fill(default[0])
        else:
            values[np.flatnonzero(is_default).reshape(-1, len(default))] = default
        values[~is_default] = self.values
        if self.paired is None:
            return Ragged(values, lengths)
        weights = np.ones(size, np.float32)
        weights[~is_default] = as_numbers(self.paired)
        return Ragged(values, lengths, weights)

    def _select(self, indices: Int64s, lengths: Lengths) -> "Ragged[Any]":
        return Ragged(self.values[indices], lengths, None if self.paired is None else self.paired[indices])


def ones(size: int) -> Lengths:
    """The lengths of cells that have one value each."""
    lengths = np.empty(size, np.int32)
    lengths.fill(1)
    return lengths


def sum_runs(counts: NDArray[Any], lengths: Lengths) -> Lengths:
    """The total of each consecutive run of `counts`."""
    return np.diff(offsets_of(counts)[offsets_of(lengths)]).astype(np.int32)


def positions(starts: Int64s, lengths: Lengths) -> Int64s:
    """The ranges `starts[i]` to `starts[i] + lengths[i]`, end to end."""
    offsets = offsets_of(lengths)
    return np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], lengths)

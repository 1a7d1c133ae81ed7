"""The ways in which the numbers of a cell become one."""

from collections.abc import Callable
from functools import partial
from typing import Literal

import numpy as np

from rec.columns.ragged import Ragged
from rec.columns.text import Lengths
from rec.columns.values import Numbers, Values

Combiner = Literal["sum", "mean", "avg", "min", "max", "count", "gap_min", "gap_max", ""]


def combine(cells: Ragged[Values], combiner: Combiner) -> Ragged[Values]:
    """One number for each cell that has any. The combiner `""` keeps them all."""
    if combiner == "count":  # What is counted need not be a number.
        return _where_filled(cells.lengths[cells.lengths > 0].astype(np.float64), cells.lengths)
    numbers = cells.to_numbers()
    if not combiner:
        return numbers
    with np.errstate(all="ignore"):  # What is not finite is dealt with once it is encoded.
        return _REDUCERS[combiner](Ragged(numbers.values.astype(np.float64, copy=False), numbers.lengths))


def _where_filled(results: Numbers, lengths: Lengths) -> Ragged[Numbers]:
    return Ragged(results, np.minimum(lengths, 1))


def _reduce(operation: np.ufunc, cells: Ragged[Numbers]) -> Ragged[Numbers]:
    starts = cells.offsets[:-1][cells.lengths > 0]
    return _where_filled(operation.reduceat(cells.values, starts), cells.lengths)


def _mean(cells: Ragged[Numbers]) -> Ragged[Numbers]:
    return _where_filled(_reduce(np.add, cells).values / cells.lengths[cells.lengths > 0], cells.lengths)


def _gaps(cells: Ragged[Numbers]) -> Ragged[Numbers]:
    """The distance from each number to the one before it in its cell."""
    distances = np.abs(np.diff(cells.values, prepend=0))
    firsts = cells.offsets[:-1][cells.lengths > 0]
    return Ragged(np.delete(distances, firsts), np.maximum(cells.lengths - 1, 0))


_REDUCERS: dict[str, Callable[[Ragged[Numbers]], Ragged[Numbers]]] = {
    "sum": partial(_reduce, np.add),
    "mean": _mean,
    "avg": _mean,
    "min": partial(_reduce, np.minimum),
    "max": partial(_reduce, np.maximum),
    "gap_min": lambda cells: _reduce(np.minimum, _gaps(cells)),
    "gap_max": lambda cells: _reduce(np.maximum, _gaps(cells)),
}

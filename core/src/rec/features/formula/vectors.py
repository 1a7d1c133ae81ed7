"""Arithmetic on ragged vectors. Here every cell holds float64 numbers, and at least one."""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from rec.columns.ragged import Ragged, positions
from rec.columns.text import Lengths, offsets_of
from rec.columns.values import Numbers

Vectors = Ragged[Numbers]


def aligned(operands: Sequence[Vectors], fill: float) -> tuple[list[Numbers], Lengths]:
    """The operands' values, with each cell stretched to the longest of its peers, and those lengths."""
    longer = [operand.lengths for operand in operands if len(operand.values) > len(operand)]
    lengths = reduce(np.maximum, longer) if longer else operands[0].lengths
    size = int(lengths.sum()) if longer else len(lengths)
    return [
        operand.values if len(operand.values) == size else _stretched(operand, lengths, fill)
        for operand in operands
    ], lengths


def _stretched(cells: Vectors, lengths: Lengths, fill: float) -> Numbers:
    """A scalar is repeated, and a vector is padded with `fill`."""
    if len(cells.values) == len(cells):
        return np.repeat(cells.values, lengths)
    values = np.repeat(np.where(cells.lengths == 1, cells.values[cells.offsets[:-1]], fill), lengths)
    values[positions(offsets_of(lengths)[:-1], cells.lengths)] = cells.values
    return values


def fold(operation: np.ufunc, lengths: Lengths, x: Numbers) -> Numbers:
    """Each cell's values, reduced to one."""
    return x if len(x) == len(lengths) else operation.reduceat(x, offsets_of(lengths)[:-1])


def mean(lengths: Lengths, x: Numbers) -> Numbers:
    return fold(np.add, lengths, x) / lengths


def dot(lengths: Lengths, x: Numbers, y: Numbers) -> Numbers:
    return fold(np.add, lengths, x * y)


def norm(lengths: Lengths, x: Numbers) -> Numbers:
    return np.sqrt(dot(lengths, x, x))


def variance(lengths: Lengths, x: Numbers, *, correction: int = 0) -> Numbers:
    deviations = _centred(lengths, x)
    return dot(lengths, deviations, deviations) / (lengths - correction)


def correlation(lengths: Lengths, x: Numbers, y: Numbers) -> Numbers:
    x, y = _centred(lengths, x), _centred(lengths, y)
    return np.asarray(dot(lengths, x, y) / (norm(lengths, x) * norm(lengths, y)))


def _centred(lengths: Lengths, x: Numbers) -> Numbers:
    # Shifting first makes a constant vector exactly zero, where its rounded mean would leave noise.
    x = x - np.repeat(x[offsets_of(lengths)[:-1]], lengths)
    centred: Numbers = x - np.repeat(mean(lengths, x), lengths)
    return centred

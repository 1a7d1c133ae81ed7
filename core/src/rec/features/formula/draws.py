"""`rnd()`: a hash of a cell's inputs, so that no batch, thread or process can change a draw."""

import zlib
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from rec.columns.hashes import GOLDEN_GAMMA, splitmix
from rec.columns.ragged import positions
from rec.columns.values import Numbers
from rec.features.formula.vectors import Vectors, fold


def draw(inputs: Iterable[Vectors], size: int, seed: str) -> Numbers:
    """A number in [0, 1) for each of `size` cells."""
    state = np.full(size, zlib.crc32(seed.encode()), np.uint64)
    for cells in inputs:
        bits = (cells.values + 0.0).view(np.uint64)  # The sum turns -0.0 into 0.0.
        places = positions(np.zeros(size, np.int64), cells.lengths).astype(np.uint64)
        state = _mix(state + fold(np.add, cells.lengths, _mix(_mix(bits) + places)))
    return (_mix(state) >> np.uint64(11)) / 2.0**53


def _mix(bits: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """One step of SplitMix64."""
    return splitmix(bits + GOLDEN_GAMMA)

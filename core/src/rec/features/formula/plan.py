"""A parsed formula: steps in postfix order, each of which works on a whole batch."""

import math
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rec.columns.hashes import GOLDEN_GAMMA, splitmix
from rec.columns.ragged import Ragged, ones, positions
from rec.columns.values import Numbers
from rec.features.formula.functions import Function
from rec.features.formula.vectors import Vectors, aligned, fold


class Constant(NamedTuple):
    value: float


class Variable(NamedTuple):
    name: str


class Draw(NamedTuple):
    """The formula's nth `rnd()`."""

    nth: int


class Call(NamedTuple):
    """Replaces the top of the stack with a function of it."""

    function: Function
    arity: int


Step = Constant | Variable | Draw | Call


@dataclass(frozen=True)
class Formula:
    """Computes in float64, where NaN and infinity are results like any other: the caller judges them."""

    steps: tuple[Step, ...]

    @property
    def reduces_vectors(self) -> bool:
        """Whether it calls a function, such as `dot`, that makes one number of a vector."""
        return any(isinstance(step, Call) and step.function.reduces for step in self.steps)

    def of_arrays(self, variables: Mapping[str, Numbers]) -> Numbers:
        """A result for each element of flat arrays of one length."""
        cells = {name: Ragged(array, ones(len(array))) for name, array in variables.items()}
        return self.of_vectors(cells).values

    def of_vectors(
        self, variables: Mapping[str, Vectors], *, fill: float = math.nan, seed: str = ""
    ) -> Vectors:
        """A result for each cell, of which none may be empty. `fill` pads the shorter of two vectors."""
        variables = {name: Ragged(_floats(cells.values), cells.lengths) for name, cells in variables.items()}
        size = len(next(iter(variables.values())))
        scalar = ones(size)
        stack: list[Vectors] = []
        with np.errstate(all="ignore"):
            for step in self.steps:
                match step:
                    case Constant(value):
                        stack.append(Ragged(np.full(size, value), scalar))
                    case Variable(name):
                        stack.append(variables[name])
                    case Draw(nth):
                        stack.append(Ragged(_draw(variables.values(), size, f"{seed}:{nth}"), scalar))
                    case Call(function, arity):
                        operands, lengths = aligned(stack[-arity:], fill)
                        if function.reduces:
                            operands, lengths = [lengths, *operands], scalar
                        stack[-arity:] = [Ragged(_floats(function.apply(*operands)), lengths)]
        return stack.pop()


def _floats(numbers: Numbers) -> Numbers:
    return numbers.astype(np.float64, copy=False)


def _draw(inputs: Iterable[Vectors], size: int, seed: str) -> Numbers:
    """`rnd()`: a hash of each cell's inputs in [0, 1), so that no batch, thread or process changes a draw."""
    state = np.full(size, zlib.crc32(seed.encode()), np.uint64)
    for cells in inputs:
        bits = (cells.values + 0.0).view(np.uint64)  # The sum turns -0.0 into 0.0.
        indices = positions(np.zeros(size, np.int64), cells.lengths).astype(np.uint64)
        state = _mix(state + fold(np.add, cells.lengths, _mix(_mix(bits) + indices)))
    return (_mix(state) >> np.uint64(11)) / 2.0**53


def _mix(bits: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """One step of SplitMix64."""
    return splitmix(bits + GOLDEN_GAMMA)

"""A parsed formula: steps in postfix order, each of which works on a whole batch."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rec.columns.ragged import Ragged, ones
from rec.columns.values import Numbers
from rec.features.formula.draws import draw
from rec.features.formula.functions import Function
from rec.features.formula.vectors import Vectors, aligned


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
                        stack.append(Ragged(draw(variables.values(), size, f"{seed}:{nth}"), scalar))
                    case Call(function, arity):
                        operands, lengths = aligned(stack[-arity:], fill)
                        if function.reduces:
                            operands, lengths = [lengths, *operands], scalar
                        stack[-arity:] = [Ragged(_floats(function.apply(*operands)), lengths)]
        return stack.pop()


def _floats(numbers: Numbers) -> Numbers:
    return numbers.astype(np.float64, copy=False)

"""A formula over columns of numbers and vectors."""

import math
import re
from collections import Counter
from typing import Annotated, Self

import numpy as np
from pydantic import Field, ValidationInfo, field_validator, model_validator

from rec.columns.ragged import Ragged
from rec.columns.values import Values, as_float32
from rec.features.base import BaseFeature
from rec.features.config import Expression, Input
from rec.features.formula.parse import NAME, parse_formula
from rec.features.formula.vectors import Vectors, fold
from rec.features.operators.pairs import without_weights
from rec.features.options import NumberOptions


class ExprConfig(NumberOptions):
    """The options of an `expr` feature."""

    variables: Annotated[list[Expression], Field(min_length=1)] | None = None
    """The inputs, as `side:column` or `column`. The formula names them without the side."""
    expression: str | None = None
    """The formula, such as `log(1 + clicks) / dot(taste, topic)`."""
    fill_missing: float | None = None
    """The number that pads the shorter of two vectors. By default, NaN."""

    @field_validator("variables")
    @classmethod
    def _check_names(cls, variables: list[str] | None) -> list[str] | None:
        for name, count in Counter(_names(variables or [])).items():
            if count > 1:
                raise ValueError(f"{count} variables are named {name!r}")
            if not re.fullmatch(NAME, name):
                raise ValueError(
                    f"a formula cannot name {name!r}. Write a constant in the formula itself, and read "
                    "such a column through a raw feature with stub_type, as feature:<name>"
                )
        return variables

    @field_validator("expression")
    @classmethod
    def _check_formula(cls, text: str | None, info: ValidationInfo) -> str | None:
        if text is not None and (variables := info.data.get("variables")):
            parse_formula(text, _names(variables))
        return text

    @field_validator("fill_missing")
    @classmethod
    def _check_fill(cls, fill: float | None) -> float | None:
        if fill is not None and math.isinf(fill):
            raise ValueError("it must be finite, or NaN")
        return None if fill is None or math.isnan(fill) else fill

    @model_validator(mode="after")
    def _check_complete(self) -> Self:
        if (self.variables is None) != (self.expression is None):
            raise ValueError("set both expression and variables")
        return self


class ExprFeature(BaseFeature):
    """Computes a number or a vector by a formula over the inputs.

    A cell gets the default value if an input is empty, or if any of its results is NaN or infinite.
    """

    Config = ExprConfig
    config: ExprConfig

    def __init__(self, config: ExprConfig) -> None:
        super().__init__(config)
        self._names = _names(config.variables or [])
        self._formula = parse_formula(config.expression, self._names) if config.expression else None
        self._fill = math.nan if config.fill_missing is None else config.fill_missing

    @property
    def inputs(self) -> list[Input]:
        return [Input.parse(variable) for variable in self.config.variables or ()]

    @property
    def reads_single_numbers(self) -> bool:
        return self._formula is None or not self._formula.reduces_vectors

    def keeps_places(self, index: int) -> bool:
        return True

    def compute(self, *inputs: Ragged[Values]) -> Ragged[Values]:
        assert self._formula
        numbers = [without_weights(cells).to_vectors() for cells in inputs]
        complete = np.logical_and.reduce([cells.lengths > 0 for cells in numbers])
        if not complete.all():
            kept = np.flatnonzero(complete)
            numbers = [cells.take(kept) for cells in numbers]
        variables = dict(zip(self._names, numbers, strict=True))
        results = _finite(self._formula.of_vectors(variables, fill=self._fill, seed=self.config.name))
        lengths = np.zeros(len(complete), np.int32)
        lengths[complete] = results.lengths
        return Ragged(results.values, lengths)


def _names(variables: list[str]) -> list[str]:
    return [Input.parse(variable).column for variable in variables]


def _finite(cells: Vectors) -> Vectors:
    """Empty each cell that float32 cannot hold in full."""
    finite = np.isfinite(as_float32(cells.values))
    if finite.all():
        return cells
    return cells.keep(np.repeat(fold(np.logical_and, cells.lengths, finite), cells.lengths))

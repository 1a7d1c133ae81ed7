"""Several values, reduced to one number."""

from functools import cached_property
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, FiniteFloat, ValidatorFunctionWrapHandler, field_validator

from rec.columns.ragged import Ragged
from rec.columns.text import Int64s
from rec.columns.values import Numbers, Values, as_float32, as_integers, as_numbers
from rec.features.bucketizers import Bucketizer, Identity, Vocabulary
from rec.features.config import Input, OneInputOptions, TableSize, Word
from rec.features.operators.hits import Combiner, HitsFeature, combine
from rec.features.options import NumberOptions

_EXACT_IN_FLOAT32 = 2**24


class _WholePart(Identity):
    """A measurement without its fraction."""

    takes_numbers = True

    def __call__(self, values: Values) -> Int64s:
        numbers = as_numbers(values)
        if numbers.dtype.kind == "f":
            # Rounded first, as for boundaries: in float64, 0.7 + 0.2 + 0.1 falls just short of 1.
            numbers = np.trunc(np.where(np.abs(numbers) < _EXACT_IN_FLOAT32, as_float32(numbers), numbers))
        return as_integers(numbers)


class CombineConfig(NumberOptions, OneInputOptions):
    """The options of a `combine` feature."""

    default_value: Word = ""
    """The value to use for a cell that yields no number. It is not mapped or normalized."""
    value_map: Annotated[dict[Word, FiniteFloat], Field(min_length=1)] | None = None
    """The number that each token stands for. Other tokens are skipped. By default, the tokens are read as
    numbers."""
    combiner: Combiner = "sum"
    """How a cell's numbers are combined into one. `""` keeps them all."""
    num_buckets: TableSize | None = None
    """Use the integer part of the result as a row number, in a table of this many rows."""
    value_dim: Literal[0, 1] | None = None
    """With `combiner: ""`, set this to 0 to keep every number of each item in a sequence."""

    @field_validator("value_map", mode="wrap")
    @classmethod
    def _check_distinct_tokens(cls, given: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        if (numbers := handler(given)) and len(numbers) < len(given):
            raise ValueError("two of its keys are the same token, as 42 and 42.0 are")
        return numbers

    def bucketizers(self) -> dict[str, Bucketizer]:
        found = super().bucketizers()
        if self.num_buckets:
            found["num_buckets"] = _WholePart(self.num_buckets)
        return found


class CombineFeature(HitsFeature):
    """Combines a cell's numbers into one, such as their sum or mean.

    With `value_map`, the cell holds tokens that stand for numbers.
    """

    Config = CombineConfig
    config: CombineConfig

    @property
    def inputs(self) -> list[Input]:
        return [self.config.input]

    @property
    def keeps_every_hit(self) -> bool:
        return not self.config.combiner

    def compute(self, *inputs: Ragged[Values]) -> Ragged[Values]:
        cells = Ragged(inputs[0].values, inputs[0].lengths)
        if self.config.value_map:
            tokens, numbers = self._value_map
            indices = tokens(cells.values)
            cells = Ragged(numbers[indices], cells.lengths).keep(indices >= 0)
        return self._fitted(combine(cells, self.config.combiner))

    @cached_property
    def _value_map(self) -> tuple[Vocabulary, Numbers]:
        """The index of each token, and the number at each index."""
        value_map = self.config.value_map or {}
        indices = {token: index for index, token in enumerate(value_map)}
        tokens = Vocabulary(indices, unknown=-1, rows=len(indices), conventions=self.conventions)
        return tokens, np.array(list(value_map.values()))

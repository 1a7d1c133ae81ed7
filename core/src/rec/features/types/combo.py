"""The cross of several columns."""

from typing import Annotated, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field, model_validator

from rec.errors import RecError
from rec.features.base import BaseFeature
from rec.features.config import Expression, Input
from rec.features.options import IdOptions
from rec.features.ragged import Ragged, positions
from rec.features.text import Lengths, Text
from rec.features.values import Values, as_text

MAX_COMBINATIONS = 10_000
"""The most that one cell may give, so that a stray row cannot exhaust memory."""


class ComboConfig(IdOptions):
    """The options of a `combo` feature."""

    expression: Annotated[list[Expression], Field(min_length=2)] | None = None
    """The inputs to cross."""

    @model_validator(mode="after")
    def _check_combo(self) -> Self:
        if self.num_buckets:
            raise ValueError("a combination is text, which num_buckets cannot take: use hash_bucket_size")
        if (self.value_dim or 0) > MAX_COMBINATIONS:
            raise ValueError(f"value_dim must be at most {MAX_COMBINATIONS}")
        return self

    def _check_dense(self) -> None:
        raise ValueError("a combo feature needs hash_bucket_size, zch or a vocabulary")


class ComboFeature(BaseFeature):
    """Every way to pick one value from each input, joined by `_`. The last input varies fastest."""

    Config = ComboConfig
    config: ComboConfig

    @property
    def inputs(self) -> list[Input]:
        return [Input.parse(expression) for expression in self.config.expression or ()]

    @property
    def gives_numbers(self) -> bool:
        return False

    def compute(self, *inputs: Ragged[Values]) -> Ragged[Values]:
        if all(cells.is_flat for cells in inputs):
            return Ragged(_joined([as_text(cells.values) for cells in inputs]), inputs[0].lengths)
        lengths = self._count(inputs)
        owners = np.repeat(np.arange(len(lengths)), lengths)
        # A combination's rank in its cell is a number with one digit for each input.
        ranks = positions(np.zeros(len(lengths), np.int64), lengths)
        parts = []
        for cells in reversed(inputs):
            ranks, digits = np.divmod(ranks, cells.lengths[owners])
            parts.append(as_text(cells.values)[cells.offsets[owners] + digits])
        return Ragged(_joined(parts[::-1]), lengths)

    def _count(self, inputs: tuple[Ragged[Values], ...]) -> Lengths:
        """How many combinations each cell keeps. Those beyond `value_dim` are never built."""
        counts = np.ones(len(inputs[0]), np.int64)
        for cells in inputs:
            counts = np.minimum(counts * cells.lengths, self.value_dim or MAX_COMBINATIONS + 1)
        if counts.max(initial=0) > MAX_COMBINATIONS:
            sizes = " x ".join(str(cells.lengths[counts.argmax()]) for cells in inputs)
            raise RecError(
                f"a cell has {sizes} combinations, and the limit is {MAX_COMBINATIONS}",
                remedy="Set value_dim to keep only the first ones, or shorten the inputs.",
            )
        return counts.astype(np.int32)


def _joined(parts: list[Text]) -> Text:
    underscore = pa.scalar(b"_", pa.large_binary())
    return Text.from_arrow(pc.binary_join_element_wise(*(part.to_arrow() for part in parts), underscore))

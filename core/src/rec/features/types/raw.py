"""A column of numbers."""

from rec.columns.ragged import Ragged
from rec.columns.values import Values
from rec.features.base import BaseFeature
from rec.features.config import Input, OneInputOptions
from rec.features.operators.pairs import without_weights
from rec.features.options import NumberOptions


class RawConfig(NumberOptions, OneInputOptions):
    """The options of a `raw` feature."""


class RawFeature(BaseFeature):
    """A numeric feature, which is a number or a vector. It is dense unless `boundaries` turns it into ids."""

    Config = RawConfig
    config: RawConfig
    passes_input_through = True

    @property
    def inputs(self) -> list[Input]:
        return [self.config.input]

    @property
    def separator(self) -> str | None:
        return None if self.value_dim == 1 else self.config.separator

    def keeps_places(self, index: int) -> bool:
        return True

    def compute(self, *inputs: Ragged[Values]) -> Ragged[Values]:
        return without_weights(inputs[0])

"""A column of categories."""

from typing import Self

from pydantic import model_validator

from rec.columns.ragged import Ragged
from rec.columns.values import Values
from rec.features.base import BaseFeature
from rec.features.config import Input, OneInputOptions
from rec.features.operators.pairs import with_weights, without_weights
from rec.features.options import IdOptions


class IdConfig(OneInputOptions, IdOptions):
    """The options of an `id` feature."""

    weighted: bool = False
    """Whether each id comes with a weight for its vector, as `id:weight` or in a map."""

    @model_validator(mode="after")
    def _check_weighted(self) -> Self:
        if self.weighted and self.is_sequence:
            raise ValueError("a sequence cannot be weighted")
        if self.weighted and self.separator == ":":
            raise ValueError("the separator of a weighted feature cannot be ':'")
        return self

    def _check_dense(self) -> None:
        raise ValueError("an id feature needs one of hash_bucket_size, num_buckets, zch and a vocabulary")


class IdFeature(BaseFeature):
    """A categorical feature. Each of a cell's values, however many, selects a row of an embedding table."""

    Config = IdConfig
    config: IdConfig
    passes_input_through = True

    def __init__(self, config: IdConfig) -> None:
        super().__init__(config)
        self.is_weighted = config.weighted

    @property
    def inputs(self) -> list[Input]:
        return [self.config.input]

    def compute(self, *inputs: Ragged[Values]) -> Ragged[Values]:
        return with_weights(inputs[0]) if self.is_weighted else without_weights(inputs[0])

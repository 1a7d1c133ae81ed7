"""A column of categories."""

from rec.features.base import BaseFeature
from rec.features.config import Input, OneInputOptions
from rec.features.options import IdOptions
from rec.features.ragged import Ragged
from rec.features.values import Values


class IdConfig(OneInputOptions, IdOptions):
    """The options of an `id` feature."""

    def _check_dense(self) -> None:
        raise ValueError("an id feature needs one of hash_bucket_size, num_buckets and vocab_list")


class IdFeature(BaseFeature):
    """Categories, any number to a row, each of which picks a row of a table."""

    Config = IdConfig
    config: IdConfig

    @property
    def inputs(self) -> list[Input]:
        return [self.config.input]

    def compute(self, *inputs: Ragged[Values]) -> Ragged[Values]:
        return inputs[0]

"""The contract for a type of feature."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar

from rec.features.bucketizers import Bucketizer
from rec.features.config import FeatureConfig, Input
from rec.features.ragged import Ragged
from rec.features.spec import EmbeddingSpec, FeatureSpec
from rec.features.values import Values


class BaseFeature(ABC):
    """One operator. A subclass writes `inputs` and `compute`; an engine does all that is around them."""

    Config: ClassVar[type[FeatureConfig]] = FeatureConfig

    def __init__(self, config: Any) -> None:
        self.config: FeatureConfig = config
        self.bucketizer: Bucketizer | None = next(iter(self.config.bucketizers().values()), None)

    @property
    @abstractmethod
    def inputs(self) -> Sequence[Input]:
        """What `compute` is given, in order."""

    @abstractmethod
    def compute(self, *inputs: Ragged[Values]) -> Ragged[Values]:
        """Give a cell for each cell of the inputs, leaving empty those that should take the default.

        Cells are rows, or the items of a sequence. Several threads may call this at once. A `RecError`
        need only name the value.
        """

    @property
    def sequence_inputs(self) -> Sequence[Input]:
        """In a sequence, the inputs that hold items. The others are repeated for each item."""
        return [source for source in self.inputs if source.side == "item"] or self.inputs

    @property
    def separator(self) -> str | None:
        """Where the text of a cell is cut into values, if anywhere."""
        return self.config.separator

    @property
    def gives_numbers(self) -> bool:
        """Whether its values are measurements, `value_dim` to a cell, rather than names."""
        return self.bucketizer is None or self.bucketizer.takes_numbers

    @cached_property
    def spec(self) -> FeatureSpec:
        config, embedding = self.config, None
        if self.bucketizer:
            table = config.embedding_name or config.name
            embedding = EmbeddingSpec(
                table,
                self.bucketizer.rows,
                config.embedding_dim,
                config.pooling,
                config.pretrained,
                config.trainable,
                getattr(config, "zch", None),
            )
        usual_dim = 1 if self.gives_numbers or config.is_sequence else 0
        return FeatureSpec(
            config.name,
            embedding,
            value_dim=usual_dim if config.value_dim is None else config.value_dim,
            is_sequence=config.is_sequence,
            is_user=all(source.side == "user" for source in self.inputs),
        )

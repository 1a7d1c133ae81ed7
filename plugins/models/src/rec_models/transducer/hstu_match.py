"""Two towers, of which the user's is a transducer."""

from typing import Any, Self

from pydantic import PositiveInt, model_validator
from torch import Tensor, nn

from rec import Embedded, GroupKind, Layout, MatchModel
from rec.nn import MLP, MLPConfig
from rec_models.transducer.config import RowConfig, TransducerConfig
from rec_models.transducer.tokens import linear
from rec_models.transducer.transducer import Transducer, context_group, numbers_of


class HSTUMatch(MatchModel):
    """A retrieval model that applies HSTU to a history of items, actions and times.

    The output for the last token is the user's vector.

    Feature groups: `context` and `item`.
    """

    class Config(TransducerConfig, RowConfig, MatchModel.Config):
        """The options of the history and its layers, and of the item's tower."""

        item_tower: MLPConfig = MLPConfig(hidden_units=[])
        """The MLP over the group `item`."""
        output_dim: PositiveInt | None = 64
        """The width of the linear layer that ends each tower. With `null` there is no such layer, and the
        last layer of `item_tower` must be `dim` wide."""

        @model_validator(mode="after")
        def _check_request_time(self) -> Self:
            if self.request_time and not self.used_ages:
                raise ValueError("request_time has no effect without times and ages")
            return self

    @classmethod
    def groups(cls, config: Any) -> dict[str, GroupKind]:
        return context_group(config) | {"item": GroupKind.FLAT}

    @classmethod
    def reads(cls, config: Any) -> list[str]:
        return [*config.history, *cls.unscaled(config)]

    @classmethod
    def unscaled(cls, config: Any) -> list[str]:
        return numbers_of(config, [config])

    def __init__(self, config: Config, inputs: Layout) -> None:
        super().__init__(config, inputs)
        self.transducer = Transducer(config, config, inputs)
        self.item_tower = MLP(inputs.width("item"), config.item_tower)
        self.user_output, self.item_output = (
            linear(width, config.output_dim) if config.output_dim else nn.Identity()
            for width in (config.dim, self.item_tower.width)
        )

    def user_vectors(self, features: Embedded) -> Tensor:
        vectors: Tensor = self.user_output(self.transducer(features))
        return vectors

    def item_vectors(self, items: Tensor) -> Tensor:
        vectors: Tensor = self.item_output(self.item_tower(items))
        return vectors

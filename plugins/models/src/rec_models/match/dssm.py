"""DSSM (Huang et al., 2013)."""

from typing import Self

import torch
from pydantic import PositiveInt, model_validator
from torch import Tensor

from rec import Embedded, Layout, MatchModel
from rec_models.match.tower import TowerConfig, tower


class DSSM(MatchModel):
    """A two-tower retrieval model, with one MLP for the user and one for the item.

    Feature groups: `user` and `item`.
    """

    class Config(MatchModel.Config):
        """The options of the towers."""

        user_tower: TowerConfig = TowerConfig()
        """The MLP over the group `user`."""
        item_tower: TowerConfig = TowerConfig()
        """The MLP over the group `item`."""
        output_dim: PositiveInt | None = 64
        """The width of the linear layer that ends each tower. With `null` there is no such layer, and towers
        that end in a ReLU can then never give a negative score."""
        output_bias: bool = False
        """Whether the last linear layer has a bias. Early in training, a bias outweighs the small vectors and
        makes all cosines alike."""

        @model_validator(mode="after")
        def _check_bias(self) -> Self:
            if self.output_bias and not self.output_dim:
                raise ValueError("output_bias has no effect without an output_dim")
            return self

    def __init__(self, config: Config, inputs: Layout) -> None:
        super().__init__(config, inputs)
        self.user_groups = [name for name in self.groups(config) if name not in self.item_groups]
        self.user_tower, self.item_tower = (
            tower(sum(map(inputs.width, groups)), mlp, config.output_dim, bias=config.output_bias)
            for groups, mlp in [(self.user_groups, config.user_tower), (self.item_groups, config.item_tower)]
        )

    def user_vectors(self, features: Embedded) -> Tensor:
        vectors: Tensor = self.user_tower(torch.cat([features[name] for name in self.user_groups], dim=1))
        return vectors

    def item_vectors(self, items: Tensor) -> Tensor:
        vectors: Tensor = self.item_tower(items)
        return vectors

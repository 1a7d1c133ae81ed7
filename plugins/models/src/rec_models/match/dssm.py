"""DSSM (Huang et al., 2013)."""

from pydantic import PositiveInt
from torch import Tensor

from rec import Embedded, Layout, MatchModel
from rec_models.match.tower import TowerConfig, tower


class DSSM(MatchModel):
    """An MLP for the user and one for the item. Groups: `user` and `item`."""

    class Config(MatchModel.Config):
        """The options of the towers."""

        user_tower: TowerConfig = TowerConfig()
        """The MLP over the group `user`."""
        item_tower: TowerConfig = TowerConfig()
        """The MLP over the group `item`."""
        output_dim: PositiveInt = 64
        """The width of the linear layer that ends each tower."""

    def __init__(self, config: Config, inputs: Layout) -> None:
        super().__init__(config, inputs)
        self.user_tower = tower(inputs.width("user"), config.user_tower, config.output_dim)
        self.item_tower = tower(inputs.width("item"), config.item_tower, config.output_dim)

    def user_vectors(self, features: Embedded) -> Tensor:
        vectors: Tensor = self.user_tower(features["user"])
        return vectors

    def item_vectors(self, items: Tensor) -> Tensor:
        vectors: Tensor = self.item_tower(items)
        return vectors

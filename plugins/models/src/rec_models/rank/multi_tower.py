"""A tower for each group of features, and an MLP that joins them."""

from itertools import combinations

import torch
from pydantic import Field, PositiveInt, field_validator
from torch import Tensor, nn

from rec import Embedded, GroupKind, Layout, RankModel, RecError
from rec.nn import MLP, MLPConfig


class TowerConfig(MLPConfig):
    """The MLP over one group."""

    hidden_units: list[PositiveInt] = [256]
    """The width of each layer."""


class MultiTower(RankModel):
    """A separate MLP, called a tower, for each feature group, followed by an MLP that joins them.

    Feature groups: one named after each tower, and `encoded`, which holds the encoded histories and bypasses
    the towers.
    """

    class Config(MLPConfig, RankModel.Config):
        """The options of the MLP that joins the towers."""

        hidden_units: list[PositiveInt] = [128, 64]
        """The width of each layer after the towers."""
        towers: dict[str, TowerConfig] = Field({"deep": TowerConfig()}, min_length=1)
        """The tower of each feature group. A group that `feature_groups` does not list has every feature."""

        @field_validator("towers")
        @classmethod
        def _check_names(cls, towers: dict[str, TowerConfig]) -> dict[str, TowerConfig]:
            if "encoded" in towers:
                raise ValueError("'encoded' is the group of the encoded histories, and cannot name a tower")
            return towers

    @classmethod
    def groups(cls, config: Config) -> dict[str, GroupKind]:
        return dict.fromkeys(config.towers, GroupKind.FLAT) | {"encoded": GroupKind.ENCODED}

    def __init__(self, config: Config, inputs: Layout, outputs: int) -> None:
        super().__init__(config, inputs, outputs)
        # Sorted, so that reordering the job's keys cannot hand one tower another's saved weights.
        self.names = sorted(config.towers)
        for first, second in combinations(self.names, 2):
            is_meant = inputs.is_listed(first) and inputs.is_listed(second)
            if not is_meant and inputs.groups[first] == inputs.groups[second]:
                what = f"the towers {first!r} and {second!r} have the same features"
                raise RecError(what, where="towers", remedy="List each one's under feature_groups.")
        towers = [MLP(inputs.width(name), config.towers[name]) for name in self.names]
        self.towers = nn.ModuleList(towers)
        self.top = MLP(sum(tower.width for tower in towers) + inputs.width("encoded"), config)
        self.output = nn.Linear(self.top.width, outputs)

    def predict(self, features: Embedded) -> Tensor:
        towers = [tower(features[name]) for name, tower in zip(self.names, self.towers, strict=True)]
        logits: Tensor = self.output(self.top(torch.cat([*towers, features["encoded"]], dim=1)))
        return logits

"""DAT, the dual augmented two-tower model (Yu et al., 2021)."""

from collections.abc import Mapping
from typing import Any, Literal, cast

from pydantic import NonNegativeFloat
from torch import Tensor, nn
from torch.nn import functional

from rec import Embedded, GroupKind, Layout
from rec.nn import MLP
from rec_models.match.dssm import DSSM


class DAT(DSSM):
    """The dual augmented two-tower model, which extends `dssm` with an extra input vector for each tower.

    That vector learns to mimic the other tower's output on positive pairs.

    Feature groups: `user`, `user_augment`, `item` and `item_augment`.
    """

    class Config(DSSM.Config):
        """The options of the towers, and of the two mimic losses."""

        amm_u_weight: NonNegativeFloat = 0.5
        """The weight of the user's mimic loss, which is the squared distance between `user_augment`, scaled
        to unit length, and the item's vector."""
        amm_i_weight: NonNegativeFloat = 0.5
        """The weight of the item's mimic loss, which compares `item_augment` with the user's vector
        likewise."""
        amm_reduction: Literal["mean", "sum"] = "mean"
        """Whether the two mimic losses are averaged over a batch's rows, like the main loss, or summed."""

    item_groups = ("item", "item_augment")

    @classmethod
    def groups(cls, config: Any) -> dict[str, GroupKind]:
        return dict.fromkeys(["user", "user_augment", *cls.item_groups], GroupKind.FLAT)

    def __init__(self, config: Config, inputs: Layout) -> None:
        super().__init__(config, inputs)
        # A group of another width cannot be compared with a tower's output as it stands.
        self.projections, width = nn.ModuleDict(), config.output_dim or cast(MLP, self.user_tower[0]).width
        for name in ("user_augment", "item_augment"):
            own = inputs.width(name)
            self.projections[name] = nn.Identity() if own == width else nn.Linear(own, width, bias=False)

    def loss_terms(self, features: Embedded, outputs: tuple[Tensor, Tensor]) -> Mapping[str, Tensor]:
        (users, items), config, weights = outputs, self.config, features.row_weights
        if config.amm_reduction == "mean":
            weights = weights / weights.sum().clamp(min=1e-12)

        def distance(group: str, target: Tensor) -> Tensor:
            directions = functional.normalize(self.projections[group](features[group]).float(), dim=1)
            return (weights * (directions - target.detach()).square().sum(1)).sum()

        return {
            "amm_loss_u": config.amm_u_weight * distance("user_augment", items),
            "amm_loss_i": config.amm_i_weight * distance("item_augment", users),
        }

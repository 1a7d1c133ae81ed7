"""DCN V2 (Wang et al., 2021)."""

from typing import Literal

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from rec import Embedded, Layout, RankModel
from rec.nn import MLP, Linear, MLPConfig


class DCNv2(RankModel):
    """DCN V2: a cross network with a weight matrix in each layer, and an MLP in parallel with it or after it.

    Feature group: `deep`.
    """

    class Config(MLPConfig, RankModel.Config):
        """The options of the deep part."""

        structure: Literal["parallel", "stacked"] = "parallel"
        """Whether the MLP takes the features (`parallel`) or the output of the cross network (`stacked`)."""
        cross_layers: PositiveInt = 3
        """The number of cross layers. Each raises the degree of the feature crosses by one."""
        low_rank: PositiveInt | None = None
        """The rank of each cross layer's matrix. By default, the matrix has full rank."""
        backbone: MLPConfig | None = None
        """An MLP between the features and the cross network."""
        final: MLPConfig | None = None
        """An MLP before the output layer."""
        output_bias: bool = True
        """Whether the output layer has a bias."""

    def __init__(self, config: Config, inputs: Layout, outputs: int) -> None:
        super().__init__(config, inputs, outputs)
        width, no_layers = inputs.width("deep"), MLPConfig(hidden_units=[])
        self.stacked = config.structure == "stacked"
        self.backbone = MLP(width, config.backbone or no_layers)
        self.cross = MatrixCross(self.backbone.width, config.cross_layers, config.low_rank)
        self.deep = MLP(self.backbone.width if self.stacked else width, config)
        joined = self.deep.width if self.stacked else self.backbone.width + self.deep.width
        self.final = MLP(joined, config.final or no_layers)
        self.output = nn.Linear(self.final.width, outputs, bias=config.output_bias)

    def predict(self, features: Embedded) -> Tensor:
        flat = features["deep"]
        crossed = self.cross(self.backbone(flat))
        joined = self.deep(crossed) if self.stacked else torch.cat([crossed, self.deep(flat)], dim=1)
        logits: Tensor = self.output(self.final(joined))
        return logits


class MatrixCross(nn.Module):
    """[rows, width] to [rows, width], by layers of x ← x₀ ⊙ (W x + b) + x. With a rank, W = U Vᵀ."""

    def __init__(self, width: int, layers: int, rank: int | None) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Sequential(Linear(width, rank, bias=False), Linear(rank, width))
            if rank
            else Linear(width, width)
            for _ in range(layers)
        )

    def forward(self, first: Tensor) -> Tensor:
        crossed = first
        for layer in self.layers:
            crossed = torch.addcmul(crossed, first, layer(crossed))
        return crossed

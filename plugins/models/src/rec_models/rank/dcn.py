"""Deep & Cross Network (Wang et al., 2017)."""

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from rec import Embedded, Layout, RankModel
from rec.nn import MLP, MLPConfig


class DCN(RankModel):
    """The Deep & Cross Network, which runs a cross network and an MLP in parallel.

    Feature group: `deep`.
    """

    class Config(MLPConfig, RankModel.Config):
        """The options of the deep part."""

        cross_layers: PositiveInt = 3
        """The number of cross layers. Each raises the degree of the feature crosses by one."""
        final: MLPConfig | None = None
        """An MLP over the concatenated outputs of the cross network and the deep part, before the output
        layer."""
        output_bias: bool = True
        """Whether the output layer has a bias."""

    def __init__(self, config: Config, inputs: Layout, outputs: int) -> None:
        super().__init__(config, inputs, outputs)
        width = inputs.width("deep")
        self.cross = VectorCross(width, config.cross_layers)
        self.deep = MLP(width, config)
        self.final = MLP(width + self.deep.width, config.final or MLPConfig(hidden_units=[]))
        self.output = nn.Linear(self.final.width, outputs, bias=config.output_bias)

    def predict(self, features: Embedded) -> Tensor:
        flat = features["deep"]
        logits: Tensor = self.output(self.final(torch.cat([self.cross(flat), self.deep(flat)], dim=1)))
        return logits


class VectorCross(nn.Module):
    """[rows, width] to [rows, width], by layers of x ← x₀ (w · x) + b + x."""

    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.weights = nn.ModuleList(nn.Linear(width, 1, bias=False) for _ in range(layers))
        self.biases = nn.Parameter(torch.zeros(layers, width))

    def forward(self, first: Tensor) -> Tensor:
        crossed = first
        for weight, bias in zip(self.weights, self.biases, strict=True):
            crossed = first * weight(crossed) + bias + crossed
        return crossed

"""xDeepFM as TorchEasyRec builds it."""

from itertools import pairwise

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from rec import Embedded, GroupKind, Layout, RankModel
from rec.nn import MLP, MLPConfig


class XDeepFM(RankModel):
    """`xdeepfm` as TorchEasyRec computes it: the interaction layers have biases, and there is no linear part.

    Feature groups: `cin` and `deep`.
    """

    class Config(MLPConfig, RankModel.Config):
        """The options of the deep part."""

        cin_layers: list[PositiveInt] = Field([16, 16], min_length=1)
        """How many feature maps each layer of the interaction network has."""
        final: MLPConfig | None = None
        """An MLP over the concatenated outputs of both parts, before the output layer."""

    @classmethod
    def groups(cls, config: Config) -> dict[str, GroupKind]:
        return {"cin": GroupKind.FIELDS, "deep": GroupKind.FLAT}

    def __init__(self, config: Config, inputs: Layout, outputs: int) -> None:
        super().__init__(config, inputs, outputs)
        fields, _ = inputs.fields("cin")
        self.cin = nn.ModuleList(
            nn.Linear(before * fields, after) for before, after in pairwise([fields, *config.cin_layers])
        )
        self.deep = MLP(inputs.width("deep"), config)
        self.final = MLP(sum(config.cin_layers) + self.deep.width, config.final or MLPConfig(hidden_units=[]))
        self.output = nn.Linear(self.final.width, outputs)

    def predict(self, features: Embedded) -> Tensor:
        # With the fields last, as [rows, dim, fields], a layer is one matrix product.
        maps = first = features["cin"].mT.contiguous()
        sums = []
        for layer in self.cin:
            maps = layer((maps.unsqueeze(3) * first.unsqueeze(2)).flatten(2))
            sums.append(maps.sum(dim=1))
        logits: Tensor = self.output(self.final(torch.cat([*sums, self.deep(features["deep"])], dim=1)))
        return logits

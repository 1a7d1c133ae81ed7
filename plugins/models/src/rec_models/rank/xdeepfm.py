"""xDeepFM (Lian et al., 2018)."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from rec import Embedded, GroupKind, Layout, RankModel
from rec.nn import MLP, MLPConfig


class XDeepFM(RankModel):
    """A linear model, a compressed interaction network (CIN) and an MLP, in parallel.

    Feature groups: `wide`, `cin` and `deep`.
    """

    class Config(MLPConfig, RankModel.Config):
        """The options of the deep part."""

        cin_layers: list[PositiveInt] = Field([16, 16], min_length=1)
        """How many feature maps each layer of the interaction network has."""
        final: MLPConfig | None = None
        """An MLP over the concatenated outputs of the three parts. By default, the parts are added
        instead."""

    @classmethod
    def groups(cls, config: Config) -> dict[str, GroupKind]:
        return {"wide": GroupKind.FIRST_ORDER, "cin": GroupKind.FIELDS, "deep": GroupKind.FLAT}

    def __init__(self, config: Config, inputs: Layout, outputs: int) -> None:
        super().__init__(config, inputs, outputs)
        fields, _ = inputs.fields("cin")
        self.cin = CompressedInteractions(fields, config.cin_layers)
        self.deep = MLP(inputs.width("deep"), config)
        width = self.cin.width + self.deep.width
        self.final = MLP(outputs + width, config.final) if config.final else None
        self.output = nn.Linear(width if self.final is None else self.final.width, outputs)

    def predict(self, features: Embedded) -> Tensor:
        wide = features["wide"].sum(dim=1)
        parts = [self.cin(features["cin"]), self.deep(features["deep"])]
        if self.final is None:
            logits: Tensor = wide + self.output(torch.cat(parts, dim=1))
        else:
            logits = self.output(self.final(torch.cat([wide, *parts], dim=1)))
        return logits


class CompressedInteractions(nn.Module):
    """[rows, fields, dim] to [rows, self.width]: every layer's maps, each summed over dim.

    A map is a weighted sum of the elementwise products of each map of the layer before with each field.
    """

    def __init__(self, fields: int, maps: Sequence[int]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Linear(before * fields, after, bias=False) for before, after in pairwise([fields, *maps])
        )
        self.width = sum(maps)

    def forward(self, fields: Tensor) -> Tensor:
        # With the fields last, as [rows, dim, fields], a layer is one matrix product.
        maps = first = fields.mT.contiguous()
        *inner, last = self.layers
        sums = []
        for layer in inner:
            maps = layer((maps.unsqueeze(3) * first.unsqueeze(2)).flatten(2))
            sums.append(maps.sum(dim=1))
        # Only the sums of the last maps are needed, and summing first divides that layer's work by dim.
        sums.append(last((maps.mT @ first).flatten(1)))
        return torch.cat(sums, dim=1)

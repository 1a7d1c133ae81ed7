"""Wide & Deep (Cheng et al., 2016)."""

import torch
from torch import Tensor, nn

from rec import Embedded, GroupKind, Layout, RankModel
from rec.nn import MLP, MLPConfig


class WideAndDeep(RankModel):
    """Wide & Deep: a linear model over the ids, in parallel with an MLP.

    Feature groups: `wide` and `deep`.
    """

    class Config(MLPConfig, RankModel.Config):
        """The options of the deep part."""

        final: MLPConfig | None = None
        """An MLP over the concatenated wide and deep parts. By default, the parts are added instead."""

    @classmethod
    def groups(cls, config: Config) -> dict[str, GroupKind]:
        return {"wide": GroupKind.FIRST_ORDER, "deep": GroupKind.FLAT}

    def __init__(self, config: Config, inputs: Layout, outputs: int) -> None:
        super().__init__(config, inputs, outputs)
        self.deep = MLP(inputs.width("deep"), config)
        self.final = MLP(outputs + self.deep.width, config.final) if config.final else None
        self.output = nn.Linear((self.deep if self.final is None else self.final).width, outputs)

    def predict(self, features: Embedded) -> Tensor:
        wide = features["wide"].sum(dim=1)
        deep = self.deep(features["deep"])
        if self.final is None:
            logits: Tensor = wide + self.output(deep)
        else:
            logits = self.output(self.final(torch.cat([wide, deep], dim=1)))
        return logits

"""DeepFM (Guo et al., 2017)."""

import torch
from torch import Tensor, nn

from rec import Embedded, GroupKind, Layout, RankModel
from rec.nn import MLP, MLPConfig
from rec_models.layers.pairwise import pairwise_products


class DeepFM(RankModel):
    """A factorization machine and an MLP that share the same embeddings.

    Feature groups: `wide`, `fm` and `deep`.
    """

    class Config(MLPConfig, RankModel.Config):
        """The options of the deep part."""

        final: MLPConfig | None = None
        """An MLP over the concatenated first-order, pairwise and deep parts. By default, the parts are added
        instead."""

    @classmethod
    def groups(cls, config: Config) -> dict[str, GroupKind]:
        return {"wide": GroupKind.FIRST_ORDER, "fm": GroupKind.FIELDS, "deep": GroupKind.FLAT}

    def __init__(self, config: Config, inputs: Layout, outputs: int) -> None:
        super().__init__(config, inputs, outputs)
        _, dim = inputs.fields("fm")
        self.deep = MLP(inputs.width("deep"), config)
        self.final = MLP(outputs + dim + self.deep.width, config.final) if config.final else None
        self.output = nn.Linear((self.deep if self.final is None else self.final).width, outputs)
        # A softmax would cancel one sum added to every output, so each weighs the products in its own way.
        self.pair_weights = (
            nn.Parameter(torch.randn(dim, outputs)) if outputs > 1 and self.final is None else None
        )

    def predict(self, features: Embedded) -> Tensor:
        first_order = features["wide"].sum(dim=1)
        deep = self.deep(features["deep"])
        # These come last, so that the deep part's gradient is added to theirs in place.
        pairs = pairwise_products(features["fm"])
        if self.final is not None:
            logits: Tensor = self.output(self.final(torch.cat([first_order, pairs, deep], dim=1)))
        elif self.pair_weights is not None:
            logits = first_order + pairs @ self.pair_weights + self.output(deep)
        else:
            logits = first_order + pairs.sum(dim=1, keepdim=True) + self.output(deep)
        return logits

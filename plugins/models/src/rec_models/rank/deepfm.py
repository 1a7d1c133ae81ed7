"""DeepFM (Guo et al., 2017)."""

from torch import Tensor, nn

from rec import Embedded, GroupKind, Layout, RankModel
from rec.nn import MLP, MLPConfig


class DeepFM(RankModel):
    """A factorization machine and an MLP over the same vectors. Groups: `wide`, `fm` and `deep`."""

    class Config(MLPConfig, RankModel.Config):
        """The options of the deep part."""

    @classmethod
    def groups(cls, config: Config) -> dict[str, GroupKind]:
        return {"wide": GroupKind.FIRST_ORDER, "fm": GroupKind.FIELDS, "deep": GroupKind.FLAT}

    def __init__(self, config: Config, inputs: Layout, outputs: int) -> None:
        super().__init__(config, inputs, outputs)
        self.deep = MLP(inputs.width("deep"), config)
        self.output = nn.Linear(self.deep.width, outputs)

    def predict(self, features: Embedded) -> Tensor:
        first_order = features["wide"].sum(dim=1)
        second_order = pairwise_products(features["fm"]).sum(dim=1, keepdim=True)
        deep: Tensor = self.output(self.deep(features["deep"]))
        return first_order + second_order + deep


def pairwise_products(fields: Tensor) -> Tensor:
    """[rows, fields, dim] to [rows, dim]: the sum, over pairs of fields, of their elementwise product."""
    return 0.5 * (fields.sum(dim=1).square() - fields.square().sum(dim=1))

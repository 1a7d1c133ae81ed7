"""The Tree-based Deep Model (Zhu et al., 2018)."""

from typing import ClassVar

from torch import Tensor, nn

from rec import Embedded, Layout, RankModel
from rec.nn import MLP, MLPConfig


class TDM(RankModel):
    """The tree-based deep model, which retrieves items by searching a tree whose leaves are the items.

    It scores a user against any node of the tree. For the paper's history encoder, use `window_attention`
    under `sequences`.

    Feature group: `deep`.
    """

    class Config(MLPConfig, RankModel.Config):
        """The options of the MLP. Those of the tree are in the job's `tree` block."""

    task = "tree_retrieval"
    kinds: ClassVar = ("ranking", "probability", "classes")

    def __init__(self, config: Config, inputs: Layout, outputs: int) -> None:
        super().__init__(config, inputs, outputs)
        self.deep = MLP(inputs.width("deep"), config)
        self.output = nn.Linear(self.deep.width, outputs)

    def predict(self, features: Embedded) -> Tensor:
        logits: Tensor = self.output(self.deep(features["deep"]))
        return logits

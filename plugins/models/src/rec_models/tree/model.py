"""The Tree-based Deep Model (Zhu et al., 2018)."""

from typing import ClassVar

from torch import Tensor, nn

from rec import Embedded, Layout, RankModel
from rec.nn import MLP, MLPConfig


class TDM(RankModel):
    """Scores a user against any node of a tree whose leaves are the items. Group: `deep`.

    The paper's history encoder is `window_attention`, under `sequences`.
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

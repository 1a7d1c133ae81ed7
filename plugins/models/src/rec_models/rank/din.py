"""Deep Interest Network (Zhou et al., 2018)."""

from torch import Tensor, nn

from rec import Embedded, Layout, RankModel, RecError
from rec.nn import MLP, MLPConfig


class DIN(RankModel):
    """An MLP over the features and over each history, as the candidate attends to it. Group: `deep`."""

    class Config(MLPConfig, RankModel.Config):
        """The options of the MLP. Those of the attention are the encoder's, under `sequences`."""

    def __init__(self, config: Config, inputs: Layout, outputs: int) -> None:
        super().__init__(config, inputs, outputs)
        if not config.sequences:
            remedy = "List one, as in sequences: [{history: [item_history], query: [item_id]}]."
            raise RecError("din needs a history to attend to", where="sequences", remedy=remedy)
        self.deep = MLP(inputs.width("deep"), config)
        self.output = nn.Linear(self.deep.width, outputs)

    def predict(self, features: Embedded) -> Tensor:
        logits: Tensor = self.output(self.deep(features["deep"]))
        return logits

"""Deep Interest Network (Zhou et al., 2018)."""

from torch import Tensor, nn

from rec import Embedded, Layout, RankModel, RecError
from rec.nn import MLP, MLPConfig


class DIN(RankModel):
    """The Deep Interest Network: an MLP over the features and over a summary of each history.

    The summary weighs the history's items by attention from the candidate item.

    Feature group: `deep`.
    """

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

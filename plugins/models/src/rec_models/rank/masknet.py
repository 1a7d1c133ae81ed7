"""MaskNet (Wang et al., 2021)."""

from torch import Tensor, nn

from rec import Embedded, Layout, RankModel
from rec_models.layers.mask import MaskBlocks, MaskNetConfig


class MaskNet(RankModel):
    """Blocks that multiply their input by a mask computed from the row's features, followed by an MLP.

    Feature group: `deep`.
    """

    class Config(MaskNetConfig, RankModel.Config):
        """The options of the blocks, and of the MLP after them."""

        output_bias: bool = True
        """Whether the output layer has a bias."""

    def __init__(self, config: Config, inputs: Layout, outputs: int) -> None:
        super().__init__(config, inputs, outputs)
        self.masked = MaskBlocks(inputs.width("deep"), config)
        self.output = nn.Linear(self.masked.width, outputs, bias=config.output_bias)

    def predict(self, features: Embedded) -> Tensor:
        logits: Tensor = self.output(self.masked(features["deep"]))
        return logits

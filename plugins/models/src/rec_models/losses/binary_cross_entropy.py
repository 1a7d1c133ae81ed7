"""The loss for yes-or-no labels."""

from pydantic import Field
from torch import Tensor
from torch.nn import functional

from rec import BaseLoss, LabelRange


class BinaryCrossEntropy(BaseLoss):
    """Cross-entropy of one logit against a label from 0 to 1. The score is the probability of 1."""

    class Config(BaseLoss.Config):
        label_smoothing: float = Field(0.0, ge=0, lt=1)
        """Moves each label towards 0.5 by this share. At 0.1, the labels 0 and 1 become 0.05 and 0.95."""

    config: Config
    kind = "probability"
    label_range = LabelRange(0, 1)
    default_metrics = ("auc", "log_loss")

    def predictions(self, outputs: Tensor) -> Tensor:
        return outputs[:, 0].sigmoid()

    def per_row(self, outputs: Tensor, labels: Tensor) -> Tensor:
        targets = labels.float()
        if smoothing := self.config.label_smoothing:
            targets = targets * (1 - smoothing) + smoothing / 2
        return functional.binary_cross_entropy_with_logits(outputs[:, 0], targets, reduction="none")

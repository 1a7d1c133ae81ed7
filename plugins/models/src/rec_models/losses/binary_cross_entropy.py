"""The loss for yes-or-no labels."""

from torch import Tensor
from torch.nn import functional

from rec import BaseLoss, LabelRange


class BinaryCrossEntropy(BaseLoss):
    """Cross-entropy of one logit against a label from 0 to 1. The score is the probability of 1."""

    kind = "probability"
    label_range = LabelRange(0, 1)
    default_metrics = ("auc", "log_loss")

    def predictions(self, outputs: Tensor) -> Tensor:
        return outputs[:, 0].sigmoid()

    def per_row(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return functional.binary_cross_entropy_with_logits(outputs[:, 0], labels.float(), reduction="none")

"""The loss for regression."""

from torch import Tensor

from rec import BaseLoss, LabelRange


class L2(BaseLoss):
    """The squared error. The score is the model's output as it is."""

    kind = "value"
    label_range = LabelRange()
    default_metrics = ("mse", "mae")

    def predictions(self, outputs: Tensor) -> Tensor:
        return outputs[:, 0]

    def per_row(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return (outputs[:, 0] - labels.float()).square()

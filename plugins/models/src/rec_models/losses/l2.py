"""The loss for regression."""

from torch import Tensor

from rec import BaseLoss, LabelRange


class L2(BaseLoss):
    """The squared error. The score is in the label's own unit."""

    class Config(BaseLoss.Config):
        scale_labels: bool = True
        """Multiply the model's output by the labels' standard deviation and add their mean, so that training
        starts at the right scale. Switch it off for a model that bounds its own output."""

    config: Config
    kind = "value"
    label_range = LabelRange()
    default_metrics = ("mse", "mae")

    @property
    def scales_labels(self) -> bool:
        return self.config.scale_labels

    def predictions(self, outputs: Tensor) -> Tensor:
        return outputs[:, 0]

    def per_row(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return (outputs[:, 0] - labels.float()).square()

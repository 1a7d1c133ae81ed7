"""The loss for one class out of several."""

from pydantic import Field
from torch import Tensor
from torch.nn import functional

from rec import BaseLoss, LabelRange


class SoftmaxCrossEntropy(BaseLoss):
    """Cross-entropy of a logit for each class. The score is a list of the classes' probabilities."""

    class Config(BaseLoss.Config):
        num_classes: int = Field(ge=2)
        """How many classes there are. Labels number them from 0."""
        label_smoothing: float = Field(0.0, ge=0, lt=1)
        """The share of each label that is spread evenly over all classes."""

    config: Config
    kind = "classes"
    default_metrics = ("accuracy", "log_loss")

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.outputs = config.num_classes
        self.label_range = LabelRange(0, config.num_classes - 1, whole=True)

    def predictions(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(dim=1)

    def per_row(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(
            outputs, labels.long(), reduction="none", label_smoothing=self.config.label_smoothing
        )

"""Focal loss (Lin et al., 2017)."""

from pydantic import Field
from torch import Tensor
from torch.nn import functional

from rec import BaseLoss, LabelRange


class Focal(BaseLoss):
    """Binary cross-entropy in which easy rows count less. Its scores rank well, but are not calibrated."""

    class Config(BaseLoss.Config):
        gamma: float = Field(2.0, ge=0, allow_inf_nan=False)
        """Each row's loss is multiplied by the probability of the wrong class, raised to this power."""
        alpha: float = Field(0.5, gt=0, lt=1)
        """The weight of positive rows. Negative rows get `1 - alpha`."""

    config: Config
    kind = "probability"
    label_range = LabelRange(0, 1)
    default_metrics = ("auc", "log_loss")

    def predictions(self, outputs: Tensor) -> Tensor:
        return outputs[:, 0].sigmoid()

    def per_row(self, outputs: Tensor, labels: Tensor) -> Tensor:
        gamma, alpha, logits = self.config.gamma, self.config.alpha, outputs[:, 0].float()
        log_yes, log_no = functional.logsigmoid(logits), functional.logsigmoid(-logits)
        # Powers are taken in logs: below a gamma of 1, that of a saturated probability has no gradient.
        if_positive = -alpha * (gamma * log_no).exp() * log_yes
        if_negative = -(1 - alpha) * (gamma * log_yes).exp() * log_no
        return labels * if_positive + (1 - labels) * if_negative

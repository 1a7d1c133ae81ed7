"""TorchEasyRec's forms of two losses."""

from torch import Tensor
from torch.nn import functional

from rec_models.losses.focal import Focal
from rec_models.losses.jrc import JRC


class ConstantFactorFocal(Focal):
    """`focal` as TorchEasyRec computes it: no gradient flows through the factor that scales each row."""

    def per_row(self, outputs: Tensor, labels: Tensor) -> Tensor:
        gamma, alpha, logits = self.config.gamma, self.config.alpha, outputs[:, 0].float()
        yes, targets = logits.detach().sigmoid(), labels.float()
        factors = (alpha * (1 - yes) ** gamma).mul(targets) + ((1 - alpha) * yes**gamma).mul(1 - targets)
        return factors * functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")


class EveryRowJRC(JRC):
    """`jrc` as TorchEasyRec computes it: a row of weight 0 still competes with the rest of its group."""

    groups_weightless_rows = True

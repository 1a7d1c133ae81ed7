"""Joint optimization of ranking and calibration (Sheng et al., 2023)."""

import math

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from rec import BaseLoss, LabelRange


class JRC(BaseLoss):
    """A logit for no click and one for a click. The score is the probability of a click.

    The logit of a row's label competes twice: with the row's other logit, which calibrates, and with the
    same logit of all the rows of its group in the batch, which ranks.
    """

    class Config(BaseLoss.Config):
        grouping_key: str = Field(min_length=1)
        """The input column that names a row's context, such as its session. It need not be a feature."""
        alpha: float = Field(0.5, ge=0, le=1)
        """The weight of calibration. Ranking has the rest."""

    config: Config
    kind = "probability"
    outputs = 2
    label_range = LabelRange(0, 1, whole=True)
    default_metrics = ("auc", "log_loss")

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.grouping_key = config.grouping_key

    def predictions(self, outputs: Tensor) -> Tensor:
        return (outputs[:, 1] - outputs[:, 0]).sigmoid()

    def per_row(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """The loss of rows that are alone in their groups, and so have nothing to rank against."""
        return self.config.alpha * functional.cross_entropy(outputs, labels.long(), reduction="none")

    def per_row_in_groups(self, outputs: Tensor, labels: Tensor, groups: Tensor) -> Tensor:
        logits = outputs.float()
        ranking = functional.nll_loss(_log_softmax_within(groups, logits), labels.long(), reduction="none")
        return self.per_row(logits, labels) + (1 - self.config.alpha) * ranking


def _log_softmax_within(groups: Tensor, logits: Tensor) -> Tensor:
    """[rows, 2] to [rows, 2], each column over the rows of each group. There are no more groups than rows."""
    places = groups[:, None].expand_as(logits)
    peaks = torch.full_like(logits, -math.inf).scatter_reduce(0, places, logits.detach(), "amax")
    shifted = logits - peaks.gather(0, places)
    totals = torch.zeros_like(logits).scatter_add(0, places, shifted.exp())
    return shifted - totals.gather(0, places).log()

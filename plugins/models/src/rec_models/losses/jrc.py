"""Joint optimization of ranking and calibration (Sheng et al., 2023)."""

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from rec import BaseLoss, LabelRange

_NO_RIVAL = -1e30
"""A logit that adds nothing to a softmax. Infinity would make NaN of a group with one label."""


class JRC(BaseLoss):
    """Joint ranking and calibration: trains scores that are calibrated and also rank well within a group.

    The model gives one logit for no click and one for a click, and the score is the probability of a click.
    For calibration, the logit of a row's label competes with the row's other logit. For ranking, it competes
    with the same logit of the batch's rows that are in the same group and have the other label.
    """

    class Config(BaseLoss.Config):
        grouping_key: str = Field(min_length=1)
        """The input column that says which group a row belongs to, such as its session. It need not be a
        feature."""
        alpha: float = Field(0.5, ge=0, le=1)
        """The weight of the calibration term. The ranking term gets `1 - alpha`."""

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
        logits, own = outputs.float(), labels.long().unsqueeze(1)
        # In the column of a row's own label, it is no rival of the others.
        rivals = _log_sum_exp_within(groups, logits.scatter(1, own, _NO_RIVAL))
        ranking = functional.softplus((rivals - logits).gather(1, own)[:, 0])
        return self.per_row(logits, labels) + (1 - self.config.alpha) * ranking


def _log_sum_exp_within(groups: Tensor, logits: Tensor) -> Tensor:
    """[rows, 2] to [rows, 2], each column over the rows of each group. There are no more groups than rows."""
    places = groups[:, None].expand_as(logits)
    highest = torch.full_like(logits, _NO_RIVAL).scatter_reduce(0, places, logits.detach(), "amax")
    peaks = highest.gather(0, places)
    totals = torch.zeros_like(logits).scatter_add(0, places, (logits - peaks).exp())
    return peaks + totals.gather(0, places).log()

"""Variational dropout, which learns how well a model can do without each feature (Chang et al., 2017)."""

from collections.abc import Mapping
from typing import Annotated

import torch
from pydantic import Field, FiniteFloat
from torch import Tensor, nn

from rec.config.base import Config

_TEMPERATURE = 0.1


class DropoutConfig(Config):
    """Learn a drop rate for each feature of a group, by which `rec rank-features` ranks them."""

    penalty: FiniteFloat = Field(0.001, ge=0)
    """What is added to the loss for each feature that is kept. A feature that lowers the loss by less than
    this is dropped."""
    groups: Annotated[list[str], Field(min_length=1)] | None = None
    """The feature groups to which the dropout applies. By default, all that have more than one feature."""
    initial_std: FiniteFloat = Field(0.0, ge=0)
    """The standard deviation of the initial logits of the dropout rates. At 0, every rate starts at 0.5."""


class GroupDropout(nn.Module):
    """Drops each of a row's features at its learned rate, and outside training scales it by the rest."""

    def __init__(self, group: str, widths: Mapping[str, int], config: DropoutConfig) -> None:
        """`widths` is how many places each feature takes along the second axis of the group's tensor."""
        super().__init__()
        self.group, self.features, self._penalty = group, list(widths), config.penalty
        self.logits = nn.Parameter(torch.randn(len(widths)) * config.initial_std)
        owners = torch.repeat_interleave(torch.tensor(list(widths.values())))
        self.owners = nn.Buffer(owners, persistent=False)

    def forward(self, features: Tensor) -> Tensor:
        logits = self.logits.unsqueeze(0)
        if self.training:  # A smooth stand-in for a coin toss, so that the rate has a gradient.
            noise = torch.rand(features.shape[0], logits.shape[1], device=logits.device).logit(1e-7)
            logits = (logits + noise) / _TEMPERATURE
        kept = torch.sigmoid(-logits).index_select(1, self.owners)
        return features * (kept if features.ndim == 2 else kept.unsqueeze(2))

    def penalty(self) -> Tensor:
        return self._penalty * torch.sigmoid(-self.logits).sum()

    def rates(self) -> dict[str, float]:
        """Each feature's drop rate, the lowest first."""
        pairs = zip(self.features, self.logits.sigmoid().tolist(), strict=True)
        return dict(sorted(pairs, key=lambda pair: pair[1]))

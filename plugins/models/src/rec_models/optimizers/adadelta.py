"""Adadelta (Zeiler, 2012)."""

from collections.abc import Sequence

import torch
from pydantic import Field, PositiveFloat

from rec import BaseOptimizer
from rec_models.optimizers.decaying import DecayingConfig


class Adadelta(BaseOptimizer):
    """Adadelta, which sizes each step by the ratio of past steps to past gradients. It is never fused."""

    class Config(DecayingConfig):
        lr: PositiveFloat = 1.0
        """The learning rate, which multiplies each step."""
        rho: float = Field(0.95, ge=0, lt=1)
        """The decay of the running means of the squared gradients and of the squared steps."""
        eps: PositiveFloat = 1e-6
        """A small number that is added to both running means."""

    config: Config

    def build(self, parameters: Sequence[torch.nn.Parameter]) -> torch.optim.Optimizer:
        config = self.config
        return torch.optim.Adadelta(
            parameters, lr=config.lr, rho=config.rho, eps=config.eps, weight_decay=config.weight_decay
        )

"""RMSprop (Tieleman and Hinton, 2012)."""

from collections.abc import Sequence

import torch
from pydantic import Field, PositiveFloat

from rec import BaseOptimizer
from rec_models.optimizers.decaying import DecayingConfig


class RMSprop(BaseOptimizer):
    """RMSprop, which scales steps by the recent size of the gradient. It is never fused."""

    class Config(DecayingConfig):
        alpha: float = Field(0.99, ge=0, lt=1)
        """The decay of the squared gradient's running mean."""
        eps: PositiveFloat = 1e-8
        """A small number that is added to the denominator."""

    config: Config

    def build(self, parameters: Sequence[torch.nn.Parameter]) -> torch.optim.Optimizer:
        config = self.config
        return torch.optim.RMSprop(
            parameters, lr=config.lr, alpha=config.alpha, eps=config.eps, weight_decay=config.weight_decay
        )

"""Stochastic gradient descent."""

from collections.abc import Sequence
from typing import Self

import torch
from pydantic import Field, model_validator

from rec import BaseOptimizer, FusedKernel, RecError
from rec_models.optimizers.decaying import DecayingConfig


class SGD(BaseOptimizer):
    """Stochastic gradient descent. With momentum, it is not fused on embedding tables."""

    class Config(DecayingConfig):
        momentum: float = Field(0.0, ge=0, lt=1)
        """The share of the last step that carries over."""
        dampening: float = Field(0.0, ge=0, lt=1)
        """The share of each gradient that is kept out of the momentum."""
        nesterov: bool = False
        """Use Nesterov momentum, which looks one step ahead."""

        @model_validator(mode="after")
        def _check_momentum(self) -> Self:
            if (self.dampening or self.nesterov) and not self.momentum:
                raise RecError("dampening and nesterov need momentum", remedy="Set momentum.")
            if self.dampening and self.nesterov:
                raise RecError("dampening and nesterov exclude each other", remedy="Remove one.")
            return self

    config: Config

    def build(self, parameters: Sequence[torch.nn.Parameter]) -> torch.optim.Optimizer:
        config = self.config
        return torch.optim.SGD(
            parameters,
            lr=config.lr,
            momentum=config.momentum,
            dampening=config.dampening,
            nesterov=config.nesterov,
            weight_decay=config.weight_decay,
        )

    def fused(self) -> FusedKernel | None:
        return None if self.config.momentum or self.config.weight_decay else FusedKernel("exact_sgd")

"""Stochastic gradient descent."""

from collections.abc import Sequence

import torch
from pydantic import Field

from rec import BaseOptimizer, FusedKernel


class SGD(BaseOptimizer):
    """Plain gradient steps. With momentum, tables are trained unfused."""

    class Config(BaseOptimizer.Config):
        momentum: float = Field(0.0, ge=0, lt=1)
        """The share of the last step that carries over."""

    config: Config

    def build(self, parameters: Sequence[torch.nn.Parameter]) -> torch.optim.Optimizer:
        return torch.optim.SGD(parameters, lr=self.config.lr, momentum=self.config.momentum)

    def fused(self) -> FusedKernel | None:
        return None if self.config.momentum else FusedKernel("exact_sgd")

"""Adam (Kingma and Ba, 2015)."""

from collections.abc import Sequence

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat

from rec import BaseOptimizer, FusedKernel


class Adam(BaseOptimizer):
    """Steps scaled by running moments of the gradient. On tables it is fused only on a GPU."""

    class Config(BaseOptimizer.Config):
        beta1: float = Field(0.9, ge=0, lt=1)
        """The decay of the gradient's running mean."""
        beta2: float = Field(0.999, ge=0, lt=1)
        """The decay of the squared gradient's running mean."""
        eps: PositiveFloat = 1e-8
        """Added to the denominator."""
        weight_decay: NonNegativeFloat = 0.0
        """L2: this share of each weight is added to its gradient at every step."""

    config: Config

    def build(self, parameters: Sequence[torch.nn.Parameter]) -> torch.optim.Optimizer:
        betas = self.config.beta1, self.config.beta2
        return torch.optim.Adam(
            parameters,
            lr=self.config.lr,
            betas=betas,
            eps=self.config.eps,
            weight_decay=self.config.weight_decay,
            fused=True,
        )

    def fused(self) -> FusedKernel | None:
        if self.config.weight_decay:
            return None
        return FusedKernel(
            "adam",
            options={"beta1": self.config.beta1, "beta2": self.config.beta2, "eps": self.config.eps},
            state_names={"momentum1": "exp_avg", "momentum2": "exp_avg_sq"},
            needs_gpu=True,
        )

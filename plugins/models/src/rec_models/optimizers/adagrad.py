"""Adagrad (Duchi et al., 2011)."""

from collections.abc import Sequence

import torch
from pydantic import NonNegativeFloat, PositiveFloat

from rec import BaseOptimizer, FusedKernel
from rec_models.optimizers.decaying import DecayingConfig


class Adagrad(BaseOptimizer):
    """Each weight's steps shrink with the gradients that it has seen, so rare ids still learn."""

    class Config(DecayingConfig):
        lr: PositiveFloat = 0.01
        """The learning rate."""
        eps: PositiveFloat = 1e-8
        """Added to the denominator."""
        initial_accumulator_value: NonNegativeFloat = 0.0
        """Where each sum of squared gradients starts."""

    config: Config

    def build(self, parameters: Sequence[torch.nn.Parameter]) -> torch.optim.Optimizer:
        return torch.optim.Adagrad(
            parameters,
            lr=self.config.lr,
            weight_decay=self.config.weight_decay,
            eps=self.config.eps,
            initial_accumulator_value=self.config.initial_accumulator_value,
        )

    def fused(self) -> FusedKernel | None:
        if self.config.weight_decay:
            return None
        return FusedKernel(
            "exact_adagrad",
            options={"eps": self.config.eps},
            state_names={"momentum1": "sum"},
            initial_state={"momentum1": self.config.initial_accumulator_value},
        )

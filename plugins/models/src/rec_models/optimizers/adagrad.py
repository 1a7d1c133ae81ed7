"""Adagrad (Duchi et al., 2011)."""

from collections.abc import Sequence
from typing import Self

import torch
from pydantic import NonNegativeFloat, PositiveFloat, model_validator

from rec import BaseOptimizer, FusedKernel, RecError
from rec_models.optimizers.decaying import DecayingConfig


class Adagrad(BaseOptimizer):
    """Adagrad, in which a weight's steps shrink as its gradients add up, so rare ids still learn."""

    class Config(DecayingConfig):
        lr: PositiveFloat = 0.01
        """The learning rate."""
        eps: PositiveFloat = 1e-8
        """A small number that is added to the denominator."""
        initial_accumulator_value: NonNegativeFloat = 0.0
        """The initial value of each sum of squared gradients."""
        lookup_decay: NonNegativeFloat = 0.0
        """L2 regularization for embedding tables: each row that a batch looks up is multiplied by this number
        and added to its gradient."""

        @model_validator(mode="after")
        def _check_decays(self) -> Self:
            if self.weight_decay and self.lookup_decay:
                raise RecError("weight_decay and lookup_decay exclude each other", remedy="Remove one.")
            return self

    config: Config

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.fused_only = config.lookup_decay > 0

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
            options={"eps": self.config.eps, "weight_decay": self.config.lookup_decay},
            state_names={"momentum1": "sum"},
            initial_state={"momentum1": self.config.initial_accumulator_value},
        )

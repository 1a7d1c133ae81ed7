"""Adam on the rows that a batch looks up."""

from collections.abc import Sequence

import torch
from pydantic import NonNegativeFloat

from rec import BaseOptimizer, FusedKernel
from rec_models.optimizers.adam import MOMENTS, MomentsConfig


class LazyAdam(BaseOptimizer):
    """Adam for large tables. Only the rows that a batch looks up change, on CPUs and GPUs alike."""

    class Config(MomentsConfig):
        lookup_decay: NonNegativeFloat = 0.0
        """Each row that a batch looks up shrinks by this share times the learning rate, as in AdamW."""

    config: Config
    fused_only = True

    def build(self, parameters: Sequence[torch.nn.Parameter]) -> torch.optim.Optimizer:
        raise TypeError("LazyAdam is only a fused kernel")

    def fused(self) -> FusedKernel:
        options = self.config.kernel_options() | {"weight_decay": self.config.lookup_decay}
        return FusedKernel("adam", options, MOMENTS)

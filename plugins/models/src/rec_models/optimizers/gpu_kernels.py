"""Optimizers for tables that exist only as FBGEMM's GPU kernels. Each changes only the rows of a batch."""

from collections.abc import Sequence
from typing import ClassVar

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat

from rec import BaseOptimizer, FusedKernel
from rec_models.optimizers.adam import MOMENTS, MomentsConfig

_LEAST_DECAY = 1e-10
"""LAMB and LARS divide by the norm of a row's step. For a zero gradient, only the decay keeps it above 0.

This much is lost beside any real gradient, and its square still fits in a float32.
"""


class _GpuKernel(BaseOptimizer):
    class Config(BaseOptimizer.Config):
        lookup_decay: NonNegativeFloat = 0.0
        """The kernel's own weight decay. Unlike `weight_decay`, it reaches only rows that are looked up."""

    fused_only = True

    def build(self, parameters: Sequence[torch.nn.Parameter]) -> torch.optim.Optimizer:
        raise TypeError(f"{type(self).__name__} is only a fused kernel")


class _WithMoments(_GpuKernel):
    class Config(MomentsConfig, _GpuKernel.Config):
        pass

    config: Config
    _kernel: ClassVar[str]
    _least_decay: ClassVar[float] = _LEAST_DECAY

    def fused(self) -> FusedKernel:
        decay = max(self.config.lookup_decay, self._least_decay)
        options = self.config.kernel_options() | {"weight_decay": decay}
        return FusedKernel(self._kernel, options, MOMENTS, needs_gpu=True, needs_whole_rows=True)


class LAMB(_WithMoments):
    """Adam's step, scaled to each row's norm (You et al., 2020). For sharded tables on GPUs."""

    _kernel = "lamb"


class PartialRowwiseLAMB(_WithMoments):
    """LAMB with one second moment for each row. For sharded tables on GPUs."""

    _kernel = "partial_row_wise_lamb"


class PartialRowwiseAdam(_WithMoments):
    """Adam with one second moment for each row. For sharded tables on GPUs."""

    _kernel = "partial_row_wise_adam"
    _least_decay = 0.0


class LARS(_GpuKernel):
    """SGD with momentum, scaled to each row's norm (You et al., 2017). For sharded tables on GPUs."""

    class Config(_GpuKernel.Config):
        momentum: float = Field(0.9, ge=0, lt=1)
        """The share of the last step that carries over."""
        eta: PositiveFloat = 0.001
        """The trust coefficient: a step's size as a share of the row's norm, before the rate."""

    config: Config

    def fused(self) -> FusedKernel:
        config = self.config
        decay = max(config.lookup_decay, _LEAST_DECAY)
        options = {"momentum": config.momentum, "eta": config.eta, "weight_decay": decay}
        return FusedKernel(
            "lars_sgd", options, {"momentum1": "momentum_buffer"}, needs_gpu=True, needs_whole_rows=True
        )

"""Optimizers for tables that exist only as FBGEMM's GPU kernels. Each changes only the rows of a batch."""

from collections.abc import Sequence
from typing import ClassVar

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat

from rec import BaseOptimizer, FusedKernel
from rec_models.optimizers.adam import MOMENTS, MomentsConfig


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

    def fused(self) -> FusedKernel:
        options = self.config.kernel_options() | {"weight_decay": self.config.lookup_decay}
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
        options = {"momentum": config.momentum, "eta": config.eta, "weight_decay": config.lookup_decay}
        return FusedKernel(
            "lars_sgd", options, {"momentum1": "momentum_buffer"}, needs_gpu=True, needs_whole_rows=True
        )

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
        """The weight decay of the fused GPU kernel. Unlike `weight_decay`, it applies only to the rows that a
        batch looks up."""

    fused_only = True
    _scales_to_rows: ClassVar[bool] = True

    def build(self, parameters: Sequence[torch.nn.Parameter]) -> torch.optim.Optimizer:
        raise TypeError(f"{type(self).__name__} is only a fused kernel")

    def _describe(self, name: str, options: dict[str, float], states: dict[str, str]) -> FusedKernel:
        decay = max(self.config.lookup_decay, _LEAST_DECAY if self._scales_to_rows else 0.0)
        return FusedKernel(
            name,
            options | {"weight_decay": decay},
            states,
            needs_gpu=True,
            needs_whole_rows=True,
            needs_nonzero_rows=self._scales_to_rows,
        )


class _WithMoments(_GpuKernel):
    class Config(MomentsConfig, _GpuKernel.Config):
        pass

    config: Config
    _kernel: ClassVar[str]

    def fused(self) -> FusedKernel:
        return self._describe(self._kernel, self.config.kernel_options(), MOMENTS)


class LAMB(_WithMoments):
    """Adam with each step scaled to the norm of the table's row (You et al., 2020).

    It trains only sharded embedding tables on GPUs.
    """

    _kernel = "lamb"


class PartialRowwiseLAMB(_WithMoments):
    """LAMB with one second moment for each row. It trains only sharded embedding tables on GPUs."""

    _kernel = "partial_row_wise_lamb"


class PartialRowwiseAdam(_WithMoments):
    """Adam with one second moment for each row. It trains only sharded embedding tables on GPUs."""

    _kernel = "partial_row_wise_adam"
    _scales_to_rows = False


class LARS(_GpuKernel):
    """SGD with momentum, with each step scaled to the norm of the table's row (You et al., 2017).

    It trains only sharded embedding tables on GPUs.
    """

    class Config(_GpuKernel.Config):
        momentum: float = Field(0.9, ge=0, lt=1)
        """The share of the last step that carries over."""
        eta: PositiveFloat = 0.001
        """The trust coefficient: the size of a step as a share of the row's norm, before the learning rate is
        applied."""

    config: Config

    def fused(self) -> FusedKernel:
        options = {"momentum": self.config.momentum, "eta": self.config.eta}
        return self._describe("lars_sgd", options, {"momentum1": "momentum_buffer"})

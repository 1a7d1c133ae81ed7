"""Adam (Kingma and Ba, 2015) and AdamW (Loshchilov and Hutter, 2019)."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat

from rec import BaseOptimizer, FusedKernel
from rec_models.optimizers.decaying import DecayingConfig

MOMENTS = {"momentum1": "exp_avg", "momentum2": "exp_avg_sq"}


class MomentsConfig(BaseOptimizer.Config):
    beta1: float = Field(0.9, ge=0, lt=1)
    """The decay of the gradient's running mean."""
    beta2: float = Field(0.999, ge=0, lt=1)
    """The decay of the squared gradient's running mean."""
    eps: PositiveFloat = 1e-8
    """A small number that is added to the denominator."""

    def kernel_options(self) -> dict[str, Any]:
        return {"beta1": self.beta1, "beta2": self.beta2, "eps": self.eps}


class Adam(BaseOptimizer):
    """Adam, which scales steps by running moments of the gradient. On tables, it is fused only on a GPU."""

    class Config(MomentsConfig, DecayingConfig):
        amsgrad: bool = False
        """Use AMSGrad, which divides by the largest second moment so far. The optimizer is then not fused on
        embedding tables."""

    config: Config
    _torch_class: ClassVar[type[torch.optim.Adam]] = torch.optim.Adam

    def build(self, parameters: Sequence[torch.nn.Parameter]) -> torch.optim.Optimizer:
        config = self.config
        return self._torch_class(
            parameters,
            lr=config.lr,
            betas=(config.beta1, config.beta2),
            eps=config.eps,
            weight_decay=config.weight_decay,
            amsgrad=config.amsgrad,
            fused=True,
        )

    def fused(self) -> FusedKernel | None:
        if self.config.weight_decay or self.config.amsgrad:
            return None
        return FusedKernel("adam", self.config.kernel_options(), MOMENTS, needs_gpu=True)


class AdamW(Adam):
    """Adam with decoupled weight decay, which shrinks the weights directly and does not enter the moments."""

    class Config(Adam.Config):
        weight_decay: NonNegativeFloat = 0.01
        """Each step shrinks every weight by this share times the learning rate. Above 0, the optimizer is not
        fused on embedding tables."""

    _torch_class = torch.optim.AdamW

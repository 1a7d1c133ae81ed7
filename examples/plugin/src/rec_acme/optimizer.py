"""Signum (Bernstein et al., 2018)."""

import torch
from pydantic import Field

import rec


class Signum(rec.BaseOptimizer):
    """Moves each weight by `lr`, against the sign of its momentum. No kernel fuses it into a table."""

    class Config(rec.BaseOptimizer.Config):
        momentum: float = Field(0.9, ge=0, lt=1)
        """The decay of the gradient's running mean."""

    def build(self, parameters):
        return _Signum(parameters, {"lr": self.config.lr, "momentum": self.config.momentum})


class _Signum(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                # Checkpoints keep the tensors in `state`.
                state = self.state[weight]
                if "mean" not in state:
                    state["mean"] = torch.zeros_like(weight)
                state["mean"].lerp_(weight.grad, 1 - group["momentum"])
                weight.sub_(state["mean"].sign(), alpha=group["lr"])

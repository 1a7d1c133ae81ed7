"""Adagrad with one accumulator for each row."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from rec import FusedKernel
from rec_models.optimizers.adagrad import Adagrad


class RowwiseAdagrad(Adagrad):
    """Adagrad with one accumulator for each row of a table, which nearly halves the table's memory.

    The accumulator sums the mean squared gradient of the row's weights.
    """

    def build(self, parameters: Sequence[torch.nn.Parameter]) -> torch.optim.Optimizer:
        return _Unfused(parameters, self.config)

    def fused(self) -> FusedKernel | None:
        kernel = super().fused()
        return kernel and replace(kernel, name="exact_row_wise_adagrad", needs_whole_rows=True)


class _Unfused(torch.optim.Optimizer):
    """TorchRec's `RowWiseAdagrad` shapes its sums otherwise than the kernel, so could not resume from it."""

    def __init__(self, parameters: Sequence[torch.nn.Parameter], config: Adagrad.Config) -> None:
        super().__init__(
            parameters, {"lr": config.lr, "eps": config.eps, "weight_decay": config.weight_decay}
        )
        for weight in parameters:
            self.state[weight]["sum"] = weight.new_full(
                weight.shape[:1] or (1,), config.initial_accumulator_value
            )

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    sums = self.state[weight]["sum"]
                    gradient = weight.grad.add(weight, alpha=group["weight_decay"]).reshape(len(sums), -1)
                    sums += gradient.square().mean(1)
                    gradient /= sums.sqrt().unsqueeze(1) + group["eps"]
                    weight.sub_(gradient.view_as(weight), alpha=group["lr"])

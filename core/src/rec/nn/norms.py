"""Layers that use a batch's statistics."""

import torch
from torch import Tensor, nn
from torch.nn import functional


class BatchNorm(nn.BatchNorm1d):
    """With fewer than two rows, as when a batch's histories are empty, it uses its running statistics."""

    def forward(self, input: Tensor) -> Tensor:
        if self.training and len(input) > 1:
            return super().forward(input)
        return functional.batch_norm(
            input, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps
        )


class Dice(nn.Module):
    """A PReLU whose bend follows the data's mean and spread (Zhou et al., 2018)."""

    def __init__(self, width: int, eps: float = 1e-8) -> None:
        super().__init__()
        self.norm = BatchNorm(width, eps=eps, affine=False)
        self.alpha = nn.Parameter(torch.zeros(width))

    def forward(self, values: Tensor) -> Tensor:
        gate: Tensor = self.norm(values).sigmoid()
        return values * (gate + (1 - gate) * self.alpha)

"""Sequences without padding."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor


@dataclass
class Jagged:
    """The items of all rows, end to end."""

    values: Tensor
    """[items, dim]"""
    lengths: Tensor
    """[rows]"""

    @cached_property
    def owners(self) -> Tensor:
        """[items]: the row of each item."""
        return torch.repeat_interleave(self.lengths.long(), output_size=len(self.values))

    def sum(self, weights: Tensor | None = None) -> Tensor:
        """[rows, dim], zero for an empty row. `weights` has one number per item."""
        values = self.values if weights is None else self.values * weights.unsqueeze(1)
        return values.new_zeros(len(self.lengths), values.shape[1]).index_add_(0, self.owners, values)

    def mean(self, weights: Tensor | None = None) -> Tensor:
        return self.sum(weights) / self.lengths.clamp(min=1).unsqueeze(1)

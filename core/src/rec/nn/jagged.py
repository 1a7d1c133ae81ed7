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

    @cached_property
    def positions(self) -> Tensor:
        """[items]: the place of each item in its row, from 0."""
        starts = self.lengths.cumsum(0) - self.lengths
        return torch.arange(len(self.values), device=self.values.device) - starts[self.owners]

    def head(self, limit: int | None) -> "Jagged":
        """The first `limit` items of each row. None keeps all."""
        if limit is None:
            return self
        return Jagged(self.values[self.positions < limit], self.lengths.clamp(max=limit))

"""Sequences without padding. Sizes are read from `shape`, since `len` would fix them in a traced graph."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor


@dataclass
class Jagged:
    """A list of vectors for each row, stored end to end without padding. An empty row reduces to zeros.

    Examples:
        >>> import torch
        >>> from rec.nn import Jagged
        >>> items = Jagged(torch.tensor([[1.0], [3.0], [5.0]]), lengths=torch.tensor([2, 0, 1]))
        >>> items.mean().tolist()
        [[2.0], [0.0], [5.0]]
    """

    values: Tensor
    """[items, dim]"""
    lengths: Tensor
    """[rows]"""
    host_lengths: Tensor | None = None
    """A copy of `lengths` on the CPU, if there is one. It gives shapes without a wait for a GPU."""

    def with_values(self, values: Tensor) -> "Jagged":
        """The same rows, with another vector for each item."""
        return Jagged(values, self.lengths, self.host_lengths)

    def on_host(self) -> "Jagged":
        """The same rows on the CPU, for their lengths and positions. Items on a GPU leave their vectors."""
        if self.lengths.is_cpu:
            return self
        if self.host_lengths is None:
            self.host_lengths = self.lengths.cpu()
        return Jagged(torch.empty(self.values.shape[0], 0), self.host_lengths)

    @cached_property
    def owners(self) -> Tensor:
        """[items]: the row of each item."""
        return torch.repeat_interleave(self.lengths.long(), output_size=self.values.shape[0])

    @cached_property
    def positions(self) -> Tensor:
        """[items]: the position of each item in its row, from 0."""
        starts = self.lengths.cumsum(0) - self.lengths
        return torch.arange(self.values.shape[0], device=self.values.device) - self.spread(starts)

    def spread(self, per_row: Tensor) -> Tensor:
        """[rows, ...] to [items, ...]: each item gets its row's."""
        return per_row.index_select(0, self.owners)

    def sum(self, weights: Tensor | None = None) -> Tensor:
        """[rows, dim]. `weights` has one number per item."""
        return self._weighted_sum(weights).to(self.values.dtype)

    def mean(self, weights: Tensor | None = None) -> Tensor:
        """[rows, dim]: the sum over the number of items."""
        return (self._weighted_sum(weights) / self.lengths.clamp(min=1).unsqueeze(1)).to(self.values.dtype)

    def max(self) -> Tensor:
        """[rows, dim]"""
        return self._max(self.values).masked_fill((self.lengths == 0).unsqueeze(1), 0)

    def softmax(self, scores: Tensor) -> Tensor:
        """[items] to [items]: weights that sum to 1 in each row, in at least single precision."""
        scores = _widened(scores)
        powers = (scores - self.spread(self._max(scores.detach().unsqueeze(1)).squeeze(1))).exp()
        return powers / self.spread(self._sum(powers))

    def first(self) -> Tensor:
        """[rows, dim]: each row's first item. Unlike `head`, it does not wait for a GPU."""
        starts = (self.lengths.cumsum(0) - self.lengths).masked_fill(self.lengths == 0, self.values.shape[0])
        return torch.cat([self.values, self.values.new_zeros(1, self.values.shape[1])]).index_select(
            0, starts
        )

    def head(self, limit: int | None) -> "Jagged":
        """The first `limit` items of each row. None keeps all."""
        if limit is None:
            return self
        if not self.lengths.is_cpu:
            return self.keep(self.on_host().positions < limit)
        return Jagged(self.values[self.positions < limit], self.lengths.clamp(max=limit))

    def keep(self, mask: Tensor) -> "Jagged":
        """The items that `mask`, [items], marks. A mask on the CPU spares items on a GPU a wait."""
        if mask.is_cpu and not self.lengths.is_cpu:
            kept, device = (
                Jagged(torch.arange(len(mask)), self.on_host().lengths).keep(mask),
                self.lengths.device,
            )
            values = self.values.index_select(0, kept.values.to(device, non_blocking=True))
            return Jagged(values, kept.lengths.to(device, non_blocking=True), kept.lengths)
        return Jagged(self.values[mask], self._sum(mask.to(self.lengths.dtype)))

    def padded(self) -> tuple[Tensor, Tensor]:
        """[rows, longest, dim] with zeros after each row's items, and [rows, longest]: which are items."""
        if torch.compiler.is_exporting():  # Tracing treats sizes of 0 and 1 as special cases.
            longest: Any = self.lengths.max().clamp(min=2).item()
            torch._check(longest >= 2)
        else:
            longest = int(self.on_host().lengths.max()) if len(self.values) else 0
        padded = self.values.new_zeros(self.lengths.shape[0], longest, self.values.shape[1])
        is_item = torch.arange(longest, device=self.lengths.device) < self.lengths.unsqueeze(1)
        return padded.index_put_((self.owners, self.positions), self.values), is_item

    def _weighted_sum(self, weights: Tensor | None) -> Tensor:
        values = _widened(self.values)
        return self._sum(values if weights is None else values * weights.unsqueeze(1))

    def _sum(self, per_item: Tensor) -> Tensor:
        sums = per_item.new_zeros(self.lengths.shape[0], *per_item.shape[1:])
        return sums.index_add_(0, self.owners, per_item)

    def _max(self, per_item: Tensor) -> Tensor:
        lowest = per_item.new_full((self.lengths.shape[0], per_item.shape[1]), -torch.inf)
        return lowest.scatter_reduce(0, self.owners.unsqueeze(1).expand_as(per_item), per_item, "amax")


def _widened(values: Tensor) -> Tensor:
    """A running sum in half precision stalls after a few hundred items. Ids stay exact."""
    is_float = values.is_floating_point()
    return values.to(torch.promote_types(values.dtype, torch.float32)) if is_float else values

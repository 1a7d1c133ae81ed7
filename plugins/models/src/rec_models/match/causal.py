"""Attention from each of a history's items to itself and to older ones."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from rec.nn import Jagged

SHORTEST_BUCKET = 4


class Buckets:
    """A batch's rows, oldest item first, in padded blocks whose lengths double.

    Most histories are far shorter than the longest, and attention costs the square of the padded length.
    """

    def __init__(self, history: Jagged) -> None:
        lengths = history.lengths.long()
        ends, longest = lengths.cumsum(0), int(lengths.max()) if len(lengths) else 0
        first_slots = torch.zeros_like(lengths)
        blocks: list[Tensor] = []
        above, limit = 0, SHORTEST_BUCKET
        # Even a batch with no items has a block, so that every weight gets a gradient.
        while above < max(longest, 1):
            rows = ((lengths > above) & (lengths <= limit)).nonzero().squeeze(1)
            steps = torch.arange(min(limit, max(longest, 1)), device=lengths.device)
            taken = sum(block.numel() for block in blocks)
            first_slots[rows] = taken + len(steps) * torch.arange(len(rows), device=lengths.device)
            # Padding repeats the newest item. It comes last, where no real item looks.
            blocks.append(ends[rows, None] - 1 - steps.minimum(lengths[rows, None] - 1))
            above, limit = limit, 2 * limit
        self._shapes = [block.shape for block in blocks]
        self._items = torch.cat([block.flatten() for block in blocks])
        self._slots = history.spread(first_slots + lengths - 1) - history.positions

    def map(self, function: Callable[[Tensor], Tensor], values: Tensor) -> Tensor:
        """[items, width] through a function of [rows, length, width], to [items, its width]."""
        blocks = values.index_select(0, self._items).split([shape.numel() for shape in self._shapes])
        results = [
            function(block.unflatten(0, shape)).flatten(0, 1)
            for block, shape in zip(blocks, self._shapes, strict=True)
        ]
        return torch.cat(results).index_select(0, self._slots)


class CausalAttention(nn.Module):
    """Each item's query, key and value, [items, 3 * dim], to [items, dim].

    Order enters as a learned bias for each distance. Unlike a position, a distance means the same to an
    item in the middle of a history, where it is trained, and to the newest, where it is used.
    """

    def __init__(self, heads: int, max_distance: int, weigh: Callable[[Tensor, Tensor], Tensor]) -> None:
        """`weigh` turns logits, and which of them look at a newer item, into weights."""
        super().__init__()
        self.weigh = weigh
        self.distance_bias = nn.Parameter(-torch.arange(1.0, max_distance + 2).log().repeat(heads, 1))

    def forward(self, projected: Tensor, buckets: Buckets) -> Tensor:
        return buckets.map(self._attend, projected)

    def _attend(self, block: Tensor) -> Tensor:
        heads, known = self.distance_bias.shape
        # Each is [rows, heads, length, head width].
        queries, keys, values = block.unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4)
        steps = torch.arange(block.shape[1], device=block.device)
        distances = steps.unsqueeze(1) - steps
        bias = self.distance_bias[:, distances.clamp(0, known - 1)]
        weights = self.weigh(queries @ keys.mT * keys.shape[3] ** -0.5 + bias, distances < 0)
        attended: Tensor = weights @ values
        return attended.transpose(1, 2).flatten(2)

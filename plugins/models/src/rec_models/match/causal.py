"""Attention from each of a history's items to itself and to older ones."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from rec.nn import Jagged, pad_rows

SHORTEST_BUCKET = 4


class Buckets:
    """A batch's rows, oldest item first, in padded blocks whose lengths double.

    Most histories are far shorter than the longest, and attention costs the square of the padded length.
    """

    def __init__(self, history: Jagged, heads: int) -> None:
        lengths = history.on_host().lengths.numpy().astype(np.int64)
        ends, self.longest = lengths.cumsum(), int(lengths.max(initial=1))
        self._count = history.values.shape[0]
        self._shapes: list[tuple[int, int, int]] = []
        sources, slots = [], np.empty((history.values.shape[0], heads), np.int64)
        each_head, taken, above, limit = np.arange(heads), 0, 0, SHORTEST_BUCKET
        # Even a batch with no items has a block, so that every weight gets a gradient.
        while above < self.longest:
            rows = np.flatnonzero((lengths > above) & (lengths <= limit))[:, None]
            steps = np.arange(min(limit, self.longest))
            # Padding repeats the newest item. It comes last, where no real item looks.
            items = ends[rows] - 1 - np.minimum(steps, lengths[rows] - 1)
            real = np.flatnonzero(steps < lengths[rows])
            slots[items.ravel()[real]] = taken + real[:, None] + items.size * each_head
            sources.append((3 * heads * items.ravel() + each_head[:, None]).ravel())
            self._shapes.append((heads, len(rows), len(steps)))
            taken, above, limit = taken + heads * items.size, limit, 2 * limit
        # One gather lays out all queries, then all keys, then all values, as the products need them.
        of_thirds = np.concatenate(sources) + heads * np.arange(3)[:, None]
        self._sources = torch.from_numpy(of_thirds).flatten().to(history.values.device, non_blocking=True)
        self._slots = pad_rows(torch.from_numpy(slots)).to(history.values.device, non_blocking=True)

    def drop(self, dropout: nn.Dropout, padded: Tensor) -> Tensor:
        """Dropout that draws nothing for the padding, so that a seed's masks do not depend on it."""
        return pad_rows(dropout(padded[: self._count])) if dropout.training and dropout.p else padded

    def map(self, attend: Callable[[Tensor, Tensor, Tensor], Tensor], projected: Tensor) -> Tensor:
        """[items, 3 * dim] to [items, dim], where the items are padded by `pad_rows`.

        `attend` takes queries, keys and values. Each, like its result, is [heads, rows, length, width].
        """
        width, count = projected.shape[1] // (3 * self._slots.shape[1]), len(self._shapes)
        shapes = 3 * self._shapes
        parts = projected.reshape(-1, width).index_select(0, self._sources).split([*map(math.prod, shapes)])
        blocks = [part.view(*shape, width) for part, shape in zip(parts, shapes, strict=True)]
        results = torch.cat([attend(*blocks[index::count]).flatten(0, 2) for index in range(count)])
        return results.index_select(0, self._slots.flatten()).view(len(projected), projected.shape[1] // 3)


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
        steps = torch.arange(buckets.longest, device=projected.device)
        distances = steps.unsqueeze(1) - steps
        known = distances.clamp(0, self.distance_bias.shape[1] - 1).flatten()
        bias = self.distance_bias.index_select(1, known).view(-1, 1, *distances.shape)
        is_newer = distances < 0

        def attend(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            length, width = keys.shape[2:]
            logits = bias[:, :, :length, :length].add(queries @ keys.mT, alpha=width**-0.5)
            return self.weigh(logits, is_newer[:length, :length]) @ values

        return buckets.map(attend, projected)

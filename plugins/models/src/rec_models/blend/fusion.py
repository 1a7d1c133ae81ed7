"""Weighted reciprocal rank fusion (Cormack et al., 2009), and the search for its weights."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rec.task import Int64s

_OFFSETS_TRIED = (5.0, 1.0, 20.0, 60.0)
_SHARES_TRIED = tuple(tenths / 10 for tenths in range(10))


class Fusion(NamedTuple):
    """An item scores the sum, over the lists that hold it, of weight / (rank_offset + rank)."""

    weights: tuple[float, ...]
    rank_offset: float


class Proposals:
    """Several models' lists for the same rows. Each is [rows, depth] item indices, padded with -1."""

    def __init__(self, lists: Sequence[Int64s]) -> None:
        # Entries go rank by rank, so that a tie is won by the better rank and never by the item's index.
        self._items = np.stack(lists, axis=2, dtype=np.int32).reshape(len(lists[0]), -1)
        order = self._items.argsort(axis=1, kind="stable")
        is_first = np.diff(np.take_along_axis(self._items, order, 1), prepend=-2) != 0
        starts = np.maximum.accumulate(is_first * np.arange(order.shape[1]), axis=1)
        self._firsts = np.empty_like(self._items)
        """For each entry, the first one in its row that has the same item."""
        np.put_along_axis(self._firsts, order, np.take_along_axis(order, starts, 1), 1)

    def best(self, fusion: Fusion, k: int) -> tuple[Int64s, NDArray[np.float32]]:
        """Item indices and scores, both [rows, k] and best first. A short list ends in -1 and -inf."""
        (rows, width), weights = self._items.shape, np.array(fusion.weights)
        ranks = np.arange(1, width // len(weights) + 1)
        points = (weights / (fusion.rank_offset + ranks[:, None])).ravel() * (self._items >= 0)
        cells = self._firsts + width * np.arange(rows)[:, None]
        sums = np.bincount(cells.ravel(), points.ravel(), rows * width).reshape(rows, width)
        order = np.argsort(-sums, axis=1, kind="stable")[:, :k]
        items, scores = np.take_along_axis(self._items, order, 1), np.take_along_axis(sums, order, 1)
        return np.where(scores > 0, items, -1).astype(np.int64), np.where(scores > 0, scores, -np.inf).astype(
            np.float32
        )


def alone(model: int, models: int) -> tuple[float, ...]:
    """The weights that give one model's own list."""
    return tuple(float(each == model) for each in range(models))


def chosen_fusion(
    measure: Callable[[Fusion], float],
    models: int,
    weights: Sequence[float] | None,
    rank_offset: float | None,
) -> Fusion:
    """Choose what is None, so that `measure` is highest.

    The search starts from the best model alone, and changes one model's share or the offset at a time. It
    takes only a change that is better, so the result is never worse than that model.
    """
    quality, offsets = cache(measure), _OFFSETS_TRIED if rank_offset is None else (rank_offset,)
    starts = [tuple(weights)] if weights else [alone(model, models) for model in range(models)]
    best = max((Fusion(each, offsets[0]) for each in starts), key=quality)
    for _ in range(2):
        for model in range(0 if weights else models):
            tried = [best._replace(weights=_with_share(best.weights, model, x)) for x in _SHARES_TRIED]
            best = max([best, *tried], key=quality)
        best = max([best, *(best._replace(rank_offset=each) for each in offsets)], key=quality)
    return best


def _with_share(weights: tuple[float, ...], model: int, share: float) -> tuple[float, ...]:
    """The other models divide the rest in their present proportions."""
    if not (others := sum(weights[:model] + weights[model + 1 :])):
        return weights
    return tuple(
        share if each == model else round(weight / others * (1 - share), 6)
        for each, weight in enumerate(weights)
    )

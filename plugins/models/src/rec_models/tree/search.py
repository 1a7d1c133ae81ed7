"""Beam search: from the root down, only the children of each level's best nodes are scored."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from rec import Batch, RecError
from rec.task import Int64s, Network
from rec_models.retrieval.filters import Found, Mask, Search
from rec_models.retrieval.search import ItemLists, lists_at
from rec_models.tree.pairs import Nodes, users_of
from rec_models.tree.tree import Tree, ranges

Score = Callable[[Int64s, Int64s], NDArray[np.float32]]
"""From the rows of some users and a node for each, to the score of each pair."""

_PAIRS_SCORED_AT_A_TIME = 4096
_PAIRS_HELD_AT_A_TIME = 1 << 20


def scorer(network: Network, device: torch.device, nodes: Nodes, batch: Batch) -> Score:
    """Scores for the users of a batch: the chance that a node leads to the user's item."""
    users = users_of(batch)

    @torch.no_grad()
    def score(rows: Int64s, wanted: Int64s) -> NDArray[np.float32]:
        scores = np.empty(len(rows), np.float32)
        for start in range(0, len(rows), _PAIRS_SCORED_AT_A_TIME):
            some = slice(start, start + _PAIRS_SCORED_AT_A_TIME)
            (found,) = network.predictions(nodes.paired(wanted[some], users, rows[some]).to(device))
            scores[some] = (found if found.ndim == 1 else found[:, 1]).cpu().numpy()
        if not np.isfinite(scores).all():
            remedy = "Look for extreme values among the numbers in the input, or train with a lower rate."
            raise RecError("some scores are NaN or infinite", remedy=remedy)
        return scores

    return score


@dataclass(frozen=True)
class Beam:
    """A search that keeps `width` nodes of each level, and enters only those that lead to an allowed item."""

    tree: Tree
    width: int
    is_open: list[Mask]
    """For each level, which nodes lead to an allowed item."""

    @classmethod
    def of(cls, tree: Tree, width: int, allowed: Mask | None = None) -> "Beam":
        items = tree.levels[-1].nodes
        is_open = [np.ones(len(items), np.bool_) if allowed is None else allowed[items]]
        for level in tree.levels[:0:-1]:
            is_open.append(np.logical_or.reduceat(is_open[-1], level.bounds[:-1]))
        return cls(tree, min(width, tree.item_count), is_open[::-1])

    def search(self, score: Score, seen: ItemLists | None) -> Search:
        def search(rows: Int64s, depth: int) -> Found:
            found = np.full((len(rows), depth), -1), np.full((len(rows), depth), -np.inf, np.float32)
            own = lists_at(seen, rows)
            # Each kept node has an allowed item, so this many nodes fill a list even if all seen ones come.
            widths = np.maximum(self.width, depth + (np.zeros_like(rows) if own is None else own.lengths))
            fan = max(-(-len(level) // (len(level.bounds) - 1)) for level in self.tree.levels)
            step = max(1, _PAIRS_HELD_AT_A_TIME // min(widths.max(initial=1) * fan, self.tree.item_count))
            for start in range(0, len(rows), step):
                some = np.arange(start, min(start + step, len(rows)))
                owners, items = self._candidates(score, rows[some], widths[some])
                if (hidden := lists_at(own, some)) is not None:
                    size = self.tree.item_count + 1  # An unknown item, -1, must match no other row's.
                    keys = np.arange(len(some)).repeat(hidden.lengths) * size + hidden.values
                    is_new = ~np.isin(owners * size + items, keys)
                    owners, items = owners[is_new], items[is_new]
                scores = score(rows[some][owners], items)
                ranks = _ranks(owners, scores, items)
                best = ranks < depth
                at = some[owners[best]], ranks[best]
                found[0][at], found[1][at] = items[best], scores[best]
            return found

        return search

    def _candidates(self, score: Score, rows: Int64s, widths: Int64s) -> tuple[Int64s, Int64s]:
        """The items that the beam reaches, each with the position of its user in `rows`."""
        owners, places, levels = np.arange(len(rows)), np.zeros(len(rows), np.int64), self.tree.levels
        for level, is_open in zip(levels, self.is_open, strict=True):
            sizes = level.bounds[places + 1] - level.bounds[places]
            owners, places = owners.repeat(sizes), ranges(level.bounds[places], sizes)
            owners, places = owners[is_open[places]], places[is_open[places]]
            if level is not levels[-1]:
                # A user whose nodes all fit in the beam needs no scores.
                is_kept = (np.bincount(owners, minlength=len(rows)) <= widths)[owners]
                crowded, nodes = owners[~is_kept], level.nodes[places[~is_kept]]
                is_kept[~is_kept] = _ranks(crowded, score(rows[crowded], nodes), nodes) < widths[crowded]
                owners, places = owners[is_kept], places[is_kept]
        return owners, levels[-1].nodes[places]


def _ranks(owners: Int64s, scores: NDArray[Any], nodes: Int64s) -> Int64s:
    """Each pair's rank among its owner's, from 0. The owners ascend. Of equal scores, the first node wins."""
    ranks = np.empty(len(owners), np.int64)
    ranks[np.lexsort([nodes, -scores, owners])] = np.arange(len(owners)) - np.searchsorted(owners, owners)
    return ranks

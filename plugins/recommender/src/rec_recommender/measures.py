"""How good some users' lists are."""

import numpy as np

from rec.task import Floats, Int64s
from rec_recommender.dataset import Mask
from rec_tools.bootstrap import estimate_mean

K = 10
"""The length of the lists that are measured."""

_FEW_USERS = 200


def ndcg(hits: Mask, counts: Int64s) -> Floats:
    """For each row of `hits`, [users, K], of a user who had `counts` items in all."""
    discounts = 1 / np.log2(np.arange(K) + 2)
    return np.asarray(hits @ discounts / discounts.cumsum()[counts.clip(max=K) - 1])


def is_clearly_better(quality: Floats, other: Floats) -> bool:
    """Whether the mean gain over the same users is more than its standard error, or twice that for few."""
    gains = quality - other
    errors = 2 if len(gains) < _FEW_USERS else 1
    return len(gains) > 1 and bool(gains.mean() > errors * gains.std(ddof=1) / np.sqrt(len(gains)))


def list_metrics(lists: Int64s, hits: Mask, counts: Int64s, surprise: Floats, items: int) -> dict[str, float]:
    """`surprise` is each item's novelty, and `items` says how many could be recommended."""
    if not len(lists):
        return {}
    shown = lists[lists >= 0]
    return {
        f"ndcg@{K}": float(ndcg(hits, counts).mean()),
        f"recall@{K}": float((hits.sum(axis=1) / counts).mean()),
        f"hit_rate@{K}": float(hits.any(axis=1).mean()),
        f"coverage@{K}": len(np.unique(shown)) / items,
        f"novelty@{K}": float(surprise[shown].sum() / max(1, len(shown))),
    }


def list_intervals(
    lists: Int64s, hits: Mask, counts: Int64s, surprise: Floats, proposed: Int64s
) -> dict[str, tuple[float, float]]:
    """95% intervals of the metrics that are means over users, where these are many enough and differ.

    `proposed` says how many of each user's items were among their candidates.
    """
    lengths = (lists >= 0).sum(axis=1)
    novelty = (surprise[lists] * (lists >= 0)).sum(axis=1) / lengths.clip(min=1)
    estimates = {
        f"ndcg@{K}": estimate_mean(ndcg(hits, counts)),
        f"recall@{K}": estimate_mean(hits.sum(axis=1) / counts),
        f"hit_rate@{K}": estimate_mean(hits.sum(axis=1) > 0),
        f"novelty@{K}": estimate_mean(novelty, lengths),
        "candidate_recall": estimate_mean(proposed / counts),
    }
    intervals = {name: estimate.interval() for name, estimate in estimates.items()}
    return {name: (each.low, each.high) for name, each in intervals.items() if each.low < each.high}

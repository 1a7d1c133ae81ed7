"""What a retrieval model's metrics are given."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

RANKING = np.dtype([("item", np.int64), ("hit", np.bool_)])
"""Predictions, [rows, k], best first: an item's index in the catalogue or -1, and whether it is relevant."""
TRUTH = np.dtype([("relevant", np.int64), ("candidates", np.int64)])
"""Labels, [rows]: how many distinct items are relevant, at least one, and how many there are to rank."""


def as_ranking(items: NDArray[Any], hits: NDArray[Any]) -> NDArray[Any]:
    ranking = np.empty(items.shape, RANKING)
    ranking["item"], ranking["hit"] = items, hits
    return ranking


def as_truth(relevant: NDArray[Any], candidates: int) -> NDArray[Any]:
    truth = np.empty(len(relevant), TRUTH)
    truth["relevant"], truth["candidates"] = relevant, candidates
    return truth

"""What a retrieval model's metrics are given."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rec.columns.ragged import Ragged
from rec.metrics.base import Weights
from rec.metrics.outcome import Outcome

RANKING = np.dtype([("item", np.int64), ("hit", np.bool_)])
"""Predictions, [rows, k], best first: an item's index in the catalogue or -1, and whether it is relevant."""
TRUTH = np.dtype([("relevant", np.int64), ("candidates", np.int64)])
"""Labels, [rows]: how many distinct items are relevant, at least one, and how many there are to rank."""


def as_ranking(items: NDArray[Any], hits: NDArray[Any]) -> NDArray[Any]:
    """Pack item indices and hit flags, both [rows, k], into the predictions that ranking metrics take."""
    ranking = np.empty(items.shape, RANKING)
    ranking["item"], ranking["hit"] = items, hits
    return ranking


def as_truth(relevant: NDArray[Any], candidates: int) -> NDArray[Any]:
    """Pack the numbers of relevant items and of candidates into the labels that ranking metrics take."""
    truth = np.empty(len(relevant), TRUTH)
    truth["relevant"], truth["candidates"] = relevant, candidates
    return truth


def ranking_outcome(
    best: NDArray[np.int64],
    relevant: Ragged[NDArray[np.int64]],
    items: int,
    columns: pa.RecordBatch,
    *,
    wanted: NDArray[np.bool_] | None = None,
    weights: Weights = None,
    baselines: Mapping[str, NDArray[np.int64]] | None = None,
) -> Outcome:
    """Build the `Outcome` of ranked lists, for the `wanted` rows that have a relevant item.

    `best` and each of `baselines` hold item indices, [rows, k], and `items` is the number of items. An index
    of -1 is never a hit.
    """
    rows = np.flatnonzero((relevant.lengths > 0) & (True if wanted is None else wanted))
    # Each pair of a row and an item gets one number.
    keys = np.arange(len(relevant)).repeat(relevant.lengths) * (items + 1) + relevant.values

    def ranking(lists: NDArray[np.int64]) -> NDArray[Any]:
        return as_ranking(lists, (lists >= 0) & np.isin(rows[:, None] * (items + 1) + lists, keys))

    return Outcome(
        rows,
        ranking(best[rows]),
        as_truth(relevant.lengths[rows], items),
        columns.take(rows),
        None if weights is None else weights[rows],
        {rule: ranking(lists[rows]) for rule, lists in (baselines or {}).items()},
    )

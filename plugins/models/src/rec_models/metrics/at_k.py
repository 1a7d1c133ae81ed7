"""How good the first k items of each row's ranking are."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pydantic import PositiveInt

import rec
from rec_models.metrics.weights import Weights

_WHOLE = 1 << 52
Total = tuple[float, float]
"""The rows' values in units of 1 / `_WHOLE`, and their weight. Unweighted, both are exact integers."""


class AtKConfig(rec.MetricConfig):
    k: PositiveInt = 10
    """How many of the top recommendations for each row are considered."""


class _MeanAtK(rec.BaseMetric[Total]):
    Config = AtKConfig
    higher_is_better = True
    kinds = ("ranking",)

    @abstractmethod
    def per_row(self, hits: NDArray[np.bool_], relevant: NDArray[np.int64]) -> NDArray[Any]:
        """A value from 0 to 1 for each row. `hits` may be narrower than k."""

    def measure(
        self,
        predictions: NDArray[Any],
        labels: NDArray[Any],
        columns: pa.RecordBatch,
        weights: Weights = None,
    ) -> Total:
        values = self.per_row(predictions["hit"][:, : self.config.k], labels["relevant"])
        if weights is not None:
            counts = weights.astype(np.float64)
            return float((values * counts).sum()) * _WHOLE, float(counts.sum())
        high, low = np.divmod(np.rint(values * float(_WHOLE)).astype(np.int64), 1 << 26)
        return (int(high.sum()) << 26) + int(low.sum()), len(values)

    def merge(self, states: Sequence[Total]) -> Total:
        return sum(total for total, _ in states), sum(rows for _, rows in states)

    def finish(self, state: Total) -> rec.MetricValue:
        total, rows = state
        return rec.MetricValue(total / (rows * _WHOLE))


class RecallAtK(_MeanAtK):
    """The share of a row's relevant items that are among its top k recommendations, averaged over rows."""

    def per_row(self, hits: NDArray[np.bool_], relevant: NDArray[np.int64]) -> NDArray[Any]:
        return np.asarray(hits.sum(axis=1) / relevant)


class HitRateAtK(_MeanAtK):
    """The share of rows that have a relevant item among their top k recommendations."""

    def per_row(self, hits: NDArray[np.bool_], relevant: NDArray[np.int64]) -> NDArray[Any]:
        return np.asarray(hits.any(axis=1))


class NDCGAtK(_MeanAtK):
    """The normalized discounted cumulative gain of a row's top k recommendations, averaged over rows.

    It is their discounted gain divided by that of the best possible ranking.
    """

    def per_row(self, hits: NDArray[np.bool_], relevant: NDArray[np.int64]) -> NDArray[Any]:
        width, possible = hits.shape[1], np.minimum(relevant, self.config.k)
        discounts = 1 / np.log2(np.arange(max(width, possible.max())) + 2)
        rows, ranks = np.nonzero(hits)
        gains = np.bincount(rows, discounts[ranks], minlength=len(hits))
        return np.asarray(gains / discounts.cumsum()[possible - 1])


class MRRAtK(_MeanAtK):
    """The mean reciprocal rank of a row's first relevant item. A row with none in its top k counts as 0."""

    def per_row(self, hits: NDArray[np.bool_], relevant: NDArray[np.int64]) -> NDArray[Any]:
        return np.asarray((hits / np.arange(1, hits.shape[1] + 1)).max(axis=1, initial=0))


Shown = tuple[NDArray[np.int64], int]
"""The indices of the distinct items that were ranked, and the size of the catalogue."""


class CoverageAtK(rec.BaseMetric[Shown]):
    """The share of the catalogue that is in the top k of at least one row, whatever that row's weight."""

    Config = AtKConfig
    higher_is_better = True
    grows_with_rows = True
    kinds = ("ranking",)

    def measure(
        self,
        predictions: NDArray[Any],
        labels: NDArray[Any],
        columns: pa.RecordBatch,
        weights: Weights = None,
    ) -> Shown:
        items = predictions["item"][:, : self.config.k]
        return np.unique(items[items >= 0]), int(labels["candidates"].max())

    def merge(self, states: Sequence[Shown]) -> Shown:
        return np.unique(np.concatenate([items for items, _ in states])), max(size for _, size in states)

    def finish(self, state: Shown) -> rec.MetricValue:
        items, size = state
        return rec.MetricValue(len(items) / size) if size else rec.MetricValue.undefined("there are no items")

"""One metric's states, from batches to a value."""

from collections.abc import Callable, Sequence
from typing import Any

import pyarrow as pa
from numpy.typing import NDArray

from rec.metrics.base import BaseMetric, MetricValue, Weights

_BATCHES_PER_BLOCK = 256


class Tally:
    """States are merged in blocks, so that small batches cost no extra memory."""

    def __init__(self, metric: BaseMetric[Any]) -> None:
        self.metric = metric
        self._takes_weights = metric.takes_weights
        self._blocks: list[Any] = []
        self._batches: list[Any] = []

    def add(
        self, predictions: NDArray[Any], labels: NDArray[Any], columns: pa.RecordBatch, weights: Weights
    ) -> None:
        """A row of weight 0 never reaches a metric that follows weights."""
        measure: Callable[..., Any] = self.metric.measure
        weights = weights if self.metric.config.weighted else None
        if not self._takes_weights:
            self._batches.append(measure(predictions, labels, columns))
        elif weights is None or weights.all():
            self._batches.append(measure(predictions, labels, columns, weights=weights))
        elif (rows := weights > 0).any():
            columns = columns.filter(rows) if columns.num_columns else columns
            self._batches.append(measure(predictions[rows], labels[rows], columns, weights=weights[rows]))
        if len(self._batches) == _BATCHES_PER_BLOCK:
            self._blocks.append(self.metric.merge(self._batches))
            self._batches = []

    def share(self) -> list[Any]:
        """What this rank sends to the others: its one state, or none if it has no rows."""
        self._blocks, self._batches = self._merged(self._blocks + self._batches), []
        return self._blocks

    def total(self, shares: Sequence[list[Any]]) -> MetricValue:
        """The value of all ranks' shares."""
        merged = self._merged([state for share in shares for state in share])
        return self.metric.finish(merged[0]) if merged else MetricValue.undefined("there are no rows")

    def _merged(self, states: list[Any]) -> list[Any]:
        return [self.metric.merge(states)] if len(states) > 1 else states

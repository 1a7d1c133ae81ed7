"""One metric's states, from batches to a value."""

from collections.abc import Sequence
from typing import Any

from rec.metrics.base import BaseMetric, MetricValue

_BATCHES_PER_BLOCK = 256


class Tally:
    """States are merged in blocks, so that small batches cost no extra memory."""

    def __init__(self, metric: BaseMetric[Any]) -> None:
        self.metric = metric
        self._blocks: list[Any] = []
        self._batches: list[Any] = []

    def add(self, state: Any) -> None:
        self._batches.append(state)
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

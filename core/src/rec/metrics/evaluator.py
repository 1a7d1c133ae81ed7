"""A job's metrics, gathered over batches and ranks."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rec.errors import RecError, suggest
from rec.metrics.base import BaseMetric, MetricConfig, MetricValue, PredictionKind
from rec.world import World

_BATCHES_PER_BLOCK = 256
_DESCRIPTIONS: dict[PredictionKind, str] = {
    "probability": "one probability",
    "classes": "a probability for each class",
    "value": "a number",
}


class MetricSet:
    """The metrics of one pass over the evaluation data. Make a new one for each pass."""

    def __init__(self, configs: Sequence[MetricConfig]) -> None:
        self._tallies: dict[str, _Tally] = {}
        self._non_finite = 0
        for config in configs:
            name = config.name or config.type
            if name in self._tallies:
                raise RecError(
                    f"two metrics are named {name!r}",
                    where="metrics",
                    remedy=f"Give one a name of its own: {{type: {config.type}, name: ...}}.",
                )
            self._tallies[name] = _Tally(config.component(config))

    @property
    def names(self) -> list[str]:
        return list(self._tallies)

    @property
    def columns(self) -> list[str]:
        """The input columns that `update` needs."""
        return list(dict.fromkeys(name for tally in self._tallies.values() for name in tally.metric.columns))

    def check_kind(self, kind: PredictionKind) -> None:
        """Refuse a metric that cannot judge predictions of this kind."""
        for name, tally in self._tallies.items():
            if kind not in tally.metric.kinds:
                needs = " or ".join(_DESCRIPTIONS[fit] for fit in tally.metric.kinds)
                raise RecError(
                    f"{name!r} needs {needs} for each row, but the model predicts {_DESCRIPTIONS[kind]}",
                    where="metrics",
                    remedy="Choose a metric that fits the job's loss.",
                )

    def higher_is_better(self, name: str) -> bool:
        if name not in self._tallies:
            remedy = suggest(name, self._tallies) or "List it under `metrics`."
            raise RecError(f"{name!r} is not among the job's metrics", remedy=remedy)
        return self._tallies[name].metric.higher_is_better

    def update(
        self, predictions: NDArray[Any], labels: NDArray[Any], columns: pa.RecordBatch | None = None
    ) -> None:
        """Add a batch: predictions `[B]` or `[B, C]`, labels `[B]`, and its rows' raw `columns`."""
        if labels.shape != predictions.shape[:1] or predictions.shape[1:] == (1,):
            raise ValueError(f"predictions of shape {predictions.shape} do not fit labels of {labels.shape}")
        if not len(labels):
            return
        columns = self._checked(columns, len(labels))
        if non_finite := np.count_nonzero(~np.isfinite(predictions)):
            self._non_finite += int(non_finite)
            return
        # Metrics may keep the arrays, and the caller may reuse them.
        predictions, labels = predictions.copy(), labels.copy()
        for tally in self._tallies.values():
            tally.add(tally.metric.measure(predictions, labels, columns))

    def compute(self, world: World) -> tuple[dict[str, float], list[str]]:
        """The values over all ranks' rows, and notes on them. Every rank calls this and gets the same."""
        non_finite = sum(world.gather(self._non_finite))
        results = {
            name: MetricValue.undefined("some predictions are NaN or infinite")
            if non_finite
            else tally.total(world)
            for name, tally in self._tallies.items()
        }
        notes = [f"{name}: {result.note}" for name, result in results.items() if result.note]
        return {name: float(result.value) for name, result in results.items()}, notes

    def _checked(self, columns: pa.RecordBatch | None, rows: int) -> pa.RecordBatch:
        columns = pa.record_batch({}) if columns is None else columns
        for name in self.columns:
            if name not in columns.schema.names:
                remedy = suggest(name, columns.schema.names)
                raise RecError(f"the data has no column {name!r}", where="metrics", remedy=remedy)
            if columns.num_rows != rows:
                raise ValueError(f"{columns.num_rows} rows of columns do not fit {rows} labels")
        return columns


class _Tally:
    """One metric's states. They are merged in blocks, so that small batches cost no extra memory."""

    def __init__(self, metric: BaseMetric[Any]) -> None:
        self.metric = metric
        self._blocks: list[Any] = []
        self._batches: list[Any] = []

    def add(self, state: Any) -> None:
        self._batches.append(state)
        if len(self._batches) == _BATCHES_PER_BLOCK:
            self._blocks.append(self.metric.merge(self._batches))
            self._batches = []

    def total(self, world: World) -> MetricValue:
        self._blocks, self._batches = self._merged(self._blocks + self._batches), []
        merged = self._merged([state for states in world.gather(self._blocks) for state in states])
        return self.metric.finish(merged[0]) if merged else MetricValue.undefined("there are no rows")

    def _merged(self, states: list[Any]) -> list[Any]:
        return [self.metric.merge(states)] if len(states) > 1 else states

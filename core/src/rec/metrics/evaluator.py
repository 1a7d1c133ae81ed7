"""A job's metrics, gathered over batches and ranks."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rec.errors import RecError, suggest
from rec.metrics.base import BaseMetric, MetricConfig, MetricValue, PredictionKind, Weights
from rec.metrics.ranking import RANKING
from rec.metrics.slices import Slices
from rec.metrics.tally import Tally
from rec.runtime.world import World

_SLICE_NOTES_PER_METRIC = 3
_DESCRIPTIONS: dict[PredictionKind, str] = {
    "probability": "one probability",
    "classes": "a probability for each class",
    "value": "a number",
    "ranking": "a ranking of items",
}


class MetricSet:
    """The metrics of one pass over the evaluation data. Make a new one for each pass."""

    def __init__(self, configs: Sequence[MetricConfig]) -> None:
        self._tallies: dict[str, Tally] = {}
        self._non_finite = 0
        sliced: dict[str, dict[str, BaseMetric[Any]]] = {}
        for config in configs:
            name = config.reported_name
            if name in self._tallies:
                raise RecError(
                    f"two metrics are named {name!r}",
                    where="metrics",
                    remedy=f"Give one a name of its own: {{type: {config.type}, name: ...}}.",
                )
            if "/" in name:
                raise RecError(
                    f"the name {name!r} holds a '/', which marks a slice",
                    where="metrics",
                    remedy="Rename it.",
                )
            metric = config.component(config)
            self._tallies[name] = Tally(metric)
            if config.slice_by:
                sliced.setdefault(config.slice_by, {})[name] = metric
        self._slices = {column: Slices(column, metrics) for column, metrics in sliced.items()}

    @property
    def names(self) -> list[str]:
        """Those of the overall values. Slices are not known until the data is read."""
        return list(self._tallies)

    @property
    def columns(self) -> list[str]:
        """The input columns that `update` needs."""
        measured = [name for tally in self._tallies.values() for name in tally.metric.columns]
        return list(dict.fromkeys([*measured, *self._slices]))

    @property
    def depth(self) -> int:
        """Of a ranking, how many items `update` needs."""
        return max((tally.metric.depth for tally in self._tallies.values()), default=1)

    @property
    def is_weighted(self) -> bool:
        """Whether any metric is meant to follow sample weights."""
        return any(tally.metric.config.weighted for tally in self._tallies.values())

    @property
    def unable_to_weigh(self) -> list[str]:
        """The names of the metrics that are meant to follow sample weights, and take none."""
        metrics = {name: tally.metric for name, tally in self._tallies.items()}
        return [name for name, each in metrics.items() if each.config.weighted and not each.takes_weights]

    def check_kind(self, kind: PredictionKind) -> None:
        """Refuse a metric that cannot judge predictions of this kind."""
        for name, tally in self._tallies.items():
            if kind not in tally.metric.kinds:
                needs = " or ".join(_DESCRIPTIONS[fit] for fit in tally.metric.kinds)
                remedy = "Choose a metric that fits the job's loss."
                if kind == "ranking":
                    remedy = "Choose one such as recall@10, hit_rate@10, ndcg@10, mrr@10 or coverage@10."
                raise RecError(
                    f"{name!r} needs {needs} for each row, but the model predicts {_DESCRIPTIONS[kind]}",
                    where="metrics",
                    remedy=remedy,
                )

    def higher_is_better(self, name: str) -> bool | None:
        if name not in self._tallies:
            remedy = suggest(name, self._tallies) or "List it under `metrics`."
            raise RecError(f"{name!r} is not among the job's metrics", remedy=remedy)
        return self._tallies[name].metric.higher_is_better

    def update(
        self,
        predictions: NDArray[Any],
        labels: NDArray[Any],
        columns: pa.RecordBatch | None = None,
        weights: Weights = None,
    ) -> None:
        """Add a batch: predictions `[B]`, `[B, C]` or a ranking, labels and weights `[B]`, raw `columns`."""
        is_ranking = predictions.dtype == RANKING
        if labels.shape != predictions.shape[:1] or (predictions.shape[1:] == (1,) and not is_ranking):
            raise ValueError(f"predictions of shape {predictions.shape} do not fit labels of {labels.shape}")
        if not len(labels):
            return
        columns = self._checked(columns, len(labels))
        if not is_ranking and (non_finite := np.count_nonzero(~np.isfinite(predictions))):
            self._non_finite += int(non_finite)
            return
        # Metrics may keep the arrays, and the caller may reuse them.
        predictions, labels = predictions.copy(), labels.copy()
        weights = None if weights is None else weights.copy()
        for tally in self._tallies.values():
            tally.add(predictions, labels, columns, weights)
        for slices in self._slices.values():
            slices.update(predictions, labels, columns, weights)

    def compute(self, world: World) -> tuple[dict[str, float], list[str]]:
        """The values over all ranks' rows, and notes on them. Every rank calls this and gets the same."""
        if sum(world.gather(self._non_finite)):
            undefined = MetricValue.undefined("some predictions are NaN or infinite")
            overall = dict.fromkeys(self._tallies, undefined)
            return dict.fromkeys(overall, undefined.value), _notes(overall)
        sliced: dict[str, dict[str, MetricValue]] = {}
        for slices in self._slices.values():
            sliced |= slices.compute(world)

        results: dict[str, MetricValue] = {}
        notes = []
        for name, tally in self._tallies.items():
            overall, parts = {name: tally.total(world.gather(tally.share()))}, sliced.get(name, {})
            results |= overall | parts
            on_parts = _notes(parts)
            notes += _notes(overall) + on_parts[:_SLICE_NOTES_PER_METRIC]
            if unsaid := on_parts[_SLICE_NOTES_PER_METRIC:]:
                notes.append(f"{name}: {len(unsaid)} more slices have notes")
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


def _notes(results: dict[str, MetricValue]) -> list[str]:
    return [f"{name}: {result.note}" for name, result in results.items() if result.note]

"""A job's metrics, gathered over batches, slices and ranks."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rec.errors import RecError, suggest
from rec.metrics.base import BaseMetric, MetricConfig, MetricValue, PredictionKind, Weights
from rec.metrics.groups import Groups
from rec.metrics.outcome import Outcome
from rec.metrics.ranking import RANKING
from rec.runtime.world import World

_BATCHES_PER_BLOCK = 256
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
        self._accumulators: dict[str, _Accumulator] = {}
        self._non_finite = 0
        self.configs = configs
        self._baselines: dict[str, MetricSet] = {}
        sliced: dict[str, dict[str, BaseMetric[Any]]] = {}
        for config in configs:
            name = config.reported_name
            if name in self._accumulators:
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
            self._accumulators[name] = _Accumulator(metric)
            if config.slice_by:
                sliced.setdefault(config.slice_by, {})[name] = metric
        self._slices = {column: _Slices(column, metrics) for column, metrics in sliced.items()}

    @property
    def names(self) -> list[str]:
        """The names of the overall values. Slices are not known until the data is read."""
        return list(self._accumulators)

    @property
    def columns(self) -> list[str]:
        """The input columns that `update` needs."""
        measured = [name for each in self._accumulators.values() for name in each.metric.columns]
        return list(dict.fromkeys([*measured, *self._slices]))

    @property
    def depth(self) -> int:
        """How many items of each row's ranking `update` needs."""
        return max((each.metric.depth for each in self._accumulators.values()), default=1)

    @property
    def is_weighted(self) -> bool:
        """Whether any metric is meant to follow sample weights."""
        return any(each.metric.config.weighted for each in self._accumulators.values())

    @property
    def unable_to_weigh(self) -> list[str]:
        """The names of the metrics that are meant to follow sample weights, and take none."""
        metrics = {name: each.metric for name, each in self._accumulators.items()}
        return [name for name, each in metrics.items() if each.config.weighted and not each.takes_weights]

    def check_kind(self, kind: PredictionKind) -> None:
        """Refuse a metric that cannot judge predictions of this kind."""
        for name, each in self._accumulators.items():
            if kind not in each.metric.kinds:
                needs = " or ".join(_DESCRIPTIONS[fit] for fit in each.metric.kinds)
                remedy = "Choose a metric that fits the job's loss."
                if kind == "ranking":
                    remedy = "Choose one such as recall@10, hit_rate@10, ndcg@10, mrr@10 or coverage@10."
                raise RecError(
                    f"{name!r} needs {needs} for each row, but the model predicts {_DESCRIPTIONS[kind]}",
                    where="metrics",
                    remedy=remedy,
                )

    def higher_is_better(self, name: str) -> bool | None:
        if name not in self._accumulators:
            remedy = suggest(name, self._accumulators) or "List it under `metrics`."
            raise RecError(f"{name!r} is not among the job's metrics", remedy=remedy)
        return self._accumulators[name].metric.higher_is_better

    def add(self, outcome: Outcome) -> None:
        """Add a batch's predictions, and those of its baselines."""
        truth = outcome.labels, outcome.columns, outcome.weights
        self.update(outcome.predictions, *truth)
        for rule, predictions in outcome.baselines.items():
            self._baseline(rule).update(predictions, *truth)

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
        for each in self._accumulators.values():
            each.add(predictions, labels, columns, weights)
        for slices in self._slices.values():
            slices.update(predictions, labels, columns, weights)

    def compute(self, world: World) -> tuple[dict[str, float], list[str]]:
        """The values over all ranks' rows, and notes on them. Every rank calls this and gets the same."""
        if sum(world.gather(self._non_finite)):
            undefined = MetricValue.undefined("some predictions are NaN or infinite")
            overall = dict.fromkeys(self._accumulators, undefined)
            return dict.fromkeys(overall, undefined.value), _notes(overall)
        sliced: dict[str, dict[str, MetricValue]] = {}
        for slices in self._slices.values():
            sliced |= slices.compute(world)

        results: dict[str, MetricValue] = {}
        notes = []
        for name, each in self._accumulators.items():
            overall, parts = {name: each.total(world.gather(each.share()))}, sliced.get(name, {})
            results |= overall | parts
            on_parts = _notes(parts)
            notes += _notes(overall) + on_parts[:_SLICE_NOTES_PER_METRIC]
            if unsaid := on_parts[_SLICE_NOTES_PER_METRIC:]:
                notes.append(f"{name}: {len(unsaid)} more slices have notes")
        return {name: float(result.value) for name, result in results.items()}, notes

    def compute_baselines(self, world: World) -> dict[str, dict[str, float]]:
        """The overall values of each simple rule. Every rank calls this."""
        rules = sorted({rule for own in world.gather(list(self._baselines)) for rule in own})
        return {rule: self._baseline(rule).compute(world)[0] for rule in rules}

    def _baseline(self, rule: str) -> "MetricSet":
        if rule not in self._baselines:
            self._baselines[rule] = MetricSet([x.model_copy(update={"slice_by": None}) for x in self.configs])
        return self._baselines[rule]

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


class _Accumulator:
    """One metric's states on this rank. They are merged in blocks, so small batches cost no extra memory."""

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


class _Slices:
    """The metrics that one column slices, accumulated for each of its values."""

    def __init__(self, column: str, metrics: Mapping[str, BaseMetric[Any]]) -> None:
        self._column, self._metrics = column, metrics
        self._accumulators: dict[str, dict[str, _Accumulator]] = {}
        self._too_many = False

    def update(
        self, predictions: NDArray[Any], labels: NDArray[Any], columns: pa.RecordBatch, weights: Weights
    ) -> None:
        if self._too_many:
            return
        slices = Groups.of(columns, self._column).slices()
        if len(self._accumulators.keys() | slices) > Groups.MAX_SLICES:
            # The error waits for `compute`, where all ranks can raise it together.
            self._too_many, self._accumulators = True, {}
            return
        for value, rows in slices.items():
            part = predictions[rows], labels[rows], columns.take(rows)
            for each in self._accumulators_of(value).values():
                each.add(*part, None if weights is None else weights[rows])

    def compute(self, world: World) -> dict[str, dict[str, MetricValue]]:
        """For each metric, its slices' values under their full names, in one order on every rank."""
        seen = world.gather((self._too_many, list(self._accumulators)))
        values = sorted({value for _, own in seen for value in own}, key=Groups.reading_order)
        if len(values) > Groups.MAX_SLICES or any(too_many for too_many, _ in seen):
            raise RecError(
                f"the column {self._column!r} has more than {Groups.MAX_SLICES} values, "
                "the limit for slice_by",
                where=f"metric {next(iter(self._metrics))!r}",
                remedy="Slice by a column with fewer values. For a mean over many groups, use grouped_auc.",
            )
        results = {}
        for name in self._metrics:
            accumulators = [self._accumulators_of(value)[name] for value in values]
            shares = zip(*world.gather([each.share() for each in accumulators]), strict=True)
            results[name] = {
                f"{name}/{self._column}={value}": each.total(of_ranks)
                for value, each, of_ranks in zip(values, accumulators, shares, strict=True)
            }
        return results

    def _accumulators_of(self, value: str) -> dict[str, _Accumulator]:
        if value not in self._accumulators:
            self._accumulators[value] = {name: _Accumulator(metric) for name, metric in self._metrics.items()}
        return self._accumulators[value]

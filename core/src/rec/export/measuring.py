"""Measuring an export on labelled rows, through the same query that serves it."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from rec.errors import RecError
from rec.export.histograms import USER_COLUMN, Statistics
from rec.io.endpoints import uri_or_options
from rec.io.reader import ReaderConfig, columns_among
from rec.job.encoded import require_encoded_alike
from rec.job.targets import label_ranges, read_metrics
from rec.loading.loader import Loader
from rec.metrics.base import MetricConfig
from rec.metrics.evaluator import MetricSet
from rec.metrics.outcome import MeasuredTarget, Outcome
from rec.metrics.tally import evaluation_of
from rec.model.target import Target
from rec.model.unknown import UnknownTotals
from rec.parsing.batch import Batch
from rec.plugins.hooks import Evaluation
from rec.runtime.world import World

if TYPE_CHECKING:
    from rec.export.load import ExportedModel, Query

_BATCH_SIZE = 4096


class Measuring(ABC):
    """Measures an export on labelled rows. Get one from `ExportedModel.measuring`."""

    user_id_field: str | None = None
    """The column of user ids, where the job tells it."""

    def __init__(
        self, model: "ExportedModel", targets: Sequence[MeasuredTarget], metrics: Sequence[Any] | None = None
    ) -> None:
        """Each of `metrics` goes to the targets that it can judge, in place of their own."""
        self.model = model
        self.targets = list(targets) if metrics is None else _with_metrics(model, targets, metrics)
        self.rows = 0
        """How many input rows the last pass has read."""
        self.notes: list[str] = []
        """What a reader of the metrics should know about the last pass, once it has ended."""
        self.weight_fields: list[str] = []
        """The columns of sample weights that the last pass has found."""

    @abstractmethod
    def read(
        self, source: ReaderConfig, keep: Sequence[str], world: World
    ) -> Generator[list[Outcome], None, None]:
        """For each of this rank's batches, an outcome for each target. It also sets `rows` and `notes`."""

    def outcomes(
        self,
        rows: Any,
        keep: Sequence[str] = (),
        world: World = World(),  # noqa: B008
    ) -> Generator[list[Outcome], None, None]:
        """For each batch of a source or a frame, an outcome for each target, with the columns to `keep`."""
        measured = [name for target in self.targets for name in MetricSet(target.metrics).columns]
        self.rows, self.notes, self.weight_fields = 0, [], []
        source = self.model.saved_measures.source(rows, list(dict.fromkeys(x.label for x in self.targets)))
        yield from self.read(source, list(dict.fromkeys([*measured, *keep])), world)
        if not sum(world.gather(self.rows)):
            raise RecError("the input has no rows", remedy="Point it at data.")

    def evaluate(self, rows: Any, world: World = World()) -> Evaluation:  # noqa: B008
        """The metrics over a source or a frame. Every rank calls this."""
        measured = [(target, MetricSet(target.metrics)) for target in self.targets]
        with closing(self.outcomes(rows, world=world)) as batches:
            for outcomes in batches:
                for (_, metrics), outcome in zip(measured, outcomes, strict=True):
                    metrics.add(outcome)
        return evaluation_of(
            measured,
            world,
            step=self.model.step,
            rows=sum(world.gather(self.rows)),
            source="the input",
            weight_fields=self.weight_fields,
            notes=self.notes,
        )


class QueryMeasuring(Measuring):
    """Measures each input row by the answer to one of the export's queries."""

    query: "Query"
    label_options: dict[str, Any]
    """The `label_fields` and `label_ranges` that are parsed beside the query's features."""

    @abstractmethod
    def judge(self, batch: Batch) -> list[Outcome]:
        """An outcome for each target, whose `rows` count from the batch's first."""

    @property
    def columns(self) -> list[str]:
        """The raw columns that `judge` finds in a batch's `kept_columns`."""
        return list(self.query.columns)

    def read(
        self, source: ReaderConfig, keep: Sequence[str], world: World
    ) -> Generator[list[Outcome], None, None]:
        model, unknown = self.model, UnknownTotals(self.model.count_unknown)
        self.weight_fields = world.from_leader(lambda: self._weights_in(source))
        parser = self.query.parser.with_labels(
            **self.label_options,
            label_values=model.job.data.label_values,
            sample_weight_fields=self.weight_fields,
        )
        size = min(_BATCH_SIZE, self.query.most_rows)
        loader = Loader(source, parser, batch_size=size, keep=[*keep, *self.columns], world=world)
        world.from_leader(lambda: require_encoded_alike(model.job, model.fitted, loader.reader))
        with closing(loader.batches()) as batches:
            for batch in batches:
                batch.size = batch.size or len(
                    batch.kept_columns or ()
                )  # Without features, it has no tensors.
                unknown.add(batch)
                first, self.rows = self.rows, self.rows + batch.size
                yield [
                    replace(each, rows=first + each.rows, columns=each.columns.select(keep))
                    for each in self.judge(batch)
                ]
        self.notes += unknown.warnings(world)

    def _weights_in(self, source: ReaderConfig) -> list[str]:
        wanted = [
            x.sample_weight for x in self.targets if x.sample_weight and MetricSet(x.metrics).is_weighted
        ]
        return columns_among(source, list(dict.fromkeys(wanted)), [target.label for target in self.targets])


class ScoreMeasuring(QueryMeasuring):
    """Compares the scores of `predict` with the labels of the targets, one for each column."""

    def __init__(
        self, model: "ExportedModel", targets: Sequence[Target], metrics: Sequence[Any] | None = None
    ) -> None:
        self.query, self._targets = model.scoring(), targets
        super().__init__(model, [_measured(model, target, metrics is None) for target in targets], metrics)
        labels = [name for target in targets for name in (target.label, target.space) if name]
        self.label_options = {
            "label_fields": list(dict.fromkeys(labels)),
            "label_ranges": label_ranges(targets),
        }
        self.user_id_field = model.user_id_field or _user_column(model, targets)

    def judge(self, batch: Batch) -> list[Outcome]:
        outcomes = []
        for target, column in zip(
            self._targets, self.query.answer(batch, batch.kept_columns)[1].columns, strict=True
        ):
            scores = target.from_column(column)
            if not np.isfinite(scores).all():
                remedy = "Look for extreme values among the numbers in the input."
                raise RecError("some scores are NaN or infinite", remedy=remedy)
            outcomes.append(target.outcome(torch.from_numpy(scores), batch))
        return outcomes


def _measured(model: "ExportedModel", target: Target, with_metrics: bool) -> MeasuredTarget:
    """A target as it is measured, with the metrics that the export's job asked of it."""
    values = model.job.data.label_values
    return MeasuredTarget(
        target.name,
        target.loss.kind,
        target.label,
        target.sample_weight,
        target.space,
        {name: values[name] for name in (target.label, target.space) if name in values},
        target.rule,
        metrics=model.saved_measures.metrics_of(target.name, target.default_metrics) if with_metrics else (),
    )


def _with_metrics(
    model: "ExportedModel", targets: Sequence[MeasuredTarget], metrics: Sequence[Any]
) -> list[MeasuredTarget]:
    listed = [metrics] if isinstance(metrics, str) else metrics
    options = [uri_or_options(each, "metrics") if isinstance(each, str) else each for each in listed]
    configs = read_metrics(options, model.job.registry)

    def fits(config: MetricConfig, target: MeasuredTarget) -> bool:
        return target.kind in config.component(config).kinds

    for config in configs:
        if not any(fits(config, target) for target in targets):
            MetricSet([config]).check_kind(targets[0].kind)
    chosen = [replace(x, metrics=tuple(config for config in configs if fits(config, x))) for x in targets]
    for target in chosen:
        MetricSet(target.metrics)  # It refuses two of one name.
    return chosen


def _user_column(model: "ExportedModel", targets: Sequence[Target]) -> str | None:
    """The users' column, known by its name or from the training rows, or else the job's one grouping key.

    A `user:` id is not enough, as it may be a trait such as gender. Users go before groups such as sessions,
    since the groups of one user are alike.
    """
    grouped: list[Any] = [target.loss for target in targets]
    with suppress(RecError):  # The caller may have named other metrics because the job's cannot be used.
        grouped += [x for target in targets for x in model.saved_measures.metrics_of(target.name, ())]
    keys = {key for each in grouped if (key := getattr(each, "grouping_key", None))}
    found = Statistics.model_validate_json(model._statistics).users if model._statistics else None
    named_keys, named_inputs = (
        filter(USER_COLUMN.fullmatch, x) for x in (sorted(keys), model.parser.columns)
    )
    candidates = [
        *named_keys,
        *([found.column] if found else named_inputs),
        *(keys if len(keys) == 1 else ()),
    ]
    return next(iter(candidates), None)

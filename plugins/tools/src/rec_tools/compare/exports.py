"""Scoring the same rows with several exports, and pairing their metrics."""

import math
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import rec
from rec_tools.bootstrap import Bootstrap, Estimate
from rec_tools.compare.pairing import paired
from rec_tools.compare.result import Comparison, Result, gate_confidence

Metrics = dict[str, rec.MetricConfig]
"""The metrics of one target, by the names under which they are reported."""


@dataclass(frozen=True)
class _Export:
    name: str
    model: rec.ExportedModel

    def measuring(self, metrics: Sequence[Any] | None = None) -> rec.Measuring:
        with _naming(self.name):
            return self.model.measuring(metrics)


def compare_exports(
    paths: Sequence[str],
    source: str,
    *,
    metrics: Sequence[str],
    by: str | None,
    slice_by: Sequence[str],
    gate: bool,
    seed: int,
    trust_plugins: bool,
) -> Result:
    """Compare each later export with the first. The arguments are the flags of `rec compare`."""
    exports = [_open(path, trust_plugins) for path in paths]
    notes = _require_same_targets(exports)
    of_jobs = []
    for export in exports:
        # A job's metric may come from a plugin that is not here, which matters only if it is wanted.
        with suppress(*[rec.RecError] if metrics else []):
            of_jobs.append(export.measuring())
    chosen = _choose_metrics(exports, of_jobs, metrics)
    gated = _gated(chosen, are_named=bool(metrics)) if gate else set()
    # The names only keep the metrics apart. An export needs their columns and the depth of their lists.
    configs = [config for own in chosen for config in own.values()]
    configs = [config.model_copy(update={"name": str(index)}) for index, config in enumerate(configs)]
    measurings = [export.measuring(configs) for export in exports]

    by = by or next(filter(None, (each.user_id_field for each in [*of_jobs, *measurings])), None)
    sliced = [config.slice_by for each in of_jobs for target in each.targets for config in target.metrics]
    slice_by = list(dict.fromkeys(filter(None, [*sliced, *slice_by])))
    bootstraps = [
        [Bootstrap({name: x.component(x) for name, x in own.items()}, by, slice_by, seed) for own in chosen]
        for _ in exports
    ]
    _feed(exports, measurings, source, bootstraps)

    baselines, *later = ([each.estimates() for each in own] for own in bootstraps)
    comparisons = []
    for export, estimates in zip(exports[1:], later, strict=True):
        for own, old, new in zip(chosen, baselines, estimates, strict=True):
            for name, part in old:
                higher_is_better = own[name].component.higher_is_better
                is_gated, difference = name in gated and not part, new[name, part] - old[name, part]
                comparison = Comparison(
                    export=export.name,
                    metric=name,
                    slice=part,
                    higher_is_better=higher_is_better,
                    gated=is_gated,
                    fails_gate=is_gated and _is_worse(difference, higher_is_better, len(gated) * len(later)),
                    **_difference(old[name, part], new[name, part]),
                )
                comparisons.append(comparison)
    notes += _notes_on_rows(exports, measurings)
    if not by:
        notes.append(
            "The jobs name no user. If a user has many rows, set --by, or the intervals are too narrow."
        )
    return Result([export.name for export in exports], measurings[0].rows, by, comparisons, notes)


def _open(path: str, trust_plugins: bool) -> _Export:
    """A run's `model_dir` stands for its export."""
    inner = Path(path).expanduser() / "export"
    is_run = (inner / "export.json").is_file() and not inner.with_name("export.json").exists()
    model = rec.load_model(inner if is_run else path, trust_plugins=trust_plugins)
    return _Export(rec.without_credentials(path), model)


@contextmanager
def _naming(export: str) -> Iterator[None]:
    try:
        yield
    except rec.RecError as error:
        raise error.within(export) from None


def _require_same_targets(exports: Sequence[_Export]) -> list[str]:
    """Refuse exports that predict different things. Gives notes on those that weigh rows differently."""
    first, notes = exports[0], []
    wanted = {target.name: target for target in first.measuring([]).targets}
    for export in exports[1:]:
        own = {target.name: target for target in export.measuring([]).targets}
        unweighted = [{replace(x, sample_weight=None) for x in each.values()} for each in (wanted, own)]
        if unweighted[0] != unweighted[1]:
            old, new = (" and ".join(map(_described, each.values())) for each in (wanted, own))
            raise rec.RecError(
                f"{first.name} predicts {old}, but {export.name} predicts {new}",
                remedy="Compare exports with the same task and labels, or measure each with rec eval.",
            )
        if own != wanted:
            notes.append(f"{export.name} has other sample weights. Rows count as they do for {first.name}.")
    return notes


def _described(target: rec.MeasuredTarget) -> str:
    kinds = {"probability": "a probability", "classes": "a class", "value": "a number", "ranking": "a list"}
    details = {"task": target.name, "space": target.space, "label_values": dict(target.label_values)}
    details["judged by"] = target.rule
    details["metrics named"] = target.prefix and f"{target.prefix}..."
    listed = ", ".join(f"{key} {value}" for key, value in details.items() if value)
    return f"{kinds[target.kind]} for {target.label!r}" + (f" ({listed})" if listed else "")


def _choose_metrics(
    exports: Sequence[_Export], of_jobs: Sequence[rec.Measuring], asked: Sequence[str]
) -> list[Metrics]:
    """For each of the first export's targets, the metrics that are `asked`, or else those of all the jobs.

    Every export is measured by the same definition. Where two jobs give one name to two, the earlier's holds.
    """
    targets = exports[0].measuring([]).targets
    known: dict[str, Metrics] = {target.name: {} for target in targets}
    for target in (target for each in of_jobs for target in each.targets):
        for config in target.metrics:
            known[target.name].setdefault(target.qualify(config.reported_name), config)
    if not (asked or any(known.values())):
        raise rec.RecError("the jobs have no metrics", remedy="Name one with --metric.")
    chosen: dict[str, Metrics] = {name: {} if asked else own for name, own in known.items()}
    for wanted in asked:
        found = [
            (target, config)
            for target in targets
            for name, config in known[target.name].items()
            if wanted in (name, config.reported_name)
        ]
        for target, config in found or _read_metric(exports[0], wanted):
            name = target.qualify(config.reported_name)
            if chosen[target.name].setdefault(name, config) != config:
                remedy = f"Give one a name of its own: {{type: {config.type}, name: ...}}."
                raise rec.RecError(f"two metrics are named {name!r}", where="--metric", remedy=remedy)
    return list(chosen.values())


def _read_metric(export: _Export, text: str) -> list[tuple[rec.MeasuredTarget, rec.MetricConfig]]:
    """A metric as a job would write it, for each target that it can judge."""
    try:
        targets = export.model.measuring([text]).targets
    except rec.RecError as error:
        # The error counts the metric's place in a list, which the user did not write.
        where = f"--metric {error.where.removeprefix('0').lstrip('.')}".strip()
        raise rec.RecError(error.what, where=where, remedy=error.remedy) from None
    return [(target, config) for target in targets for config in target.metrics]


def _gated(chosen: Sequence[Metrics], *, are_named: bool) -> set[str]:
    """The metrics that can be worse beyond noise. One that the user has named must be among them."""
    metrics = {name: config.component for own in chosen for name, config in own.items()}
    obstacles = {name: why for name, metric in metrics.items() if (why := _why_not_gated(metric))}
    if obstacles and (are_named or len(obstacles) == len(metrics)):
        what = ", and ".join(f"{name} {why}" for name, why in obstacles.items())
        raise rec.RecError(what, where="--gate", remedy="Choose other metrics with --metric.")
    return metrics.keys() - obstacles


def _why_not_gated(metric: type[rec.BaseMetric[Any]]) -> str | None:
    if metric.higher_is_better is None:
        return "is better neither higher nor lower"
    return "has no interval" if metric.grows_with_rows else None


def _feed(
    exports: Sequence[_Export],
    measurings: Sequence[rec.Measuring],
    source: str,
    bootstraps: Sequence[Sequence[Bootstrap]],
) -> None:
    """Each export reads the source in its own way, and all go through it together, batch by batch."""
    keep = list(dict.fromkeys(name for each in bootstraps[0] for name in each.columns))
    names = [target.name for target in measurings[0].targets]

    def batches_of(export: _Export, measuring: rec.Measuring) -> Generator[list[rec.Outcome], None, None]:
        order = [[target.name for target in measuring.targets].index(name) for name in names]
        with _naming(export.name), closing(measuring.outcomes(source, keep)) as batches:
            for outcomes in batches:
                yield [outcomes[index] for index in order]

    with ExitStack() as held:
        passes = [held.enter_context(closing(batches_of(*x))) for x in zip(exports, measurings, strict=True)]
        for target, outcomes in paired(passes, len(names)):
            for outcome, own in zip(outcomes, bootstraps, strict=True):
                own[target].add(outcome.predictions, outcome.labels, outcomes[0].columns, outcomes[0].weights)


def _difference(old: Estimate, new: Estimate) -> dict[str, Any]:
    """The numbers and the note of a `Comparison`."""
    difference = new - old
    interval = difference.interval()
    numbers = {"baseline": old.value, "value": new.value, "difference": difference.value}
    numbers |= {"low": interval.low, "high": interval.high}
    note = difference.note if math.isnan(difference.value) else interval.note or difference.note
    return {key: float(x) if math.isfinite(x) else None for key, x in numbers.items()} | {"note": note}


def _is_worse(difference: Estimate, higher_is_better: bool | None, comparisons: int) -> bool:
    """Whether a loss is beyond noise, as one of this many gated comparisons."""
    interval = difference.interval(gate_confidence(comparisons))
    return interval.high < 0 if higher_is_better else interval.low > 0


def _notes_on_rows(exports: Sequence[_Export], measurings: Sequence[rec.Measuring]) -> list[str]:
    first = measurings[0]
    notes = [
        f"{export.name}: {note}" for export, x in zip(exports, measurings, strict=True) for note in x.notes
    ]
    for column in dict.fromkeys(target.sample_weight for target in first.targets):
        if column and column not in first.weight_fields:
            notes.append(f"Each row counts once, as the weight column {column!r} was not read.")
    return notes

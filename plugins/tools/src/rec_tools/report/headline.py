"""Intervals for the metrics at the top of the page, from all the rows that those were measured on."""

import math
import time
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, field

import rec
from rec_tools.bootstrap import Bootstrap, Estimate, Interval

MOST_SECONDS = 120
_TRIAL_SECONDS = 10
"""After this long, the pace tells whether the rows can be scored in time."""
_ROUNDING = 0.01
"""By what share an export with int8 tables may differ from the weights that the run measured."""


@dataclass(frozen=True)
class Headline:
    intervals: Mapping[str, Interval] = field(default_factory=dict)
    """By the metric's name."""
    about: str = ""


def measure_headline(
    model: rec.ExportedModel, source: rec.ReaderConfig, shown: rec.Evaluation, seed: int
) -> Headline:
    """Score `source` with the export. An evaluation keeps no rows, and so cannot be resampled itself."""
    try:
        measuring = model.measuring()
    except rec.RecError:
        return Headline(about="There are no intervals, as this kind of export cannot be measured.")
    by = measuring.user_id_field
    bootstraps = [Bootstrap(_overall_metrics(target), by, seed=seed) for target in measuring.targets]
    start = time.monotonic()
    with closing(measuring.outcomes(source.up_to_now(), [by] if by else [])) as batches:
        for outcomes in batches:
            for bootstrap, each in zip(bootstraps, outcomes, strict=True):
                bootstrap.add(each.predictions, each.labels, each.columns, each.weights)
            seconds = time.monotonic() - start
            if seconds > _TRIAL_SECONDS and seconds * shown.rows > MOST_SECONDS * measuring.rows:
                why = f"scoring all the rows again would take over {MOST_SECONDS} seconds"
                return Headline(about=f"There are no intervals, as {why}.")
            if measuring.rows > shown.rows:
                break
    if measuring.rows != shown.rows:
        return Headline(about="There are no intervals, as the source has changed since it was measured.")
    intervals = {
        target.qualify(name): _around(shown.metrics[target.qualify(name)], estimate)
        for target, bootstrap in zip(measuring.targets, bootstraps, strict=True)
        for (name, _), estimate in bootstrap.estimates(start + MOST_SECONDS).items()
        if target.qualify(name) in shown.metrics
    }
    if by:
        return Headline(intervals, f"The 95% intervals are from resampling all these rows by {by}.")
    caveat = "The job names no user, and if a user has many rows the true intervals are wider."
    return Headline(intervals, f"The 95% intervals are from resampling all these rows one by one. {caveat}")


def _overall_metrics(target: rec.MeasuredTarget) -> dict[str, rec.BaseMetric[object]]:
    configs = [config.model_copy(update={"slice_by": None}) for config in target.metrics]
    return {config.reported_name: config.component(config) for config in configs}


def _around(value: float, estimate: Estimate) -> Interval:
    """The estimate's interval, centred on the `value` that is shown."""
    interval = estimate.interval()
    if interval.note:
        return interval
    margin = interval.high - estimate.value
    if not math.isclose(value, estimate.value, rel_tol=_ROUNDING, abs_tol=margin):
        return Interval(math.nan, math.nan, "no interval, as the export gives another value")
    if not margin:
        return Interval(math.nan, math.nan, "no interval, as all the rows give the same value")
    return Interval(value - margin, value + margin)

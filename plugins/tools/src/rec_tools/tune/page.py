"""The page that shows a search's trials."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from typing import Any

import jinja2
from optuna.trial import FrozenTrial, TrialState

import rec
from rec_tools.tune.block import Range
from rec_tools.tune.plan import Plan
from rec_tools.tune.space import label
from rec_tools.tune.study import STOPPED


@dataclass(frozen=True)
class Row:
    number: int
    state: str
    value: float | None
    """For a pruned trial, that of its last evaluation."""
    seconds: float | None
    settings: dict[str, Any]
    error: str


@dataclass(frozen=True)
class Plot:
    """The complete trials' metric against something. Positions run from 0 to 1, left to right and upwards."""

    title: str
    dots: list[tuple[float, float, Row]]
    ticks: list[tuple[float, str]]
    line: list[tuple[float, float]]


def write_page(
    plan: Plan, trials: Sequence[FrozenTrial], higher_is_better: bool, result: dict[str, Any] | None
) -> None:
    rows, sign = [_row(plan, trial) for trial in trials], 1 if higher_is_better else -1
    values = {row.number: row.value for row in rows if row.state == "complete" and row.value is not None}
    low, high = min(values.values(), default=0), max(values.values(), default=0)
    heights = {number: _between(value, low, high) for number, value in values.items()}
    page = _template().render(
        plan=plan,
        higher_is_better=higher_is_better,
        rows=sorted(rows, key=lambda row: (row.number not in values, -sign * values.get(row.number, 0))),
        by_number={row.number: row for row in rows},
        plots=_plots(plan, rows, heights, higher_is_better) if values else [],
        low=low,
        high=high,
        result=result or {},
    )
    rec.write_whole(plan.page_file, page.encode(errors="replace"))


def _row(plan: Plan, trial: FrozenTrial) -> Row:
    facts = trial.user_attrs
    state = "failed" if trial.state == TrialState.FAIL else trial.state.name.lower()
    return Row(
        trial.number,
        STOPPED if facts.get(STOPPED) else state,
        trial.value,
        facts.get("seconds"),
        plan.settings(trial.params),
        facts.get("error", ""),
    )


def _plots(plan: Plan, rows: list[Row], heights: dict[int, float], higher_is_better: bool) -> list[Plot]:
    last, shown = rows[-1].number, [row for row in rows if row.number in heights]
    dots = [(_between(row.number, 0, last), heights[row.number], row) for row in shown]
    best = accumulate((height for _, height, _ in dots), max if higher_is_better else min)
    line = [(dot[0], height) for dot, height in zip(dots, best, strict=True)]
    plots = [Plot("trial, and the best so far", dots, [(0, "0"), (1, str(last))], line)]
    for key, values in plan.space.items():
        ends = [values.low, values.high] if isinstance(values, Range) else values
        dots = [
            (_across(row.settings[key], values), heights[row.number], row) for row in shown if row.settings
        ]
        plots.append(Plot(key, dots, [(_across(end, values), label(end)) for end in ends], []))
    return plots


def _across(value: Any, values: list[Any] | Range) -> float:
    if isinstance(values, list):
        return ([*map(label, values)].index(label(value)) + 0.5) / len(values)
    scale = math.log if values.log else float
    return _between(scale(value), scale(values.low), scale(values.high))


def _between(value: float, low: float, high: float) -> float:
    return (value - low) / (high - low) if high > low else 0.5


@cache
def _template() -> jinja2.Template:
    loaders = [jinja2.PackageLoader(package) for package in ("rec_tools.tune", "rec_tools.report")]
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader(loaders),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(label=label, figure="{:.5g}".format)
    return environment.get_template("trials.html")

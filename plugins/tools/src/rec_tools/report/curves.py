"""Charts of a run's history."""

import math

from rec_tools.report.charts import Chart, Series
from rec_tools.report.history import History

_MOST_DOTS = 30


def learning_curves(history: History, exported_step: int | None) -> list[Chart]:
    losses = [(each.step, each.total_loss / each.rows) for each in history.stretches if each.rows]
    curves = [("Training loss", _per_point(history), "loss", losses)]
    for name in history.evaluations[-1][1] if history.evaluations else ():
        points = [(step, metrics.get(name, math.nan)) for step, metrics in history.evaluations]
        curves.append((name, "On all of data.eval.", name, [at for at in points if math.isfinite(at[1])]))
    # A lone evaluation is no curve, and the top of the page has its numbers.
    return [
        Chart(title, about, "step", y_label, _series(points), exported_step=exported_step)
        for title, about, y_label, points in curves
        if len(points) > 1 or (points and points is losses)
    ]


def throughput(history: History) -> Chart:
    points = [(each.step, each.rows / max(each.seconds, 1e-9)) for each in history.stretches]
    about = f"Over all ranks, while training. {_per_point(history)}"
    return Chart("Throughput", about, "step", "rows a second", _series(points), from_zero=True)


def _series(points: list[tuple[int, float]]) -> list[Series]:
    return [Series("", [*points], has_dots=len(points) <= _MOST_DOTS)]


def _per_point(history: History) -> str:
    return f"Each point is the mean of {history.stride:,} steps." if history.stride > 1 else "At each step."

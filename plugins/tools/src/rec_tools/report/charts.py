"""Line charts, the curves of a run's history, and numbers as people read them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from rec_tools.report.history import History

_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 382, 10, 206
_MOST_DOTS = 30


@dataclass(frozen=True)
class Series:
    name: str
    points: list[tuple[float, float]]
    has_dots: bool = False


class Axis:
    """An axis that covers the values, from one round number to another."""

    def __init__(self, values: Sequence[float], start: float, end: float, least_gap: float = 0) -> None:
        self.start, self.end = start, end
        low, high = min(values), max(values)
        if math.isclose(low, high, rel_tol=1e-6):
            margin = abs(low) / 20 or 1
            low, high = low - margin, high + margin
        rough = max((high - low) / 5, least_gap)
        unit = 10.0 ** math.floor(math.log10(rough))
        gap = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough * (1 - 1e-9))
        first, last = math.floor(low / gap + 1e-9), math.ceil(high / gap - 1e-9)
        self.ticks = [(count * gap, compact(count * gap)) for count in range(first, max(last, first + 1) + 1)]
        self.low, self.high = self.ticks[0][0], self.ticks[-1][0]

    def position(self, value: float) -> float:
        return round(self.start + (value - self.low) / (self.high - self.low) * (self.end - self.start), 1)


@dataclass(frozen=True)
class Chart:
    title: str
    about: str
    x_label: str
    y_label: str
    series: list[Series]
    diagonal: str = ""
    """What the line x = y means, if it is drawn."""
    exported_step: int | None = None
    from_zero: bool = False

    @cached_property
    def x(self) -> Axis:
        if self.x_label == "step":
            return Axis([0, *self._values(0)], _LEFT, _RIGHT, least_gap=1)
        return Axis(self._values(0), _LEFT, _RIGHT)

    @cached_property
    def y(self) -> Axis:
        return Axis(self._values(1) + [0] * self.from_zero, _BOTTOM, _TOP)

    def _values(self, side: int) -> list[float]:
        sides = (0, 1) if self.diagonal else (side,)
        return [point[each] for series in self.series for point in series.points for each in sides]


def learning_curves(history: History, exported_step: int | None) -> list[Chart]:
    losses = [(each.step, each.total_loss / each.rows) for each in history.stretches if each.rows]
    curves = [("Training loss", _per_point(history), "loss", losses)]
    for name in history.evaluations[-1][1] if history.evaluations else ():
        points = [(step, metrics.get(name, math.nan)) for step, metrics in history.evaluations]
        curves.append((name, "On all of data.eval.", name, [at for at in points if math.isfinite(at[1])]))
    # A single evaluation makes no curve, and the top of the page already shows its numbers.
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


def precise(value: float) -> str:
    if not math.isfinite(value):
        return "n/a"
    if abs(value) >= 1e12 or 0 < abs(value) < 1e-4:
        return f"{value:.1e}"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.{4 if abs(value) < 10 else 2}f}"


def compact(value: float) -> str:
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= size:
            return f"{value / size:.6g}{suffix}"
    return f"{value:.6g}"


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.{2 if seconds < 1 else 1}f} s"
    if seconds < 3600:
        return f"{seconds // 60:.0f} min {int(seconds % 60)} s"
    return f"{seconds // 3600:.0f} h {seconds % 3600 // 60:.0f} min"

"""Line charts: what they show, and where that falls in the picture."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from rec_tools.report.numbers import compact

_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 382, 10, 206


@dataclass(frozen=True)
class Series:
    name: str
    points: list[tuple[float, float]]
    has_dots: bool = False


class Axis:
    """Spans the values from one round number to another."""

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

    def place(self, value: float) -> float:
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

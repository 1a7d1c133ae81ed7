"""Columns of dates and times."""

import re
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from rec_tools.init import cells
from rec_tools.init.profile import Column
from rec_tools.init.spelling import words_of
from rec_tools.init.time_formats import seconds_in

_TIME_WORDS = {"time", "timestamp", "ts", "date", "datetime", "epoch", "at", "created", "updated"}
_CALENDAR_WORDS = {"hour", "day", "dt", "ds"}
_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_YEAR_1990, _YEAR_2040 = 631_152_000, 2_208_988_800
_DAY = 86_400


@dataclass(frozen=True)
class Times:
    seconds: cells.Floats
    """Since 1970, for the sample's rows that have a time."""
    unit: str | None = None
    """What the column counts, if it holds numbers."""
    format: str | None = None

    def varying_parts(self) -> list[str]:
        days = self.seconds // _DAY
        parts = {
            "hour": self.seconds % _DAY // 3600,
            "weekday": days % 7,
            "month": days.astype("datetime64[D]").astype("datetime64[M]").astype(np.int64) % 12,
        }
        return [part for part, values in parts.items() if np.ptp(values)]

    def start_of_last(self, share: float) -> int | str:
        """As `holdout.since` takes it."""
        second = int(np.quantile(self.seconds, 1 - share, method="higher"))
        return second * _PER_SECOND[self.unit] if self.unit else str(np.datetime64(second, "s"))


def times_in(column: Column) -> Times | None:
    filled = column.sample.drop_null()
    if not len(filled) or cells.is_list(column.type):
        return None
    if column.word is not None:
        seconds = cells.as_seconds(filled) if column.is_iso_time else None
        if seconds is not None:
            return Times(seconds)
        return _in_format(filled, column.time_formats[0]) if len(column.time_formats) == 1 else None
    words = words_of(column.name)
    if column.time_formats and words & (_TIME_WORDS | _CALENDAR_WORDS):
        return _in_format(filled, column.time_formats[-1 if "hour" in words else 0])
    is_unnamed = re.fullmatch(r"c\d+", column.name) and column.distinct > column.filled / 10
    if (words & _TIME_WORDS or is_unnamed) and not column.null_mark:
        numbers = cells.as_numbers(filled)
        for unit, per_second in _PER_SECOND.items():
            if numbers.min() / per_second >= _YEAR_1990 and numbers.max() / per_second < _YEAR_2040:
                return Times(numbers / per_second, unit)
    return None


def _in_format(filled: pa.Array, pattern: str) -> Times:
    return Times(seconds_in(filled, pattern), format=pattern)

"""Columns of dates and times."""

import re
from dataclasses import dataclass

import numpy as np

from rec_tools.init import cells
from rec_tools.init.profile import Column
from rec_tools.init.spelling import words_of

_TIME_WORDS = {"time", "timestamp", "ts", "date", "datetime", "epoch", "at", "created", "updated"}
_TIME_WORDS |= {"t", "when", "unix"}
_CALENDAR_WORDS = {"hour", "day", "dt", "ds"}
_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_YEAR_1990, _YEAR_2040 = 631_152_000, 2_208_988_800
_DAY = 86_400


@dataclass(frozen=True)
class Times:
    seconds: cells.Floats
    """Since 1970, for each row of the sample, with NaN where it has no time."""
    unit: str | None = None
    """What the column counts, if it holds numbers."""
    format: str | None = None

    @property
    def spans_a_year(self) -> bool:
        return bool(np.nanmax(self.seconds) - np.nanmin(self.seconds) >= 365 * _DAY)

    def varying_parts(self) -> list[str]:
        seconds = self.seconds[~np.isnan(self.seconds)]
        days = seconds // _DAY
        parts = {
            "hour": seconds % _DAY // 3600,
            "weekday": days % 7,
            "month": days.astype("datetime64[D]").astype("datetime64[M]").astype(np.int64) % 12,
        }
        return [part for part, values in parts.items() if np.ptp(values)]


def times_in(column: Column, *, whatever_its_name: bool = False) -> Times | None:
    """Numbers are times only under a name that says so, unless `whatever_its_name`."""
    if column.sample.null_count == len(column.sample) or cells.is_list(column.type):
        return None
    if column.word is not None:
        seconds = cells.as_seconds(column.sample) if column.is_iso_time else None
        if seconds is not None:
            return Times(seconds)
        return _in_format(column, column.time_formats[0]) if len(column.time_formats) == 1 else None
    words = words_of(column.name)
    is_named = whatever_its_name or has_a_times_name(column.name)
    if column.time_formats and (is_named or words & _CALENDAR_WORDS):
        return _in_format(column, column.time_formats[-1 if "hour" in words else 0])
    is_unnamed = re.fullmatch(r"c\d+", column.name) and column.distinct > column.filled / 10
    if (is_named or is_unnamed) and not column.null_mark:
        least, most = np.nanmin(column.numbers), np.nanmax(column.numbers)
        for unit, per_second in _PER_SECOND.items():
            if least / per_second >= _YEAR_1990 and most / per_second < _YEAR_2040:
                return Times(column.numbers // per_second, unit)
    return None


def has_a_times_name(name: str) -> bool:
    return any(word in _TIME_WORDS or word.endswith(("time", "timestamp", "date")) for word in words_of(name))


def why_not_times(column: Column) -> str:
    """For a column of dates in which day and month could change places. For any other, nothing."""
    if column.word is None or column.is_iso_time or len(column.time_formats) < 2:
        return ""
    return f"not read as times, since their `format` may be {' or '.join(column.time_formats)}"


def _in_format(column: Column, pattern: str) -> Times:
    return Times(column.seconds_in(pattern), format=pattern)

"""Columns of dates and times, and which of them says when each row happened."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from rec_tools.init import cells
from rec_tools.init.names import is_id_name, is_time_name, words_of
from rec_tools.init.profile import Column, Profile

_CALENDAR_WORDS = {"hour", "day", "dt", "ds"}
_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_YEAR_1990, _YEAR_2040 = 631_152_000, 2_208_988_800
_DAY = 86_400
_EVENT_WORDS = {"time", "timestamp", "ts", "date", "datetime", "day", "hour", "dt", "ds", "t", "when", "at"}
_EVENT_WORDS |= {"event", "eventtime", "log", "request", "impression", "unix", "epoch", "utc", "ms", "stamp"}
_OTHER_TIMES = re.compile(
    r"birth|bday|born|^dob$|releas|publi(sh|cat)|launch|premiere|signup|regist(er|ra)|^reg$|^join|^hire"
    r"|expir|^due$|deadline|founded|built|^since$|^first|^last|^prev"
)
_OCCASIONS = re.compile(
    r"(?i)session|visit(?!or)|order|request|impression|event|transaction|invoice|basket|query"
)
_COUNTERS = {"timestamp", "ts", "eventtime", "event_time"}
"""Under these names, numbers are times even if they do not count from 1970."""
_LEAST_DATED_SHARE = 0.9


@dataclass(frozen=True)
class Times:
    seconds: cells.Floats
    """Seconds since 1970 for each row of the sample, with NaN where it has no time."""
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
    """The column's times, if any. Numbers count only under a time's name, unless `whatever_its_name`."""
    if column.sample.null_count == len(column.sample) or cells.is_list(column.type):
        return None
    if column.word is not None:
        seconds = cells.as_seconds(column.sample) if column.is_iso_time else None
        if seconds is not None:
            return Times(seconds)
        return _in_format(column, column.time_formats[0]) if len(column.time_formats) == 1 else None
    words = words_of(column.name)
    is_named = whatever_its_name or is_time_name(column.name)
    if column.time_formats and (is_named or words & _CALENDAR_WORDS):
        return _in_format(column, column.time_formats[-1 if "hour" in words else 0])
    is_unnamed = re.fullmatch(r"c\d+", column.name) and column.distinct > column.filled / 10
    if (is_named or is_unnamed) and not column.null_mark:
        least, most = np.nanmin(column.numbers), np.nanmax(column.numbers)
        for unit, per_second in _PER_SECOND.items():
            if least / per_second >= _YEAR_1990 and most / per_second < _YEAR_2040:
                return Times(column.numbers // per_second, unit)
    return None


def why_not_times(column: Column) -> str:
    """Why dates whose day and month could be swapped are not read as times. Empty for any other column."""
    if column.word is None or column.is_iso_time or len(column.time_formats) < 2:
        return ""
    return f"not read as times, since their `format` may be {' or '.join(column.time_formats)}"


def _in_format(column: Column, pattern: str) -> Times:
    return Times(column.seconds_in(pattern), format=pattern)


@dataclass(frozen=True)
class EventTime:
    column: Column
    moments: cells.Floats
    """For each row of the sample, with NaN where it has none."""
    are_dates: bool = True
    """Whether they are seconds since 1970. Otherwise they are the column's own numbers."""
    format: str | None = None

    def written(self, moment: float) -> int | float | str:
        """The moment in the form that `holdout.since` takes."""
        if self.are_dates:
            return str(np.datetime64(int(moment), "s")).removesuffix("T00:00:00")
        return int(moment) if moment.is_integer() else float(moment)


def event_times(profile: Profile, names: Iterable[str]) -> list[EventTime]:
    """The columns among `names` that may say when a row happened, the likeliest first."""
    found = []
    for column in (profile.columns[name] for name in names):
        time = _read(column) if is_named_as_an_event(column.name) else None
        is_filled = column.filled >= _LEAST_DATED_SHARE * profile.rows
        if time and is_filled and (_is_plainly_named(column) or not _describes_someone(time, profile)):
            found.append(time)
    return sorted(found, key=_appeal, reverse=True)


def is_named_as_an_event(name: str) -> bool:
    """False for a name such as `birthdate`, `release_date` or `sign_up`."""
    return not any(map(_OTHER_TIMES.search, {*words_of(name), re.sub(r"[\W_]", "", name.lower())[:6]}))


def _read(column: Column) -> EventTime | None:
    if times := times_in(column, whatever_its_name=not is_id_name(column.name)):
        return EventTime(column, times.seconds, format=times.format)
    is_number = column.word is None and not column.null_mark and column.is_finite and column.filled
    return (
        EventTime(column, column.numbers, False) if is_number and column.name.lower() in _COUNTERS else None
    )


def _is_plainly_named(column: Column) -> bool:
    words = words_of(column.name)
    return bool(words) and words <= _EVENT_WORDS


def _describes_someone(time: EventTime, profile: Profile) -> bool:
    """Whether it goes back decades or is fixed for each user or item, as an account's `created_at` is."""
    if np.nanquantile(time.moments, 0.1) < _YEAR_1990:
        return True
    for other in profile.columns.values():
        if is_id_name(other.name) and not _OCCASIONS.search(other.name):
            ids = other.codes.max() + 1
            pairs = len(np.unique(time.column.codes * ids + other.codes))
            if 1 < ids < 0.8 * len(other.codes) and pairs == ids:
                return True
    return False


def _appeal(time: EventTime) -> tuple[bool, bool, int]:
    column = time.column
    return (
        _is_plainly_named(column),
        column.word is not None or is_time_name(column.name),
        column.distinct,
    )

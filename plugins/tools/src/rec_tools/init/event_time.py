"""Which column says when each row happened."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from rec_tools.init import cells
from rec_tools.init.features import has_an_ids_name
from rec_tools.init.profile import Column, Profile
from rec_tools.init.spelling import words_of
from rec_tools.init.times import has_a_times_name, times_in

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
_YEAR_1990 = 631_152_000


@dataclass(frozen=True)
class EventTime:
    column: Column
    moments: cells.Floats
    """For each row of the sample, with NaN where it has none."""
    are_dates: bool = True
    """Whether they are seconds since 1970. Otherwise they are the column's own numbers."""
    format: str | None = None

    def written(self, moment: float) -> int | float | str:
        """As `holdout.since` takes it."""
        if self.are_dates:
            return str(np.datetime64(int(moment), "s")).removesuffix("T00:00:00")
        return int(moment) if moment.is_integer() else float(moment)


def event_times(profile: Profile, names: Iterable[str]) -> list[EventTime]:
    """Those of the columns `names` that may say when a row happened, the likeliest first."""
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
    if times := times_in(column, whatever_its_name=not has_an_ids_name(column.name)):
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
        if has_an_ids_name(other.name) and not _OCCASIONS.search(other.name):
            ids = other.codes.max() + 1
            pairs = len(np.unique(time.column.codes * ids + other.codes))
            if 1 < ids < 0.8 * len(other.codes) and pairs == ids:
                return True
    return False


def _appeal(time: EventTime) -> tuple[bool, bool, int]:
    column = time.column
    return (
        _is_plainly_named(column),
        column.word is not None or has_a_times_name(column.name),
        column.distinct,
    )

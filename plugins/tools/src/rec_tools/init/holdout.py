"""Which rows to evaluate and to test on."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from rec_tools.init import cells
from rec_tools.init.features import Reading
from rec_tools.init.labels import Label
from rec_tools.init.names import is_time_name
from rec_tools.init.profile import Profile
from rec_tools.init.spelling import rounded, shown
from rec_tools.init.times import EventTime, event_times, is_named_as_an_event, times_in, why_not_times

_MOST_COLUMNS = 8
_MOST_CANDIDATES = 40
_LEAST_GROUPS = 30
_MOST_ROWS = 500_000
_LEAST_TRAINING_SHARE = 0.25


@dataclass(frozen=True)
class Holdout:
    options: dict[str, Any]
    """The job's `data.holdout`."""
    share: float
    """The share of the rows that is evaluated on, or the share of a class if that is less."""
    remark: str


def choose_holdout(
    profile: Profile, readings: Mapping[str, Reading], labels: Sequence[Label], *, with_test: bool
) -> Holdout | None:
    """Hold out the latest rows if rows have a time, since a model is used after it is trained."""
    fraction = 0.15 if profile.rows < 20_000 else min(0.1, rounded(_MOST_ROWS / profile.rows))
    names = [name for name in profile.columns if name not in {label.column for label in labels}]
    times = event_times(profile, names)
    for time in times:
        if holdout := _in_time(time, profile, labels, fraction, 1 + with_test):
            return holdout
    by, count = _key(profile, readings)
    if count < _LEAST_GROUPS:
        return None
    options = {"by": by, "fraction": fraction} | ({"test_fraction": fraction} if with_test else {})
    remark = f"Holds out rows by a hash, since {_why_not_in_time(times, profile, names)}."
    return Holdout(options, fraction, f"{remark} On later rows, the model may do worse than on these.")


def _why_not_in_time(times: Sequence[EventTime], profile: Profile, names: Collection[str]) -> str:
    if times:
        return f"the times in {shown(times[0].column.name)} are too few to split into usable parts"
    for name in filter(is_named_as_an_event, names):
        column = profile.columns[name]
        if why_not_times(column):
            return f"day and month could change places in {shown(name)}"
        if is_time_name(name) and column.word is not None and not times_in(column):
            return f"not every value of {shown(name)} could be read as a time"
    return "no column says when every row happened"


def _in_time(
    time: EventTime, profile: Profile, labels: Sequence[Label], fraction: float, parts: int
) -> Holdout | None:
    """A holdout in time, or None if the times do not allow `parts` later parts and enough training rows."""
    starts = _starts(time.moments[~np.isnan(time.moments)], fraction, parts)
    if not starts:
        return None
    part = sum((time.moments >= start).astype(np.int64) for start in starts)
    trained, evaluated = np.equal(part, 0), np.equal(part, 1)
    if trained.mean() < _LEAST_TRAINING_SHARE or any(
        np.ptp(each.target.values[trained]) == 0 for each in labels
    ):
        return None
    share, first = float(evaluated.mean()), labels[0]
    if first.classes == 2:
        is_positive = first.target.values == 1
        share = min(float(evaluated[rows].mean()) for rows in (is_positive, ~is_positive) if rows.any())
    column = time.column
    options = {
        "by": column.name,
        **dict(zip(("since", "test_since"), map(time.written, starts), strict=False)),
    }
    remark = f"Holds out the latest rows by {shown(column.name)}."
    if time.format:
        options["format"] = time.format
    if undated := profile.rows - column.filled:
        options["train_undated"] = True
        remark += f" The {undated:,} without a time are trained on."
    return Holdout(options, share, remark)


def _starts(moments: cells.Floats, fraction: float, parts: int) -> list[float]:
    """Where each later part begins, so that it comes as near to `fraction` of the rows as ties allow."""
    distinct, counts = np.unique(moments, return_counts=True)
    wanted = fraction * len(moments)
    starts: list[float] = []
    for earlier_parts in range(parts, 0, -1):
        rows_from = np.cumsum(counts[::-1])[::-1]
        # A few stray rows after the last full day would measure nothing.
        candidates = np.flatnonzero(rows_from >= wanted / 4)[earlier_parts:]
        if not len(candidates):
            return []
        best = candidates[np.abs(rows_from[candidates] - wanted).argmin()]
        starts.insert(0, float(distinct[best]))
        counts = counts[:best]
    return starts


def _key(profile: Profile, readings: Mapping[str, Reading]) -> tuple[list[str], int]:
    """The fewest columns that tell rows apart, and how many groups they make.

    Hashing these, rather than one id, keeps a user or an item from being held out whole.
    """
    columns = [
        profile.columns[name]
        for name, reading in readings.items()
        if (reading.features or reading.is_row_id) and not cells.is_list(profile.columns[name].type)
    ]
    columns = sorted(columns, key=lambda column: -column.distinct)[:_MOST_CANDIDATES]
    by: list[str] = []
    groups, count = np.zeros(1, np.int64), 1
    while columns and len(by) < _MOST_COLUMNS and count < 0.98 * max(len(groups), 2):
        joined = {column.name: groups * len(column.codes) + column.codes for column in columns}
        counts = {name: len(pa.array(codes).unique()) for name, codes in joined.items()}
        useful = [name for name in counts if counts[name] > 1.02 * count]
        if not useful:
            break
        name = max(useful, key=lambda name: counts[name] * _appeal(readings[name]))
        by, groups, count = [*by, name], cells.as_codes(pa.array(joined[name])), counts[name]
    return by, count


def _appeal(reading: Reading) -> float:
    """How well a column suits the key. Rounding a number would move its row to another part, so ids win."""
    is_list = any(
        each.options.keys() & {"pooling", "sequence_length", "value_dim"} for each in reading.features
    )
    return 2 if reading.is_row_id else 0.01 if is_list or reading.times else 0.5 if reading.is_number else 1

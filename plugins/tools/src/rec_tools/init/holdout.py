"""Which rows to evaluate on, when there is one source."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from rec_tools.init import cells
from rec_tools.init.features import Reading
from rec_tools.init.profile import Profile
from rec_tools.init.spelling import rounded

_MOST_COLUMNS = 8
_MOST_CANDIDATES = 40
_LEAST_GROUPS = 30
_MOST_ROWS = 500_000


@dataclass(frozen=True)
class Holdout:
    by: list[str]
    fraction: float
    in_time: dict[str, Any] | None
    """Another holdout, of the latest rows."""


def choose_holdout(profile: Profile, readings: Mapping[str, Reading]) -> Holdout | None:
    """By as few columns as tell the rows apart, so that no user or item is held out whole."""
    fraction = 0.2 if profile.rows < 20_000 else min(0.1, rounded(_MOST_ROWS / profile.rows))

    by, count = _key(profile, readings)
    if count < _LEAST_GROUPS:
        return None
    in_time = (
        {"by": name, "since": reading.times.start_of_last(fraction)}
        for name, reading in readings.items()
        if reading.times and not reading.times.format and profile.columns[name].filled == profile.rows
    )
    return Holdout(by, fraction, next(in_time, None))


def _key(profile: Profile, readings: Mapping[str, Reading]) -> tuple[list[str], int]:
    """The columns, each the one that adds most, and how many groups they make of the sample."""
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
    """Ids are the least likely to be rewritten, as by rounding, which may move a row to the other side."""
    is_list = any(
        each.options.keys() & {"pooling", "sequence_length", "value_dim"} for each in reading.features
    )
    return 2 if reading.is_row_id else 0.01 if is_list or reading.times else 0.5 if reading.is_number else 1

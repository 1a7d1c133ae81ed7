"""Which rows to evaluate on, when there is one source."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from rec_tools.init import cells
from rec_tools.init.features import Reading
from rec_tools.init.profile import Profile
from rec_tools.init.spelling import rounded

_MOST_COLUMNS = 8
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

    def preference(name: str) -> tuple[bool, bool, int]:
        reading = readings[name]
        is_category = any(each.options.keys() == {"type", "vocab", "embedding_dim"} for each in reading.features)
        return not reading.is_row_id, reading.is_number or not is_category, -profile.columns[name].distinct

    names = [
        name
        for name, reading in readings.items()
        if (reading.features or reading.is_row_id) and not cells.is_list(profile.columns[name].type)
    ]
    codes = {name: profile.columns[name].codes for name in sorted(names, key=preference)}
    by: list[str] = []
    groups, count = np.zeros(1, np.int64), 1
    while codes and len(by) < _MOST_COLUMNS and count < 0.98 * max(len(groups), 2):
        name = next(iter(codes))
        column = codes.pop(name)
        distinct, finer = np.unique(groups * len(column) + column, return_inverse=True)
        if len(distinct) > 1.05 * count:
            by, groups, count = [*by, name], finer, len(distinct)
    if count < _LEAST_GROUPS:
        return None
    in_time = (
        {"by": name, "since": reading.times.start_of_last(fraction)}
        for name, reading in readings.items()
        if reading.times and profile.columns[name].filled == profile.rows
    )
    return Holdout(by, fraction, next(in_time, None))

"""Setting some of the training rows aside, to evaluate on and to test on."""

import math
import re
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pydantic import BeforeValidator, Field, FiniteFloat, model_validator

from rec.columns.column import Column
from rec.columns.hashes import farm_into_buckets, splitmix
from rec.columns.times import in_format, times_by_format, wall_clock
from rec.columns.values import as_numbers, as_text, show
from rec.config.base import Config
from rec.errors import RecError
from rec.features.item_index import id_text

PartName = Literal["train", "eval", "test"]
_TRAIN, _EVAL, _TEST = range(3)
_CODES = {"train": _TRAIN, "eval": _EVAL, "test": _TEST}
_LEAST_UNIX_TIMES = 10.0 ** np.array([8, 11, 14, 17])
"""A day in 1973 in s, ms, us and ns. Each is the year 5138 in the unit before, so a size tells its unit."""


class Holdout(Config):
    """Which rows of `data.train` are evaluated or tested on, and never trained on."""

    by: Annotated[
        list[str], BeforeValidator(lambda by: by if isinstance(by, list) else [by]), Field(min_length=1)
    ]
    """The columns that decide whether a row is held out. Rows with the same values in all of them stay on the
    same side."""
    fraction: float | None = Field(None, gt=0, lt=1)
    """Hold out about this share of the rows for evaluation. A hash of the `by` columns picks them."""
    test_fraction: float | None = Field(None, gt=0, lt=1)
    """Hold out about this share of the rows for testing, in addition. They become `data.test`, unless that is
    set."""
    since: int | FiniteFloat | str | None = None
    """Split by time instead of by `fraction`: evaluate on the rows whose `by` column is at or after this
    value, which is a number or an ISO 8601 date and time."""
    test_since: int | FiniteFloat | str | None = None
    """A time after `since`. The rows from this time on are used only for testing. They become `data.test`,
    unless that is set."""
    format: str | None = None
    """The format of the times in the `by` column, such as `%d/%m/%Y`. It is needed only if they are
    ambiguous."""
    train_undated: bool = False
    """With `since`, train on the rows that have no time. Otherwise such a row is an error."""

    @model_validator(mode="after")
    def _check_one_rule(self) -> Self:
        shares = [share for share in (self.fraction, self.test_fraction) if share]
        starts = [start for start in (self.since, self.test_since) if start is not None]
        if bool(shares) == bool(starts):
            remedy = "For example {by: user_id, fraction: 0.1, test_fraction: 0.1}. "
            raise RecError("give either fraction or since", remedy=remedy + "With since goes test_since.")
        if sum(shares) >= 1:
            raise RecError("no rows are left to train on", where="test_fraction", remedy="Hold out less.")
        if starts and len(self.by) > 1:
            raise RecError("since compares one column", where="by", remedy="Name the column of the time.")
        if len({isinstance(start, str) for start in starts}) > 1:
            raise RecError("since and test_since must both be numbers, or both be dates", where="test_since")
        moments = [_moment(start) for start in starts]
        if len(moments) == 2 and moments[1] <= moments[0]:
            raise RecError("this must be later than since", where="test_since")
        if self.format and not self._has_dates:
            raise RecError("this has no effect unless since is a date", where="format", remedy="Remove it.")
        if self.train_undated and not starts:
            raise RecError("this has no effect without since", where="train_undated", remedy="Remove it.")
        return self

    @property
    def parts(self) -> list["Part"]:
        """The part to train on, and those that are held out."""
        rules: dict[PartName, tuple[Any, Any]] = {
            "eval": (self.fraction, self.since),
            "test": (self.test_fraction, self.test_since),
        }
        held_out = [Part(self, name) for name, rule in rules.items() if rule != (None, None)]
        return [Part(self, "train"), *held_out]

    @property
    def _has_dates(self) -> bool:
        return isinstance(self.since, str) or isinstance(self.test_since, str)

    def part_of(self, rows: pa.RecordBatch) -> NDArray[np.int64]:
        """For each row, 0 to train on it, 1 to evaluate and 2 to test."""
        if self.fraction or self.test_fraction:
            ends = np.cumsum([self.fraction or 0, self.test_fraction or 0])
            draws = _draws([rows[name] for name in self.by])
            return np.select([draws < ends[0], draws < ends[1]], [_EVAL, _TEST], _TRAIN)
        return self._part_by_time(rows[self.by[0]])

    def _part_by_time(self, column: pa.Array) -> NDArray[np.int64]:
        read = Column.read(column.cast(pa.string()) if pa.types.is_temporal(column.type) else column)
        if read.levels or (read.present is not None and not self.train_undated):
            remedy = "Fill in or remove the rows that lack one, or set train_undated."
            raise RecError("each row needs one time", remedy=remedy)
        cells, parts = read.cells(None), np.full(len(column), _TRAIN)
        if not len(cells.values):
            return parts
        start = _moment(self.since if self.test_since is None else self.test_since)
        readings = (
            _times(cells.values, self.format, start) if self._has_dates else {"": as_numbers(cells.values)}
        )
        first, *others = map(self._part_at, readings.values())
        # The true format is among them, so where all agree it does not matter which it is.
        if any((other != first).any() for other in others):
            raise RecError(
                f"the times may be written as {' or '.join(readings)}", remedy="Set the holdout's format."
            )
        parts[cells.lengths > 0] = first
        return parts

    def _part_at(self, times: NDArray[Any]) -> NDArray[np.int64]:
        parts = np.full(len(times), _TRAIN)
        for code, start in ((_EVAL, self.since), (_TEST, self.test_since)):
            if start is not None:
                parts[times >= _moment(start)] = code
        return parts


@dataclass(frozen=True)
class Part:
    """The rows that a holdout gives to one use."""

    holdout: Holdout
    name: PartName

    @property
    def share(self) -> float | None:
        """Of the source's rows, where it is known."""
        shares = {"eval": self.holdout.fraction or 0, "test": self.holdout.test_fraction or 0}
        held_out = sum(shares.values())
        return shares.get(self.name, 1 - held_out) if held_out else None

    def of(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        try:
            return rows.filter(self.holdout.part_of(rows) == _CODES[self.name])
        except RecError as error:
            raise error.within(f"data.holdout by {', '.join(self.holdout.by)}") from None


def _draws(columns: list[pa.Array]) -> NDArray[np.float64]:
    """A number in [0, 1) for each row. It must never change, so it takes ids in their pyfg spelling."""
    state = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        # The hash is scrambled, so that the draw says nothing of a feature's hash bucket.
        state = splitmix(state + id_text(column, "pyfg").map(farm_into_buckets, 2**63 - 1).astype(np.uint64))
    return (state >> np.uint64(11)) / 2.0**53


def _moment(start: Any) -> int | float:
    """A number as it is, and a date as whole seconds since 1970."""
    if isinstance(start, int | float):
        return start
    try:
        time = datetime.fromisoformat(re.sub(r" ?UTC$| (?=[+-]\d)", "", start.strip()))
    except ValueError:
        remedy = "Write it as 2024-03-31, 2024-03-31 14:05:00 or 2024-03-31T14:05:00+02:00."
        raise RecError(f"{start!r} is not a date or a time", remedy=remedy) from None
    return math.floor(time.replace(tzinfo=time.tzinfo or UTC).timestamp())


def _times(values: Any, pattern: str | None, near: float) -> dict[str, NDArray[Any]]:
    """The seconds since 1970 of a column's values, for each way in which all of them can be read."""
    if pattern:
        return {pattern: in_format(values, pattern)}
    text = pc.ascii_trim_whitespace(as_text(values).to_arrow().view(pa.large_string()))
    try:
        as_numbers(values[:1])
    except RecError:
        try:
            return {"ISO 8601": wall_clock(values, "UTC", None)}
        except RecError as error:
            if readings := times_by_format(text):
                return dict(readings)
            remedy = "Write every time alike, and set the holdout's format if it is an unusual one."
            raise RecError(error.what, remedy=remedy) from None
    numbers, digits = as_numbers(values), times_by_format(text)
    unit = np.searchsorted(_LEAST_UNIX_TIMES, numbers, side="right") - 1
    seconds = numbers // 1000 ** unit.clip(0)
    is_small = (unit < 0) & (numbers > 0)
    # 2024030112 is both an hour in 2024 and a Unix time in 2034. The one nearer to the cut is meant.
    if any(is_small.any() or abs(each[0] - near) < abs(seconds[0] - near) for each in digits.values()):
        return dict(digits)
    if is_small.any():
        what = f"{show(values, is_small.argmax())} is neither a date nor a Unix time"
        raise RecError(what, remedy="Give since as a number, in the column's own unit.")
    return {"Unix time": seconds}

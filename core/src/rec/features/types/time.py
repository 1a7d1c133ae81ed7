"""The hour, weekday or month of a date or time."""

import re
from typing import Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import field_validator, model_validator

from rec.columns.ragged import Ragged
from rec.columns.times import Unit, in_format, wall_clock
from rec.columns.values import Values
from rec.features.base import BaseFeature
from rec.features.bucketizers import Bucketizer, Identity
from rec.features.config import Input, OneInputOptions, Word

_COUNTS = {"hour": 24, "weekday": 7, "month": 12}


class TimeConfig(OneInputOptions):
    """The options of a `time` feature."""

    part: Literal["hour", "weekday", "month"]
    """Which part of the time to take. Ids start at 1, which is the hour after midnight, Monday or January."""
    timezone: str = "UTC"
    """The time zone in which the part is taken: a name such as `Europe/Oslo`, or an offset such as `+08:00`.
    A date, or a time with no offset, is taken to be in this zone already."""
    unit: Unit | None = None
    """The unit of times that are numbers, counted since 1970 in UTC. By default, numbers are refused."""
    format: str | None = None
    """The format of times that are not in ISO 8601, such as `%d.%m.%Y` or `%y%m%d%H`."""
    default_value: Word = "0"
    """The id of an empty cell. No real time has id 0."""

    @field_validator("timezone")
    @classmethod
    def _check_timezone(cls, timezone: str) -> str:
        try:
            pc.local_timestamp(pa.array([0], pa.timestamp("s", timezone or "?")))
        except pa.ArrowInvalid:
            raise ValueError(f"{timezone!r} is not a time zone, such as Europe/Oslo or '+08:00'") from None
        return timezone

    @model_validator(mode="after")
    def _check_format(self) -> Self:
        if self.format is None:
            return self
        if self.unit or self.timezone != "UTC":
            raise ValueError("a time in a format is read as written, so unit and timezone cannot be set")
        codes = set(re.findall("%(.?)", self.format))
        if not (codes <= set("YymbBdHIpMS") and all(codes & set(part) for part in ("Yy", "mbB", "d"))):
            raise ValueError(
                "format needs %Y or %y, %m, %b or %B, and %d, and may have %H, %I, %p, %M and %S"
            )
        return self

    @model_validator(mode="after")
    def _check_default(self) -> Self:
        if self.default_value not in ("", *map(str, range(_COUNTS[self.part] + 1))):
            raise ValueError(f"default_value must be an id from 0 to {_COUNTS[self.part]}, or empty")
        return self

    def bucketizers(self) -> dict[str, Bucketizer]:
        return {"part": Identity(_COUNTS[self.part] + 1)}


class TimeFeature(BaseFeature):
    """Turns a time into its hour, weekday or month, as an id for a small embedding table."""

    Config = TimeConfig
    config: TimeConfig

    @property
    def inputs(self) -> list[Input]:
        return [self.config.input]

    def compute(self, *inputs: Ragged[Values]) -> Ragged[Values]:
        cells, config = inputs[0], self.config
        if config.format:
            seconds = in_format(cells.values, config.format)
        else:
            seconds = wall_clock(cells.values, config.timezone, config.unit)
        match config.part:
            case "hour":
                elapsed = seconds // 3600
            case "weekday":
                elapsed = seconds // 86_400 + 3  # 1970 began on a Thursday.
            case "month":
                elapsed = seconds.astype("datetime64[s]").astype("datetime64[M]").astype(np.int64)
        return Ragged(elapsed % _COUNTS[config.part] + 1, cells.lengths)

"""Setting some of the training rows aside for evaluation."""

from dataclasses import dataclass
from typing import Annotated, Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pydantic import BeforeValidator, Field, FiniteFloat, model_validator

from rec.errors import RecError
from rec.plugins.config import Config


class Holdout(Config):
    """Which rows of `data.train` are evaluated on, and never trained on."""

    by: Annotated[
        list[str], BeforeValidator(lambda by: by if isinstance(by, list) else [by]), Field(min_length=1)
    ]
    """The columns whose values decide. Rows that agree in all of them stay together."""
    fraction: float | None = Field(None, gt=0, lt=1)
    """Hold out about this share, by a hash of the columns."""
    since: int | FiniteFloat | str | None = None
    """Or hold out the rows whose column is at or after this number, or this date and time."""

    @model_validator(mode="after")
    def _check_one_rule(self) -> Self:
        if (self.fraction is None) == (self.since is None):
            raise RecError(
                "give either fraction or since", remedy="For example {by: user_id, fraction: 0.1}."
            )
        if self.since is not None and len(self.by) > 1:
            raise RecError("since compares one column", where="by", remedy="Name the column of the time.")
        return self


@dataclass(frozen=True)
class Part:
    """The rows that a holdout sets aside, or all the others."""

    holdout: Holdout
    is_held_out: bool

    @property
    def share(self) -> float | None:
        """Of the source's rows, where it is known."""
        fraction = self.holdout.fraction
        return fraction if fraction is None or self.is_held_out else 1 - fraction

    def of(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        holdout = self.holdout
        try:
            if holdout.fraction is not None:
                held = _draws([rows[name] for name in holdout.by]) < holdout.fraction
            else:
                held = _is_since(rows[holdout.by[0]], holdout.since)
        except RecError as error:
            raise error.within(f"data.holdout by {', '.join(holdout.by)}") from None
        return rows.filter(held == self.is_held_out)


def _draws(columns: list[pa.Array]) -> NDArray[np.float64]:
    """A number in [0, 1) for each row. Released jobs rely on it never changing."""
    # These load numba, which reading a job must not wait for.
    from rec.data.item_index import id_text
    from rec.features.farmhash import farm_into_buckets

    state = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        state += id_text(column).map(farm_into_buckets, 2**63 - 1).astype(np.uint64)
        # SplitMix64's finalizer, so that the draw says nothing of a feature's hash bucket.
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            state = (state ^ (state >> np.uint64(shift))) * np.uint64(factor)
    return (state >> np.uint64(11)) / 2.0**53


def _is_since(column: pa.Array, since: Any) -> NDArray[np.bool_]:
    from rec.features.columns import Column
    from rec.features.operators.timestamps import wall_clock
    from rec.features.text import Text
    from rec.features.values import as_numbers

    read = Column.read(column.cast(pa.string()) if pa.types.is_temporal(column.type) else column)
    if read.levels or read.present is not None:
        raise RecError("each row needs one time", remedy="Fill in or remove the rows that lack one.")
    if isinstance(since, str):
        return np.asarray(wall_clock(read.values, "UTC", None) >= wall_clock(Text.of([since]), "UTC", None))
    return np.asarray(as_numbers(read.values) >= since)

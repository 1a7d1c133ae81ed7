"""The options that both formats share, and choosing partitions by them."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BeforeValidator, Field, field_validator, model_validator

from rec import Config, ReaderConfig, RecError, without_credentials


def _as_text(value: Any) -> Any:
    """YAML may give a number, a boolean or a date. The partition's own type decides what the text means."""
    return value if value is None or isinstance(value, list | Mapping) else str(value)


Value = Annotated[str | None, BeforeValidator(_as_text)]


class Choice(Config):
    """Which values of one partition column are read. A value or a list is short for `values`."""

    values: list[Value] | None = Field(None, min_length=1)
    """Read only the partitions with these values. `null` selects the rows that have no value."""
    first: Value = None
    """Read only the partitions from this value on."""
    last: Value = None
    """Read only the partitions up to and including this value."""

    @model_validator(mode="after")
    def _check_not_empty(self) -> Self:
        if self.values is None and self.first is None and self.last is None:
            raise ValueError("give values, first or last")
        return self

    def keeps(self, column: pa.Array) -> pa.Array:
        """Whether each of a partition column's values is chosen."""
        kept = pa.repeat(True, len(column))
        if self.values is not None:
            kept = pc.is_in(column, _typed(self.values, column.type))
        for bound, holds in ((self.first, pc.greater_equal), (self.last, pc.less_equal)):
            if bound is not None:
                kept = pc.and_(kept, holds(column, _typed([bound], column.type)[0]).fill_null(False))
        return kept


def _spelt_out(given: Any) -> Any:
    if isinstance(given, Mapping | Choice):
        return given
    return {"values": given if isinstance(given, list) else [given]}


_Choice = Annotated[Choice, BeforeValidator(_spelt_out, json_schema_input_type=Choice | list[Value] | Value)]


def _typed(texts: list[str | None], kind: pa.DataType) -> pa.Array:
    try:
        return pa.array(texts, pa.string()).cast(kind)
    except pa.ArrowException as error:
        raise RecError(f"the partition's values are of the type {kind}: {error}") from None


class TableConfig(ReaderConfig):
    """The options of every table."""

    partitions: dict[str, _Choice] = {}
    """For each partition column, what to read: a value, a list, or `{first, last}`. By default, all."""

    @field_validator("uri")
    @classmethod
    def _check_one(cls, uris: list[str]) -> list[str]:
        if len(uris) > 1:
            raise RecError("a source reads one table", remedy="Choose its parts with `partitions`.")
        return uris

    @property
    def where(self) -> str:
        """The table, as messages name it."""
        return without_credentials(self.uri[0])

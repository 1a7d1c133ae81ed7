"""The contract for a source of rows."""

import builtins
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Final, Literal, NamedTuple

import pyarrow as pa
from pydantic import PrivateAttr, field_validator

from rec.data.fields import InputField
from rec.plugins.config import ComponentConfig, Location

ALL_COLUMNS: Final = "ALL_COLUMNS"

Cursor = Any
"""A place in a split, in any JSON form that its reader likes. None is the start."""


@dataclass(frozen=True)
class Split:
    """A stretch of rows that can be read on its own, always in the same order."""

    origin: str
    """The file, table or partition, as errors should name it."""
    extent: dict[str, Any]
    """What the reader needs to find the rows again, as JSON."""
    size: int
    """Its share of the work, in one unit for all splits: rows or bytes."""
    endless: bool = False


class Chunk(NamedTuple):
    """Consecutive rows of a split."""

    rows: pa.RecordBatch
    cursor: Cursor
    """The place just after the last of these rows."""


class ReaderConfig(ComponentConfig):
    """The options that every source has."""

    uri: list[Location]
    """Where the rows are."""
    input_fields: list[InputField] | None = None
    """The source's columns in order, each a name or `{name, type}`. Unset, they are inferred."""

    _dataset: builtins.type[Any] | None = PrivateAttr(default=None)

    @field_validator("input_fields")
    @classmethod
    def _check_fields(cls, fields: list[InputField] | None) -> list[InputField] | None:
        names = Counter(field.name for field in fields or ())
        if repeated := [name for name, count in names.items() if count > 1]:
            raise ValueError(f"the column {repeated[0]!r} is declared twice")
        return fields or None

    @property
    def dataset(self) -> builtins.type[Any] | None:
        """The dataset class, if `type` named one."""
        return self._dataset


class BaseReader(ABC):
    """Reads one source. A subclass writes `read_schema`, `plan_splits` and `read_split`."""

    Config: ClassVar[type[ReaderConfig]] = ReaderConfig

    def __init__(
        self,
        config: ReaderConfig,
        *,
        columns: Sequence[str] | Literal["ALL_COLUMNS"] = ALL_COLUMNS,
        text_columns: Collection[str] = (),
    ) -> None:
        """`text_columns` are those whose type a format without types must not guess, such as ids."""
        self.config = config
        self._selected = columns
        self.text_columns = frozenset(text_columns)

    @property
    def columns(self) -> list[str]:
        """The columns to read."""
        return list(self.read_schema().names if self._selected == ALL_COLUMNS else self._selected)

    @abstractmethod
    def read_schema(self) -> pa.Schema:
        """All the columns of the source."""

    @abstractmethod
    def plan_splits(self, parts: int) -> list[Split]:
        """Cut the source, in row order, finely enough for `parts` readers to share it evenly."""

    @abstractmethod
    def read_split(self, split: Split, cursor: Cursor) -> Iterator[Chunk | None]:
        """Yield `self.columns` from `cursor` on, in chunks of bounded size. None means "nothing yet"."""

    def on_checkpoint(self, cursors: Sequence[tuple[Split, Cursor]]) -> None:  # noqa: B027
        """A checkpoint now holds every row before these places."""

"""The units in which a source is shared out and read."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa

Cursor = Any
"""A place in a split, in any JSON form that its reader likes. None is the start."""


@dataclass(frozen=True)
class Split:
    """A stretch of rows that can be read on its own, always in the same order."""

    origin: str
    """The file, table or partition, as errors should name it."""
    extent: dict[str, Any]
    """What the reader needs to find the rows again, as JSON, with a fingerprint such as size and mtime."""
    size: int
    """Its share of the work, in one unit for all splits: rows or bytes."""
    endless: bool = False
    rows: int | None = None
    """How many rows it holds, or an estimate. Only progress depends on it."""


class Chunk(NamedTuple):
    """Consecutive rows of a split."""

    rows: pa.RecordBatch
    cursor: Cursor
    """The place just after the last of these rows."""


@dataclass(frozen=True)
class Plan:
    """A source's splits. A position refers to each by its index."""

    splits: tuple[Split, ...]
    parts: int
    """What `plan_splits` was asked for, so that it can be asked again."""
    is_small: bool = False
    """Whether it is so cheap to read that, in a shuffled epoch, every rank reads all and keeps its part."""

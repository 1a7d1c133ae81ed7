"""The units in which a source is shared out and read, and how to tell that they have changed."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa

from rec.errors import RecError

Cursor = Any
"""An offset in a split, in any JSON form that its reader likes. None is the start."""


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
    """The cursor just after the last of these rows."""


@dataclass(frozen=True)
class Plan:
    """A source's splits. A position refers to each by its index."""

    splits: tuple[Split, ...]
    parts: int
    """What `plan_splits` was asked for, so that it can be asked again."""
    is_small: bool = False
    """Whether it is so cheap to read that, in a shuffled epoch, every rank reads all and keeps its part."""


_SINCE = "since the position in this epoch was saved"

Extents = list[dict[str, Any]]


def check_unchanged(saved: Sequence[Split], current: Sequence[Split]) -> None:
    """One changed file moves the cuts in all the others, so look for causes before effects."""
    before, now = _by_origin(saved), _by_origin(current)
    if gone := before.keys() - now.keys():
        raise _changed(min(gone), f"it has gone from the source {_SINCE}")
    if added := now.keys() - before.keys():
        raise _changed(min(added), f"it was added to the source {_SINCE}")
    for origin in before:
        old, new = _fingerprint(before[origin]), _fingerprint(now[origin])
        if keys := [key for key in old if key in new and old[key] != new[key]]:
            changes = "; ".join(f"{key} was {old[key]!r} and is {new[key]!r}" for key in keys)
            raise _changed(origin, f"it has changed {_SINCE}: {changes}")
    for origin in before:
        if before[origin] != now[origin]:
            raise _changed(origin, f"it has changed {_SINCE}: it is cut into other splits")


def check_contents(saved: Mapping[str, str], current: Mapping[str, str]) -> None:
    """Refuse an origin that has changed anywhere. One that has only moved is known by its fingerprint."""
    present = set(current.values())
    for origin, fingerprint in saved.items():
        if fingerprint not in present or current.get(origin, fingerprint) != fingerprint:
            raise _changed(origin, f"it has changed {_SINCE}")


def cut_short(split: Split) -> RecError:
    return _changed(split.origin, f"it has lost rows {_SINCE}")


def _changed(origin: str, what: str) -> RecError:
    return RecError(what, where=origin, remedy="Put the data back as it was, or start in a new `model_dir`.")


def _by_origin(splits: Sequence[Split]) -> dict[str, Extents]:
    """Each origin's extents as a checkpoint would give them back, where a tuple is a list."""
    extents: dict[str, Extents] = {}
    for split in splits:
        extents.setdefault(split.origin, []).append(json.loads(json.dumps(split.extent)))
    return extents


def _fingerprint(extents: Extents) -> dict[str, Any]:
    """What all the splits of one origin agree on."""
    return {
        key: value for key, value in extents[0].items() if all(each.get(key) == value for each in extents)
    }

"""From the body of a request to the columns that a model reads."""

import difflib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import pyarrow as pa
from pydantic_core import from_json

import rec
from rec_serve.json_values import to_array
from rec_serve.limits import Limits

Inputs = Mapping[str, rec.InputColumn]

_KEYS_COMPARED = 100


@dataclass
class Rows:
    """The part of a request that the model reads."""

    count: int
    columns: dict[str, Any]
    user: dict[str, pa.Array]
    """Columns of one row, which stands for all."""
    absent: list[str]
    """Columns that the request never names, and that are therefore null."""
    unread: list[str]
    """Its other keys."""


def read_object(text: bytes, what: str = "the body") -> dict[str, Any]:
    # Unlike other fast parsers, this one takes NaN and keeps every digit of a long id.
    try:
        return as_object(from_json(text), what)
    except ValueError as error:
        raise rec.RecError(f"{what} is not valid JSON ({error})") from None


def as_object(value: Any, what: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise rec.RecError(f"{what} must be a JSON object")
    return value


def as_records(value: Any, key: str, limits: Limits, id_column: str | None = None) -> list[dict[str, Any]]:
    """With an `id_column`, a bare id stands for an object that holds only it."""
    if not isinstance(value, list):
        raise rec.RecError(f"{key} must be a list")
    limits.check_rows(len(value), key)
    if set(map(type, value)) <= {dict}:
        return value
    if id_column is None:
        remedy = "To send only ids, start the server with --items." if key == "items" else ""
        raise rec.RecError(f"each of {key} must be an object of columns", remedy=remedy)
    return [each if isinstance(each, dict) else {id_column: each} for each in value]


def as_table(records: list[dict[str, Any]], key: str) -> pa.Table:
    """A column for each key that any record has."""
    names = dict.fromkeys(chain.from_iterable(records))
    if len(names) > _KEYS_COMPARED:
        raise rec.RecError(f"{key} have more than {_KEYS_COMPARED} different keys")
    try:
        return pa.table(
            {name: _column(rec.InputColumn(name, "user", "values", ()), records) for name in names}
        )
    except rec.RecError as error:
        raise error.within(key) from None


def gather(rows: list[dict[str, Any]] | pa.Table, user: dict[str, Any], inputs: Inputs) -> Rows:
    """Other keys than `inputs` are ignored, unless one may be a column under a wrong name."""
    if isinstance(rows, pa.Table):
        keys, gaps = dict.fromkeys(rows.column_names), []
        columns = {name: rows[name] for name in inputs if name in keys}
    else:
        keys = dict.fromkeys(chain.from_iterable(rows))
        columns = {name: _column(inputs[name], rows) for name in inputs if name in keys}
        gaps = [name for name, column in columns.items() if column.null_count]
    shared = {name: _column(inputs[name], [user]) for name in inputs if name in user}
    absent = [name for name in inputs if name not in columns and name not in shared] if len(rows) else []
    if unread := [key for key in chain(keys, user) if key not in inputs]:
        _refuse_renamed(absent, unread)
        for key, name in _alike(unread, gaps, cutoff=0.8):
            if any(key in row and name not in row for row in rows):
                raise rec.RecError(f"a row has {key!r} but not {name!r}", remedy="Correct the name.")
    for name in absent:
        if user and inputs[name].side == "user":
            shared[name] = pa.nulls(1, pa.string())
        else:
            columns[name] = pa.nulls(len(rows), pa.string())
    return Rows(len(rows), columns, shared, absent, unread)


def _column(column: rec.InputColumn, rows: list[dict[str, Any]]) -> pa.Array:
    name = column.name
    try:
        return to_array([row.get(name) for row in rows], column.separators)
    except rec.RecError as error:
        raise error.within(f"column {name!r}") from None


def _refuse_renamed(absent: list[str], unread: list[str]) -> None:
    if absent:
        key, name = next(iter(_alike(unread, absent, cutoff=0.6)), (unread[0], absent[0]))
        raise rec.RecError(
            f"the request lacks the column {name!r}, and has {key[:80]!r}, which the model does not read",
            remedy=f"Correct the name, or send {name!r} as null.",
        )


def _alike(keys: Iterable[str], names: Collection[str], cutoff: float) -> Iterable[tuple[str, str]]:
    by_lower_case = {name.lower(): name for name in names}
    for key in islice(keys, _KEYS_COMPARED if names else 0):
        for near in difflib.get_close_matches(key[:200].lower(), by_lower_case, 3, cutoff):
            yield key, by_lower_case[near]

"""What a log's cells say: their ids, which events are positive, and what each weighs."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

import rec
from rec_tools.logs.config import Conditions, Weight

Rows: TypeAlias = pa.RecordBatch | pa.Table

_NO_VALUE = pa.array(["", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "\\n", "?"])
"""How databases, spreadsheets and data frames write a missing value, in lower case."""


def as_ids(cells: pa.Array | pa.ChunkedArray, column: str) -> pa.Array:
    """Ids as text, by the features' own rule so that a history's ids match the rows'. An empty id is null."""
    try:
        text = rec.id_text(cells).to_arrow().cast(pa.string())
    except (rec.RecError, pa.ArrowException):
        raise rec.RecError(
            f"its cells, of type {cells.type}, are not single ids",
            where=f"column {column!r}",
            remedy="Give each event a row, with ids as numbers or UTF-8 text.",
        ) from None
    return pc.if_else(pc.equal(text, ""), None, text)


def as_users(cells: pa.Array | pa.ChunkedArray, column: str) -> pa.Array:
    """As `as_ids`, with null also for `NA` and the like, which would make one user of all the unknown."""
    # A column with gaps becomes floats, so a file with decimal commas spells the user 7 as 7,0.
    ids = pc.replace_substring_regex(as_ids(cells, column), r"^(\d+),0$", r"\1")
    return pc.if_else(pc.is_in(_plain(ids), _NO_VALUE), None, ids)


def as_numbers(cells: pa.Array, column: str) -> NDArray[np.float64]:
    """The cells as numbers, with NaN where one is empty. True and yes are 1, and false and no are 0."""
    try:
        if not (pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type)):
            text = pc.replace_substring_regex(_plain(cells.cast(pa.string())), "^(true|yes)$", "1")
            text = pc.replace_substring_regex(text, "^(false|no)$", "0")
            cells = pc.if_else(pc.is_in(text, _NO_VALUE), None, text)
        return np.asarray(cells.cast(pa.float64(), safe=False).fill_null(np.nan))
    except pa.ArrowException as error:
        remedy = "Name a column of numbers, or of true and false."
        raise rec.RecError(str(error), where=f"column {column!r}", remedy=remedy) from None


def positives(rows: Rows, conditions: Conditions) -> NDArray[np.bool_]:
    """Which rows meet all the conditions."""
    met = np.ones(len(rows), np.bool_)
    for column, condition in conditions.items():
        cells = _column(rows, column)
        if condition.among:
            met &= _positions(cells, column, condition.among) >= 0
        if condition.except_:
            met &= _positions(cells, column, condition.except_) < 0
            met &= np.asarray(as_ids(cells, column).is_valid())
        if condition.compares_numbers:
            numbers = as_numbers(cells, column)
            # A float32 cell of 0.1 must count as equal to the bound 0.1.
            rounded = np.float32 if cells.type == pa.float32() else np.float64
            for bound, holds in (
                (condition.min, np.greater_equal),
                (condition.max, np.less_equal),
                (condition.above, np.greater),
                (condition.below, np.less),
            ):
                if bound is not None:
                    met &= holds(numbers, rounded(bound))
    return met


def weights(rows: Rows, weight: Weight | None, positive: NDArray[np.bool_]) -> NDArray[np.float32]:
    """The weight of each row. A positive event must have one, and any other without one weighs 0."""
    if weight is None:
        return np.ones(len(rows), np.float32)
    column = weight if isinstance(weight, str) else next(iter(weight))
    cells = _column(rows, column)
    if isinstance(weight, str):
        found = as_numbers(cells, column)
        fault = "is not a number of 0 or more"
    else:
        found = np.array([*weight[column].values(), np.nan])[_positions(cells, column, list(weight[column]))]
        fault = "has no weight"
    is_usable = np.isfinite(found) & (found >= 0)
    if (bad := positive & ~is_usable).any():
        cell = cells[int(bad.argmax())].as_py()
        raise rec.RecError(
            f"{'an empty cell' if cell in (None, '') else repr(cell)} {fault}",
            where=f"column {column!r}",
            remedy="Give such events a weight, or leave them out of positive.",
        )
    return np.where(is_usable, found, 0).astype(np.float32)


def _positions(cells: pa.Array, column: str, values: Sequence[bool | str]) -> NDArray[np.int32]:
    """Where each cell is among `values`, or -1. They are compared as ids, so 5 is 5.0 and true is 1."""
    wanted = _with_yes_as_true(as_ids(pa.array(map(str, values), pa.string()), column)).fill_null("")
    return np.asarray(pc.index_in(_with_yes_as_true(as_ids(cells, column)), wanted).fill_null(-1))


def _with_yes_as_true(text: pa.Array) -> pa.Array:
    """YAML reads an unquoted `yes` as true, which must still find the cells that say yes."""
    plain = _plain(text)
    return pc.if_else(pc.equal(plain, "yes"), "1", pc.if_else(pc.equal(plain, "no"), "0", text))


def _plain(text: pa.Array) -> pa.Array:
    return pc.ascii_lower(pc.ascii_trim_whitespace(text))


def _column(rows: Rows, name: str) -> pa.Array:
    if name not in rows.schema.names:
        raise rec.RecError(f"there is no column {name!r}", remedy="Give the events the log's columns.")
    cells = rows[name]
    return cells.combine_chunks() if isinstance(cells, pa.ChunkedArray) else cells

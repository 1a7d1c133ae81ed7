"""From a caller's rows to Arrow columns."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from rec.columns.column import ArrowColumn
from rec.errors import RecError, suggest
from rec.io.frames import is_lazy, is_pandas, plain_pandas

_VIEWS = {pa.string_view().id: pa.large_string(), pa.binary_view().id: pa.large_binary()}


def as_rows(rows: Any) -> Any:
    """Rows whose columns can be taken by name. A stream, which may be readable only once, becomes a table."""
    if is_pandas(rows):
        return plain_pandas(rows)
    if is_lazy(rows):
        rows = rows.collect()
    if isinstance(rows, pa.Table | pa.RecordBatch) or hasattr(type(rows), "keys"):
        return rows
    return (
        pa.table(rows) if hasattr(rows, "__arrow_c_stream__") or hasattr(rows, "__arrow_c_array__") else rows
    )


def names_of(rows: Any) -> list[Any]:
    if not hasattr(rows, "column_names") and not hasattr(rows, "keys"):
        raise TypeError(f"the rows must be an Arrow table or a DataFrame, not {type(rows).__name__}")
    return list(rows.column_names if isinstance(rows, pa.Table | pa.RecordBatch) else rows.keys())


def slices_of(
    rows: Any, user: Mapping[str, Any] | None, wanted: Sequence[str], size: int, hint: str
) -> Iterator[dict[str, ArrowColumn]]:
    """The `wanted` columns, `size` rows at a time. Those from `user` have one row."""
    names = names_of(rows)
    shared = {name: _one_row(name, value) for name, value in (user or {}).items() if name in wanted}
    for name in wanted:
        if name in names and name in shared:
            raise RecError(f"{name!r} is given for both the user and the rows", remedy="Give it once.")
        if name not in names and name not in shared:
            raise RecError(
                f"the {'user and the ' * bool(user)}rows have no column {name!r}",
                remedy=hint or suggest(name, map(str, [*names, *(user or ())])),
            )
    # Only what is needed is converted, since Arrow may refuse a DataFrame's other columns.
    needed = [name for name in names if name in wanted] or names[:1]
    columns = {str(name): to_column(name, rows[name]) for name in needed}
    count, *others = {len(column) for column in columns.values()} or {0}
    if others:
        raise RecError(f"some columns have {count} rows, and others {others[0]}")
    for start in range(0, count, size):
        yield {name: column.slice(start, size) for name, column in columns.items()} | shared


def _one_row(name: str, value: Any) -> ArrowColumn:
    return pa.repeat(value, 1) if isinstance(value, pa.Scalar) else to_column(name, [value])


def to_column(name: str, values: Any) -> ArrowColumn:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        plain = _without_views(values.type)
        return values if plain == values.type else values.cast(plain)
    try:
        if isinstance(values, list) and any(map(_is_map, values)):
            values = _as_map([value and dict(value) for value in values])
        elif isinstance(values, list) and any(isinstance(value, int) and value >= 2**63 for value in values):
            values = [value if value is None else str(value) for value in values]
        return pa.table({"values": values})["values"]
    except (pa.ArrowException, OverflowError) as error:
        raise RecError(
            f"the values do not fit one Arrow type ({error})",
            where=f"column {name!r}",
            remedy="Convert the column to text, or to one number type.",
        ) from error


def _without_views(kind: pa.DataType) -> pa.DataType:
    """Polars gives text as views, from which Arrow cannot take rows."""
    if isinstance(kind, pa.ListType | pa.LargeListType):
        inner = _without_views(kind.value_type)
        return kind if inner == kind.value_type else pa.large_list(inner)
    if isinstance(kind, pa.DictionaryType):
        return pa.dictionary(kind.index_type, _without_views(kind.value_type), kind.ordered)
    return _VIEWS.get(kind.id, kind)


def _is_map(value: Any) -> bool:
    return isinstance(value, dict) or (
        isinstance(value, list) and any(isinstance(each, tuple) for each in value)
    )


def _as_map(rows: list[dict[Any, Any] | None]) -> pa.Array:
    """Arrow would take dictionaries for structs."""
    keys = pa.array([key for row in rows for key in row or ()] or [""])
    values = pa.array([value for row in rows for value in (row or {}).values()] or [""])
    return pa.array(rows, pa.map_(keys.type, values.type))

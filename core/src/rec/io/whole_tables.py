"""Reading tables that are held in memory whole, such as those of items and of edges."""

import logging
from collections.abc import Collection, Generator, Iterator, Sequence
from contextlib import closing, contextmanager

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rec.columns.column import ArrowColumn, Column
from rec.columns.values import as_numbers
from rec.errors import RecError
from rec.io.reader import BaseReader, ReaderConfig
from rec.runtime.secrets import without_credentials

logger = logging.getLogger(__name__)

Floats = NDArray[np.float64]
"""A numpy array of float64."""

_ROWS_AT_A_TIME = 65536
_MOST_STRING_BYTES = 2**31 - 1


def read_batches(
    source: ReaderConfig, columns: Sequence[str], numbers: Collection[str] = ()
) -> Generator[pa.RecordBatch, None, None]:
    """Read these columns once, in batches. A format without types gives all but `numbers` as text."""
    reader = source.component(
        source,
        columns=list(dict.fromkeys(columns)),
        text_columns=columns,
        number_columns={name: pa.float64() for name in columns if name in numbers},
    )
    with closing(reader.to_batches(_ROWS_AT_A_TIME)) as batches:
        for rows in batches:
            yield pa.record_batch([_plain(column) for column in rows.columns], names=rows.schema.names)


def read_table(source: ReaderConfig, expected: Collection[str], numbers: Collection[str] = ()) -> pa.Table:
    """Read a whole source into one table, with the types that `read_batches` gives.

    The table has the `expected` columns, and each other column that has a name of its own and holds plain
    values or lists of them. A column that cannot be read is left out with a warning, since it may never be
    needed.
    """
    if source.is_endless:
        raise RecError("the source has no end", where=name_of(source), remedy="Give a table.")
    schema = schema_of(source, expected)
    needed = [name for name in schema.names if name in expected]
    others = [
        x.name
        for x in schema
        if x.name not in needed and schema.names.count(x.name) == 1 and is_plain(x.type)
    ]

    def read(names: Sequence[str]) -> pa.Table:
        batches = list(read_batches(source, names, numbers))
        return (
            pa.Table.from_batches(batches)
            if batches
            else pa.table({x: pa.nulls(0, pa.string()) for x in names})
        )

    try:
        return read([name for name in schema.names if name in needed or name in others])
    except RecError:
        if not needed:
            raise
        table = read(needed)
    for name in others:
        try:
            table = table.append_column(name, read([*needed[:1], name])[name])
        except RecError as error:
            logger.warning("The column %r is left out. %s", name, error)
    return table


def is_plain(kind: pa.DataType) -> bool:
    """Whether a column holds single values, or lists of them that are not vectors."""
    if isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        return not (pa.types.is_nested(kind.value_type) or pa.types.is_floating(kind.value_type))
    return not pa.types.is_nested(kind)


def schema_of(source: ReaderConfig, expected: Collection[str]) -> pa.Schema:
    """A source's columns. `expected` names help a reader to find its header, and override its spelling."""
    reader: BaseReader = source.component(source, columns=[], text_columns=expected)
    return reader.schema


def in_one_chunk(table: pa.Table) -> pa.Table:
    """Join the chunks once, since taking rows from several would join them every time."""
    wider = {pa.string(): pa.large_string(), pa.binary(): pa.large_binary()}
    columns = [
        column.cast(wider.get(column.type, column.type)) if column.nbytes > _MOST_STRING_BYTES else column
        for column in table.columns
    ]
    return pa.table(columns, names=table.column_names).combine_chunks()


def as_weights(column: ArrowColumn) -> Floats:
    """Read a column as weights, each of which must be finite and not negative."""
    remedy = "Give each row one finite weight of 0 or more. What has weight 0 is never drawn."
    read = Column.read(column)
    if read.levels:
        raise RecError(f"a weight cannot be of type {column.type}", remedy=remedy)
    if read.present is not None:
        raise RecError("a weight is missing or NaN", remedy=remedy)
    weights = as_numbers(read.values).astype(np.float64)
    if not (valid := np.isfinite(weights) & (weights >= 0)).all():
        raise RecError(f"a weight is {weights[valid.argmin()]:g}", remedy=remedy)
    return weights


def name_of(source: ReaderConfig) -> str:
    """A short name of a source for messages, without credentials."""
    first, *others = source.uri
    return without_credentials(first) + (f" and {len(others)} more" if others else "")


@contextmanager
def in_column(table: str, column: str) -> Iterator[None]:
    """A context manager that adds the names of a table and a column to an error about a bad value."""
    try:
        yield
    except RecError as error:
        raise error.within(f"{table}, column {column!r}") from None


def _plain(column: pa.Array) -> pa.Array:
    """Arrow cannot take rows from views, and a few rows of a dictionary would carry all of it along."""
    if pa.types.is_dictionary(column.type):
        return _plain(column.dictionary).take(column.indices)
    if pa.types.is_string_view(column.type):
        return column.cast(pa.large_string())
    return column.cast(pa.large_binary()) if pa.types.is_binary_view(column.type) else column

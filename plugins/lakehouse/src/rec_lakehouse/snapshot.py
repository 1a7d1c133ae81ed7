"""What a table holds at one version, in terms that fit both formats, and the rows of one of its files."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from rec import DatasetScanner, RecError

_FIELD_ID = b"PARQUET:field_id"
_COLUMN_BUFFER_BYTES = 1 << 18


@dataclass(frozen=True)
class Column:
    """A column of the table, and how to find it in a file."""

    field: pa.Field
    names: Sequence[str]
    """What a file calls it, where ids do not decide."""
    id: int | None = None
    """Its id in the files that have ids, which a renaming keeps."""
    default: Any = None
    """Its value in the files that were written before it was added."""


@dataclass(frozen=True)
class TableFile:
    """A Parquet file of the table."""

    uri: str
    size: int
    partition: Mapping[str, pa.Scalar]
    """The values that `partitions` chooses by."""
    constants: Mapping[str, pa.Scalar]
    """The values of the columns that its partition gives it."""
    deletes: Sequence[str] = ()
    """What identifies the deletes that apply to it."""
    deleted_rows: Callable[[], NDArray[np.int64]] = field(default=lambda: np.empty(0, np.int64))
    """Gives the numbers of the rows that these delete. A forked process must be able to call it."""


Ranges = Sequence[Sequence[range]] | None
"""The bytes that will be read, as `DataFile.open` takes them."""
Opener = Callable[[str, Ranges], AbstractContextManager[Any]]


@contextmanager
def open_file(uri: str, ranges: Ranges) -> Iterator[Any]:
    """Something that pyarrow reads: a local file's path, which frees the interpreter lock, or a stream."""
    (file,) = DatasetScanner(uri.removeprefix("file:") if uri.startswith("file:/") else uri).scan()
    if "://" in file.uri:
        with file.open(ranges) as stream:
            yield stream
    else:
        yield file.uri


@dataclass(frozen=True)
class Snapshot:
    """A table at one version."""

    columns: Mapping[str, Column]
    files: Sequence[TableFile]
    """In the order of their rows, which is the same whenever this version is listed."""
    open: Opener = open_file

    @contextmanager
    def parquet(
        self, file: TableFile, ranges: Ranges = (), metadata: pq.FileMetaData | None = None
    ) -> Iterator[pq.ParquetFile]:
        """Open a file for its footer or, given that `metadata`, for some `ranges` of its bytes."""
        with (
            self.open(file.uri, ranges) as stream,
            pq.ParquetFile(
                stream,
                metadata=metadata,
                buffer_size=_COLUMN_BUFFER_BYTES,  # With a buffer, Arrow never holds a whole row group.
                pre_buffer=False,
                page_checksum_verification=True,
                coerce_int96_timestamp_unit="us",
            ) as parquet,
        ):
            yield parquet


def stored_names(columns: Sequence[Column], stored: pa.Schema) -> dict[str, str]:
    """What a file with the `stored` columns calls each of the table's. Those that it lacks are left out."""
    by_id = {id_: each.name for each in stored if (id_ := _id_of(each)) is not None}
    by_name = {name.lower(): name for name in stored.names} | {name: name for name in stored.names}
    found = {}
    for column in columns:
        if column.id is not None and by_id:
            name = by_id.get(column.id)
        else:
            spellings = [*column.names, *map(str.lower, column.names)]
            name = next((by_name[each] for each in spellings if each in by_name), None)
        if name is not None:
            _require_same_nesting(column.field, stored.field(name))
            found[column.field.name] = name
    if not by_id and columns and all(column.id is not None and not column.names for column in columns):
        raise RecError("the file has no field ids, and the table does not map its columns by name")
    return found


def _id_of(field: pa.Field) -> int | None:
    return int(field.metadata[_FIELD_ID]) if field.metadata and _FIELD_ID in field.metadata else None


def _require_same_nesting(wanted: pa.Field, stored: pa.Field) -> None:
    """Arrow matches the fields of structs by name, and would give nulls for one that was renamed."""
    ids = dict(_nested(wanted.type))
    for path, id_ in _nested(stored.type):
        if path not in ids or (None not in (id_, ids[path]) and id_ != ids[path]):
            raise RecError(
                f"the fields within the column {wanted.name!r} are mapped, or were renamed or dropped, "
                "and rec follows that only for whole columns",
                remedy="Leave this column out, or give the fields that the job needs columns of their own.",
            )


def _nested(kind: pa.DataType, above: str = "") -> Iterator[tuple[str, int | None]]:
    """The path and the id of every field of a struct within a type."""
    if pa.types.is_map(kind):
        yield from _nested(kind.key_type, f"{above}.key")
        yield from _nested(kind.item_type, f"{above}.value")
    elif pa.types.is_struct(kind):
        for inner in kind:
            yield f"{above}.{inner.name}", _id_of(inner)
            yield from _nested(inner.type, f"{above}.{inner.name}")
    elif kind.num_fields:
        yield from _nested(kind.field(0).type, above)


def table_rows(
    stored: pa.RecordBatch, columns: Sequence[Column], names: Mapping[str, str], file: TableFile
) -> pa.RecordBatch:
    """Rows of a file, with the table's names and types. `names` is from `stored_names`."""
    arrays = {}
    for column in columns:
        name, kind = column.field.name, column.field.type
        if name in names:
            values = stored[names[name]]
            # A file may hold times in nanoseconds, which the table's type drops.
            arrays[name] = values.cast(kind, safe=not pa.types.is_timestamp(kind))
        elif name in file.constants:
            arrays[name] = pa.repeat(file.constants[name], stored.num_rows)
        elif column.default is None:
            arrays[name] = pa.nulls(stored.num_rows, kind)
        else:
            arrays[name] = pa.repeat(pa.scalar(column.default, kind), stored.num_rows)
    return pa.record_batch(arrays)

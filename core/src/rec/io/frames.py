"""A table in memory as a source. It is written to a Parquet file that is named after its rows.

From there on it is a file like any other, so workers, checkpoints and the saved job need know nothing of it.
"""

import atexit
import hashlib
import re
import shutil
import sys
import tempfile
import uuid
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any

import pyarrow as pa

from rec.errors import RecError

_FILE_NAME = re.compile(r"frame-[0-9a-f]{16}\.parquet")
_folder: ContextVar[Path | None] = ContextVar("folder", default=None)


def is_frame(value: Any) -> bool:
    """Whether this is a table in memory: of pandas, Polars or Arrow, or another that streams to Arrow."""
    kind = type(value)
    is_table = hasattr(kind, "__arrow_c_stream__") and hasattr(kind, "columns")
    return is_table or isinstance(value, pa.RecordBatchReader) or is_lazy(value)


def is_lazy(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("polars"), "LazyFrame", ()))


def is_pandas(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("pandas"), "DataFrame", ()))


def plain_pandas(frame: Any) -> Any:
    """A pandas frame as training and scoring both read it. An index with a name of its own is a column."""
    pd = sys.modules["pandas"]
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    plain = frame.copy(deep=False)
    plain.columns = [str(name) for name in frame.columns]
    for name in levels:
        plain[str(name)] = frame.index.get_level_values(name)
    for position, kind in enumerate(plain.dtypes):
        if isinstance(kind, pd.SparseDtype):
            plain.isetitem(position, plain.iloc[:, position].sparse.to_dense())
        elif isinstance(getattr(kind, "categories", None), pd.IntervalIndex | pd.PeriodIndex):
            plain.isetitem(position, plain.iloc[:, position].cat.rename_categories(str))  # As from `pd.cut`.
    return plain


def is_stored_frame(uri: str) -> bool:
    return bool(_FILE_NAME.fullmatch(Path(uri).name))


@contextmanager
def storing_frames_in(folder: Path | None) -> Iterator[None]:
    """Frames go to this folder within the block, and otherwise to one that lasts as long as the process."""
    token = _folder.set(folder)
    try:
        yield
    finally:
        _folder.reset(token)


def store_frame(frame: Any) -> str:
    """The path of a file with the frame's present rows. The same rows get the same name."""
    import pyarrow.parquet as pq

    folder = _folder.get() or temporary_folder()
    partial = folder / f".{uuid.uuid4().hex}.partial"
    try:
        table = _plain(_to_arrow(frame))
        folder.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("w+b") as file:
                pq.write_table(table, file)
                file.seek(0)
                path = folder / f"frame-{_digest(file)}.parquet"
            if not _is_intact(path):  # A run may be reading it, and would take a new file for a change.
                partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise RecError(f"cannot write the frame's rows to {folder}: {error.strerror or error}") from error
    except pa.ArrowException as error:
        remedy = "Convert the column of that type, or drop it."
        raise RecError(f"Parquet cannot hold the frame: {error}", remedy=remedy) from error
    return str(path)


def _digest(file: Any) -> str:
    return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def _is_intact(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return _digest(file) in path.name


@cache
def temporary_folder() -> Path:
    folder = tempfile.mkdtemp(prefix="rec-frames-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def _to_arrow(frame: Any) -> pa.Table:
    if is_pandas(frame):
        table = _from_pandas(plain_pandas(frame))
    else:
        table = pa.table(frame.collect() if is_lazy(frame) else frame)
    for name, count in Counter(table.column_names).items():
        if count > 1:
            raise RecError(f"the frame has {count} columns named {name!r}", remedy="Keep one of them.")
    if not table.num_columns:
        raise RecError("the frame has no columns")
    return table


def _from_pandas(frame: Any) -> pa.Table:
    arrays = []
    for name, values in frame.items():
        try:
            arrays.append(pa.array(values, from_pandas=True))
        except (pa.ArrowException, OverflowError) as error:
            raise RecError(
                f"the values of the column {name!r} do not fit one Arrow type ({error})",
                remedy="Convert the column to text or to one number type, or drop it.",
            ) from error
    return pa.table(arrays, names=list(frame.columns))


def _plain(table: pa.Table) -> pa.Table:
    """The same values in one layout, so that the file's bytes depend on nothing else."""
    # It takes two casts, because Arrow cannot decode a dictionary of views, as Polars makes them.
    for decode in (False, True):
        columns = [column.cast(_plain_type(column.type, decode)) for column in table.columns]
        table = pa.table(columns, names=table.column_names)
    return table.combine_chunks()


def _plain_type(kind: pa.DataType, decode: bool) -> pa.DataType:
    if pa.types.is_dictionary(kind):
        values = _plain_type(kind.value_type, decode)
        return values if decode else pa.dictionary(kind.index_type, values, kind.ordered)
    if isinstance(kind, pa.ListType | pa.LargeListType):
        return pa.large_list(_plain_type(kind.value_type, decode))
    if kind in (pa.string(), pa.string_view()):
        return pa.large_string()
    return pa.large_binary() if kind in (pa.binary(), pa.binary_view()) else kind

"""A temporary DuckDB database, which sorts and joins on disk when its memory is spent."""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import duckdb
import pyarrow as pa

import rec


class Database:
    """Users' text reaches it as data or as parameters, and never as SQL."""

    batch_size = 32_768

    def __init__(self, connection: duckdb.DuckDBPyConnection) -> None:
        self._connection = connection

    def run(self, statement: str, parameters: Sequence[object] = ()) -> None:
        self._connection.execute(statement, parameters)

    def one(self, query: str, parameters: Sequence[object] = ()) -> tuple[Any, ...]:
        """The first row of the result."""
        return self._connection.execute(query, parameters).fetchall()[0]

    def stream(self, query: str, parameters: Sequence[object] = ()) -> Iterator[pa.RecordBatch]:
        # The query has a cursor of its own, so that other statements may run meanwhile.
        with self._connection.cursor() as cursor:
            yield from cursor.sql(query, params=parameters or None).to_arrow_reader(self.batch_size)

    def load(self, table: str, batches: Iterable[pa.RecordBatch | pa.Table]) -> int:
        """Fill a table batch by batch. Given a stream, DuckDB would hide its errors inside one of its own."""
        count = 0
        for index, rows in enumerate(batches):
            self._connection.register("arriving", rows)
            self.run(
                f"INSERT INTO {table} FROM arriving" if index else f"CREATE TABLE {table} AS FROM arriving"
            )
            count += len(rows)
        return count


@contextmanager
def open_database(
    memory_gib: float, *, remedy: str = "Set TMPDIR to a disk with more room."
) -> Iterator[Database]:
    """A database that is deleted when the block ends. `remedy` is for when memory or the disk runs out."""
    settings = {"memory_limit": f"{round(memory_gib * 1024)}MiB", "autoinstall_known_extensions": "false"}
    with (
        tempfile.TemporaryDirectory() as folder,
        # Tables in memory spill too. A database file would also log and compress each batch.
        duckdb.connect(config={**settings, "temp_directory": folder}) as connection,
    ):
        database = Database(connection)
        # Each thread has buffers that cannot spill, so many cores would exhaust a small limit.
        cores = database.one("SELECT current_setting('threads')")[0]
        database.run(f"SET GLOBAL threads = {max(1, min(cores, int(memory_gib * 4)))}")
        database.run("SET GLOBAL TimeZone = 'UTC'; SET GLOBAL preserve_insertion_order = false")
        try:
            yield database
        except (duckdb.OutOfMemoryException, duckdb.IOException) as error:
            raise rec.RecError(f"sorting failed: {str(error).splitlines()[0]}", remedy=remedy) from error
        except duckdb.NotImplementedException as error:
            remedy = "Leave that column out of the log."
            raise rec.RecError(f"a column's type cannot be sorted: {error}", remedy=remedy) from error

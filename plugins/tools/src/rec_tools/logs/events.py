"""A log in DuckDB, which sorts it on disk. No text of the user's ever enters the SQL."""

from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from itertools import pairwise
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa

import rec

_BATCH = 32768

_MACROS = r"""
CREATE MACRO as_id(cell) AS nullif(regexp_replace(cell::VARCHAR, '^(-?\d+)\.0+$', '\1'), '');
CREATE MACRO as_number(cell) AS try_cast(cell AS DECIMAL(38, 9));
CREATE MACRO as_moment(cell) AS epoch_us(try_cast(cell::VARCHAR AS TIMESTAMPTZ))::DECIMAL(38, 9);
"""


class Events:
    """Ordered by time, and where times are equal by their place in the log."""

    def __init__(
        self, database: duckdb.DuckDBPyConnection, reader: rec.BaseReader, user: str, item: str, time: str
    ) -> None:
        self._database = database
        names = reader.selected_schema.names
        self._columns = [f"c{index}" for index in range(len(names))]
        database.execute(_MACROS)
        if not self._load("log", self._numbered(reader)):
            raise rec.RecError("the log has no rows", remedy="Point at the events.")

        who, what, when = (self._columns[names.index(name)] for name in (user, item, time))
        self._are_numbers = self._one(f"SELECT as_number({when}) IS NOT NULL FROM log WHERE row = 0")[0]
        self._read_time = "as_number" if self._are_numbers else "as_moment"
        database.execute(
            f"CREATE TABLE events AS SELECT *, as_id({who}) AS who, as_id({what}) AS what, "
            f"{self._read_time}({when}) AS moment FROM log; DROP TABLE log"
        )
        for column, name in (("who", user), ("what", item), ("moment", time)):
            row, written = self._one(
                f"SELECT min(row), arg_min({when}, row)::VARCHAR FROM events WHERE {column} IS NULL"
            )
            if row is not None:
                fault = (
                    f"{written!r} is not {self._kind_of_time}"
                    if column == "moment" and written
                    else "it is empty"
                )
                where = f"event {row + 1:,}, column {name!r}"
                raise rec.RecError(fault, where=where, remedy="Mend or remove it.")

    def by_user(self, parts: int, cuts: Sequence[str]) -> Iterator[pa.RecordBatch]:
        """Each user's events in order, with their item (`what`), `part`, and how many came `before`."""
        starts = [self._time_of(cut) for cut in cuts]
        if any(later <= earlier for earlier, later in pairwise(starts)):
            raise rec.RecError("this must be later than --valid-from", where="--test-from")
        by_time = " + ".join(f"(moment >= {start:f})::INTEGER" for start in starts)
        # A user with too few events to spare one for each part stays whole in the first.
        leave_one_out = f"CASE WHEN total < {parts} THEN 0 ELSE greatest(0, {parts} - (total - before)) END"
        query = f"""
            SELECT * EXCLUDE (who, total), {by_time or leave_one_out} AS part
            FROM (
                SELECT *, row_number() OVER in_time - 1 AS before, count(*) OVER in_time AS total
                FROM events
                WINDOW in_time AS (
                    PARTITION BY who ORDER BY moment, row
                    ROWS BETWEEN UNBOUNDED PRECEDING AND UNBOUNDED FOLLOWING
                )
            )
            ORDER BY who, before
        """
        return self._stream(query)

    def annotate(self, histories: Iterable[pa.RecordBatch]) -> None:
        """Take back what `by_user` gave, with a `history`."""
        self._load("histories", histories)

    def of_part(self, part: int) -> Iterator[pa.RecordBatch]:
        """The log's columns, then the history."""
        columns = ", ".join(self._columns)
        return self._stream(
            f"SELECT {columns}, history FROM histories WHERE part = {part} ORDER BY moment, row"
        )

    @property
    def _kind_of_time(self) -> str:
        return "a number, as the first event's time is" if self._are_numbers else "an ISO 8601 date or time"

    def _time_of(self, cut: str) -> Decimal:
        moment: Decimal | None = self._one(f"SELECT {self._read_time}(?)", [cut])[0]
        if moment is None:
            raise rec.RecError(
                f"the time {cut!r} is not {self._kind_of_time}", remedy="Write it as the log does."
            )
        return moment

    def _numbered(self, reader: rec.BaseReader) -> Iterator[pa.RecordBatch]:
        start = 0
        for rows in reader.to_batches(_BATCH):
            yield rows.rename_columns(self._columns).append_column(
                "row", pa.array(np.arange(start, start + len(rows)))
            )
            start += len(rows)

    def _load(self, table: str, batches: Iterable[pa.RecordBatch]) -> int:
        """Batch by batch, since DuckDB would bury an error that a stream raised in one of its own."""
        count = 0
        for rows in batches:
            self._database.register("arriving", rows)
            self._database.execute(
                f"{'INSERT INTO' if count else 'CREATE TABLE'} {table} {'' if count else 'AS'} FROM arriving"
            )
            count += len(rows)
        return count

    def _stream(self, query: str) -> Iterator[pa.RecordBatch]:
        # On a cursor of its own, so that other statements may run meanwhile.
        with self._database.cursor() as cursor:
            yield from cursor.sql(query).to_arrow_reader(_BATCH)

    def _one(self, query: str, parameters: Sequence[object] = ()) -> tuple[Any, ...]:
        return self._database.execute(query, parameters).fetchall()[0]

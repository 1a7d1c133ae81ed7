"""A log in DuckDB, which sorts it on disk. No text of the user's ever enters the SQL."""

from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from itertools import pairwise
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa

import rec
from rec_tools.logs.cells import as_ids, carried
from rec_tools.logs.options import LogSplit

_BATCH = 32768
_ISO_TIME = "an ISO 8601 date or time, such as 2024-03-01 or 2024-03-01T18:30:00+01:00"

# The pattern keeps DuckDB from guessing: it would take 01/02/24 for the year 1, and IST for India.
_MACROS = r"""
CREATE MACRO as_number(text) AS try_cast(text AS DECIMAL(38, 9));
CREATE MACRO as_moment(text) AS CASE WHEN regexp_full_match(
    text, '\d{4}[-/]\d\d?[-/]\d\d?([T ]\d\d?:\d\d(:\d\d(\.\d+)?)?( ?(Z|UTC|[+-]\d\d(:?\d\d)?))?)?'
) THEN
    epoch_us(try_cast(regexp_replace(text, ' ?(Z|UTC)| ([+-])', '\2') AS TIMESTAMPTZ))::DECIMAL(38, 9)
    + ('0.' || regexp_extract(text, '\.\d{6}(\d+)', 1) || '0')::DECIMAL(10, 9)
END;
"""


class Events:
    """Ordered by time, and where times are equal by their place in the log."""

    def __init__(self, database: duckdb.DuckDBPyConnection, reader: rec.BaseReader, split: LogSplit) -> None:
        self._database, self._split = database, split
        names = reader.selected_schema.names
        self._columns = [f"c{index}" for index in range(len(names))]
        database.execute(_MACROS)
        if not self._load("log", self._numbered(reader)):
            raise rec.RecError("the log has no rows", remedy="Point at the events.")

        when = f"trim({self._columns[names.index(split.time)]}::VARCHAR)"
        self._are_numbers = self._one(f"SELECT as_number({when}) IS NOT NULL FROM log WHERE row = 0")[0]
        self._read_time = "as_number" if self._are_numbers else "as_moment"
        database.execute(
            f"CREATE TABLE events AS SELECT *, {self._read_time}({when}) AS moment FROM log; DROP TABLE log"
        )
        self._refuse("who IS NULL", split.user, "who", "")
        self._refuse("what IS NULL", split.item, "what", "")
        self._refuse("moment IS NULL", split.time, when, f"is not {self._kind_of_time}")
        self._refuse(
            "contains(what, ?)",
            split.item,
            "what",
            f"holds the delimiter {split.delimiter!r}",
            "Choose another --delimiter, and give it to the job as sequence_delim and item_id_delim.",
            [split.delimiter],
        )

    def by_user(self, parts: int) -> Iterator[pa.RecordBatch]:
        """Each user's events in order, with their item (`what`), `part`, and what `with_histories` needs."""
        split = self._split
        starts = [self._time_of(cut) for cut in split.cuts]
        if any(later <= earlier for earlier, later in pairwise(starts)):
            raise rec.RecError("this must be later than --valid-from", where="--test-from")
        if starts:
            part = " + ".join(f"(moment >= '{start:f}'::DECIMAL(38, 9))::INTEGER" for start in starts)
            in_train = f"count(*) FILTER ({part} = 0) OVER in_time"
        else:
            # A user with too few events to spare one for each part stays whole in the first.
            part = "greatest(0, before - in_train + 1)"
            in_train = f"count(*) OVER in_time - if(count(*) OVER in_time < {parts}, 0, {parts - 1})"
        whole, limit = split.whole_histories, split.history_length
        query = f"""
            SELECT * EXCLUDE (who, before, in_train), {part} AS part,
                before >= in_train OR (in_train - 1 - before) % {split.train_every} = 0 AS kept,
                if({whole} AND before >= in_train, before, least(before, {limit}))::BIGINT AS length,
                if({whole}, before + 1, least(before + 1, {limit})) AS reach
            FROM (
                SELECT *, row_number() OVER in_time - 1 AS before, {in_train} AS in_train
                FROM events
                WINDOW in_time AS (
                    PARTITION BY who ORDER BY moment, row
                    ROWS BETWEEN UNBOUNDED PRECEDING AND UNBOUNDED FOLLOWING
                )
            )
            ORDER BY who, before
        """
        return self._stream(query)

    def items(self) -> Iterator[pa.RecordBatch]:
        """In the order of their text, which says nothing of when or how often they occur."""
        return self._stream("SELECT DISTINCT what FROM events ORDER BY what")

    def ties(self) -> tuple[int, int]:
        """How many events have the user and time of an earlier row, and how many its item too."""
        tied, repeated = (
            self._one(
                f"SELECT (SELECT count(*) FROM events) - count(*) FROM (SELECT DISTINCT {key} FROM events)"
            )
            for key in ("who, moment", "who, moment, what")
        )
        return tied[0], repeated[0]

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
        return "a number, as the first event's time is" if self._are_numbers else _ISO_TIME

    def _time_of(self, cut: str) -> Decimal:
        moment: Decimal | None = self._one(f"SELECT {self._read_time}(?)", [cut.strip()])[0]
        if moment is None:
            raise rec.RecError(
                f"the time {cut!r} is not {self._kind_of_time}", remedy="Write it as the log does."
            )
        return moment

    def _refuse(
        self,
        condition: str,
        column: str,
        cell: str,
        fault: str,
        remedy: str = "Mend or remove it.",
        parameters: Sequence[object] = (),
    ) -> None:
        row, written, count = self._one(
            f"SELECT min(row), arg_min_null({cell}, row), count(*) FROM events WHERE {condition}", parameters
        )
        if count:
            what = f"{written!r} {fault}" if written else "it is empty"
            others = f" (the first of {count:,} bad cells)" if count > 1 else ""
            raise rec.RecError(what + others, where=f"event {row + 1:,}, column {column!r}", remedy=remedy)

    def _numbered(self, reader: rec.BaseReader) -> Iterator[pa.RecordBatch]:
        start, user, item = 0, self._split.user, self._split.item
        for rows in reader.to_batches(_BATCH):
            cells = (column.cast(carried(column.type)) for column in rows.columns)
            yield pa.record_batch(
                {
                    **dict(zip(self._columns, cells, strict=True)),
                    "who": as_ids(rows[user], user),
                    "what": as_ids(rows[item], item),
                    "row": np.arange(start, start + len(rows)),
                }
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

"""A log in DuckDB, which sorts it on disk. The user's text never enters the SQL."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from itertools import pairwise
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import rec
from rec_tools.logs.histories import with_histories

_BATCH = 32768
_HELD_OUT_SHARE = Decimal("0.1")
_UNITS = {10**exponent: 10 ** (exponent - 8) for exponent in (8, 11, 14, 17)}
"""For s, ms, us and ns: the least number that is taken for a Unix time (1973), and the units in a second."""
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


@dataclass(frozen=True)
class LogSplit:
    """The options of `rec split-log`."""

    user: str
    item: str
    time: str
    label: str | None
    """Where set, only events in which this column is above 0 enter a history."""
    cuts: Sequence[str]
    """When each later part begins. Without these, each later part takes a tenth of the events."""
    leave_one_out: bool
    """Whether each later part takes one event of every user, rather than a span of time."""
    orders_ties: bool
    """Whether a user's events at one time are ordered as the log lists them."""
    history: str
    history_length: int
    whole_histories: bool
    """Whether `history_length` applies only to the training part."""
    train_every: int
    delimiter: str | None
    """Unset, a history is a list where that keeps the type of its ids, and otherwise joined by `;`."""


class Events:
    """A log's events, ordered by time and then by their row in the log."""

    def __init__(self, database: duckdb.DuckDBPyConnection, reader: rec.BaseReader, split: LogSplit) -> None:
        self._database, self._split = database, split
        names = reader.selected_schema.names
        self._columns = [f"c{index}" for index in range(len(names))]
        self._item = self._columns[names.index(split.item)]
        database.execute(_MACROS)
        if not self._load("log", self._numbered(reader)):
            raise rec.RecError("the log has no rows", remedy="Point at the events.")

        self._when = when = f"trim({self._columns[names.index(split.time)]}::VARCHAR)"
        self._are_numbers = self._one(f"SELECT as_number({when}) IS NOT NULL FROM log WHERE row = 0")[0]
        self._read_time = "as_number" if self._are_numbers else "as_moment"
        database.execute(
            f"CREATE TABLE events AS SELECT *, {self._read_time}({when}) AS moment FROM log; DROP TABLE log"
        )
        self._refuse("who IS NULL", split.user, "who", "")
        self._refuse("what IS NULL", split.item, "what", "")
        self._refuse("moment IS NULL", split.time, when, f"is not {self._kind_of_time}")
        self._refuse("enters IS NULL", split.label or "", "NULL", "")

    def refuse_delimiter(self, delimiter: str) -> None:
        """Refuse an item whose id holds the delimiter that joins a history."""
        self._refuse(
            "contains(what, ?)",
            self._split.item,
            "what",
            f"holds the delimiter {delimiter!r}",
            "Choose another --delimiter, and give it to the job as sequence_delim and item_id_delim.",
            [delimiter],
        )

    def starts(self, parts: int) -> list[Decimal]:
        """The moment at which each part after the first begins. Leave-one-out has none."""
        if self._split.leave_one_out:
            return []
        starts = [self._time_of(cut) for cut in self._split.cuts] or self._tenths(parts)
        if any(later <= earlier for earlier, later in pairwise(starts)):
            raise rec.RecError("this must be later than --valid-from", where="--test-from")
        return starts

    def first_time_from(self, start: Decimal) -> str:
        """The first time at or after `start`, as the log writes it."""
        query = f"SELECT arg_min({self._when}, moment) FROM events WHERE moment >= {_literal(start)}"
        return str(self._one(query)[0])

    def add_histories(self, parts: int, starts: Sequence[Decimal], delimiter: str | None) -> None:
        """Give each row its part and its history: the ids' text joined, or else a list in the log's type."""
        events = self._stream(self._by_user(parts, starts))
        self._load("histories", with_histories(events, "what" if delimiter else self._item, delimiter))

    def _by_user(self, parts: int, starts: Sequence[Decimal]) -> str:
        """A query for each user's events in order, with their `part` and what `with_histories` needs."""
        split = self._split
        if starts:
            part = " + ".join(f"(moment >= {_literal(start)})::INTEGER" for start in starts)
        else:
            # A user with too few events to spare one for each part stays whole in the first.
            part = f"if(events < {parts}, 0, greatest(0, position - events + {parts - 1}))"
        whole, limit, every = split.whole_histories, split.history_length, split.train_every
        # Among a user's events that enter histories, `before` precede this row and `earlier` its time.
        # Events at one time are in none of each other's histories, so they are kept together.
        return f"""
            SELECT * EXCLUDE (who, position, events, before, earlier, so_far, in_train),
                (before - earlier)::BIGINT AS tied,
                part > 0 OR {every} = 1
                    OR enters AND (in_train - 1 - earlier) % {every} < least(so_far, in_train) - earlier
                    AS kept,
                if({whole} AND part > 0, earlier, least(earlier, {limit}))::BIGINT AS length,
                (before + enters::INTEGER - if({whole}, 0, greatest(0, earlier - {limit})))::BIGINT AS reach
            FROM (
                SELECT *, count(*) FILTER (enters AND part = 0) OVER (PARTITION BY who) AS in_train,
                    min(before) OVER at_once AS earlier,
                    max(before + enters::INTEGER) OVER at_once AS so_far
                FROM (
                    SELECT *, {part} AS part
                    FROM (
                        SELECT *, row_number() OVER in_time AS position,
                            count(*) OVER (PARTITION BY who) AS events,
                            count(*) FILTER (enters) OVER in_time - enters::INTEGER AS before
                        FROM events
                        WINDOW in_time AS (PARTITION BY who ORDER BY moment, row ROWS UNBOUNDED PRECEDING)
                    )
                )
                WINDOW at_once AS (PARTITION BY who, {"row" if split.orders_ties else "moment"})
            )
            ORDER BY who, position
        """

    def items(self, *, typed: bool) -> Iterator[pa.RecordBatch]:
        """The distinct items, sorted by their text so that the order reveals neither time nor popularity."""
        item = f"arg_min({self._item}, row)" if typed else "what"
        return self._stream(f"SELECT {item} FROM events GROUP BY what ORDER BY what")

    def ties(self) -> tuple[int, int]:
        """How many events have the user and time of an earlier row, and how many its item too."""
        tied, repeated = (
            self._one(
                f"SELECT (SELECT count(*) FROM events) - count(*) FROM (SELECT DISTINCT {key} FROM events)"
            )
            for key in ("who, moment", "who, moment, what")
        )
        return tied[0], repeated[0]

    def of_part(self, part: int) -> Iterator[pa.RecordBatch]:
        """The rows of one part in time order, with the log's columns and then the history."""
        columns = ", ".join(self._columns)
        return self._stream(
            f"SELECT {columns}, history FROM histories WHERE part = {part} ORDER BY moment, row"
        )

    @property
    def _kind_of_time(self) -> str:
        return "a number, as the first event's time is" if self._are_numbers else _ISO_TIME

    def _tenths(self, parts: int) -> list[Decimal]:
        """Starts that give each later part about a tenth of the events, without cutting through one time."""
        total = self._one("SELECT count(*) FROM events")[0]
        starts: list[Decimal] = []
        for earlier_parts in range(parts - 1, 0, -1):
            before_next = f"WHERE moment < {_literal(starts[0])}" if starts else ""
            query = f"""
                SELECT arg_min(moment, (abs(rows - {total * _HELD_OUT_SHARE}), moment)) FROM (
                    SELECT moment, sum(count(*)) OVER (ORDER BY moment DESC) AS rows,
                        row_number() OVER (ORDER BY moment) - 1 AS earlier
                    FROM events {before_next} GROUP BY moment
                ) WHERE earlier >= {earlier_parts}
            """
            if (start := self._one(query)[0]) is None:
                raise rec.RecError(
                    f"the log has fewer than {parts} different times, so it cannot be split in time",
                    where=f"column {self._split.time!r}",
                    remedy="Check --time, or split by the log's order with --leave-one-out --ties order.",
                )
            starts.insert(0, start)
        return starts

    def _time_of(self, cut: str) -> Decimal:
        number, microseconds = self._one("SELECT as_number($1), as_moment($1)", [cut.strip()])
        moment: Decimal | None = number if self._are_numbers else microseconds
        if moment is None and microseconds is not None:
            moment = self._as_logs_number(microseconds)
        if moment is None:
            raise rec.RecError(
                f"the time {cut!r} is not {self._kind_of_time}", remedy="Write it as the log does."
            )
        return moment

    def _as_logs_number(self, microseconds: Decimal) -> Decimal | None:
        """A date as the log's numbers spell it, if they are Unix times or digits such as 20240301."""
        first, last = self._one("SELECT min(moment), max(moment) FROM events")
        ends, seconds = pa.array([f"{first:.0f}", f"{last:.0f}"]), microseconds / 10**6
        numbers = {}
        for pattern, times in rec.times_by_format(ends).items():
            digits = datetime.fromtimestamp(float(seconds), UTC).strftime(pattern)
            numbers[Decimal(digits)] = times
        for least, per_second in _UNITS.items():
            if least <= last < 1000 * least:
                numbers[seconds * per_second] = np.array([first / per_second, last / per_second], float)
        # 2024030112 is both an hour in 2024 and a Unix time in 2034. The one nearer to the date is meant.
        return min(numbers, key=lambda number: abs(numbers[number][1] - float(seconds)), default=None)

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
        start, user, item, label = 0, self._split.user, self._split.item, self._split.label
        for rows in reader.to_batches(_BATCH):
            cells = (column.cast(_carried(column.type)) for column in rows.columns)
            yield pa.record_batch(
                {
                    **dict(zip(self._columns, cells, strict=True)),
                    "who": _as_ids(rows[user], user),
                    "what": _as_ids(rows[item], item),
                    "enters": _are_positive(rows[label], label) if label else np.ones(len(rows), np.bool_),
                    "row": np.arange(start, start + len(rows)),
                }
            )
            start += len(rows)

    def _load(self, table: str, batches: Iterable[pa.RecordBatch]) -> int:
        """Fill a table batch by batch. Given a stream, DuckDB would hide its errors inside one of its own."""
        count = 0
        for rows in batches:
            self._database.register("arriving", rows)
            self._database.execute(
                f"{'INSERT INTO' if count else 'CREATE TABLE'} {table} {'' if count else 'AS'} FROM arriving"
            )
            count += len(rows)
        return count

    def _stream(self, query: str) -> Iterator[pa.RecordBatch]:
        # The query has a cursor of its own, so that other statements may run meanwhile.
        with self._database.cursor() as cursor:
            yield from cursor.sql(query).to_arrow_reader(_BATCH)

    def _one(self, query: str, parameters: Sequence[object] = ()) -> tuple[Any, ...]:
        return self._database.execute(query, parameters).fetchall()[0]


def _literal(moment: Decimal) -> str:
    return f"'{moment:f}'::DECIMAL(38, 9)"


def _as_ids(cells: pa.Array, column: str) -> pa.Array:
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


def _are_positive(cells: pa.Array, column: str) -> pa.Array:
    """Which labels are above 0, or true."""
    try:
        text = pc.ascii_lower(pc.ascii_trim_whitespace(cells.cast(pa.string())))
        numbers = pc.replace_substring_regex(text, "^(true|yes)$", "1")
        numbers = pc.replace_substring_regex(numbers, "^(false|no)$", "0")
        return pc.greater(
            pc.if_else(pc.is_in(text, pa.array(["", "nan"])), None, numbers).cast(pa.float64()), 0
        )
    except pa.ArrowException as error:
        remedy = "Give --label a column of numbers, or of true and false."
        raise rec.RecError(str(error), where=f"column {column!r}", remedy=remedy) from None


def _carried(kind: pa.DataType) -> pa.DataType:
    """A type that survives DuckDB, and casts back to `kind` without loss."""
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        return pa.large_list(_carried(kind.value_type))
    if isinstance(kind, pa.BaseExtensionType):
        return _carried(kind.storage_type)
    if pa.types.is_float16(kind):
        return pa.float32()
    if pa.types.is_duration(kind):
        return pa.int64()
    return pa.string() if pa.types.is_decimal256(kind) else kind

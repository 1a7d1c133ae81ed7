"""Which part of a split each event is in, and which earlier events make its history."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from itertools import pairwise

import pyarrow as pa

import rec
from rec_tools.logs.config import Counter
from rec_tools.logs.tables import EventTable
from rec_tools.logs.times import as_logs_number, seconds_since_1970

_HELD_OUT_SHARE = Decimal("0.1")


@dataclass(frozen=True)
class LogSplit:
    """The options of `rec split-log` that do not describe the log itself."""

    label: str | None
    """Where set, only events in which this column is above 0 are positive."""
    cuts: Sequence[str]
    """When each later part begins. Without these, each later part takes a tenth of the events."""
    leave_one_out: bool
    """Whether each later part takes one event of every user, rather than a span of time."""
    orders_ties: bool
    """Whether a user's events at one time are ordered as the log lists them."""
    history: str
    history_length: int
    history_times: bool
    history_columns: Sequence[str]
    whole_histories: bool
    """Whether `history_length` applies only to the training part."""
    train_every: int
    delimiter: str | None
    """By default, a history is a list where that keeps the type of its ids, and otherwise joined by `;`."""
    counters: Sequence[Counter]
    needs_dates: bool
    """Whether a counter's span was given in a unit such as days."""


class Parts:
    """Queries on a table of events whose users and items are joined."""

    def __init__(self, table: EventTable, split: LogSplit) -> None:
        self._table, self._database, self._split = table, table.database, split
        seconds = seconds_since_1970(table.database, table.spelling, table.config.time)
        if split.needs_dates and not seconds:
            raise rec.RecError(
                "its numbers are not dates, so a span cannot be in days, hours or the like",
                where=f"column {table.config.time!r}",
                remedy="Give each span as a bare number, in that column's unit.",
            )
        time, self._parameters = seconds or ("moment::DOUBLE", [])
        self._events = f"""(
            SELECT events.* EXCLUDE (user, stamp), {time} AS time, users.index AS user_index,
                users.position AS user_position, items.position AS item_position
            FROM events JOIN users ON users.id = events.user JOIN items ON items.id = events.item
        )"""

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
        query = f"SELECT arg_min(stamp, moment) FROM events WHERE moment >= {_literal(start)}"
        return str(self._database.one(query)[0])

    def by_user(self, parts: int, starts: Sequence[Decimal]) -> Iterator[pa.RecordBatch]:
        """The events in the order of `Events`, with their `part` and what `with_histories` needs."""
        split = self._split
        if starts:
            part = " + ".join(f"(moment >= {_literal(start)})::INTEGER" for start in starts)
        else:
            # A user with too few events to spare one for each part stays whole in the first.
            part = f"if(events < {parts}, 0, greatest(0, position - events + {parts - 1}))"
        whole, limit, every = split.whole_histories, split.history_length, split.train_every
        # Among a user's positive events, `before` precede this row and `earlier` its time.
        # Events at one time are in none of each other's histories, so they are kept together.
        query = f"""
            SELECT * EXCLUDE (position, events, before, earlier, so_far, in_train),
                (before - earlier)::BIGINT AS tied,
                part > 0 OR {every} = 1
                    OR positive AND (in_train - 1 - earlier) % {every} < least(so_far, in_train) - earlier
                    AS kept,
                if({whole} AND part > 0, earlier, least(earlier, {limit}))::BIGINT AS length,
                (before + positive::INTEGER - if({whole}, 0, greatest(0, earlier - {limit})))::BIGINT AS reach
            FROM (
                SELECT *, count(*) FILTER (positive AND part = 0) OVER (PARTITION BY user_index) AS in_train,
                    min(before) OVER at_once AS earlier,
                    max(before + positive::INTEGER) OVER at_once AS so_far
                FROM (
                    SELECT *, {part} AS part
                    FROM (
                        SELECT *, row_number() OVER in_time AS position,
                            count(*) OVER (PARTITION BY user_index) AS events,
                            count(*) FILTER (positive) OVER in_time - positive::INTEGER AS before
                        FROM {self._events}
                        WINDOW in_time AS (
                            PARTITION BY user_index ORDER BY moment, row ROWS UNBOUNDED PRECEDING
                        )
                    )
                )
                WINDOW at_once AS (PARTITION BY user_index, {"row" if split.orders_ties else "moment"})
            )
            ORDER BY user_index, position
        """
        return self._database.stream(query, self._parameters)

    def up_to_now(self) -> Iterator[pa.RecordBatch]:
        """The events for `with_histories` to keep each user's last, with a whole history that includes it."""
        query = f"""
            SELECT *, lead(row) OVER in_time IS NULL AS kept, -positive::BIGINT AS tied,
                count(*) FILTER (positive) OVER in_time AS length, length AS reach
            FROM {self._events}
            WINDOW in_time AS (PARTITION BY user_index ORDER BY moment, row ROWS UNBOUNDED PRECEDING)
            ORDER BY user_index, moment, row
        """
        return self._database.stream(query, self._parameters)

    def last(self, column: str) -> pa.Scalar:
        """The cell of the log's latest event."""
        query = f"SELECT {self._table.carried[column]} FROM events ORDER BY moment DESC, row DESC LIMIT 1"
        (rows,) = self._database.stream(query)
        return rows.column(0)[0]

    def items(self, *, typed: bool) -> Iterator[pa.RecordBatch]:
        """The distinct items, sorted by their text so that the order reveals neither time nor popularity."""
        column = self._table.carried[self._table.config.item]
        return self._database.stream(f"""
            SELECT {f"arg_min({column}, row)" if typed else "item"} AS {column},
                any_value(position) AS item_position
            FROM events JOIN items ON items.id = item GROUP BY item ORDER BY item
        """)

    def ties(self) -> tuple[int, int]:
        """How many events have the user and time of an earlier row, and how many its item too."""
        tied, repeated = (
            self._table.count
            - self._database.one(f"SELECT count(*) FROM (SELECT DISTINCT {key} FROM events)")[0]
            for key in ("events.user, moment", "events.user, moment, item")
        )
        return tied, repeated

    def _tenths(self, parts: int) -> list[Decimal]:
        """Starts that give each later part about a tenth of the events, without cutting through one time."""
        starts: list[Decimal] = []
        for earlier_parts in range(parts - 1, 0, -1):
            before_next = f"WHERE moment < {_literal(starts[0])}" if starts else ""
            query = f"""
                SELECT arg_min(moment, (abs(rows - {self._table.count * _HELD_OUT_SHARE}), moment)) FROM (
                    SELECT moment, sum(count(*)) OVER (ORDER BY moment DESC) AS rows,
                        row_number() OVER (ORDER BY moment) - 1 AS earlier
                    FROM events {before_next} GROUP BY moment
                ) WHERE earlier >= {earlier_parts}
            """
            if (start := self._database.one(query)[0]) is None:
                raise rec.RecError(
                    f"the log has fewer than {parts} different times, so it cannot be split in time",
                    where=f"column {self._table.config.time!r}",
                    remedy="Check --time, or split by the log's order with --leave-one-out --ties order.",
                )
            starts.insert(0, start)
        return starts

    def _time_of(self, cut: str) -> Decimal:
        """The moment of a time that is written as the log's are, or in ISO 8601."""
        spelling = self._table.spelling
        read, parameters = spelling.moment(text := "$2" if spelling.pattern else "$1")
        moment: Decimal | None
        moment, from_iso = self._database.one(f"SELECT {read}, as_moment({text})", [*parameters, cut.strip()])
        if moment is None and from_iso is not None:
            ends = self._database.one("SELECT min(moment), max(moment) FROM events")
            moment = as_logs_number(from_iso, *ends) if spelling.are_numbers else from_iso
        if moment is None:
            raise rec.RecError(f"the time {cut!r} is not {spelling}", remedy="Write it as the log does.")
        return moment


def _literal(moment: Decimal) -> str:
    return f"'{moment:f}'::DECIMAL(38, 9)"

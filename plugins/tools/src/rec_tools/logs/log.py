"""A log as compact arrays, for code that learns from it."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

import rec
from rec_tools.logs.cells import as_ids
from rec_tools.logs.config import LogConfig
from rec_tools.logs.database import open_database
from rec_tools.logs.tables import EventTable, Side, open_events, sides
from rec_tools.logs.times import seconds_since_1970


@dataclass(frozen=True)
class Events:
    """Events in the order of their user, their time and their row in the log. Users and items are indices."""

    user: NDArray[np.int32]
    item: NDArray[np.int32]
    time: NDArray[np.float64]
    weight: NDArray[np.float32]
    positive: NDArray[np.bool_]

    def __len__(self) -> int:
        return len(self.user)

    def __getitem__(self, selection: NDArray[Any] | slice) -> "Events":
        return Events(**{name: values[selection] for name, values in vars(self).items()})

    def before(self, time: float) -> "Events":
        """The events that are strictly earlier."""
        return self.between(-np.inf, time)

    def between(self, start: float, end: float) -> "Events":
        """The events from `start` on, and before `end`."""
        within = (self.time >= start) & (self.time < end)
        return self if within.all() else self[within]

    def of_user(self, user: int) -> "Events":
        """A view of one user's events."""
        # Given another type, numpy would convert the whole array to search it.
        start, end = np.searchsorted(self.user, np.array([user, user + 1], self.user.dtype))
        return self[start:end]


@dataclass(frozen=True)
class Clock:
    """What the times of `Events` count."""

    dated: bool
    """Whether they are seconds since 1970. Otherwise they are the log's own numbers, such as steps."""

    def show(self, time: float) -> str:
        return str(np.datetime64(int(time), "s")).replace("T", " ") if self.dated else f"{time:.15g}"


@dataclass(frozen=True)
class Log:
    """A log's events, with its users and items by index. Those include ids that only a table has."""

    events: Events
    user_ids: pa.Array
    """The users' ids as features spell them, sorted."""
    item_ids: pa.Array
    users: pa.Table
    """Each user's id in the log's type, then the user table's columns, with nulls for an id it lacks."""
    items: pa.Table
    clock: Clock
    without_user: int
    """How many rows were left out because they have no user."""
    time_format: str | None = None
    """The `strptime` pattern by which its times were read, if they are neither numbers nor ISO 8601."""

    def item_codes(self, column: str) -> NDArray[np.int32]:
        """A number for each item's value in a column of `items`, or -1 where it has none."""
        if column not in self.items.column_names:
            names = ", ".join(self.items.column_names[1:]) or "none"
            raise rec.RecError(f"the items have no column {column!r}", remedy=f"Their columns are: {names}.")
        values = as_ids(self.items[column].combine_chunks(), column)
        return np.asarray(values.dictionary_encode().indices.fill_null(-1), np.int32)


def check_log(config: LogConfig) -> None:
    """Refuse a missing column, without reading the rows."""
    open_events(config)
    for side in sides(config):
        side.open()


def read_log(config: LogConfig, *, memory_gib: float = 0.5) -> Log:
    """Read, check and join a log. Beyond `memory_gib` it is sorted on disk. An event takes 21 bytes."""
    check_log(config)
    with open_database(memory_gib) as database:
        table = EventTable(database, open_events(config), config)
        return as_log(table, [table.join(side) for side in sides(config)])


def as_log(table: EventTable, described: list[pa.Table]) -> Log:
    """The arrays of a table whose sides are joined. `described` is what the two joins gave."""
    database = table.database
    seconds = seconds_since_1970(database, table.spelling, table.config.time)
    time, parameters = seconds or ("moment::DOUBLE", [])
    events = Events(*(np.empty(table.count, kind) for kind in ("i4", "i4", "f8", "f4", "?")))
    query = f"""
        SELECT users.index, items.index, {time}, weight, positive
        FROM events JOIN users ON users.id = events.user JOIN items ON items.id = events.item
        ORDER BY users.index, moment, row
    """
    start = 0
    for rows in database.stream(query, parameters):
        for values, column in zip(vars(events).values(), rows.columns, strict=True):
            values[start : start + len(rows)] = column.to_numpy(zero_copy_only=False)
        start += len(rows)
    (user_ids, users), (item_ids, items) = (
        _by_index(table, side, columns) for side, columns in zip(sides(table.config), described, strict=True)
    )
    clock, without_user = Clock(bool(seconds)), table.rows - table.count
    return Log(events, user_ids, item_ids, users, items, clock, without_user, table.spelling.pattern)


def _by_index(table: EventTable, side: Side, columns: pa.Table) -> tuple[pa.Array, pa.Table]:
    found = pa.Table.from_batches(
        table.database.stream(f"SELECT id, position FROM {side.name}s ORDER BY index")
    )
    ids = found["id"].combine_chunks().cast(pa.string())
    described = {name: columns[name].take(found["position"]) for name in columns.column_names}
    return ids, pa.table({side.column: _in_logs_type(ids, table.config.events, side.column), **described})


def _in_logs_type(ids: pa.Array, source: rec.ReaderConfig, column: str) -> pa.Array:
    """The ids in the type of the log's column, or as text where Arrow cannot cast them back."""
    kind = source.component(source, text_columns=[column]).schema.field(column).type
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    with suppress(pa.ArrowException):
        if as_ids(typed := ids.cast(kind), column).equals(ids):
            return typed
    return ids

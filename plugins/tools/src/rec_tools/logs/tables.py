"""A log's events as a table in DuckDB, checked and joined with the tables of its users and items."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import rec
from rec_tools.logs import cells
from rec_tools.logs.config import LogConfig
from rec_tools.logs.database import Database
from rec_tools.logs.times import find_spelling


def open_events(config: LogConfig, also: Sequence[str] = ()) -> rec.BaseReader:
    """A reader of the columns `also`, then of those that the options name. It refuses a missing one."""
    numbers = [name for name, condition in config.positive.items() if condition.compares_numbers]
    numbers += [config.weight] if isinstance(config.weight, str) else []
    types = list(config.weight) if isinstance(config.weight, dict) else []
    names = list(
        dict.fromkeys([*also, config.user, config.item, config.time, *config.positive, *numbers, *types])
    )
    # The source knows its decimal mark. Digits that are written out again stay text.
    kinds = dict.fromkeys(
        set(numbers) - {config.user, config.item, config.time}, pa.string() if also else pa.float64()
    )
    reader: rec.BaseReader = config.events.component(
        config.events, columns=names, text_columns=names, number_columns=kinds
    )
    _ = reader.selected_schema
    return reader


@dataclass(frozen=True)
class Side:
    """The users or the items of a log."""

    name: str
    column: str
    """The log's column of their ids."""
    source: rec.ReaderConfig | None
    key: str
    """The column of their ids in `source`, the table that describes them."""

    def open(self, *, as_written: bool = False) -> rec.BaseReader | None:
        """A reader of the table, with its ids first. With `as_written`, no column's type is guessed."""
        if self.source is None:
            return None
        names = self.source.component(self.source).schema.names
        where = rec.without_credentials(self.source.uri[0])
        if self.key not in names:
            raise rec.RecError(
                f"there is no column {self.key!r}",
                where=where,
                remedy=f"Set {self.name}_key (--{self.name}-key) to one of: {', '.join(names[:20])}.",
            )
        if self.column != self.key and self.column in names:
            what = f"its ids are in {self.key!r}, but it also has a column {self.column!r}"
            raise rec.RecError(what, where=where, remedy="Rename that column.")
        columns = list(dict.fromkeys([self.key, *names]))
        reader: rec.BaseReader = self.source.component(
            self.source, columns=columns, text_columns=columns if as_written else [self.key]
        )
        return reader


def sides(config: LogConfig) -> tuple[Side, Side]:
    return (
        Side("user", config.user, config.users, config.user_key or config.user),
        Side("item", config.item, config.items, config.item_key or config.item),
    )


class EventTable:
    """Fills the table `events` with the rows that have a user.

    Its columns are `user` and `item` (ids as text), `stamp` (the time as written), `moment`, `positive`,
    `weight` and `row` (the position in the log). With `carry`, the reader's columns are there too, as `c0`,
    `c1` and so on. With a `label`, an event is positive only where that column is above 0.
    """

    def __init__(
        self,
        database: Database,
        reader: rec.BaseReader,
        config: LogConfig,
        *,
        carry: bool = False,
        label: str | None = None,
    ) -> None:
        self.database, self.config, self._label = database, config, label
        self.carried = {name: f"c{n}" for n, name in enumerate(reader.selected_schema.names) if carry}
        self.rows = 0
        """How many rows the log has, with or without a user."""
        self.count = database.load("log", self._read(reader))
        if not self.rows:
            raise rec.RecError("the log has no rows", remedy="Point at the events.")
        if not self.count:
            raise rec.RecError("no event has a user", where=f"column {config.user!r}")
        database.run("CREATE VIEW stamps AS SELECT * REPLACE (trim(stamp::VARCHAR) AS stamp) FROM log")
        self.spelling = find_spelling(database, config.time, config.time_format)
        moment, parameters = self.spelling.moment("stamp")
        database.run(f"CREATE TABLE events AS SELECT *, {moment} AS moment FROM stamps", parameters)
        database.run("DROP VIEW stamps; DROP TABLE log")

        self.refuse("item IS NULL", config.item, "item", "")
        remedy = "Mend or remove it, or give the times' pattern as time_format (--time-format)."
        self.refuse("moment IS NULL", config.time, "stamp", f"is not {self.spelling}", remedy)
        self.refuse("positive IS NULL", label or "", "NULL", "")
        if config.positive and not database.one("SELECT bool_or(positive) FROM events")[0]:
            what = f"no event is positive by its {' and '.join(map(repr, config.positive))}"
            raise rec.RecError(what, remedy="Compare positive with the values in the log.")

    def join(self, side: Side, *, as_written: bool = False) -> pa.Table:
        """Number the side's ids in the table `users` or `items`, and give its table without the ids.

        That table has `id`, `index` (in the order of the ids' text, which reveals neither time nor
        popularity) and `position` (the row of the table that is given, or null). It has the ids of both.
        """
        ids, columns = _read_table(side, side.open(as_written=as_written))
        self.database.load("described", [pa.table({"id": ids, "position": np.arange(len(ids))})])
        self.database.run(f"""
            CREATE TABLE {side.name}s AS
            SELECT id, position, is_logged, (row_number() OVER (ORDER BY id) - 1)::INTEGER AS index
            FROM (SELECT DISTINCT events.{side.name} AS id, true AS is_logged FROM events)
            FULL JOIN described USING (id);
            DROP TABLE described
        """)
        shared, example = self.database.one(
            f"SELECT count(position), min(id) FROM {side.name}s WHERE is_logged"
        )
        if side.source and not shared:
            raise rec.RecError(
                f"none of its ids is among the log's {side.name}s, such as {example!r}",
                where=_where(side),
                remedy="Check that both spell their ids alike.",
            )
        return columns

    def refuse(
        self,
        condition: str,
        column: str,
        cell: str,
        fault: str,
        remedy: str = "Mend or remove it.",
        parameters: Sequence[object] = (),
    ) -> None:
        """Name the first event that meets the SQL `condition`, if there is one."""
        row, written, count = self.database.one(
            f"SELECT min(row), arg_min_null({cell}, row), count(*) FROM events WHERE {condition}", parameters
        )
        if count:
            what = f"{written!r} {fault}" if written else "it is empty"
            others = f" (the first of {count:,} bad cells)" if count > 1 else ""
            raise rec.RecError(what + others, where=f"event {row + 1:,}, column {column!r}", remedy=remedy)

    def _read(self, reader: rec.BaseReader) -> Iterator[pa.RecordBatch]:
        config = self.config
        for batch in reader.to_batches(self.database.batch_size):
            users = cells.as_users(batch[config.user], config.user)
            has_user = np.asarray(users.is_valid())
            numbers = self.rows + np.flatnonzero(has_user)
            self.rows += len(batch)
            if not len(rows := batch.filter(has_user)):
                continue
            positive, is_unknown = cells.positives(rows, config.positive), None
            if self._label:
                labels = cells.as_numbers(rows[self._label], self._label)
                positive, is_unknown = positive & (labels > 0), np.isnan(labels)
            stamps = rows[config.time]
            yield pa.record_batch(
                {
                    **{
                        alias: rows[name].cast(carried(rows[name].type))
                        for name, alias in self.carried.items()
                    },
                    "user": users.filter(has_user),
                    "item": cells.as_ids(rows[config.item], config.item),
                    # Without its zone a timestamp is in UTC, and is far quicker to spell.
                    "stamp": stamps.cast(
                        pa.timestamp(stamps.type.unit)
                        if pa.types.is_timestamp(stamps.type)
                        else carried(stamps.type)
                    ),
                    "positive": pa.array(positive, mask=is_unknown),
                    "weight": cells.weights(rows, config.weight, positive),
                    "row": numbers,
                }
            )


def _read_table(side: Side, reader: rec.BaseReader | None) -> tuple[pa.Array, pa.Table]:
    """The ids and the other columns of the side's table. A row without an id describes nothing."""
    if reader is None:
        return pa.array([], pa.string()), pa.table({})
    table = pa.Table.from_batches(reader.to_batches(Database.batch_size), reader.selected_schema)
    ids = (cells.as_users if side.name == "user" else cells.as_ids)(
        table[side.key].combine_chunks(), side.key
    )
    values, counts = ids.drop_null().value_counts().flatten()
    if repeated := values.filter(pc.greater(counts, 1)):
        others = f" (the first of {len(repeated):,} such ids)" if len(repeated) > 1 else ""
        raise rec.RecError(
            f"the id {repeated[0].as_py()!r} is repeated{others}",
            where=_where(side),
            remedy=f"Keep one row for each {side.name}.",
        )
    return ids.drop_null(), table.filter(ids.is_valid()).drop_columns(side.key).combine_chunks()


def _where(side: Side) -> str:
    return f"{rec.without_credentials(side.source.uri[0]) if side.source else ''}, column {side.key!r}"


def carried(kind: pa.DataType) -> pa.DataType:
    """A type that survives DuckDB, and casts back to `kind` without loss."""
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        return pa.large_list(carried(kind.value_type))
    if isinstance(kind, pa.BaseExtensionType):
        return carried(kind.storage_type)
    if pa.types.is_float16(kind):
        return pa.float32()
    if pa.types.is_duration(kind):
        return pa.int64()
    return pa.string() if pa.types.is_decimal256(kind) else kind

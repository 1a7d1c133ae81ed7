"""Cutting a log into parts whose rows carry their histories, their tables' columns and their counters."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import rec
from rec_tools.logs.cells import as_ids
from rec_tools.logs.config import LogConfig
from rec_tools.logs.database import open_database
from rec_tools.logs.histories import with_histories
from rec_tools.logs.log import as_log
from rec_tools.logs.parts import LogSplit, Parts
from rec_tools.logs.tables import EventTable, carried, open_events, sides

PARTS = ("train", "valid", "test")
_POSITIVE, _WEIGHT = "is_positive", "event_weight"
_OTHER_DELIMITER = "Choose another --delimiter, and give it to the job as sequence_delim and item_id_delim."


@dataclass(frozen=True)
class Counts:
    rows: dict[str, int]
    """How many rows each output has."""
    starts: dict[str, str]
    """The first time of each later part, in a split in time."""
    without_user: int
    """How many rows were left out because they have no user."""
    tied: int
    """How many events have the user and time of an earlier row, and so keep the log's order."""
    repeated: int
    """How many of those also have that row's item."""


def write_split(config: LogConfig, uris: Mapping[str, str], split: LogSplit, memory_gib: float) -> Counts:
    """Write the outputs in `uris`: the `PARTS`, `items` and `latest`. None appears until all are written."""
    sinks = {name: rec.sink_config(uri) for name, uri in uris.items()}
    for (one, first), (other, second) in combinations(sinks.items(), 2):
        if rec.overlaps(first.uri, [second.uri]):
            raise rec.RecError(f"--{one} and --{other} have the same output", remedy="Give each its own.")
    for side in sides(config):
        for name, sink in sinks.items():
            if side.source and rec.overlaps(sink.uri, side.source.uri):
                what = f"--{name} would replace the input --{side.name}-table"
                raise rec.RecError(what, remedy="Choose another output.")
    names = config.events.component(config.events).schema.names
    reader = open_events(config, [*names, *filter(None, [split.label])])
    have_lists = all(sink.component.has_lists for name, sink in sinks.items() if name != "items")
    columns = _Columns(config, split, reader.selected_schema, have_lists=have_lists)
    parts = [name for name in PARTS if name in uris]

    with ExitStack() as stack:
        outputs = {
            name: stack.enter_context(
                rec.open_writer(uri, columns.of(name), apart_from=reader.config, verbatim=True)
            )
            for name, uri in uris.items()
        }
        remedy = "Raise --memory, or set TMPDIR to a disk with more room."
        database = stack.enter_context(open_database(memory_gib, remedy=remedy))
        table = EventTable(database, reader, config, carry=True, label=split.label)
        rows = _Rows(table, split, columns, len(parts))
        counts = dict.fromkeys(uris, 0)
        for name, output in outputs.items():
            for batch in rows.of(name):
                output.write(batch)
                counts[name] += len(batch)
            if not counts[name]:
                raise rec.RecError(f"the {name} part would be empty", remedy=_why_empty(split, len(parts)))
        first_times = dict(zip(PARTS[1:], map(rows.parts.first_time_from, rows.starts), strict=False))
        ties = rows.parts.ties() if split.orders_ties else (0, 0)
        return Counts(counts, first_times, table.rows - table.count, *ties)


class _Columns:
    """The columns of each output."""

    def __init__(self, config: LogConfig, split: LogSplit, log: pa.Schema, *, have_lists: bool) -> None:
        if split.delimiter is not None and len(split.delimiter) != 1:
            raise rec.RecError(f"{split.delimiter!r} is not one character", where="--delimiter")
        self._config, self._log = config, log
        self._users, self._items = (
            list(reader.selected_schema)[1:] if (reader := side.open(as_written=True)) else []
            for side in sides(config)
        )
        self.has_typed_items = not _is_text(log.field(config.item).type)
        self.delimiter = split.delimiter or (None if self.has_typed_items and have_lists else ";")
        self.histories: dict[str, str | None] = {split.history: config.item}
        """For each history, the column whose earlier values it holds. None stands for the times."""
        if split.history_times:
            self.histories[f"{split.history}_times"] = None
        kinds = {field.name: field.type for field in [*log, *self._items]}
        for name in split.history_columns:
            if name not in kinds:
                what = f"neither the log nor the item table has a column {name!r}"
                raise rec.RecError(what, where="--history-column", remedy=f"They have {', '.join(kinds)}.")
            if self.histories.setdefault(f"{split.history}_{name}", name) != name:
                raise rec.RecError(
                    f"--history-times also writes {split.history}_{name}", remedy="Remove one."
                )
        self._histories = [
            pa.field(
                name, pa.string() if self.delimiter else pa.list_(kinds[source] if source else pa.float64())
            )
            for name, source in self.histories.items()
        ]
        self._marks = [pa.field(_POSITIVE, pa.int8())] if config.positive else []
        self._marks += [pa.field(_WEIGHT, pa.float32())] if config.weight else []
        self._counters = [pa.field(each.column, pa.float32()) for each in split.counters]
        self._of_users = [
            pa.field(each.column, pa.float32()) for each in split.counters if set(each.by) <= {"user"}
        ]
        self._refuse_clashes()

    def of(self, output: str) -> pa.Schema:
        config, log = self._config, self._log
        if output == "items":
            return pa.schema([log.field(config.item), *self._items])
        if output == "latest":
            own = [log.field(config.user), log.field(config.time), *self._users]
            return pa.schema([*own, *self._histories, *self._of_users])
        return pa.schema([*log, *self._users, *self._items, *self._marks, *self._histories, *self._counters])

    def _refuse_clashes(self) -> None:
        owners = dict.fromkeys(self._log.names, "the log")
        for owner, fields, remedy in (
            ("the user table", self._users, "Rename it there, or in the user table."),
            ("the item table", self._items, "Rename it there, or in the item table."),
            ("--positive or --weight", self._marks, "Rename it, since --positive or --weight writes one."),
            ("the history", self._histories, "Name the new one with --history."),
            ("another counter", self._counters, "Give the counter a name."),
        ):
            for field in fields:
                if field.name in owners:
                    raise rec.RecError(
                        f"{owners[field.name]} already has a column {field.name!r}", remedy=remedy
                    )
                owners[field.name] = owner


class _Rows:
    """The rows of each output."""

    def __init__(self, table: EventTable, split: LogSplit, columns: _Columns, parts: int) -> None:
        self._table, self._split, self._columns = table, split, columns
        config = table.config
        if delimiter := columns.delimiter:
            fault = f"holds the delimiter {delimiter!r}"
            table.refuse("contains(item, ?)", config.item, "item", fault, _OTHER_DELIMITER, [delimiter])
        self._described = [table.join(side, as_written=True) for side in sides(config)]
        self._aliases = {name: f"h{index}" for index, name in enumerate(columns.histories)}
        self.parts = Parts(table, split)
        self.starts = self.parts.starts(parts)
        self._by_event = self._by_user = np.empty((0, 0), np.float32)
        self._counters = {counter.column: index for index, counter in enumerate(split.counters)}
        if split.counters:
            self._count()
        if parts:
            table.database.load("histories", self._with_histories(self.parts.by_user(parts, self.starts)))

    def of(self, output: str) -> Iterator[pa.RecordBatch]:
        schema, time = self._columns.of(output), self._table.config.time
        if output == "items":
            batches = self.parts.items(typed=self._columns.has_typed_items)
        elif output == "latest":
            now, alias = self.parts.last(time), self._table.carried[time]
            batches = (
                rows.drop_columns([alias, "event"]).append_column(alias, pa.repeat(now, len(rows)))
                for rows in self._with_histories(self.parts.up_to_now())
            )
        else:
            query = f"FROM histories WHERE part = {PARTS.index(output)} ORDER BY moment, row"
            batches = self._table.database.stream(query)
        for rows in batches:
            cells = [self._cells(rows, field.name).cast(field.type) for field in schema]
            yield pa.record_batch(cells, schema=schema)

    def _cells(self, rows: pa.RecordBatch, name: str) -> pa.Array:
        """An output's column, for some rows of a query."""
        if alias := self._table.carried.get(name) or self._aliases.get(name):
            return rows[alias]
        if name in self._counters:
            values, at = (
                (self._by_event, "event") if "event" in rows.schema.names else (self._by_user, "user_index")
            )
            return pa.array(values[rows[at].to_numpy(), self._counters[name]], from_pandas=True)
        for described, position in zip(self._described, ("user_position", "item_position"), strict=True):
            if name in described.column_names:
                return described[name].take(rows[position]).combine_chunks()
        return rows["positive" if name == _POSITIVE else "weight"]

    def _with_histories(self, events: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        def prepared() -> Iterator[pa.RecordBatch]:
            start = 0
            for rows in events:
                batch = rows.append_column("event", pa.array(np.arange(start, start := start + len(rows))))
                for name, source in self._columns.histories.items():
                    batch = batch.append_column(self._aliases[name], self._history_values(rows, source))
                yield batch

        return with_histories(prepared(), list(self._aliases.values()), self._columns.delimiter)

    def _history_values(self, rows: pa.RecordBatch, source: str | None) -> pa.Array:
        delimiter = self._columns.delimiter
        if delimiter and source == self._table.config.item:
            return rows["item"]
        cells = self._cells(rows, source) if source else rows["time"]
        if not delimiter:
            return cells.cast(carried(cells.type))
        text = as_ids(cells, source or self._table.config.time).fill_null("")
        if bad := text.filter(pc.and_(pc.match_substring(text, delimiter), rows["positive"])):
            what = f"{bad[0].as_py()!r} holds the delimiter {delimiter!r}"
            raise rec.RecError(
                what, where=f"column {source or self._table.config.time!r}", remedy=_OTHER_DELIMITER
            )
        return text

    def _count(self) -> None:
        """Compute the counters before each event, and for each user after the last event of the log."""
        from rec_tools.logs.counters import CounterState, count_before_each  # numba is slow to import.

        log, counters = as_log(self._table, self._described), self._split.counters
        names = {name for counter in counters for name in counter.by} - {"user", "item"}
        attributes = {name: log.item_codes(name) for name in names}
        self._by_event = count_before_each(counters, log.events, attributes)
        now = np.nextafter(log.events.time.max(), np.inf)
        state = CounterState.as_of(counters, log.events, now, items=len(log.item_ids), attributes=attributes)
        users = np.arange(len(log.user_ids))
        self._by_user = state.values(users, np.full_like(users, -1))


def _is_text(kind: pa.DataType) -> bool:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())


def _why_empty(split: LogSplit, parts: int) -> str:
    if split.leave_one_out:
        return f"No user has {parts} events."
    return "Choose times within the log's, in its unit." if split.cuts else "No event in it is positive."

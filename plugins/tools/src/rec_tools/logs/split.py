"""Cutting a log into parts whose rows carry their histories."""

import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import combinations

import duckdb
import pyarrow as pa

import rec
from rec_tools.logs.events import Events, LogSplit

PARTS = ("train", "valid", "test")


@dataclass(frozen=True)
class Counts:
    rows: dict[str, int]
    """How many rows each output has."""
    starts: dict[str, str]
    """The first time of each later part, in a split in time."""
    tied: int
    """How many events have the user and time of an earlier row, and so keep the log's order."""
    repeated: int
    """How many of those also have that row's item."""


def write_split(
    log: str, sinks: Sequence[str], items: str | None, split: LogSplit, memory_gib: float
) -> Counts:
    """Write each part in time order, and the distinct items. No output appears until all are written."""
    if split.delimiter is not None and len(split.delimiter) != 1:
        raise rec.RecError(f"{split.delimiter!r} is not one character", where="--delimiter")
    if len({split.user, split.item, split.time}) < 3:
        raise rec.RecError("--user, --item and --time must be three different columns")
    names = rec.open_reader(log).schema.names
    if split.history in names:
        remedy = "Name the new one with --history."
        raise rec.RecError(f"the log already has a column {split.history!r}", remedy=remedy)
    # Cells pass through as they were written. Asking for columns by name checks that they are there.
    named = [split.user, split.item, split.time, *filter(None, [split.label])]
    reader = rec.open_reader(log, columns=list(dict.fromkeys([*names, *named])), text_columns=names)
    uris = dict(zip(PARTS, sinks, strict=False)) | ({} if items is None else {"items": items})
    configs = {name: rec.sink_config(sink) for name, sink in uris.items()}
    for (one, first), (other, second) in combinations(configs.items(), 2):
        if rec.overlaps(first.uri, [second.uri]):
            raise rec.RecError(f"--{one} and --{other} have the same output", remedy="Give each its own.")

    item = reader.selected_schema.field(split.item)
    is_typed = not _is_text(item.type)
    have_lists = all(config.component.has_lists for name, config in configs.items() if name in PARTS)
    delimiter = split.delimiter or (None if is_typed and have_lists else ";")
    history = pa.field(split.history, pa.string() if delimiter else pa.list_(item.type))
    schemas = {
        name: reader.selected_schema.append(history) if name in PARTS else pa.schema([item]) for name in uris
    }

    with ExitStack() as stack:
        outputs = {
            name: stack.enter_context(
                rec.open_writer(sink, schemas[name], apart_from=reader.config, verbatim=True)
            )
            for name, sink in uris.items()
        }
        database = stack.enter_context(
            _database(stack.enter_context(tempfile.TemporaryDirectory()), memory_gib)
        )
        counts = dict.fromkeys(uris, 0)
        try:
            events = Events(database, reader, split)
            if delimiter:
                events.refuse_delimiter(delimiter)
            starts = events.starts(len(sinks))
            events.add_histories(len(sinks), starts, delimiter)
            for name, schema in schemas.items():
                for rows in (
                    events.of_part(PARTS.index(name)) if name in PARTS else events.items(typed=is_typed)
                ):
                    outputs[name].write(rows.rename_columns(schema.names).cast(schema))
                    counts[name] += len(rows)
                if not counts[name]:
                    raise rec.RecError(
                        f"the {name} part would be empty", remedy=_why_empty(split, len(sinks))
                    )
            first_times = dict(zip(PARTS[1:], map(events.first_time_from, starts), strict=False))
            return Counts(counts, first_times, *(events.ties() if split.orders_ties else (0, 0)))
        except (duckdb.OutOfMemoryException, duckdb.IOException) as error:
            remedy = "Raise --memory, or set TMPDIR to a disk with more room."
            raise rec.RecError(f"sorting failed: {str(error).splitlines()[0]}", remedy=remedy) from error
        except duckdb.NotImplementedException as error:
            remedy = "Leave that column out of the log."
            raise rec.RecError(f"a column's type cannot be sorted: {error}", remedy=remedy) from error


def _is_text(kind: pa.DataType) -> bool:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())


def _why_empty(split: LogSplit, parts: int) -> str:
    if split.leave_one_out:
        return f"No user has {parts} events."
    return "Choose times within the log's, in its unit." if split.cuts else "No label in it is above 0."


def _database(folder: str, memory_gib: float) -> duckdb.DuckDBPyConnection:
    settings = {"memory_limit": f"{round(memory_gib * 1024)}MiB", "autoinstall_known_extensions": "false"}
    database = duckdb.connect(f"{folder}/log.duckdb", config=dict(settings))
    # Each thread has buffers that cannot spill, so many cores would exhaust a small limit.
    cores = database.execute("SELECT current_setting('threads')").fetchall()[0][0]
    database.execute(f"SET GLOBAL threads = {max(1, min(cores, int(memory_gib * 4)))}")
    database.execute("SET GLOBAL TimeZone = 'UTC'; SET GLOBAL preserve_insertion_order = false")
    return database

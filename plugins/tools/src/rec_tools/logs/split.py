"""Cutting a log into parts whose rows carry their histories."""

import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import duckdb
import pyarrow as pa

import rec
from rec_tools.logs.events import Events
from rec_tools.logs.histories import with_histories


@dataclass(frozen=True)
class LogSplit:
    user: str
    item: str
    time: str
    cuts: Sequence[str]
    """Where each part after the first begins. With none, each of those takes one event of every user."""
    history: str
    history_length: int
    delimiter: str


def write_split(log: str, sinks: Sequence[str], split: LogSplit, memory_gib: float) -> list[int]:
    """Write each part in time order, and give their sizes. No output appears until all are written."""
    if len(split.delimiter) != 1:
        raise rec.RecError(f"{split.delimiter!r} is not one character", where="--delimiter")
    if len({Path(sink).resolve() for sink in sinks}) < len(sinks):
        raise rec.RecError("two parts have the same output", remedy="Give each its own.")
    names = rec.open_reader(log).schema.names
    if split.history in names:
        remedy = "Name the new one with --history."
        raise rec.RecError(f"the log already has a column {split.history!r}", remedy=remedy)
    # Cells pass through as they were written. Asking for the three by name checks that they are there.
    reader = rec.open_reader(
        log, columns=list(dict.fromkeys([*names, split.user, split.item, split.time])), text_columns=names
    )
    schema = reader.selected_schema.append(pa.field(split.history, pa.string()))

    with ExitStack() as stack:
        outputs = [
            stack.enter_context(rec.open_writer(sink, schema, apart_from=reader.config)) for sink in sinks
        ]
        database = stack.enter_context(
            _database(stack.enter_context(tempfile.TemporaryDirectory()), memory_gib)
        )
        try:
            events = Events(database, reader, split.user, split.item, split.time)
            by_user = events.by_user(parts=len(sinks), cuts=split.cuts)
            events.annotate(with_histories(by_user, split.history_length, split.delimiter))
            counts = [0] * len(sinks)
            for part, output in enumerate(outputs):
                for rows in events.of_part(part):
                    output.write(rows.rename_columns(schema.names).cast(schema))
                    counts[part] += len(rows)
        except duckdb.OutOfMemoryException as error:
            remedy = "Raise --memory, or set TMPDIR to a disk with more room."
            raise rec.RecError(
                f"{memory_gib:g} GiB of memory, or the disk, is too small", remedy=remedy
            ) from error
        if 0 in counts:
            remedy = "Choose times within the log's." if split.cuts else f"No user has {len(sinks)} events."
            raise rec.RecError(
                f"the {('train', 'valid', 'test')[counts.index(0)]} part would be empty", remedy=remedy
            )
    return counts


def _database(folder: str, memory_gib: float) -> duckdb.DuckDBPyConnection:
    settings = {"memory_limit": f"{round(memory_gib * 1024)}MiB", "autoinstall_known_extensions": "false"}
    database = duckdb.connect(f"{folder}/log.duckdb", config=dict(settings))
    database.execute("SET GLOBAL TimeZone = 'UTC'; SET GLOBAL preserve_insertion_order = false")
    return database

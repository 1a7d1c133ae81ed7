"""Cutting a log into parts whose rows carry their histories."""

import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import permutations
from pathlib import Path

import duckdb
import pyarrow as pa
import yaml

import rec
from rec_tools.logs.events import Events
from rec_tools.logs.histories import with_histories
from rec_tools.logs.options import LogSplit

PARTS = ("train", "valid", "test")


@dataclass(frozen=True)
class Counts:
    rows: dict[str, int]
    """Of each output."""
    tied: int
    """Events with the user and time of an earlier row."""
    repeated: int
    """Those of them that have its item too."""


def write_split(
    log: str, sinks: Sequence[str], items: str | None, split: LogSplit, memory_gib: float
) -> Counts:
    """Write each part in time order, and the distinct items. No output appears until all are written."""
    if len(split.delimiter) != 1:
        raise rec.RecError(f"{split.delimiter!r} is not one character", where="--delimiter")
    if len({split.user, split.item, split.time}) < 3:
        raise rec.RecError("--user, --item and --time must be three different columns")
    names = rec.open_reader(log).schema.names
    if split.history in names:
        remedy = "Name the new one with --history."
        raise rec.RecError(f"the log already has a column {split.history!r}", remedy=remedy)
    # Cells pass through as they were written. Asking for the three by name checks that they are there.
    reader = rec.open_reader(
        log, columns=list(dict.fromkeys([*names, split.user, split.item, split.time])), text_columns=names
    )
    schema = reader.selected_schema.append(pa.field(split.history, pa.string()))

    targets = {part: (sink, schema) for part, sink in zip(PARTS, sinks, strict=False)}
    if items is not None:
        targets["items"] = items, pa.schema({split.item: pa.string()})
    _require_apart([sink for sink, _ in targets.values()])

    with ExitStack() as stack:
        outputs = {
            name: stack.enter_context(rec.open_writer(*target, apart_from=reader.config))
            for name, target in targets.items()
        }
        database = stack.enter_context(
            _database(stack.enter_context(tempfile.TemporaryDirectory()), memory_gib)
        )
        counts = dict.fromkeys(targets, 0)
        try:
            events = Events(database, reader, split)
            events.annotate(with_histories(events.by_user(parts=len(sinks)), split.delimiter))
            for name, (_, columns) in targets.items():
                for rows in events.items() if name == "items" else events.of_part(PARTS.index(name)):
                    outputs[name].write(rows.rename_columns(columns.names).cast(columns))
                    counts[name] += len(rows)
                if not counts[name]:
                    remedy = f"No user has {len(sinks)} events."
                    raise rec.RecError(
                        f"the {name} part would be empty",
                        remedy="Choose times within the log's, in its unit." if split.cuts else remedy,
                    )
            return Counts(counts, *events.ties())
        except (duckdb.OutOfMemoryException, duckdb.IOException) as error:
            remedy = "Raise --memory, or set TMPDIR to a disk with more room."
            raise rec.RecError(f"sorting failed: {str(error).splitlines()[0]}", remedy=remedy) from error
        except duckdb.NotImplementedException as error:
            remedy = "Leave that column out of the log."
            raise rec.RecError(f"a column's type cannot be sorted: {error}", remedy=remedy) from error


def _require_apart(sinks: Sequence[str]) -> None:
    for one, other in permutations(map(_place, sinks), 2):
        if one.is_relative_to(other):
            raise rec.RecError("two parts have the same output", remedy="Give each its own.")


def _place(sink: str) -> Path:
    # Options that are malformed are the writer's to report.
    with suppress(yaml.YAMLError, KeyError, TypeError):
        return Path(yaml.safe_load(sink)["uri"] if sink.startswith("{") else sink).resolve()
    return Path(sink)


def _database(folder: str, memory_gib: float) -> duckdb.DuckDBPyConnection:
    settings = {"memory_limit": f"{round(memory_gib * 1024)}MiB", "autoinstall_known_extensions": "false"}
    database = duckdb.connect(f"{folder}/log.duckdb", config=dict(settings))
    # Each thread has buffers that cannot spill, so many cores would exhaust a small limit.
    cores = database.execute("SELECT current_setting('threads')").fetchall()[0][0]
    database.execute(f"SET GLOBAL threads = {max(1, min(cores, int(memory_gib * 4)))}")
    database.execute("SET GLOBAL TimeZone = 'UTC'; SET GLOBAL preserve_insertion_order = false")
    return database

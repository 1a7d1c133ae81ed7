"""What a run relies on in a writer."""

import pickle
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import pyarrow as pa

from rec.errors import RecError
from rec.io.endpoints import open_reader
from rec.io.writer import WRITERS, BaseWriter, Output, WriterConfig, resolve_sink
from rec.runtime.world import World
from rec.testing.ranks import on_ranks
from rec.testing.rows import listed, require_rows
from rec.testing.subject import Subject, configured, require, surviving

Read = Callable[[str], pa.Table]


def check_writer(
    new_sink: Callable[[str], Subject], rows: pa.Table, *, read: Read | None = None, atomic: bool = True
) -> None:
    """Check that a writer stores all `rows`, from one rank or several, and shows none before the commit.

    After an abort, no rows may appear either. `new_sink(name)` must return an unused sink. `read(uri)`
    returns the rows that are there, in any order, and defaults to the installed reader. Pass `atomic=False`
    for a service that shows rows as they arrive.
    """
    require(rows.num_rows > 3, "the sample has fewer than 4 rows", "Check with more rows.")
    expected, half = sorted(listed([rows], rows.column_names)), rows.num_rows // 2

    def stored(config: WriterConfig) -> list[str]:
        try:
            table = (read or _read)(config.uri)
        except (RecError, FileNotFoundError):
            return []
        return sorted(listed([table], rows.column_names)) if table.num_rows else []

    for name, trial, shares, remedy in (
        ("single", "one rank", [rows], "Keep every batch of `write`, and flush them all in `finish`."),
        (
            "several",
            "three ranks, one of them without rows",
            [rows[:half], rows[:0], rows[half:]],
            "Give each rank a part of its own, by self.world.rank, and publish them all in `commit`.",
        ),
    ):
        config = configured(WRITERS, new_sink(name), resolve_sink)
        with surviving(f"writing with {trial}", remedy):
            writers, parts = zip(*on_ranks(len(shares), partial(_finished, config, shares)), strict=True)
        early = "Write where no reader looks, and publish only in `commit`."
        require(not atomic or not stored(config), "rows can be read before the commit", early)
        writers[0].commit(list(parts))
        with surviving("reading the output", "Leave a valid output. If no reader is installed, pass `read`."):
            found = (read or _read)(config.uri)
        require_rows(sorted(listed([found], rows.column_names)), expected, f"writing with {trial}", remedy)

    config = configured(WRITERS, new_sink("aborted"), resolve_sink)
    remedy = "`abort` discards this rank's rows, whether or not `begin` and `open` have run."
    with surviving("aborting", remedy):
        config.component(config, rows.schema, World()).abort()
        _written(config, rows, World()).abort()
    require(not atomic or not stored(config), "rows can be read after an abort", remedy)


def _written(config: WriterConfig, rows: pa.Table, world: World) -> BaseWriter:
    """One rank's writer, which has taken its rows in two batches."""
    writer: BaseWriter = config.component(config, rows.schema, world)
    writer.open(_sent(world.from_leader(writer.begin), "begin"))
    Output(writer).write(rows[:1])
    Output(writer).write(rows[1:])
    return writer


def _finished(config: WriterConfig, shares: Sequence[pa.Table], world: World) -> tuple[BaseWriter, Any]:
    writer = _written(config, shares[world.rank], world)
    return writer, _sent(writer.finish(), "finish")


def _sent(result: Any, method: str) -> Any:
    remedy = "It goes to other processes: return an id or a name, not a client or an open file."
    with surviving(f"pickling the result of `{method}`", remedy):
        return pickle.loads(pickle.dumps(result))


def _read(uri: str) -> pa.Table:
    reader = open_reader(uri)
    return pa.Table.from_batches(reader.to_batches(8192), reader.selected_schema)

"""What a run relies on in a reader."""

import json
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from typing import Any

import pyarrow as pa

from rec.io.reader import BaseReader, Chunk, Split
from rec.io.source import READERS, resolve_source
from rec.testing.rows import listed, require_rows
from rec.testing.subject import Subject, configured, require, surviving

_PARTS = 5


def check_reader(source: Subject, expected: pa.Table) -> None:
    """Check that a source gives the rows of `expected` in order, however it is split, resumed or narrowed.

    The check is strongest if the source is large enough for several splits, and several chunks in one.
    """
    require(expected.num_rows > 1, "the sample has fewer than 2 rows", "Check with a larger source.")
    config, names = configured(READERS, source, resolve_source), expected.column_names
    new_reader = partial(config.component, config, columns=names)
    rows = listed([expected], names)

    remedy = "Mend read_split, or read_file, to yield every row once and in order."
    require_rows(_whole(new_reader(), 1), rows, "reading the source", remedy)
    remedy = "Splits must be in row order and meet exactly: look at the rows on their edges."
    require_rows(_whole(new_reader(), _PARTS), rows, f"a plan for {_PARTS} readers", remedy)

    remedy = "Yield self.columns, or in read_file the columns of `schema`, each under its own name."
    with surviving(trial := f"reading only {names[-1]!r}", remedy):
        alone = _whole(new_reader(columns=names[-1:]), 1)
    require_rows(alone, listed([expected], names[-1:]), trial, remedy)

    splits = [
        replace(split, extent=_as_saved(split.extent, "extent"))
        for split in new_reader().make_plan(_PARTS).splits
    ]
    with surviving("resuming on unchanged data", "Plan the same splits each time, or override check_plan."):
        new_reader().check_plan(splits, _PARTS)
    # The largest split is the likeliest to have several chunks, and the last does not start at 0.
    _check_cursors(new_reader, max(new_reader().make_plan(1).splits, key=lambda split: split.size))
    _check_cursors(new_reader, splits[-1])
    _check_side_by_side(new_reader(), splits[0], splits[-1])


def _check_cursors(new_reader: Callable[[], BaseReader], split: Split) -> None:
    reader = new_reader()
    chunks = [chunk for chunk in reader.read_chunks(split, None) if chunk]
    for index in sorted({0, len(chunks) // 2, len(chunks) - 1}) if chunks else ():
        cursor = _as_saved(chunks[index].cursor, "cursor")
        require_rows(
            _rows(reader, new_reader().read_chunks(split, cursor)),
            _rows(reader, chunks[index + 1 :]),
            f"resuming {split.origin} at the cursor {cursor!r}",
            "A chunk's cursor is the offset just after its last row, and a new reader must go on from there.",
        )


def _check_side_by_side(reader: BaseReader, *splits: Split) -> None:
    alone = [_rows(reader, reader.read_chunks(split, None)) for split in splits]
    remedy = "Splits are read at once: keep clients and positions in read_split's own variables, not on self."
    with surviving(trial := "reading two splits in turns", remedy):
        turns = list(zip_longest(*(reader.read_chunks(split, None) for split in splits)))
    for index, rows in enumerate(alone):
        require_rows(_rows(reader, (turn[index] for turn in turns)), rows, trial, remedy)


def _whole(reader: BaseReader, parts: int) -> list[str]:
    splits = reader.make_plan(parts).splits
    return _rows(reader, (chunk for split in splits for chunk in reader.read_chunks(split, None)))


def _rows(reader: BaseReader, chunks: Iterable[Chunk | None]) -> list[str]:
    return listed((chunk.rows for chunk in chunks if chunk), reader.columns)


def _as_saved(value: Any, what: str) -> Any:
    remedy = "A checkpoint keeps it as JSON: use only dict, list, str, int, float, bool and None."
    with surviving(f"saving the {what} {value!r}", remedy):
        return json.loads(json.dumps(value))

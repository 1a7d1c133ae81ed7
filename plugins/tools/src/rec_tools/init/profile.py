"""One pass over a source, in bounded memory: a fair sample, and what only all the rows can tell."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

import rec
from rec_tools.init import cells

SAMPLE_ROWS = 100_000
SAMPLE_BYTES = 128 << 20
SKETCH_SIZE = 1 << 14
MOST_COUNTED = 1000


@dataclass
class Column:
    name: str
    type: pa.DataType
    counts: Counter[str] | None = None
    """The rows of each value, for a label that has few."""
    sample: pa.Array = None
    """Text, in random order."""
    filled: int = 0
    word: str | None = None
    """A value that is neither a number nor a mark for none, if there is one."""
    null_mark: str | None = None
    """One of its marks for none, if it has any."""
    is_finite: bool = True
    is_iso_time: bool = True
    time_formats: Sequence[str] = ()
    """Those that every value fits."""
    _least_hashes: NDArray[np.uint64] = field(default_factory=lambda: np.empty(0, np.uint64))

    @property
    def distinct(self) -> int:
        """Exact below `SKETCH_SIZE`. Beyond, it follows from how closely the least hashes lie, within 1%."""
        if len(self._least_hashes) < SKETCH_SIZE:
            return len(self._least_hashes)
        return min(self.filled, round((SKETCH_SIZE - 1) * 2.0**64 / float(self._least_hashes[-1])))

    @cached_property
    def numbers(self) -> cells.Floats:
        return cells.as_numbers(self.sample)

    @cached_property
    def codes(self) -> cells.Codes:
        return cells.as_codes(self.sample)

    def seconds_in(self, pattern: str) -> cells.Floats:
        """Since 1970, for one of its `time_formats`."""
        return rec.times_by_format(self.sample, [pattern])[pattern]

    def add(self, text: pa.Array, database: duckdb.DuckDBPyConnection) -> None:
        values, counts = text.drop_null().value_counts().flatten()
        self.time_formats = list(rec.times_by_format(values, self.time_formats if self.filled else None))
        self.filled += len(text) - text.null_count
        if self.counts is not None:
            self.counts.update(dict(zip(values.to_pylist(), counts.to_pylist(), strict=True)))
            self.counts = self.counts if len(self.counts) <= MOST_COUNTED else None
        hashes = database.from_arrow(pa.table({"v": values})).select("hash(v) AS h").fetchnumpy()["h"]
        if len(self._least_hashes) == SKETCH_SIZE:
            hashes = hashes[hashes < self._least_hashes[-1]]
        self._least_hashes = np.union1d(self._least_hashes, np.asarray(hashes, np.uint64))[:SKETCH_SIZE]
        self.is_iso_time = self.is_iso_time and cells.as_seconds(values) is not None
        if self.word is None:
            numbers = cells.as_numbers(values)
            others = values.filter(np.isnan(numbers))
            is_mark = pc.is_in(others, pa.array(cells.NULL_MARKS))
            words, marks = others.filter(pc.invert(is_mark)), others.filter(is_mark)
            self.word = words[0].as_py() if len(words) else None
            self.null_mark = marks[0].as_py() if len(marks) else self.null_mark
            self.is_finite &= not (np.abs(numbers) > np.finfo(np.float32).max).any()


@dataclass(frozen=True)
class Profile:
    rows: int
    columns: dict[str, Column]


def profile(batches: Iterable[pa.RecordBatch], schema: pa.Schema, labels: Collection[str]) -> Profile:
    columns = {each.name: Column(each.name, each.type) for each in schema}
    for name in labels:
        columns[name].counts = Counter()
    sample, rows = _Sample(pa.schema((name, pa.large_string()) for name in columns)), 0
    with duckdb.connect(config={"threads": 1}) as database:
        for batch in batches:
            text = pa.table({name: cells.as_text(batch[name]) for name in columns})
            for name, column in columns.items():
                column.add(text[name].combine_chunks(), database)
            sample.add(text)
            rows += len(batch)
    sample.trim()
    for name, column in columns.items():
        column.sample = sample.rows[name].combine_chunks()
    return Profile(rows, columns)


class _Sample:
    """Each row draws a number and the lowest are kept, so the source's order does not matter."""

    def __init__(self, schema: pa.Schema) -> None:
        self.rows = schema.empty_table()
        self._draws = np.empty(0)
        self._limit = 1.0
        self._random = np.random.default_rng(0)

    def add(self, rows: pa.Table) -> None:
        draws = self._random.random(len(rows))
        kept = draws < self._limit
        self.rows = pa.concat_tables([self.rows, rows.filter(kept)])
        self._draws = np.concatenate([self._draws, draws[kept]])
        if len(self.rows) > 2 * SAMPLE_ROWS or self.rows.nbytes > 2 * SAMPLE_BYTES:
            self.trim()

    def trim(self) -> None:
        size = max(1, min(SAMPLE_ROWS, len(self.rows) * SAMPLE_BYTES // max(self.rows.nbytes, 1)))
        order = np.argsort(self._draws)
        if size < len(order):
            self._limit = self._draws[order[size]]
        self.rows, self._draws = self.rows.take(order[:size]), self._draws[order[:size]]

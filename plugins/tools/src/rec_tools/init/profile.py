"""A sample of each column and a summary of all its rows, made in one pass and in bounded memory."""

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
from rec_tools.reservoir import Reservoir

SAMPLE_ROWS = 100_000
SAMPLE_BYTES = 128 << 20
SKETCH_SIZE = 1 << 14
MOST_COUNTED = 1000


@dataclass
class Column:
    name: str
    type: pa.DataType
    counts: Counter[str] | None = None
    """How many rows hold each value. It is kept only for a label with few values."""
    sample: pa.Array = None
    """The sampled cells as text, in random order."""
    filled: int = 0
    word: str | None = None
    """One of its values that is neither a number nor a null mark such as `NA`, if there is any."""
    null_mark: str | None = None
    """One of the null marks that it holds, if any."""
    is_finite: bool = True
    is_iso_time: bool = True
    time_formats: Sequence[str] = ()
    """The formats of time that every value fits."""
    _least_hashes: NDArray[np.uint64] = field(default_factory=lambda: np.empty(0, np.uint64))

    @property
    def distinct(self) -> int:
        """The count of distinct values: exact below `SKETCH_SIZE`, and beyond that within about 1%."""
        if len(self._least_hashes) < SKETCH_SIZE:
            return len(self._least_hashes)
        # The more values there are, the closer their smallest hashes lie to 0.
        return min(self.filled, round((SKETCH_SIZE - 1) * 2.0**64 / float(self._least_hashes[-1])))

    @cached_property
    def numbers(self) -> cells.Floats:
        return cells.as_numbers(self.sample)

    @cached_property
    def codes(self) -> cells.Codes:
        return cells.as_codes(self.sample)

    def seconds_in(self, pattern: str) -> cells.Floats:
        """The sample as seconds since 1970, read by one of the column's `time_formats`."""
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
    as_text = pa.schema((name, pa.large_string()) for name in columns)
    reservoir, rows = Reservoir(as_text, np.random.default_rng(0), SAMPLE_ROWS, SAMPLE_BYTES), 0
    with duckdb.connect(config={"threads": 1}) as database:
        for batch in batches:
            text = pa.table({name: cells.as_text(batch[name]) for name in columns})
            for name, column in columns.items():
                column.add(text[name].combine_chunks(), database)
            reservoir.add(text)
            rows += len(batch)
    sample = reservoir.sample()
    for name, column in columns.items():
        column.sample = sample[name].combine_chunks()
    return Profile(rows, columns)

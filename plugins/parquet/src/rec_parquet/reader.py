"""Parquet files, a few pages at a time."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from itertools import accumulate, islice, pairwise
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from rec import Chunk, DataFile, FileReader, RecError, Split

_CHUNK_ROWS = 65_536
"""Arrow decodes dictionaries of text markedly faster in chunks of this size than in smaller ones."""
_SHARED_CHUNK_ROWS = 16_384
"""Chunks are smaller while several splits are open, as each split holds one in memory."""
_CHUNK_BYTES = 32 << 20
_CHUNK_BYTES_PER_COLUMN = 1 << 20
"""A few long columns decode no faster in larger chunks, which only push each other out of the cache."""
_SAMPLE_ROWS = 32
"""The sample is small, because each row may hold a long history."""
_WORST_CASE = 4
"""How many times its usual bytes a chunk may take if each of its histories is the longest."""
_COLUMN_BUFFER_BYTES = 1 << 18
_SPLIT_ROWS = 50_000
"""Cutting between row groups is free and gives shuffling more to order, so it is done this often."""
_MOST_SPLITS = 1024
"""A file has at most this many splits unless more are asked for, as each reads the footer again."""
_ALL_NULL = {b"rec.all_null": b""}


class ParquetReader(FileReader):
    """Reads Parquet files."""

    # Extents and cursors are row numbers within a file.

    smallest_split = 1024
    reads_any_cut = True
    _part_rows = 0
    """The rows of one part of the latest plan."""
    _row_bytes = 0.0
    """A row's size in the latest chunk. The footer's encoded sizes are far smaller for repeated text."""

    def file_schema(self, file: DataFile) -> pa.Schema:
        with _opened(file) as parquet:
            blank = _all_null_columns(parquet.metadata)
            stored = parquet.schema_arrow
            self._starts[file.uri] = _group_starts(parquet.metadata)
        fields = [
            pa.field(field.name, _plain(field.type), metadata=_ALL_NULL if field.name in blank else None)
            for field in stored
        ]
        return pa.schema(fields, stored.metadata)

    def common_type(self, fields: Sequence[pa.Field]) -> pa.DataType | None:
        # The type of a column with no values is only its writer's guess.
        filled = [field for field in fields if field.metadata != _ALL_NULL]
        if filled:
            return super().common_type(filled)
        return next((field.type for field in fields if field.type != pa.null()), pa.null())

    def measure(self, file: DataFile) -> int:
        if file.uri not in self._starts:
            self.file_schema(file)
        return self._starts[file.uri][-1]

    def plan_splits(self, parts: int) -> list[Split]:
        _ = self.selected_schema
        self._part_rows = sum(map(self.measure, self.files)) // min(parts, max(8, parts // 8))
        return super().plan_splits(parts)

    def can_seek(self, file: DataFile) -> bool:
        return False  # A row group can only be decoded from its start.

    def cut_file(self, file: DataFile, marks: Sequence[int]) -> list[Split]:
        total, starts = self.measure(file), self._starts[file.uri]
        part = max(stop - start for start, stop in pairwise([0, *marks, total]))
        slack = max(part // 8, self.smallest_split // 2)
        if "://" in file.uri:  # A cut inside a row group fetches it twice, so only a large one is cut.
            slack = max(slack, self._part_rows * 2 // 3)
        cuts = {0, total, *(_snap(mark, starts, slack) for mark in marks)}
        last, step = 0, max(_SPLIT_ROWS, total // _MOST_SPLITS)
        for start in starts:
            if start - last >= step and total - start >= self.smallest_split:
                cuts.add(last := start)
        return [
            Split(file.uri, {"start": start, "stop": stop}, size=stop - start, rows=stop - start)
            for start, stop in pairwise(sorted(cuts))
        ]

    def read_file(
        self, file: DataFile, extent: dict[str, Any], schema: pa.Schema, cursor: int | None
    ) -> Iterator[Chunk]:
        start, stop = extent["start"] if cursor is None else cursor, extent["stop"]
        with self._counted(), _opened_for(file, range(start, stop), schema.names) as parquet:
            for group, (row, group_stop) in enumerate(pairwise(_group_starts(parquet.metadata))):
                if max(row, start) >= min(group_stop, stop):
                    continue
                chunk_rows = self._chunk_rows(file, parquet, group, schema.names)
                for rows in parquet.iter_batches(chunk_rows, [group], schema.names, use_threads=False):
                    first, row = row, row + rows.num_rows
                    self._row_bytes = _bytes_per_row(rows)
                    if row > start:
                        skipped, end = max(start - first, 0), min(row, stop)
                        yield Chunk(rows.slice(skipped, end - first - skipped), end)
                    if row >= stop:
                        return
                if row != group_stop:
                    raise pa.ArrowInvalid(f"row group {group} holds fewer rows than the footer says")

    def _chunk_rows(self, file: DataFile, parquet: pq.ParquetFile, group: int, columns: list[str]) -> int:
        """A power of two, so that chunks tend to end where batches do."""
        if not self._row_bytes:
            for sample in islice(parquet.iter_batches(_SAMPLE_ROWS, [group], columns, use_threads=False), 1):
                self._row_bytes = _bytes_per_row(sample)
        described = parquet.metadata.row_group(group)
        histories = [name for name in columns if self.shorten and name in self.shorten.columns]
        row_bytes = max(
            self._row_bytes,
            described.total_byte_size / described.num_rows,
            _history_bytes(file, parquet, group, histories),
            1,
        )
        most = _CHUNK_ROWS if len(self._open_reads) == 1 else _SHARED_CHUNK_ROWS
        chunk_bytes = min(_CHUNK_BYTES, _CHUNK_BYTES_PER_COLUMN * max(len(columns), 8))
        return min(most, 1 << max(int(chunk_bytes / row_bytes).bit_length() - 1, 0))

    @cached_property
    def _starts(self) -> dict[str, list[int]]:
        return {}

    @cached_property
    def _open_reads(self) -> set[object]:
        return set()

    @contextmanager
    def _counted(self) -> Iterator[None]:
        self._open_reads.add(read := object())
        try:
            yield
        finally:
            self._open_reads.discard(read)


def _history_bytes(file: DataFile, parquet: pq.ParquetFile, group: int, names: list[str]) -> float:
    """A row's bytes of histories. A sample may miss long ones, which come late and compress well."""
    if not names:
        return 0
    described, listed, texts = parquet.metadata.row_group(group), 0, []
    for column in map(described.column, range(described.num_columns)):
        path = column.path_in_schema
        if path in names and column.physical_type == "BYTE_ARRAY" and column.has_dictionary_page:
            texts.append(path)
        elif any(path.startswith(f"{name}.") for name in names):
            listed += column.num_values
    longest = 0
    if texts:
        with _opened(file, metadata=parquet.metadata, read_dictionary=texts) as coded:
            # The first row comes with its row group's whole dictionary.
            for words in next(coded.iter_batches(1, [group], texts, use_threads=False)).columns:
                if pa.types.is_dictionary(words.type):
                    longest += pc.max(pc.binary_length(words.dictionary)).as_py() or 0
    return float(8 * listed / described.num_rows + longest / _WORST_CASE)


def _opened_for(file: DataFile, rows: range, columns: list[str]) -> AbstractContextManager[pq.ParquetFile]:
    """Open a file to read these rows and columns. A remote one is told which bytes hold them."""
    if "://" not in file.uri:
        return _opened(file)
    with _opened(file) as parquet:
        metadata = parquet.metadata
        paths = parquet.reader.column_paths
    leaves = [leaf for leaf, path in enumerate(paths) if path[0] in columns]
    ranges = [
        [_byte_range(metadata.row_group(group).column(leaf)) for leaf in leaves]
        for group, (start, stop) in enumerate(pairwise(_group_starts(metadata)))
        if max(start, rows.start) < min(stop, rows.stop)
    ]
    return _opened(file, ranges, metadata=metadata)


def _byte_range(chunk: pq.ColumnChunkMetaData) -> range:
    start = min(chunk.dictionary_page_offset or chunk.data_page_offset, chunk.data_page_offset)
    return range(start, start + chunk.total_compressed_size)


@contextmanager
def _opened(
    file: DataFile, ranges: Sequence[Sequence[range]] = (), **options: Any
) -> Iterator[pq.ParquetFile]:
    with file.open(ranges) as stream:
        try:
            # By path, Arrow reads a local file without the GIL. Buffered, it never holds a whole row group.
            with pq.ParquetFile(
                stream if "://" in file.uri else file.uri,
                buffer_size=_COLUMN_BUFFER_BYTES,
                pre_buffer=False,
                page_checksum_verification=True,
                # In nanoseconds, times after 2262 would wrap round, and 9999-12-31 often means "never".
                coerce_int96_timestamp_unit="us",
                **options,
            ) as parquet:
                yield parquet
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            if "://" in file.uri and getattr(error, "errno", None):
                raise
            raise RecError(
                f"not a readable Parquet file: {str(error).strip()}" if file.size else "the file is empty",
                where=file.uri,
                remedy="Write or copy it again. If it has another format, name that with `type`.",
            ) from None


def _group_starts(metadata: pq.FileMetaData) -> list[int]:
    """The first row of each row group, then the number of rows."""
    return [0, *accumulate(metadata.row_group(group).num_rows for group in range(metadata.num_row_groups))]


def _snap(mark: int, starts: list[int], slack: int) -> int:
    """A row group's edge if one is within `slack`, since a cut inside a group decodes its start twice."""
    after = bisect_left(starts, mark)
    edge = min(starts[after - 1], starts[after], key=lambda start: abs(start - mark))
    return edge if abs(edge - mark) < slack else mark


def _bytes_per_row(rows: pa.RecordBatch) -> float:
    return float(rows.get_total_buffer_size() / max(rows.num_rows, 1))


def _all_null_columns(metadata: pq.FileMetaData) -> set[str]:
    if not metadata.num_rows:
        return set(metadata.schema.to_arrow_schema().names)
    blank = list(range(metadata.num_columns))
    for index in range(metadata.num_row_groups):
        group = metadata.row_group(index)
        blank = [column for column in blank if _is_all_null(group.column(column))]
    return {metadata.schema.column(column).path for column in blank}


def _is_all_null(chunk: pq.ColumnChunkMetaData) -> bool:
    return bool(chunk.is_stats_set and chunk.statistics.null_count == chunk.num_values)


def _plain(kind: pa.DataType) -> pa.DataType:
    """The type of the values, whichever layout the file's writer had them in."""
    if pa.types.is_dictionary(kind):
        return _plain(kind.value_type)
    return {pa.string_view(): pa.string(), pa.binary_view(): pa.binary()}.get(kind, kind)

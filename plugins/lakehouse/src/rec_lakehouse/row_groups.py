"""Cutting a Parquet file by its row groups, and reading a stretch of it."""

from collections.abc import Iterator
from itertools import accumulate, pairwise

import pyarrow as pa
import pyarrow.parquet as pq

_CHUNK_ROWS = 16_384
_CHUNK_BYTES = 16 << 20
_SAMPLE_ROWS = 32


def group_starts(parquet: pq.ParquetFile) -> list[int]:
    """The first row of each row group, then the number of rows."""
    groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
    return [0, *accumulate(group.num_rows for group in groups)]


def cut_rows(starts: list[int], shortest: int, longest: int) -> list[int]:
    """Where a file's splits meet: between row groups, and within those far longer than `longest`."""
    cuts = [0]
    for start, stop in pairwise(starts):
        pieces = max(round((stop - start) / longest), 1)
        cuts += [start + (stop - start) * piece // pieces for piece in range(1, pieces)]
        if stop > cuts[-1] and (pieces > 1 or stop - cuts[-1] >= shortest or stop == starts[-1]):
            cuts.append(stop)
    return cuts


def byte_ranges(parquet: pq.ParquetFile, names: list[str], start: int, stop: int) -> list[list[range]]:
    """For each row group with rows from `start` to `stop`, the bytes that hold these columns."""
    leaves = [leaf for leaf, path in enumerate(parquet.reader.column_paths) if path[0] in names]
    return [
        [_byte_range(parquet.metadata.row_group(group).column(leaf)) for leaf in leaves]
        for group, (first, end) in enumerate(pairwise(group_starts(parquet)))
        if max(first, start) < min(end, stop)
    ]


def _byte_range(chunk: pq.ColumnChunkMetaData) -> range:
    start = min(chunk.dictionary_page_offset or chunk.data_page_offset, chunk.data_page_offset)
    return range(start, start + chunk.total_compressed_size)


def rows_between(
    parquet: pq.ParquetFile, names: list[str], start: int, stop: int
) -> Iterator[tuple[int, pa.RecordBatch]]:
    """The rows from `start` to `stop` in chunks of bounded size, each with the number of its first."""
    for group, (row, group_stop) in enumerate(pairwise(group_starts(parquet))):
        if max(row, start) >= min(group_stop, stop):
            continue
        for rows in parquet.iter_batches(
            _chunk_rows(parquet, group, names), [group], names, use_threads=False
        ):
            first, row = max(row, start), row + rows.num_rows
            if row > first:
                yield first, rows.slice(rows.num_rows - (row - first), min(row, stop) - first)
            if row >= stop:
                return
        if row != group_stop:
            raise pa.ArrowInvalid(f"row group {group} holds fewer rows than the footer says")


def _chunk_rows(parquet: pq.ParquetFile, group: int, names: list[str]) -> int:
    """The footer misses the size of repeated text, and a sample misses long lists that come late."""
    described = parquet.metadata.row_group(group)
    sample = next(parquet.iter_batches(_SAMPLE_ROWS, [group], names, use_threads=False))
    values = sum(
        column.num_values
        for column in map(described.column, range(described.num_columns))
        if column.path_in_schema.partition(".")[0] in names
    )
    row_bytes = max(
        sample.get_total_buffer_size() / sample.num_rows,
        max(described.total_byte_size, 8 * values, 1) / described.num_rows,
    )
    return max(min(_CHUNK_ROWS, int(_CHUNK_BYTES / row_bytes)), 1)

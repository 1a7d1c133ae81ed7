"""Rows to Parquet files."""

from typing import BinaryIO, Literal

import pyarrow as pa
import pyarrow.parquet as pq

from rec import FileWriter, RecError, World, WriterConfig

_GROUP_ROWS = 1 << 17
_GROUP_BYTES = 64 << 20


class ParquetWriterConfig(WriterConfig):
    """The options of a Parquet output."""

    compression: Literal["snappy", "zstd", "gzip", "none"] = "snappy"
    """The compression codec of the files."""


class ParquetWriter(FileWriter):
    """Writes Parquet files."""

    Config = ParquetWriterConfig
    config: ParquetWriterConfig
    keeps_metadata = True

    def __init__(self, config: ParquetWriterConfig, schema: pa.Schema, world: World) -> None:
        super().__init__(config, schema, world)
        for field in schema:
            try:
                pq.ParquetWriter(pa.MockOutputStream(), pa.schema([field])).close()
            except pa.ArrowException:
                what = f"Parquet cannot hold the column {field.name!r}, of type {field.type}"
                raise RecError(what, remedy="Leave it out of the output.") from None

    def encoder(self, stream: BinaryIO) -> "_RowGroups":
        compression = self.config.compression
        return _RowGroups(
            pq.ParquetWriter(stream, self.schema, compression=compression, write_page_checksum=True)
        )


class _RowGroups:
    """Gathers small batches, since a row group for each would be slow to read."""

    def __init__(self, parquet: pq.ParquetWriter) -> None:
        self._parquet = parquet
        self._batches: list[pa.RecordBatch] = []
        self._rows = self._bytes = 0

    def write(self, rows: pa.RecordBatch) -> None:
        self._batches.append(rows)
        self._rows += rows.num_rows
        self._bytes += rows.nbytes
        if self._rows >= _GROUP_ROWS or self._bytes >= _GROUP_BYTES:
            self._flush()

    def close(self) -> None:
        try:
            self._flush()
        finally:
            self._parquet.close()

    def _flush(self) -> None:
        batches, self._batches, self._rows, self._bytes = self._batches, [], 0, 0
        if batches:
            self._parquet.write_table(pa.Table.from_batches(batches), row_group_size=2 * _GROUP_ROWS)

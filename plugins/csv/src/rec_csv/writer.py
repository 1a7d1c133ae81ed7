"""Rows to CSV files."""

import re
from pathlib import PurePosixPath
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field

from rec import FileWriter, RecError, World, WriterConfig
from rec_csv.dialect import Delimiter, default_delimiter

_CODECS = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2"}


class CsvWriterConfig(WriterConfig):
    """The options of a CSV output."""

    delimiter: Delimiter | None = None
    """What separates cells. Unset, a tab in a `.tsv` file and otherwise a comma."""
    with_header: bool = True
    """Whether each file starts with the names of its columns."""
    separator: str = Field("\x03", min_length=1)
    """What joins the values of a list."""
    sequence_separator: str = Field(";", min_length=1)
    """What joins the inner lists of a list of lists."""


class CsvWriter(FileWriter):
    """Writes delimited text, compressed if the name ends in `.gz`, `.zst` or `.bz2`."""

    Config = CsvWriterConfig
    config: CsvWriterConfig
    has_lists = False

    def __init__(self, config: CsvWriterConfig, schema: pa.Schema, world: World) -> None:
        super().__init__(config, schema, world)
        if PurePosixPath(config.uri).suffix.lower() in {".xz", ".lz4"}:
            raise RecError("CSV cannot be written with this compression", remedy="Use .gz, .zst or .bz2.")
        for field in schema:
            try:
                _as_text(pa.nulls(1, field.type), config)
            except (pa.ArrowException, TypeError):
                what = f"CSV cannot hold the column {field.name!r}, of type {field.type}"
                raise RecError(what, remedy="Write Parquet, or leave the column out.") from None

    def encoder(self, stream: BinaryIO) -> "_Lines":
        if codec := _CODECS.get(PurePosixPath(self.config.uri).suffix.lower()):
            stream = pa.CompressedOutputStream(pa.PythonFile(stream, mode="w"), codec)
        lines = _Lines(stream, self.config)
        if self.config.with_header:
            names = self.schema.names
            lines.write(pa.record_batch([pa.array([name]) for name in names], names=names))
        return lines


class _Lines:
    """Quotes only the cells that need it, where Arrow's writer would quote all text."""

    def __init__(self, stream: BinaryIO, config: CsvWriterConfig) -> None:
        self._stream = stream
        self._config = config
        self._delimiter = config.delimiter or default_delimiter(config.uri, config.type)

    def write(self, rows: pa.RecordBatch) -> None:
        # In a single column, an empty cell would be a blank line, which readers skip.
        special = rf'["\r\n\x{ord(self._delimiter):02x}]' + ("|^$" if rows.num_columns == 1 else "")
        columns = []
        for name, column in zip(rows.schema.names, rows.columns, strict=True):
            try:
                columns.append(_quoted(_as_text(column, self._config).fill_null(""), special))
            except ValueError as error:
                remedy = "Write Parquet, or set another `separator` or `sequence_separator`."
                raise RecError(str(error), where=f"output column {name!r}", remedy=remedy) from None
        lines = pc.binary_join_element_wise(pc.binary_join_element_wise(*columns, self._delimiter), "", "\n")
        offsets = np.frombuffer(lines.buffers()[1], np.int32)[lines.offset :]
        self._stream.write(memoryview(lines.buffers()[2])[offsets[0] : offsets[len(lines)]])

    def close(self) -> None:
        self._stream.close()


def _quoted(text: pa.Array, special: str) -> pa.Array:
    needs_quotes = pc.match_substring_regex(text, special)
    if not needs_quotes.true_count:
        return text
    quoted = pc.binary_join_element_wise('"', pc.replace_substring(text, '"', '""'), '"', "")
    return pc.if_else(needs_quotes, quoted, text)


def _as_text(column: pa.Array, config: CsvWriterConfig, outer: tuple[str, ...] = ()) -> pa.Array:
    """A column's cells. `outer` has the separators of the lists that it lies within."""
    if _is_list(column.type):
        is_nested = _is_list(column.type.value_type)
        if is_nested and outer:
            raise TypeError("lists nest too deeply")
        separator = config.sequence_separator if is_nested else config.separator
        values = _as_text(column.flatten(), config, (*outer, separator)).fill_null("")
        offsets = np.append(0, pc.list_value_length(column).fill_null(0).to_numpy().cumsum())
        return pc.binary_join(pa.LargeListArray.from_arrays(offsets, values), separator)
    # Arrow prints a float with the fewest digits that read back as the same value of its type.
    text = column.cast(pa.string())
    if outer:
        clashes = text.filter(pc.match_substring_regex(text, "|".join(map(re.escape, outer))))
        if len(clashes):
            raise ValueError(f"the list value {clashes[0].as_py()!r} holds the separator that joins the list")
    return text


def _is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))

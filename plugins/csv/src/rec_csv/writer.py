"""Rows to CSV files."""

import re
from pathlib import PurePosixPath
from typing import Annotated, BinaryIO, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import AfterValidator, Field

from rec import FileWriter, RecError, World, WriterConfig
from rec_csv.dialect import checked_delimiter, default_delimiter

_CODECS = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2"}
# Some spreadsheets take the full-width signs for the plain ones.
_EQUALS, _SIGN = r"^[\s\pZ]*[=\x{ff1d}]", r"^[\s\pZ]*[-+@\x{ff0b}\x{ff0d}\x{ff20}]"
_CALL_OR_LINK = r"(?s)\pL.*([(|!\[\]\x{ff08}]|'#)|[!\[].*\pL"
"""A name before a bracket is a call. The other marks refer to a program, a sheet or a file."""
_NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"


def _one_character(delimiter: str) -> str:
    if len(delimiter := checked_delimiter(delimiter)) > 1:
        raise ValueError("a delimiter for writing is one ASCII character")
    return delimiter


class CsvWriterConfig(WriterConfig):
    """The options of a CSV output."""

    delimiter: Annotated[str, AfterValidator(_one_character)] | None = None
    """What separates cells. By default, a tab in a `.tsv` file and otherwise a comma."""
    with_header: bool = True
    """Whether each file starts with the names of its columns."""
    separator: str = Field("\x03", min_length=1)
    """The separator between the values of a list."""
    sequence_separator: str = Field(";", min_length=1)
    """The separator between the inner lists of a list of lists."""
    escape_formulas: bool | None = None
    """Whether to put `'` before all text that starts like a spreadsheet formula, such as the id `-aB3`. By
    default, only text that a spreadsheet could really run is escaped."""

    def verbatim(self) -> Self:
        return self.model_copy(update={"escape_formulas": bool(self.escape_formulas)})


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
        # Unless it is quoted, a reader may take space around a cell for padding.
        special = rf'["\r\n\x{ord(self._delimiter):02x}]|^ | $'
        columns = []
        for name, column in zip(rows.schema.names, rows.columns, strict=True):
            try:
                text = _as_text(column, self._config).fill_null("")
                if self._config.escape_formulas is not False and not _holds_only_numbers(column.type):
                    text = _escaped(text, every_sign=bool(self._config.escape_formulas))
                columns.append(_quoted(text, special))
            except ValueError as error:
                remedy = "Write Parquet, or set another `separator` or `sequence_separator`."
                raise RecError(str(error), where=f"output column {name!r}", remedy=remedy) from None
        lines = pc.binary_join_element_wise(*columns, self._delimiter)
        # A row of empty cells would be a blank row, which readers skip.
        if (is_blank := pc.equal(pc.binary_length(lines), len(columns) - 1)).true_count:
            lines = pc.if_else(is_blank, '""' + self._delimiter * (len(columns) - 1), lines)
        lines = pc.binary_join_element_wise(lines, "", "\n")
        offsets = np.frombuffer(lines.buffers()[1], np.int32)[lines.offset :]
        self._stream.write(memoryview(lines.buffers()[2])[offsets[0] : offsets[len(lines)]])

    def close(self) -> None:
        self._stream.close()


def _escaped(text: pa.Array, *, every_sign: bool) -> pa.Array:
    if not pc.match_substring_regex(text, rf"{_EQUALS}|{_SIGN}|^[\t\r]").true_count:
        return text
    is_formula = pc.match_substring_regex(text, rf"{_SIGN}|^[\t\r]" if every_sign else _SIGN)
    if every_sign:
        is_formula = pc.and_not(is_formula, pc.match_substring_regex(text, _NUMBER))
    else:
        is_formula = pc.and_(is_formula, pc.match_substring_regex(text, _CALL_OR_LINK))
    is_formula = pc.or_(is_formula, pc.match_substring_regex(text, _EQUALS))
    return pc.if_else(is_formula, pc.binary_join_element_wise("'", text, ""), text)


def _holds_only_numbers(kind: pa.DataType) -> bool:
    if _is_list(kind):
        return _holds_only_numbers(kind.value_type)
    return bool(pa.types.is_floating(kind) or pa.types.is_integer(kind))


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

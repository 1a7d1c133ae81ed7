"""Blocks of text to Arrow columns, or to an error that names the line."""

import csv
import io
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.csv as arrow_csv

from rec import RecError
from rec_csv import cells
from rec_csv.blocks import Block, TextFile
from rec_csv.dialect import delimiter_remedy, not_utf8


def cells_of(row: Block, source: TextFile) -> list[str]:
    """The cells of one row, however many there are."""
    try:
        text = row.text.decode().rstrip("\r\n")
    except UnicodeDecodeError as error:
        raise not_utf8(source.place(row.start), f"it holds the byte {row.text[error.start]:#x}") from None
    if not source.dialect.quoting or '"' not in text:
        return text.split(source.dialect.delimiter)
    try:
        return next(csv.reader(io.StringIO(text, newline=""), delimiter=source.dialect.delimiter))
    except csv.Error as error:
        raise RecError(f"the row is malformed: {error}", where=source.place(row.start)) from None


@dataclass(frozen=True)
class Decoder:
    source: TextFile
    names: Sequence[str]
    """Every column of the file, in order."""
    start: int
    """Where its first row of data begins."""

    def decode(self, block: Block, schema: pa.Schema) -> pa.RecordBatch:
        try:
            rows = self._parse(block.text, schema)
        except pa.ArrowInvalid:
            raise self._explain(block, schema) from None
        for field, column in zip(schema, rows.columns, strict=True):
            if field.type == pa.float64() and _has_huge_values(column):
                self._refuse_rounding(block, field.name)
        return rows

    def _parse(self, text: bytes, schema: pa.Schema) -> pa.RecordBatch:
        # Columns go by position, since those that are not needed may share a name.
        positions = {name: str(position) for position, name in enumerate(self.names)}
        types = {positions[field.name]: field.type for field in schema} or {"0": pa.binary()}
        dialect = self.source.dialect
        table = arrow_csv.read_csv(
            # Arrow drops a byte order mark from the start of any text, and this is not the file's start.
            pa.BufferReader(b"\n" + text if text.startswith(b"\xef\xbb\xbf") else text),
            arrow_csv.ReadOptions(
                use_threads=False,
                block_size=len(text) + 2,
                column_names=list(map(str, range(len(self.names)))),
            ),
            arrow_csv.ParseOptions(
                delimiter=dialect.delimiter, quote_char=dialect.quoting and '"', newlines_in_values=True
            ),
            arrow_csv.ConvertOptions(
                column_types=types,
                include_columns=list(types),
                null_values=cells.NULLS,
                true_values=[*cells.TRUE, "1"],
                false_values=[*cells.FALSE, "0"],
            ),
        )
        columns = [each.chunk(0) if each.num_chunks == 1 else each.combine_chunks() for each in table.columns]
        rows = pa.RecordBatch.from_arrays(columns, names=schema.names or [""])
        return rows if schema.names else rows.select([])

    def _fails(self, text: bytes, schema: pa.Schema) -> bool:
        try:
            self._parse(text, schema)
        except pa.ArrowInvalid:
            return True
        return False

    def _explain(self, block: Block, schema: pa.Schema) -> RecError:
        """Find the first bad row by bisection, so that the parser itself is the judge."""
        rows = list(self.source.rows(block))
        first = bisect_left(
            rows, True, key=lambda row: self._fails(block.text[: row.stop - block.start], schema)
        )
        row = rows[min(first, len(rows) - 1)]
        found, where = cells_of(row, self.source), self.source.place(row.start)
        if len(found) != len(self.names):
            delimiter = self.source.dialect.delimiter
            remedy = delimiter_remedy(self.names, delimiter) or (
                f"Quote cells that hold {delimiter!r}, and remove any title or note above or below the table."
            )
            what = f"the row has {len(found)} cells, but there are {len(self.names)} columns"
            return RecError(what, where=where, remedy=remedy)
        for field in schema:
            if self._fails(row.text, pa.schema([field])):
                expected = "a number" if pa.types.is_floating(field.type) else f"of type {field.type}"
                value = found[self.names.index(field.name)]
                return _bad_cell(f"{value[:100]!r} is not {expected}", where, field.name)
        return RecError("the row is malformed", where=where)

    def _refuse_rounding(self, block: Block, name: str) -> None:
        text = self._parse(block.text, pa.schema([(name, pa.string())])).column(0)
        if (index := cells.is_rounded(text).index(True).as_py()) >= 0:
            where = self.source.place(list(self.source.rows(block))[index].start)
            raise _bad_cell(f"{text[index].as_py()!r} has more digits than a float keeps", where, name)


def _has_huge_values(column: pa.Array) -> bool:
    """Looks at the buffer itself, for speed. What lies under a null can only cause a needless check."""
    values = np.frombuffer(column.buffers()[1] or b"", np.float64, len(column), 8 * column.offset)
    return bool((np.abs(values) >= cells.EXACT_IN_FLOAT).any())


def _bad_cell(what: str, where: str, name: str) -> RecError:
    remedy = f"Mend the cell or, if the column is text, set `input_fields: [{{name: {name}, type: string}}]`."
    return RecError(what, where=f"{where}, column {name!r}", remedy=remedy)

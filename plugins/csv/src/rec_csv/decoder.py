"""Blocks of text to Arrow columns, or to an error that names the line."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv

from rec import RecError
from rec_csv import cells
from rec_csv.blocks import Block, TextFile
from rec_csv.cells import DECIMAL_REMEDY, Notation, has_marks
from rec_csv.dialect import delimiter_remedy
from rec_csv.first_rows import cut_rows

_SKIP_REMEDY = "To skip and count such rows, set `on_bad_row: skip`."


class Decoded(NamedTuple):
    rows: pa.RecordBatch
    skipped: list[Block]


@dataclass(frozen=True)
class Decoder:
    source: TextFile
    width: int
    indices: Mapping[str, int]
    """Each column's index in a row. One column may go by two names."""
    numbers: frozenset[str]
    """The columns that are read only as numbers, so that the digits beyond a float's do not matter."""
    notation: Notation
    skips_bad_rows: bool
    skips_undecodable_rows: bool
    """Unless the job names the encoding, such rows show that the file is in another, and are not damaged."""

    def decode(self, block: Block, schema: pa.Schema) -> Decoded:
        try:
            rows = self._parse(block.text, schema)
            has_blanks = _may_hold_blank_row(rows) and len(self.source.rows(block)[0]) != len(rows)
            if not has_blanks and not self._rounded(block.text, rows):
                return Decoded(rows, [])
        except pa.ArrowInvalid:
            pass
        lines, starts = self.source.rows(block)
        batches, skipped = [self._parse(b"\n", schema)], []
        for found in self._sift(lines, 0, schema):
            if not isinstance(found, int):
                batches.append(found)
                continue
            skipped.append(Block(int(starts[found]), _text_of(lines[found : found + 1])))
            if not self.skips_bad_rows:
                raise self.explain(skipped[0], schema)
            if not self.skips_undecodable_rows and first_undecodable(skipped[-1].text) is not None:
                raise undecodable(self.source, self.source.where(skipped[-1].start))
        return Decoded(pa.concat_batches(batches), skipped)

    def explain(self, row: Block, schema: pa.Schema) -> RecError:
        """What is wrong with a row that was refused."""
        where, dialect = self.source.where(row.start), self.source.dialect
        found = next((each.cells for each in islice(cut_rows(row.text, dialect), 1)), [])
        if len(found) != self.width:
            if first_undecodable(row.text) is not None:  # Half of a character may pass for the delimiter.
                return undecodable(self.source, where)
            remedy = delimiter_remedy(list(self.indices), dialect.delimiter) or (
                f"Quote cells that hold {dialect.delimiter!r}. For a title or a note, set `skip_lines` or "
                f"`footer_rows`. {_SKIP_REMEDY}"
            )
            what = f"the row has {len(found)} cells, but there are {self.width} columns"
            return RecError(what, where=where, remedy=remedy)
        for field in schema:
            value, column = found[self.indices[field.name]], f"{where}, column {field.name!r}"
            try:
                if not self._rounded(row.text, self._parse(row.text, pa.schema([field]))):
                    continue
                fault = "has more digits than a float keeps"
            except pa.ArrowInvalid:
                if any("\udc80" <= character <= "\udcff" for character in value):
                    return undecodable(self.source, column)
                fault = "is not a number" if _is_float(field) else f"is not of type {field.type}"
            remedy = DECIMAL_REMEDY if _is_float(field) and has_marks(value) else _cell_remedy(field.name)
            return RecError(f"{value[:100]!r} {fault}", where=column, remedy=remedy)
        return RecError("the row is malformed", where=where, remedy=_SKIP_REMEDY)

    def _sift(self, lines: pa.Array, first: int, schema: pa.Schema) -> Iterator[pa.RecordBatch | int]:
        """Good rows, and the index of each bad one. By bisection, so that the parser itself is the judge."""
        try:
            rows = self._parse(text := _text_of(lines), schema)
            is_good = not self._rounded(text, rows)
        except pa.ArrowInvalid:
            is_good = False
        if is_good:
            yield rows
        elif half := len(lines) // 2:
            yield from self._sift(lines[:half], first, schema)
            yield from self._sift(lines[half:], first + half, schema)
        else:
            yield first

    def _parse(self, text: bytes, schema: pa.Schema) -> pa.RecordBatch:
        try:
            columns = self._read(text, schema)
        except pa.ArrowInvalid:
            if not any(map(_is_float, schema)):
                raise
            loose = pa.schema(each.with_type(pa.string()) if _is_float(each) else each for each in schema)
            columns = [
                self.notation.parse(column, field.type) if _is_float(field) else column
                for field, column in zip(schema, self._read(text, loose), strict=True)
            ]
        for index, field in enumerate(schema):
            if field.name in self.numbers and field.type == pa.string():
                columns[index] = self.notation.respell(columns[index]).fill_null("")
        rows = pa.RecordBatch.from_arrays(columns, names=schema.names or [""])
        return rows if schema.names else rows.select([])

    def _read(self, text: bytes, schema: pa.Schema) -> list[pa.Array]:
        # Columns go by position, since those that are not needed may share a name.
        types = {str(self.indices[field.name]): field.type for field in schema} or {"0": pa.binary()}
        if len(types) < len(schema):
            return [self._read(text, pa.schema([field]))[0] for field in schema]
        text, delimiter = self.source.plain(text)
        table = arrow_csv.read_csv(
            # Arrow drops a byte order mark from the start of any text, and this is not the file's start.
            pa.BufferReader(b"\n" + text if text.startswith(b"\xef\xbb\xbf") else text or b"\n"),
            arrow_csv.ReadOptions(
                use_threads=False, block_size=len(text) + 2, column_names=list(map(str, range(self.width)))
            ),
            arrow_csv.ParseOptions(
                delimiter=delimiter, quote_char=self.source.dialect.quoting and '"', newlines_in_values=True
            ),
            arrow_csv.ConvertOptions(
                column_types=types,
                include_columns=list(types),
                null_values=cells.NULLS,
                true_values=[*cells.TRUE, "1"],
                false_values=[*cells.FALSE, "0"],
                decimal_point=self.notation.decimal,
            ),
        )
        return [each.chunk(0) if each.num_chunks == 1 else each.combine_chunks() for each in table.columns]

    def _rounded(self, text: bytes, rows: pa.RecordBatch) -> bool:
        """Whether a whole number, which may be an id, has lost digits."""
        return any(
            cells.is_rounded(self._read(text, pa.schema([(field.name, pa.string())]))[0]).true_count
            for field, column in zip(rows.schema, rows.columns, strict=True)
            if field.type == pa.float64() and field.name not in self.numbers and _has_huge_values(column)
        )


def undecodable(source: TextFile, where: str) -> RecError:
    return RecError(
        f"the text is not {source.storage.encoding.upper()}",
        where=where,
        remedy="Name the file's encoding, such as `encoding: cp1252` (Western European), `encoding: cp1250` "
        "(Central European) or `encoding: gbk` (Chinese). If it mixes two, save it again in one.",
    )


def first_undecodable(text: bytes) -> int | None:
    """The offset of the first byte that is not UTF-8."""
    try:
        text.decode()
    except UnicodeDecodeError as error:
        return error.start
    return None


def _text_of(lines: pa.Array) -> bytes:
    if not len(lines):
        return b""
    offsets = np.frombuffer(lines.buffers()[1], np.int64)[lines.offset :]
    return bytes(memoryview(lines.buffers()[2])[offsets[0] : offsets[len(lines)]])


def _is_float(field: pa.Field) -> bool:
    return bool(pa.types.is_floating(field.type))


def _may_hold_blank_row(rows: pa.RecordBatch) -> bool:
    """One full column rules it out, which spares most blocks a search."""
    texts = [column for column in rows.columns if column.type == pa.string()]
    if any(pa.types.is_primitive(column.type) and not column.null_count for column in rows.columns):
        return False
    return all(pc.less(column, "!").true_count for column in texts)


def _has_huge_values(column: pa.Array) -> bool:
    """Looks at the buffer itself, for speed. What lies under a null can only cause a needless check."""
    values = np.frombuffer(column.buffers()[1] or b"", np.float64, len(column), 8 * column.offset)
    return bool((np.abs(values) >= cells.EXACT_IN_FLOAT).any())


def _cell_remedy(name: str) -> str:
    return (
        f"Mend the cell or, if the column is text, set `input_fields: [{{name: {name}, type: string}}]`. "
        + _SKIP_REMEDY
    )

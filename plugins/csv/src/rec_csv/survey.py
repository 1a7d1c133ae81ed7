"""What the first rows of a table tell of its columns."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace

import pyarrow as pa

from rec import RecError
from rec_csv.blocks import Block
from rec_csv.cells import (
    DECIMAL_REMEDY,
    Kind,
    Notation,
    detect_decimal,
    kind_of,
    may_be_thousands,
    obvious_kind,
    shows_fractions,
)
from rec_csv.decoder import Decoder
from rec_csv.table import Table

_NUMBERS = {Kind.INTEGER, Kind.NUMBER, Kind.MOSTLY_NUMBERS}
_WHOLLY_QUOTED = re.compile(rb'(?:[^"]*(?<![^\n])"[^"\n]*"\n)*[^"]*')
"""Lines in which each quote begins or ends a line that holds two."""


@dataclass(frozen=True)
class Survey:
    decoder: Decoder
    """It has the notation that was found."""
    kinds: dict[str, Kind]
    saw_every_row: bool


def survey(
    table: Table,
    decoder: Decoder,
    size: int,
    *,
    unknown: Collection[str],
    numbers: Collection[str],
    may_be_ids: bool,
    is_one_of_many: bool,
) -> Survey:
    """Find the kinds of the `unknown` columns, and the decimal mark of those and of `numbers`."""
    delimiter, is_declared = table.source.dialect.delimiter, decoder.notation.has_groups
    # Where semicolons part the cells, any column may tell what `1,234` means in another.
    witnesses = decoder.indices if delimiter == ";" and (unknown or numbers) else ()
    sampled, saw_every_row = _first_blocks(table, size)
    # Parsing also finds a malformed row early, but thousands of files are parsed only to learn something.
    kinds: dict[str, Kind] = {}
    if is_one_of_many:
        text = b"".join(block.text for block in sampled)
        if not unknown and (b'"' if delimiter == "," else b",") not in text:
            return Survey(decoder, kinds, saw_every_row)
        if not is_declared and (plain := _plain_cells(text, table)):
            for name in unknown:
                if kind := obvious_kind(plain[decoder.indices[name] :: table.width]):
                    kinds[name] = kind
            if not (unknown := [name for name in unknown if name not in kinds]):
                return Survey(decoder, kinds, saw_every_row)
    columns = _cells(sampled, decoder, [*unknown, *numbers, *witnesses])
    if not is_declared and any(map(_has_comma, columns.values())):
        likely = [name for name in unknown if not may_be_ids or shows_fractions(columns[name])]
        decoder = replace(decoder, notation=Notation(detect_decimal(columns, [*numbers, *likely], delimiter)))
    for name in unknown:
        cells = columns[name]
        kinds[name] = kind_of(cells)
        if decoder.notation != Notation():
            kind = kind_of(decoder.notation.respell(cells).fill_null(""))
            if kind == Kind.INTEGER != kinds[name]:  # Only floats are read with their thousands apart.
                kind = Kind.NUMBER
            kinds[name] = kind if kind in _NUMBERS or kinds[name] not in _NUMBERS else kinds[name]
        if not (is_declared or may_be_ids or kinds[name] in _NUMBERS) and may_be_thousands(cells):
            what = "its commas may mark decimals or thousands"
            raise RecError(what, where=f"{table.source.file.uri}, column {name!r}", remedy=DECIMAL_REMEDY)
    return Survey(decoder, kinds, saw_every_row)


def _first_blocks(table: Table, size: int) -> tuple[list[Block], bool]:
    """About `size` bytes of rows, and whether they are all."""
    blocks = table.source.blocks(table.start, table.stop, size=size)
    sampled = [block] if (block := next(blocks, None)) else []
    # A last row with no line break comes as a block of its own.
    if (more := next(blocks, None)) and len(sampled[0].text) + len(more.text) < size:
        sampled.append(more)
        more = next(blocks, None)
    return sampled, more is None


def _plain_cells(text: bytes, table: Table) -> list[bytes] | None:
    """The cells, row after row, if every row is whole and no cell holds a comma, a quote or a line break."""
    dialect, mark = table.source.dialect, table.source.dialect.delimiter.encode()
    text = text.replace(b"\r\n", b"\n").removesuffix(b"\n")
    if not dialect.is_plain or table.width < 2 or b"\r" in text or (mark != b"," and b"," in text):
        return None
    if {row.count(mark) for row in text.split(b"\n")} != {table.width - 1}:
        return None
    text = text.replace(mark, b"\n")
    if dialect.quoting and b'"' in text:
        if not _WHOLLY_QUOTED.fullmatch(text + b"\n"):
            return None
        text = text.replace(b'"', b"")
    return text.split(b"\n")


def _cells(sampled: list[Block], decoder: Decoder, names: list[str]) -> dict[str, pa.Array]:
    """Read the rows as bytes, since a column that is not needed may hold anything."""
    schema = pa.schema((name, pa.binary()) for name in dict.fromkeys(names))
    batches = [decoder.decode(block, schema).rows for block in sampled]
    rows = pa.Table.from_batches(batches, schema)
    return {name: _text(rows[name].combine_chunks()) for name in schema.names}


def _text(cells: pa.Array) -> pa.Array:
    try:
        return cells.cast(pa.string())
    except pa.ArrowInvalid:
        return pa.array([cell.decode(errors="replace") for cell in cells.to_pylist()], pa.string())


def _has_comma(cells: pa.Array) -> bool:
    return b"," in (cells.buffers()[2] or pa.py_buffer(b"")).to_pybytes()

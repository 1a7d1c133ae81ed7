"""The table in one file: its columns, and where its rows lie."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from rec import DataFile, RecError
from rec_csv.blocks import TextFile
from rec_csv.config import CsvReaderConfig
from rec_csv.decoder import undecodable
from rec_csv.dialect import default_delimiter, detect_storage
from rec_csv.footer import TAIL_BYTES, footer_start, refuse_total
from rec_csv.header import holds_any, is_header, names_numbers, places_of
from rec_csv.layout import Layout, detect_layout


@dataclass(frozen=True)
class Table:
    source: TextFile
    width: int
    """Of a row. It is 0 where there is neither a row nor a name."""
    columns: list[tuple[str, int]]
    """The name and place of each."""
    has_header: bool
    start: int
    stop: int | None
    """Where the footer begins, if there is one."""
    detected: list[str]
    """How it differs from a plain file, where no option says so."""


def find_table(file: DataFile, config: CsvReaderConfig, names: Collection[str], *, by_name: bool) -> Table:
    """`names` are those that the job gives to columns. `by_name`, it will read no others."""
    storage = detect_storage(file, config.encoding)
    layout = detect_layout(file, storage, config, names)
    source, declared = (
        TextFile(file, storage, layout.dialect),
        [each.name for each in config.input_fields or ()],
    )
    if not layout.rows:
        if config.with_header is not False and (config.with_header or not declared):
            raise RecError("the file is empty", where=file.uri, remedy="Write it again, or leave it out.")
        return Table(source, len(declared), places_of(declared, names), False, 0, 0, [])
    first, has_header = layout.rows[0], config.with_header
    is_undecodable = bool(re.search("[\udc80-\udcff]", "".join(first.cells)))
    if is_undecodable and has_header is None and not (declared or by_name):
        raise undecodable(source, source.place(first.start))  # Such a row cannot be judged.
    if has_header is None:
        has_header = _has_header(layout, source, declared, names, by_name)
    if has_header:
        next(source.blocks(first.start, first.stop))  # This refuses a stray quote.
        header = first.cells
        if is_undecodable:
            raise undecodable(source, source.place(first.start))
    else:
        header = declared or [f"c{place}" for place in range(layout.width)]
    start = first.stop if has_header else first.start
    if config.footer_rows is None and storage.can_seek:
        with file.open() as stream:
            stream.seek(max(start, file.size - TAIL_BYTES))
            refuse_total(stream.read(TAIL_BYTES), file.uri)
    stop = footer_start(source, start, config.footer_rows) if config.footer_rows else None
    detected = _detected(source, config, layout.titles, has_header)
    return Table(source, len(header), places_of(header, names), has_header, start, stop, detected)


def _has_header(
    layout: Layout, source: TextFile, declared: list[str], names: Collection[str], by_name: bool
) -> bool:
    first, *body = layout.rows
    if layout.titles or holds_any(first, names):
        return True
    if len(declared) == layout.width:
        if not names_numbers(first, body):
            return False
        raise RecError(
            "the first row looks like a header, but holds none of the names in `input_fields`",
            where=source.place(first.start),
            remedy="Use its names. To replace them, set `with_header: false` and `skip_lines: 1`.",
        )
    if (found := is_header(first, body)) is not None:
        return found
    if by_name and not any(re.fullmatch(r"c\d+", name) for name in names):
        return True  # If it is not, the names that are asked for will be missed.
    raise RecError(
        f"the first row could be a header or data: {', '.join(first.cells)[:100]!r}",
        where=source.place(first.start),
        remedy="Say which: `{uri: ..., with_header: true}` or `with_header: false`.",
    )


def _detected(source: TextFile, config: CsvReaderConfig, titles: int, has_header: bool) -> list[str]:
    dialect = source.dialect
    usual = config.delimiter or default_delimiter(source.file.uri, config.type)
    differences = {
        f"delimiter {dialect.delimiter!r}": dialect.delimiter != usual,
        "spaces around cells": dialect.trim_spaces and config.trim_spaces is None,
        f"{titles} title row{'s' * (titles > 1)}": titles > 0,
        "no header": not has_header and config.with_header is None,
    }
    return [difference for difference, is_found in differences.items() if is_found]

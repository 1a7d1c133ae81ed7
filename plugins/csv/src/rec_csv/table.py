"""The table in one file: its columns, and where its rows start and its footer begins."""

import re
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass

from rec import DataFile, RecError
from rec_csv.blocks import TextFile
from rec_csv.config import CsvReaderConfig
from rec_csv.decoder import undecodable
from rec_csv.dialect import default_delimiter, detect_storage
from rec_csv.first_rows import holds_any, indices_of, is_header, names_numbers
from rec_csv.layout import Layout, detect_layout


@dataclass(frozen=True)
class Table:
    source: TextFile
    width: int
    """The number of cells in a row, or 0 if the file has neither a row nor a name."""
    columns: list[tuple[str, int]]
    """The name and index of each column."""
    has_header: bool
    start: int
    stop: int | None
    """Where the footer begins, if there is one."""
    detected: list[str]
    """How it differs from a plain file, where no option says so."""


def find_table(file: DataFile, config: CsvReaderConfig, names: Collection[str], *, by_name: bool) -> Table:
    """`names` are those that the job gives to columns. With `by_name`, it reads no others."""
    storage = detect_storage(file, config.encoding)
    layout = detect_layout(file, storage, config, names)
    source, declared = (
        TextFile(file, storage, layout.dialect),
        [each.name for each in config.input_fields or ()],
    )
    if not layout.rows:
        if config.with_header is not False and (config.with_header or not declared):
            raise RecError("the file is empty", where=file.uri, remedy="Write it again, or leave it out.")
        return Table(source, len(declared), indices_of(declared, names), False, 0, 0, [])
    first, has_header = layout.rows[0], config.with_header
    is_undecodable = bool(re.search("[\udc80-\udcff]", "".join(first.cells)))
    if is_undecodable and has_header is None and not (declared or by_name):
        raise undecodable(source, source.where(first.start))  # Such a row cannot be judged.
    if has_header is None:
        has_header = _has_header(layout, source, declared, names, by_name)
    if has_header:
        next(source.blocks(first.start, first.stop))  # This refuses a stray quote.
        header = first.cells
        if is_undecodable:
            raise undecodable(source, source.where(first.start))
    else:
        header = declared or [f"c{index}" for index in range(layout.width)]
    start = first.stop if has_header else first.start
    if config.footer_rows is None and storage.can_seek:
        with file.open() as stream:
            stream.seek(max(start, file.size - TAIL_BYTES))
            refuse_total(stream.read(TAIL_BYTES), file.uri)
    stop = footer_start(source, start, config.footer_rows) if config.footer_rows else None
    detected = _detected(source, config, layout.titles, has_header)
    return Table(source, len(header), indices_of(header, names), has_header, start, stop, detected)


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
            where=source.where(first.start),
            remedy="Use its names. To replace them, set `with_header: false` and `skip_lines: 1`.",
        )
    if (found := is_header(first, body)) is not None:
        return found
    if by_name and not any(re.fullmatch(r"c\d+", name) for name in names):
        return True  # If it is not, the names that are asked for will be missed.
    raise RecError(
        f"the first row could be a header or data: {', '.join(first.cells)[:100]!r}",
        where=source.where(first.start),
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


TAIL_BYTES = 1 << 16
_TOTAL = re.compile(
    r'[\s",;|]*((grand |sub)?totals?|totale|sum|summe|gesamt|合计|总计):?[ "]*([,;|\t]|::|$)', re.IGNORECASE
)


def footer_start(source: TextFile, start: int, count: int) -> int:
    """Where the last `count` rows that are not blank begin."""
    last: deque[int] = deque(maxlen=count)
    for block in source.blocks(start):
        last.extend(source.rows(block)[1][-count:].tolist())
    return last[0] if last else start


def refuse_total(tail: bytes, uri: str) -> None:
    """Refuse a last row that looks like sums. It cannot just be dropped, since `Total` may be a name."""
    *above, last = tail[-TAIL_BYTES:].rstrip(b"\r\n\t ,;|").decode(errors="replace").splitlines() or [""]
    if above and _TOTAL.match(last) and not any(map(_TOTAL.match, above)):
        raise RecError(
            f"the last row looks like a total: {last[:100]!r}",
            where=uri,
            remedy="Set `footer_rows: 1` to leave it out, or `footer_rows: 0` if it is data.",
        )

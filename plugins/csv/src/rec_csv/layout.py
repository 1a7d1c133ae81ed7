"""Where the table in a file starts, and what separates its cells, as judged by its first rows."""

import codecs
import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace
from itertools import islice, pairwise

from rec import DataFile, RecError
from rec_csv import blocks
from rec_csv.config import CsvReaderConfig
from rec_csv.dialect import HEAD_BYTES, LIKELY_DELIMITERS, Dialect, Storage, default_delimiter
from rec_csv.first_rows import Row, after_lines, cut_rows, holds_any, is_header, is_number, names_numbers

_SAMPLE_ROWS = 100
_PLAIN_ROWS = 5
_MOST_TITLE_ROWS = 30


@dataclass(frozen=True)
class Layout:
    dialect: Dialect
    rows: list[Row]
    """The first rows of the table, from its header if it has one."""
    titles: int
    """How many rows were found above it."""

    @property
    def width(self) -> int:
        return len(self.rows[0].spelt) if self.rows else 0

    @property
    def regularity(self) -> float:
        return sum(len(row.spelt) == self.width for row in self.rows) / len(self.rows)

    @property
    def share_of_numbers(self) -> float:
        cells = [cell for row in self.rows for cell in row.cells]
        return sum(map(is_number, cells)) / len(cells)


def detect_layout(
    file: DataFile, storage: Storage, config: CsvReaderConfig, names: Collection[str]
) -> Layout:
    """`names` are those that the job gives to columns."""
    head = _head(file, storage, config.skip_lines or 0)
    start = len(codecs.BOM_UTF8) if head.startswith(codecs.BOM_UTF8) else 0
    start = after_lines(head, start, config.skip_lines or 0)

    if plain := _plain_layout(head, start, config, names):
        return plain

    def cut_at(delimiter: str) -> Layout:
        dialect = Dialect(delimiter, config.quoting)
        rows = list(islice(cut_rows(head, dialect, start), _SAMPLE_ROWS))
        may_have_titles = rows and config.skip_lines is None and config.with_header is not False
        titles = _count_titles(rows, names) if may_have_titles else 0
        return Layout(dialect, rows[titles:], titles)

    if config.delimiter:
        layout = cut_at(config.delimiter)
    else:
        tried = [cut_at(each) for each in LIKELY_DELIMITERS if each.encode() in head]
        layout = _likeliest([each for each in tried if each.width > 1], file, config) or cut_at(
            default_delimiter(file.uri, config.type)
        )
        if layout.width == 1 and not holds_any(layout.rows[0], names):
            layout = _of_spaces(cut_at(" "), file) or _one_column(layout, tried, file)
    trim_spaces = _is_padded(layout) if config.trim_spaces is None else config.trim_spaces
    return replace(layout, dialect=replace(layout.dialect, trim_spaces=trim_spaces))


def _plain_layout(head: bytes, start: int, config: CsvReaderConfig, names: Collection[str]) -> Layout | None:
    """The usual file needs no judging: its first row holds all of `names`, and no cell is padded."""
    first_line = head[start : after_lines(head, start, 1)]
    found = [each for each in LIKELY_DELIMITERS if each.encode() in first_line]
    delimiters = [config.delimiter] if config.delimiter else found
    if len(delimiters) != 1 or not names or config.with_header is False or config.trim_spaces:
        return None
    dialect, mark = Dialect(delimiters[0], config.quoting), delimiters[0].encode()
    if b" " + mark in head or mark + b" " in head:
        return None
    rows = list(islice(cut_rows(head, dialect, start), _PLAIN_ROWS))
    is_plain = len({len(row.spelt) for row in rows}) == 1 and set(rows[0].cells).issuperset(names)
    return Layout(dialect, rows, 0) if is_plain and rows[0].filled > 1 else None


def _head(file: DataFile, storage: Storage, skipped: int) -> bytes:
    """Whole lines, and several of them even if they are long."""
    head = b""
    with storage.open(file) as stream:
        while more := stream.read(wanted := max(HEAD_BYTES, len(head))):
            head += more
            has_enough = max(head.count(b"\n"), head.count(b"\r")) > skipped + 4
            if len(more) == wanted and (has_enough or len(head) > blocks.MAX_ROW_BYTES):
                return head[: max(head.rfind(b"\n"), head.rfind(b"\r")) + 1] or head
    return head


def _count_titles(rows: list[Row], names: Collection[str]) -> int:
    """Rows are titles only if a header follows, so that no row of data is taken for one."""
    width = Counter(len(row.spelt) for row in reversed(rows)).most_common(1)[0][0]
    if holds_any(rows[0], names) and (rows[0].filled > 1 or len(rows[0].spelt) == 1):
        return 0
    is_first_full = True
    for index, row in enumerate(rows[:_MOST_TITLE_ROWS]):
        if len(row.spelt) != width or row.filled <= max(width // 2, 1):
            continue
        body, follows_gap = rows[index + 1 :], index > 0 and rows[index - 1].stop < row.start
        if is_first_full or follows_gap:
            if holds_any(row, names) or names_numbers(row, body):
                return index
            if body and all(title.filled == 1 for title in rows[:index]) and is_header(row, body):
                return index
        is_first_full = False
    return 0


def _likeliest(layouts: list[Layout], file: DataFile, config: CsvReaderConfig) -> Layout | None:
    if not layouts:
        return None
    best = max(layout.regularity for layout in layouts)
    tied = [layout for layout in layouts if layout.regularity == best]
    tied = [layout for layout in tied if layout.titles] or tied
    tied = [layout for layout in tied if layout.width == len(config.input_fields or ())] or tied
    # Cells often hold commas, semicolons and pipes, and seldom the others.
    if len(tied) == 1 or tied[0].dialect.delimiter not in ",;|":
        return tied[0]
    first, second, *_ = sorted(tied, key=lambda layout: -layout.share_of_numbers)
    if first.share_of_numbers > second.share_of_numbers and first.width != second.width:
        return first
    raise RecError(
        f"both {first.dialect.delimiter!r} and {second.dialect.delimiter!r} could separate the columns",
        where=file.uri,
        remedy=f'Say which: `{{uri: ..., delimiter: "{first.dialect.delimiter}"}}`.',
    )


def _of_spaces(layout: Layout, file: DataFile) -> Layout | None:
    """Spaces separate columns of numbers in many `.txt` files, but in a `.csv` file they are text."""
    if layout.width < 2 or layout.regularity < 1 or re.search(r"\.[ct]sv(\.\w+)?$", file.uri.lower()):
        return None
    return layout if layout.share_of_numbers >= 0.25 else None


def _one_column(layout: Layout, tried: list[Layout], file: DataFile) -> Layout:
    for other in tried:
        widths = {len(row.spelt) for row in other.rows[1:]}
        if " " in layout.rows[0].cells[0] and len(widths) == 1 and widths != {1}:
            raise RecError(
                f"every row but the first holds {other.dialect.delimiter!r}",
                where=file.uri,
                remedy="If the first is a title, set `skip_lines`. If there is one column, set `delimiter`.",
            )
    return layout


def _is_padded(layout: Layout) -> bool:
    """Whether nearly every delimiter between values has a space beside it."""
    pairs = [
        before.endswith(" ") or after.startswith(" ")
        for row in layout.rows[1:] or layout.rows
        for before, after in pairwise(row.spelt)
        if after
    ]
    return bool(pairs) and sum(pairs) >= 0.9 * len(pairs)

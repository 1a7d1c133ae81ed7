"""A few rows cut into cells by Python, to judge a file's form by and to quote in errors."""

import re
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from rec_csv.dialect import Dialect

_LINE = re.compile(rb"([^\r\n]*)(?:\r\n?|\n|\Z)")


class Row(NamedTuple):
    start: int
    stop: int
    spelt: list[str]
    """The cells with their quotes and padding."""
    quoting: bool

    @property
    def cells(self) -> list[str]:
        return [self._unquoted(cell.strip(" ")) for cell in self.spelt]

    @property
    def filled(self) -> int:
        return sum(1 for cell in self.spelt if cell.strip(' \t"'))

    def _unquoted(self, cell: str) -> str:
        is_quoted = self.quoting and len(cell) > 1 and cell[0] == cell[-1] == '"'
        return cell[1:-1].replace('""', '"') if is_quoted else cell


def cut_rows(text: bytes, dialect: Dialect, start: int = 0) -> Iterator[Row]:
    """The rows that are not blank. Nothing is refused: a quote that goes wrong is plain text."""
    delimiter = dialect.delimiter.encode()
    while start < len(text) and (line := _LINE.match(text, start)):
        if dialect.quoting and b'"' in line[1]:
            cells, stop = _quoted_row(text, start, delimiter)
        else:
            cells, stop = line[1].split(delimiter), line.end()
        if any(cell.strip(b" \t") for cell in cells):
            yield Row(start, stop, [cell.decode(errors="surrogateescape") for cell in cells], dialect.quoting)
        start = stop


def after_lines(text: bytes, start: int, count: int) -> int:
    for _, line in zip(range(count), _LINE.finditer(text, start), strict=False):
        start = line.end()
    return start


def _quoted_row(text: bytes, start: int, delimiter: bytes) -> tuple[list[bytes], int]:
    cells = []
    for cell in _cell_pattern(delimiter).finditer(text, start):
        cells.append(cell[1])
        if cell[2] != delimiter:
            return cells, cell.end()
    return cells, len(text)


@cache
def _cell_pattern(delimiter: bytes) -> re.Pattern[bytes]:
    return re.compile(rb'( *"(?:[^"]++|"")*+" *?|[^\r\n]*?)(%b|\r\n?|\n|\Z)' % re.escape(delimiter))

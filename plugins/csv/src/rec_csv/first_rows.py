"""A file's first rows, cut into cells by Python, and whether the first of them is a header."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import NamedTuple

from rec_csv.blocks import scanned
from rec_csv.cells import FALSE, NULLS, TRUE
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
    delimiter, first, scan = dialect.delimiter.encode(), start, None
    if dialect.quoting and b'"' in text:
        # Whether cells are padded is not known yet, so spaces may stand around quotes.
        padded = replace(dialect, trim_spaces=not dialect.delimiter.startswith(" "))
        scan = scanned(text[first:], padded, lenient=True)
    while start < len(text) and (line := _LINE.match(text, start)):
        if scan and b'"' in line[1]:
            cells, end = scan.row_at(start - first, delimiter)
            stop = after_lines(text, first + end, 1)
        else:
            cells, stop = line[1].split(delimiter), line.end()
        if any(cell.strip(b" \t") for cell in cells):
            yield Row(start, stop, [cell.decode(errors="surrogateescape") for cell in cells], dialect.quoting)
        start = stop


def after_lines(text: bytes, start: int, count: int) -> int:
    for _, line in zip(range(count), _LINE.finditer(text, start), strict=False):
        start = line.end()
    return start


_NUMBER = re.compile(r"[-+]?(\d[\d.,]*|\.\d+)(e[-+]?\d+)?|nan|-?inf", re.IGNORECASE)
_YEAR = re.compile(r"(19|20)\d\d")
_USUAL_NAME = re.compile(r"(\w+[_ ])?(id|name|title|text|user|item|label|type|tags|category|date)")


def loose(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


def holds_any(row: Row, names: Iterable[str]) -> bool:
    return not set(map(loose, row.cells)).isdisjoint(map(loose, names))


def indices_of(header: Sequence[str], wanted: Collection[str]) -> list[tuple[str, int]]:
    """Each column's name and index. A column takes the `wanted` names that match it, if any do."""
    exact, alike = defaultdict(list), defaultdict(list)
    for index, name in enumerate(header):
        exact[name].append(index)
        alike[loose(name)].append(index)
    taken = defaultdict(list)
    for name in sorted(wanted):
        near = alike[loose(name)]
        for index in exact[name] or (near if len(near) == 1 else ()):
            taken[index].append(name)
    return [
        (name, index)
        for index, own in enumerate(header)
        for name in taken[index] or [own.strip() or f"c{index}"]
    ]


def names_numbers(first: Row, body: Sequence[Row]) -> bool:
    """Whether words stand above numbers, and numbers nowhere do: the surest sign of a header."""
    tops = _tops_of_numbers(_columns(first, body))
    return any(map(_is_word, tops)) and not any(map(is_number, tops))


def is_header(first: Row, body: Sequence[Row]) -> bool | None:
    """Whether `first` names the columns, or None if that cannot be told."""
    if not body:
        return not any(map(is_number, first.cells))
    columns = _columns(first, body)
    tops = _tops_of_numbers(columns)
    words, numbers = any(map(_is_word, tops)), list(filter(is_number, tops))
    if numbers:
        return None if words or _may_be_names(first, numbers, columns) else False
    if words:
        return True
    if any(top in below for top, below in columns):
        return False
    return any(_stands_out(top, below) for top, below in columns) or None


def _columns(first: Row, body: Sequence[Row]) -> list[tuple[str, list[str]]]:
    """Each cell of the first row that has a value, with the values below it."""
    tops, nulls = first.cells, {None, *NULLS}
    columns = zip_longest(tops, *(cells for row in body if (cells := row.cells) != tops))
    return [
        (top, [cell for cell in below if cell not in nulls]) for top, *below in columns if top not in nulls
    ]


def _tops_of_numbers(columns: list[tuple[str, list[str]]]) -> list[str]:
    return [top for top, below in columns if below and sum(map(is_number, below)) >= 0.9 * len(below)]


def _is_word(cell: str) -> bool:
    return not is_number(cell) and any(map(str.isalpha, cell))


def _may_be_names(first: Row, numbers: list[str], columns: list[tuple[str, list[str]]]) -> bool:
    """Columns may be numbered, or named for years."""
    if len(first.spelt) > 2 and first.cells == list(map(str, range(len(first.spelt)))):
        return True
    return all(map(_YEAR.fullmatch, numbers)) and not any(
        _YEAR.fullmatch(cell) for top, below in columns if top in numbers for cell in below
    )


def _stands_out(top: str, below: list[str]) -> bool:
    """Whether a word is unlike the words below it."""
    if _USUAL_NAME.fullmatch(loose(top)):
        return True
    if not below:
        return False
    if set(below) <= {*TRUE, *FALSE}:
        return top not in {*TRUE, *FALSE}
    if all(re.search(r"\d", cell) for cell in below):
        return not re.search(r"\d", top)
    return len(below) >= 20 and min(map(below.count, set(below))) > 1

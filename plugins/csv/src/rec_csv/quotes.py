"""The rules for quotes. Cutting a file, judging its first rows and respelling it all rely on this one pass.

Importing this module loads numba, so only text with quotes, padding or a long delimiter does that.
"""

from typing import NamedTuple

import numba
import numpy as np
from numpy import uint64
from numpy.typing import NDArray

from rec_csv.dialect import STAND_IN, Dialect

Bytes = NDArray[np.uint8]

_QUOTE, _LF, _CR, _SPACE = b'"\n\r '
_CONTENT, _ROW_END, _DELIMITER, _DROPPED = range(4)


class Scan(NamedTuple):
    """What each byte of a text is. The text must begin where a row does."""

    text: bytes
    marks: bytearray
    """For each byte: content, a line break outside quotes, the start of a delimiter, or a byte to drop."""
    stray: int | None
    """The offset at which a quoted cell goes on after its closing quote. Nothing after it is marked."""

    def row_ends(self) -> NDArray[np.intp]:
        """The offset after each line break that is outside quotes."""
        return np.flatnonzero(_array(self.marks) == _ROW_END) + 1

    def last_row_end(self) -> int:
        return self.marks.rfind(_ROW_END) + 1

    def row_at(self, start: int, delimiter: bytes) -> tuple[list[bytes], int]:
        """The cells of one row, with their quotes and padding, and the offset of its line break."""
        end = found if (found := self.marks.find(_ROW_END, start)) >= 0 else len(self.text)
        cells = []
        while (cut := self.marks.find(_DELIMITER, start, end)) >= 0:
            cells.append(self.text[start:cut])
            start = cut + len(delimiter)
        return [*cells, self.text[start:end]], end

    def respelt(self) -> bytes:
        """The same rows without their padding, and with `STAND_IN` for each delimiter."""
        plain = np.empty(len(self.text), np.uint8)
        return plain[: _respell(_array(self.text), _array(self.marks), plain)].tobytes()


def scan(text: bytes, dialect: Dialect, *, lenient: bool = False) -> Scan:
    """With `lenient`, a quote that does not wrap a whole cell is plain text."""
    marks, delimiter = bytearray(len(text)), _array(dialect.delimiter.encode())
    stray = _mark(_array(text), delimiter, dialect.quoting, dialect.trim_spaces, lenient, _array(marks))
    return Scan(text, marks, None if stray < 0 else stray)


def _array(content: bytes | bytearray) -> Bytes:
    return np.frombuffer(content, np.uint8)


@numba.njit(nogil=True, cache=True)
def _mark(text: Bytes, delimiter: Bytes, quoting: bool, trim: bool, lenient: bool, marks: Bytes) -> int:
    """Fill `marks`, a cell at a time. Return the offset of a stray quote's next byte, or -1.

    As in Arrow's parser, a quote opens only at the start of a cell, so `5" disk` is plain text.
    Offsets are cast to unsigned where they index, which spares numba a test for negative ones.
    """
    size, width, first = len(text), len(delimiter), delimiter[0]
    at, may_open = 0, quoting
    while at < size:
        while trim and at < size and text[uint64(at)] == _SPACE:
            marks[uint64(at)] = _DROPPED
            at += 1
        start, is_open = at, False
        if may_open and at < size and text[uint64(at)] == _QUOTE:
            while at < size and text[uint64(at)] == _QUOTE:  # A doubled quote closes and opens again.
                at += 1
                while at < size and text[uint64(at)] != _QUOTE:
                    at += 1
                is_open = at == size
                at = min(at + 1, size)
        closed = at

        mark = _CONTENT
        while at < size:
            byte = text[uint64(at)]
            if byte == first:
                matched = 1
                while matched < min(width, size - at) and text[uint64(at + matched)] == delimiter[matched]:
                    matched += 1
                if matched == width:
                    mark = _DELIMITER
                    break
            elif byte == _LF or byte == _CR:  # noqa: SIM109
                mark = _ROW_END
                break
            at += 1
        end = at
        while trim and end > closed and text[uint64(end - 1)] == _SPACE:
            end -= 1
            marks[uint64(end)] = _DROPPED

        if closed > start and (end > closed or (is_open and lenient)):
            if lenient:
                at, may_open = start, False
                continue
            while trim and text[uint64(closed)] == _SPACE:
                closed += 1
            return closed
        if at < size:
            marks[uint64(at)] = mark
        for _ in range(width - 1 if mark == _DELIMITER else 0):
            at += 1
            marks[uint64(at)] = _DROPPED
        at, may_open = at + 1, quoting
    return -1


@numba.njit(nogil=True, cache=True)
def _respell(text: Bytes, marks: Bytes, plain: Bytes) -> int:
    size = 0
    for at in range(len(text)):
        plain[uint64(size)] = STAND_IN if marks[at] == _DELIMITER else text[at]
        size += marks[at] != _DROPPED
    return size

"""A file's bytes in blocks of whole rows. Offsets count bytes of its text: decompressed, and in UTF-8."""

from bisect import bisect_left
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from rec import DataFile, RecError
from rec_csv.dialect import STAND_IN, Dialect, Storage, delimiter_remedy

if TYPE_CHECKING:
    from rec_csv.quotes import Scan

BLOCK_BYTES = 1 << 21
MAX_ROW_BYTES = 1 << 24
_LOOK_AHEAD_BYTES = 1 << 16
_PAGE_BYTES = 1 << 20
QUOTE_REMEDY = (
    'Quote the whole cell and double the quotes within it, or set `quoting: false` if " is plain text.'
)


class Block(NamedTuple):
    start: int
    text: bytes

    @property
    def stop(self) -> int:
        return self.start + len(self.text)


@dataclass
class _Landmarks:
    """What cutting a file has found in it, so that no other cut or plan fetches the same bytes again."""

    pages: dict[int, tuple[int, int] | None] = field(default_factory=dict)
    """For the start of each page that was searched, its first and last quote."""
    row_starts: list[int] = field(default_factory=list)
    quotes: list[int] = field(default_factory=list)
    """Like `row_starts`, an ascending sample from the text that was walked through."""


_remote_landmarks: dict[Hashable, _Landmarks] = {}


@dataclass(frozen=True)
class TextFile:
    file: DataFile
    storage: Storage
    dialect: Dialect

    def blocks(self, start: int, stop: int | None = None, size: int = BLOCK_BYTES) -> Iterator[Block]:
        """The rows from `start`, where one begins, to `stop`, where one ends."""
        with self.storage.open(self.file) as stream:
            self._skip(stream, start)
            text = b""
            while True:
                wanted = size - len(text) if len(text) < size else len(text)
                more = stream.read(wanted if stop is None else min(wanted, stop - start - len(text)))
                if not more:
                    break
                text += more
                if end := self._last_row_end(Block(start, text)):
                    yield Block(start, text[:end])
                    start, text = start + end, text[end:]
                elif len(text) >= MAX_ROW_BYTES:
                    what = f"the row is longer than {MAX_ROW_BYTES >> 20} MiB, or a quote is never closed"
                    raise RecError(what, where=self.where(start), remedy=QUOTE_REMEDY)
        if text:
            if not self._last_row_end(Block(start, text + b"\n")):
                raise RecError("a quote is never closed", where=self.where(start), remedy=QUOTE_REMEDY)
            yield Block(start, text)

    def rows(self, block: Block) -> tuple[pa.Array, NDArray[np.intp]]:
        """Each row that holds more than delimiters and spaces, with its line break, and where each starts."""
        edges = np.concatenate([[0], self._row_ends(block), [len(block.text)]]).astype(np.int64)
        buffers = [None, pa.py_buffer(edges), pa.py_buffer(block.text)]
        rows = pa.Array.from_buffers(pa.large_string(), len(edges) - 1, buffers)
        is_filled = pc.binary_length(pc.ascii_trim(rows, f"{self.dialect.delimiter} \t\r\n")).to_numpy() > 0
        return rows.filter(is_filled), block.start + edges[:-1][is_filled]

    def plain(self, text: bytes) -> tuple[bytes, str]:
        """Whole rows as Arrow can parse them, and their delimiter."""
        dialect = self.dialect
        if dialect.is_plain:
            return text, dialect.delimiter
        if STAND_IN in text:
            raise pa.ArrowInvalid("a cell holds the stand-in for delimiters")
        if not dialect.trim_spaces and not self._has_quotes(text):
            return text.replace(dialect.delimiter.encode(), bytes([STAND_IN])), chr(STAND_IN)
        return scanned(text, dialect).respelt(), chr(STAND_IN)

    def row_starts_near(self, start: int, marks: Sequence[int]) -> list[int]:
        """The start of a row at or soon after each of the ascending `marks`, given one at `start`."""
        found: list[int] = []
        if self.storage.can_seek:
            for mark in marks:
                start = self._unquoted_row_start(start, mark) or self._walk(start, [mark])[0]
                found.append(start)
            return found
        return self._walk(start, marks) if marks else []

    def cheap_row_starts(self, start: int, stop: int, step: int) -> Iterator[int]:
        """Find row starts about `step` apart between two known ones, until one would need a full scan."""
        count = round((stop - start) / step) if self.storage.can_seek else 0
        for mark in [start + (stop - start) * part // count for part in range(1, count)]:
            found = self._unquoted_row_start(start, mark)
            if found is None or found >= stop:
                return
            yield (start := found)

    def lines_per_stored_byte(self) -> float:
        """Estimate it from the start of the file."""
        with self.file.open() as stored, self.storage.text_of(stored) as stream:
            text = stream.read(2 * BLOCK_BYTES)
            return (text.count(b"\n") or text.count(b"\r")) / max(stored.tell(), 1)

    def length(self) -> int:
        if self.storage.can_seek:
            return self.file.size
        with self.storage.open(self.file) as stream:
            return sum(map(len, iter(lambda: stream.read(BLOCK_BYTES), b"")))

    def where(self, offset: int) -> str:
        """The file and line of an offset. Lines are counted only now, so that reading need not."""
        feeds = returns = 0
        with self.storage.open(self.file) as stream:
            while offset and (text := stream.read(min(offset, BLOCK_BYTES))):
                feeds, returns = feeds + text.count(b"\n"), returns + text.count(b"\r")
                offset -= len(text)
        return f"{self.file.uri}, line {(feeds or returns) + 1}"

    def _walk(self, start: int, marks: Sequence[int]) -> list[int]:
        found: list[int] = []
        known, size = self._landmarks.row_starts, BLOCK_BYTES
        if (after := bisect_left(known, marks[0])) and known[after - 1] > start:
            start = known[after - 1]
        if after < len(known):
            size = 2 * _LOOK_AHEAD_BYTES if known[after] - start < BLOCK_BYTES else size
        for block in self.blocks(start, size=size):
            start = block.stop
            self._note_landmarks(block)
            while block.stop >= marks[len(found)]:
                ends = np.append(self._row_ends(block), len(block.text))
                found.append(block.start + int(ends[np.searchsorted(ends, marks[len(found)] - block.start)]))
                if len(found) == len(marks):
                    return found
        return found + [start] * (len(marks) - len(found))

    def _unquoted_row_start(self, start: int, mark: int) -> int | None:
        """Find a row start without a scan, if no quote is near. No row is long enough to open earlier."""
        mark = max(mark, start)
        since = max(start, mark - MAX_ROW_BYTES - BLOCK_BYTES) if self.dialect.quoting else mark
        if self.dialect.quoting and self._holds_quote(since, min(mark + _LOOK_AHEAD_BYTES, self.file.size)):
            return None
        end = self._stored(mark, _LOOK_AHEAD_BYTES).find(b"\n")
        return None if end < 0 else mark + end + 1

    def _holds_quote(self, start: int, stop: int) -> bool:
        known = self._landmarks
        if bisect_left(known.quotes, start) < bisect_left(known.quotes, stop):
            return True
        for page in range(start - start % _PAGE_BYTES, stop, _PAGE_BYTES):
            if page not in known.pages:
                text = self._stored(page, _PAGE_BYTES)
                known.pages[page] = (
                    (page + text.find(b'"'), page + text.rfind(b'"')) if b'"' in text else None
                )
            ends = known.pages[page]
            if not ends or ends[0] >= stop or ends[1] < start:
                continue
            if start <= ends[0] or ends[1] < stop or b'"' in self._stored(start, stop - start):
                return True
        return False

    def _stored(self, start: int, size: int) -> bytes:
        with self.file.open() as stream:
            stream.seek(start)
            return stream.read(size)

    @cached_property
    def _landmarks(self) -> _Landmarks:
        if (revision := self.file.revision) is None:
            return _Landmarks()
        return _remote_landmarks.setdefault((revision, self.storage, self.dialect), _Landmarks())

    def _note_landmarks(self, block: Block) -> None:
        known = self._landmarks
        if self.file.revision is None or not self.storage.can_seek:
            return
        ends = np.append(self._row_ends(block), len(block.text))
        for end in ends[np.searchsorted(ends, range(0, len(block.text), _LOOK_AHEAD_BYTES))].tolist():
            _add(known.row_starts, block.start + end)
            if (quote := block.text.find(b'"', end, end + _LOOK_AHEAD_BYTES)) >= 0:
                _add(known.quotes, block.start + quote)

    def _skip(self, stream: BinaryIO, count: int) -> None:
        if self.storage.can_seek:
            stream.seek(count)
            return
        while count and (text := stream.read(min(count, BLOCK_BYTES))):
            count -= len(text)

    def _has_quotes(self, text: bytes) -> bool:
        return self.dialect.quoting and b'"' in text

    def _last_row_end(self, block: Block) -> int:
        if self._has_quotes(block.text):
            return self._scan(block).last_row_end()
        return (block.text.rfind(b"\n") + 1) or (block.text.rfind(b"\r") + 1)

    def _row_ends(self, block: Block) -> NDArray[np.intp]:
        if self._has_quotes(block.text):
            return self._scan(block).row_ends()
        text = np.frombuffer(block.text, np.uint8)
        return np.flatnonzero((text == ord("\n")) | (text == ord("\r"))) + 1

    def _scan(self, block: Block) -> "Scan":
        """Refuse a stray quote. Arrow would read on, and so swallow the rows up to the next quote."""
        found = scanned(block.text, self.dialect)
        # The rest of a long delimiter may lie beyond this text.
        if found.stray is None or self.dialect.delimiter.encode().startswith(block.text[found.stray :]):
            return found
        following = chr(block.text[found.stray])
        raise RecError(
            f"a quoted cell is followed by {following!r}, not by the delimiter",
            where=self.where(block.start + found.last_row_end()),
            remedy=delimiter_remedy([following], self.dialect.delimiter) or QUOTE_REMEDY,
        )


def _add(ascending: list[int], offset: int) -> None:
    if offset not in ascending[(at := bisect_left(ascending, offset)) : at + 1]:
        ascending.insert(at, offset)


def scanned(text: bytes, dialect: Dialect, *, lenient: bool = False) -> "Scan":
    """Call `quotes.scan`, which is imported only now, so that plain files do not wait for numba to load."""
    from rec_csv.quotes import scan

    return scan(text, dialect, lenient=lenient)

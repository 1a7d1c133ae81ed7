"""A file's bytes in blocks of whole rows. Offsets count bytes of its text: decompressed, and in UTF-8."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from rec import DataFile, RecError
from rec_csv.dialect import STAND_IN, Dialect, Storage, delimiter_remedy
from rec_csv.quote_pairs import paired_row_ends

BLOCK_BYTES = 1 << 21
MAX_ROW_BYTES = 1 << 24
_LOOK_AHEAD_BYTES = 1 << 16
QUOTE_REMEDY = (
    'Quote the whole cell and double the quotes within it, or set `quoting: false` if " is plain text.'
)


class Block(NamedTuple):
    start: int
    text: bytes

    @property
    def stop(self) -> int:
        return self.start + len(self.text)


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
                    raise RecError(what, where=self.place(start), remedy=QUOTE_REMEDY)
        if text:
            if not self._last_row_end(Block(start, text + b"\n")):
                raise RecError("a quote is never closed", where=self.place(start), remedy=QUOTE_REMEDY)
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
        return self._respelt(text, np.zeros(len(text), np.bool_))[1], chr(STAND_IN)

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
        """Row starts about `step` apart between two known ones, for as long as none takes a walk."""
        count = round((stop - start) / step) if self.storage.can_seek else 0
        for mark in [start + (stop - start) * part // count for part in range(1, count)]:
            found = self._unquoted_row_start(start, mark)
            if found is None or found >= stop:
                return
            yield (start := found)

    def lines_per_stored_byte(self) -> float:
        """An estimate, from the start of the file."""
        with self.file.open() as stored, self.storage.text_of(stored) as stream:
            text = stream.read(2 * BLOCK_BYTES)
            return (text.count(b"\n") or text.count(b"\r")) / max(stored.tell(), 1)

    def length(self) -> int:
        if self.storage.can_seek:
            return self.file.size
        with self.storage.open(self.file) as stream:
            return sum(map(len, iter(lambda: stream.read(BLOCK_BYTES), b"")))

    def place(self, offset: int) -> str:
        """The file and line of an offset. Lines are counted only now, so that reading need not."""
        feeds = returns = 0
        with self.storage.open(self.file) as stream:
            while offset and (text := stream.read(min(offset, BLOCK_BYTES))):
                feeds, returns = feeds + text.count(b"\n"), returns + text.count(b"\r")
                offset -= len(text)
        return f"{self.file.uri}, line {(feeds or returns) + 1}"

    def _walk(self, start: int, marks: Sequence[int]) -> list[int]:
        found: list[int] = []
        for block in self.blocks(start):
            start = block.stop
            while block.stop >= marks[len(found)]:
                ends = np.append(self._row_ends(block), len(block.text))
                found.append(block.start + int(ends[np.searchsorted(ends, marks[len(found)] - block.start)]))
                if len(found) == len(marks):
                    return found
        return found + [start] * (len(marks) - len(found))

    def _unquoted_row_start(self, start: int, mark: int) -> int | None:
        """Spares a walk from `start`: no row is long enough for a quote further back to be still open."""
        mark = max(mark, start)
        since = max(start, mark - MAX_ROW_BYTES - BLOCK_BYTES) if self.dialect.quoting else mark
        with self.file.open() as stream:
            stream.seek(since)
            text = stream.read(mark - since + _LOOK_AHEAD_BYTES)
        end = text.find(b"\n", mark - since)
        return None if end < 0 or self._has_quotes(text) else since + end + 1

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
            return int(self._row_ends(block).max(initial=0))
        return (block.text.rfind(b"\n") + 1) or (block.text.rfind(b"\r") + 1)

    def _row_ends(self, block: Block) -> NDArray[np.intp]:
        text = np.frombuffer(block.text, np.uint8)
        if not self._has_quotes(block.text):
            return np.flatnonzero((text == ord("\n")) | (text == ord("\r"))) + 1
        if self.dialect.is_plain and (ends := paired_row_ends(text, ord(self.dialect.delimiter))) is not None:
            return ends

        from rec_csv.quotes import quoted_row_ends  # Only files with odd quotes wait for numba to load.

        is_end = np.zeros(len(text), np.bool_)
        if self.dialect.is_plain:
            stray = quoted_row_ends(text, ord(self.dialect.delimiter), is_end)
        else:
            stray, _ = self._respelt(block.text, is_end)
        # The rest of a long delimiter may lie beyond this text.
        if stray >= 0 and self.dialect.delimiter.encode().startswith(block.text[stray:]):
            stray = -1
        ends = np.flatnonzero(is_end) + 1
        if stray >= 0:
            # Arrow would read on, and a quote opened by mistake would swallow the rows up to the next.
            row = int(ends.max(initial=0))
            following = block.text[stray : stray + 1].decode("latin-1")
            raise RecError(
                f"a quoted cell is followed by {following!r}, not by the delimiter",
                where=self.place(block.start + row),
                remedy=delimiter_remedy([following], self.dialect.delimiter) or QUOTE_REMEDY,
            )
        return ends

    def _respelt(self, text: bytes, is_end: NDArray[np.bool_]) -> tuple[int, bytes]:
        from rec_csv.quotes import respell

        dialect, plain = self.dialect, np.empty(len(text), np.uint8)
        delimiter = np.frombuffer(dialect.delimiter.encode(), np.uint8)
        stray, size = respell(
            np.frombuffer(text, np.uint8), delimiter, dialect.quoting, dialect.trim_spaces, is_end, plain
        )
        return stray, plain[:size].tobytes()

"""Fetching the bytes of remote data files once, in few requests."""

import os
import threading
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from rec.runtime.stores.store import Download

Fetch = Callable[[int, int], bytes]

CACHE_BYTES = 96 << 20
_WHOLE_FILE_BYTES = 1 << 17
"""A fingerprint reads all of a file up to this size, so one request may as well."""
_PIECE_BYTES = 8 << 20
_LEAST_PIECE_BYTES = 1 << 18
_OPEN_BYTES = 64 << 20
"""The most that an open file holds, unless it is read at very many offsets side by side."""
_GAP_SHARE = 0.1
"""Two ranges are fetched together if the gap between them is at most this share of the second."""


class _Cache:
    """The latest ranges that this process has fetched. Planning reads a file's ends many times."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._ranges: OrderedDict[tuple[Hashable, int], bytes] = OrderedDict()
        self._starts: dict[Hashable, set[int]] = {}
        self._size = 0
        self.unlock()

    def unlock(self) -> None:
        self._lock = threading.Lock()

    def read(self, file: Hashable, fetch: Fetch, start: int, stop: int) -> bytes:
        parts = []
        while start < stop:
            offset, content, gap_stop = self._find(file, start, stop)
            if not content and (content := fetch(start, gap_stop)):
                self._add(file, start, content)
            if not content:
                break
            parts.append(content[start - offset : stop - offset])
            start += len(parts[-1])
        return b"".join(parts)

    def _find(self, file: Hashable, start: int, stop: int) -> tuple[int, bytes, int]:
        """The range that holds `start` and its offset, or else no bytes and the end of the gap."""
        with self._lock:
            for offset in self._starts.get(file, ()):
                if 0 <= start - offset < len(self._ranges[file, offset]):
                    self._ranges.move_to_end((file, offset))
                    return offset, self._ranges[file, offset], stop
                if start < offset < stop:
                    stop = offset
        return start, b"", stop

    def _add(self, file: Hashable, start: int, content: bytes) -> None:
        with self._lock:
            self._size += len(content) - len(self._ranges.get((file, start), b""))
            self._ranges[file, start] = content
            self._starts.setdefault(file, set()).add(start)
            while self._size > CACHE_BYTES:
                (oldest, offset), dropped = self._ranges.popitem(last=False)
                self._size -= len(dropped)
                self._starts[oldest].remove(offset)
                if not self._starts[oldest]:
                    del self._starts[oldest]


cache = _Cache()
# A fork in the middle of another thread's change would leave the child a cache that is locked or broken.
os.register_at_fork(
    before=lambda: cache._lock.acquire(),
    after_in_parent=lambda: cache._lock.release(),
    after_in_child=cache.unlock,
)


def cached(fetch: Fetch, version: Hashable, size: int) -> Fetch:
    """Fetch through the cache. `version` names one content of one file."""
    if size <= _WHOLE_FILE_BYTES:
        return lambda start, stop: cache.read(version, fetch, 0, size)[start:stop]
    return lambda start, stop: cache.read(version, fetch, start, stop)


@dataclass
class _Piece:
    """What one request fetches."""

    start: int
    stop: int
    unread: set[int]
    """The ends of its ranges that no read has reached yet. Its content is held until there are none."""
    content: bytes = b""


class PlannedDownload(Download):
    """A remote file of which the ranges that will be read are known, as those of Parquet's columns are."""

    def __init__(self, fetch: Fetch, size: int, ranges: Sequence[Sequence[range]]) -> None:
        super().__init__(fetch, size)
        side_by_side = max(map(len, ranges), default=0) or 1
        most = max(_LEAST_PIECE_BYTES, min(_OPEN_BYTES // side_by_side, _PIECE_BYTES))
        self._pieces: list[_Piece] = []
        for span in sorted((span for group in ranges for span in group), key=lambda span: span.start):
            for start in range(span.start, min(span.stop, size), most):
                self._expect(start, min(start + most, span.stop, size), most)
        self._starts = [piece.start for piece in self._pieces]

    def _expect(self, start: int, stop: int, most: int) -> None:
        last = self._pieces[-1] if self._pieces else None
        if last and start - last.stop <= _GAP_SHARE * (stop - start) and stop - last.start <= most:
            last.stop = max(last.stop, stop)
            last.unread.add(stop)
        else:
            self._pieces.append(_Piece(start, stop, {stop}))

    def _around(self, start: int, stop: int) -> tuple[int, bytes]:
        index = bisect_right(self._starts, start) - 1
        if index < 0 or start >= (piece := self._pieces[index]).stop or not piece.unread:
            return start, self._fetch(start, stop)
        content = piece.content or self._fetch(piece.start, piece.stop)
        piece.unread = {end for end in piece.unread if not start < end <= stop}
        piece.content = content if piece.unread else b""
        return piece.start, content

"""Reading a list of splits from given places, and handing their rows out in any amounts."""

from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from typing import NamedTuple

import pyarrow as pa

from rec.io.split import Chunk, Cursor, Split, cut_short
from rec.io.stream.position import Place

Read = Callable[[Split, Cursor], Generator[Chunk | None, None, None]]


class Piece(NamedTuple):
    """Consecutive rows of a split. A piece without rows marks the split's end, or that none has come yet."""

    split: int
    start: Place
    end: Place
    rows: pa.RecordBatch | None = None

    @property
    def size(self) -> int:
        return self.end.row - self.start.row

    def cut(self, count: int) -> tuple["Piece", "Piece | None"]:
        """At most `count` rows, and the rest if there is any."""
        if self.rows is None or self.size <= count:
            return self, None
        middle = self.start.after(count)
        return (
            Piece(self.split, self.start, middle, self.rows.slice(0, count)),
            Piece(self.split, middle, self.end, self.rows.slice(count)),
        )


def read_pieces(read: Read, index: int, split: Split, place: Place) -> Generator[Piece, None, None]:
    """The rows of a split from `place` on, and then its end."""
    skip = place.skip
    with closing(read(split, place.cursor)) as chunks:
        for chunk in chunks:
            if chunk is None:
                yield Piece(index, place, place)
            elif skip >= chunk.rows.num_rows:
                # What was passed over, such as bad messages, lies before the cursor that a reader is told of.
                skip -= chunk.rows.num_rows
                place = Place(place.row, chunk.cursor, skip)
                yield Piece(index, place, place)
            else:
                rows, skip = chunk.rows.slice(skip) if skip else chunk.rows, 0
                end = Place(place.row + rows.num_rows, chunk.cursor)
                yield Piece(index, place, end, rows)
                place = end
    if skip:
        raise cut_short(split)
    yield Piece(index, place, place._replace(done=True))


class Lane:
    """The rows of several splits, one split after another. The `feeds` take turns, a split each."""

    def __init__(self, feeds: Sequence[Iterator[Piece]]) -> None:
        self._feeds = deque(feeds)
        self._rest: Piece | None = None

    def take(self, count: int) -> list[Piece]:
        """The next `count` rows, or all that are left, with the ends of splits that lie among them."""
        pieces = []
        while count and (piece := self._rest or self._next()):
            piece, self._rest = piece.cut(count)
            pieces.append(piece)
            count -= piece.size
        return pieces

    def _next(self) -> Piece | None:
        for piece in self._feeds[0] if self._feeds else ():
            if piece.end.done:
                self._feeds.rotate(-1)
            if piece.end.done or piece.size:
                return piece
        return None

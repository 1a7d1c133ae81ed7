"""What the three streams share: a split is read as pieces, and pieces are joined into raw batches."""

from collections.abc import Callable, Generator
from contextlib import closing
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rec.io.split import Chunk, Cursor, Split, cut_short
from rec.io.stream.position import Advance, Offset

Read = Callable[[Split, Cursor], Generator[Chunk | None, None, None]]

_LEAST_PIECE_BYTES = 1 << 14


class Piece(NamedTuple):
    """Consecutive rows of a split. A piece without rows marks the split's end, or a wait for more rows."""

    split: int
    start: Offset
    end: Offset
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


class RawBatch(NamedTuple):
    """A batch before it is parsed."""

    rows: pa.RecordBatch
    advance: Advance
    origins: list[tuple[int | NDArray[np.int32], int]]
    """For each stretch of rows, the index of its split (or of each row's split) and its length."""

    def splits(self) -> NDArray[np.int32]:
        """The index of each row's split."""
        return np.concatenate([np.broadcast_to(splits, length) for splits, length in self.origins])


def read_pieces(read: Read, index: int, split: Split, offset: Offset) -> Generator[Piece, None, None]:
    """The rows of a split from `offset` on, and then its end."""
    skip = offset.skip
    with closing(read(split, offset.cursor)) as chunks:
        for chunk in chunks:
            if chunk is None:
                yield Piece(index, offset, offset)
            elif skip >= chunk.rows.num_rows:
                # The cursor moves on, so that a resumed reader does not meet skipped bad messages again.
                skip -= chunk.rows.num_rows
                offset = Offset(offset.row, chunk.cursor, skip)
                yield Piece(index, offset, offset)
            else:
                rows, skip = chunk.rows.slice(skip) if skip else chunk.rows, 0
                end = Offset(offset.row + rows.num_rows, chunk.cursor)
                yield Piece(index, offset, end, rows)
                offset = end
    if skip:
        raise cut_short(split)
    yield Piece(index, offset, offset._replace(done=True))


def cost_of(piece: Piece) -> int:
    """What a piece counts against the budget for reading ahead. Empty pieces are not free."""
    return max(_LEAST_PIECE_BYTES, 0 if piece.rows is None else piece.rows.nbytes)


def joined(parts: list[pa.RecordBatch]) -> pa.RecordBatch:
    return parts[0] if len(parts) == 1 else pa.concat_batches(parts)

"""One rank's rows from splits that never end, in the order in which they arrive."""

import math
import time
from collections import deque
from collections.abc import Generator, Sequence

import pyarrow as pa

from rec.io.stream.pieces import Piece, RawBatch, Read, cost_of, read_pieces
from rec.io.stream.position import Advance, Position
from rec.io.stream.prefetch import Prefetch, Threads
from rec.io.stream.sharing import share_of
from rec.runtime.world import World

BATCH_WAIT_SECONDS = 5.0

_READ_AHEAD_BYTES = 64 << 20
_POLL_SECONDS = 0.01


def endless_reads(position: Position, world: World) -> int:
    """How many reads a rank needs. Every split of its share stays open."""
    return len(share_of(position.plan.splits, world, None))


class EndlessStream:
    """Starts reading at once, each split in a thread, so that an idle one holds up no other."""

    def __init__(self, position: Position, *, world: World, reads: Sequence[Read], threads: Threads) -> None:
        splits = position.plan.splits
        share = share_of(splits, world, None)
        self._feeds: deque[Prefetch[Piece]] = deque(
            threads.prefetch(
                read_pieces(read, index, splits[index], position.offset(index)),
                _READ_AHEAD_BYTES // len(share),
                cost_of,
            )
            for index, read in zip(share, reads, strict=True)
        )
        self._rest: Piece | None = None

    def batches(self, batch_size: int, wait_seconds: float) -> Generator[RawBatch, None, None]:
        """A batch is yielded when full, or when no row is ready and its first has waited `wait_seconds`."""
        while self._feeds:
            pieces, wanted, deadline = [], batch_size, math.inf
            while wanted and self._feeds:
                if piece := self._rest or self._next():
                    piece, self._rest = piece.cut(wanted)
                    pieces.append(piece)
                    wanted -= piece.size
                    deadline = min(deadline, time.monotonic() + wait_seconds)
                elif time.monotonic() >= deadline:
                    break
                else:
                    time.sleep(_POLL_SECONDS)
            if pieces:
                yield RawBatch(
                    pa.concat_batches([piece.rows for piece in pieces]),
                    Advance({piece.split: piece.end for piece in pieces}),
                    [(piece.split, piece.size) for piece in pieces],
                )

    def _next(self) -> Piece | None:
        """The next piece with rows, asking the splits in turn, or None if none is ready."""
        for _ in range(len(self._feeds)):
            self._feeds.rotate(-1)
            while self._feeds[-1].is_ready():
                piece = next(self._feeds[-1])
                if piece.size:
                    return piece
                if piece.end.done:
                    self._feeds.pop()
                    break
        return None

"""One rank's rows for one epoch, in source order, cut into batches that know how far they have come."""

from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing

from rec.io.stream.pieces import Piece, RawBatch, Read, cost_of, joined, read_pieces
from rec.io.stream.position import Advance, Position
from rec.io.stream.prefetch import Threads
from rec.io.stream.sharing import share_of, weight
from rec.runtime.world import World

_READ_AHEAD_BYTES = 16 << 20
_PARALLEL_READ_AHEAD_BYTES = 64 << 20
"""Several feeds each get this much, as they work in parallel only while they may read ahead."""


class OrderedStream:
    """Starts reading at once, in `threads`. Each of `reads` takes every n-th split."""

    def __init__(self, position: Position, *, world: World, reads: Sequence[Read], threads: Threads) -> None:
        self._start = position.copy()
        self._splits = position.plan.splits
        share = share_of(self._splits, world, None)
        self._progress = _Progress(self._start, share)
        left = [split for split in share if not self._start.offset(split).done]
        budget = _PARALLEL_READ_AHEAD_BYTES if len(reads) > 1 else _READ_AHEAD_BYTES
        self._pieces = _Merged(
            [
                threads.prefetch(self._feed(read, left[turn :: len(reads)]), budget, cost_of)
                for turn, read in enumerate(reads[: len(left)])
            ]
        )

    def batches(self, batch_size: int, *, drop_remainder: bool = False) -> Generator[RawBatch, None, None]:
        """Batches run on across splits, so only the last can be short."""
        while True:
            pieces = self._pieces.take(batch_size)
            filled = [piece for piece in pieces if piece.size]
            size = sum(piece.size for piece in filled)
            if not size or (size < batch_size and drop_remainder):
                return
            advance = Advance(
                {piece.split: piece.end for piece in pieces}, fraction=self._progress.after(size)
            )
            rows = joined([piece.rows for piece in filled])
            yield RawBatch(rows, advance, [(piece.split, piece.size) for piece in filled])

    def _feed(self, read: Read, splits: list[int]) -> Generator[Piece, None, None]:
        for split in splits:
            with closing(read_pieces(read, split, self._splits[split], self._start.offset(split))) as pieces:
                for piece in pieces:
                    if piece.end.done:
                        self._progress.counted(split, piece.end.row)
                    yield piece


class _Merged:
    """The rows of several splits, one split after another. The `feeds` take turns, one split each."""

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


class _Progress:
    """Estimates the rows of a rank's share from the splits whose rows are stated or counted so far."""

    def __init__(self, start: Position, share: list[int]) -> None:
        self._splits = start.plan.splits
        self._total_weight = sum(weight(self._splits[split]) for split in share)
        self._consumed = sum(start.offset(split).row for split in share)
        self._counted_rows = self._counted_weight = 0
        self._fraction = 0.0
        self._rows: dict[int, int] = {}
        # Feeds report from their own threads, and only the consumer adds up.
        self._reports: deque[tuple[int, int]] = deque()
        for split in share:
            offset = start.offset(split)
            if (rows := offset.row if offset.done else self._splits[split].rows) is not None:
                self.counted(split, rows)

    def counted(self, split: int, rows: int) -> None:
        self._reports.append((split, rows))

    def after(self, rows: int) -> float | None:
        """Count `rows` more as consumed, and return the consumed fraction of the share."""
        self._consumed += rows
        while self._reports:
            split, count = self._reports.popleft()
            if split not in self._rows:
                self._counted_weight += weight(self._splits[split])
            self._counted_rows += count - self._rows.get(split, 0)
            self._rows[split] = count
        if not self._counted_rows:
            return None
        estimate = self._consumed * self._counted_weight / (self._counted_rows * self._total_weight)
        self._fraction = max(self._fraction, min(estimate, 1.0))
        return self._fraction

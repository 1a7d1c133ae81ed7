"""One rank's rows for one epoch, in source order, cut into batches that know how far they have come."""

from collections import deque
from collections.abc import Generator, Sequence
from contextlib import closing
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rec.io.stream.lanes import Lane, Piece, Read, read_pieces
from rec.io.stream.position import Advance, Position
from rec.io.stream.prefetch import Threads
from rec.io.stream.sharing import share_of, weight
from rec.runtime.world import World

_READ_AHEAD_BYTES = 16 << 20
_SIDE_BY_SIDE_BYTES = 64 << 20
"""For each of several feeds, which work at the same time only as far as they may read ahead."""
_LEAST_PIECE_BYTES = 1 << 14

Origins = int | NDArray[np.int32]
"""The index of the split that some rows came from: one for all, or one for each."""


class Rows(NamedTuple):
    """A batch before it is parsed."""

    rows: pa.RecordBatch
    advance: Advance
    sources: list[tuple[Origins, int]]
    """For each run of rows, its origins and its length."""

    def splits(self) -> NDArray[np.int32]:
        """The index of each row's split."""
        return np.concatenate([np.broadcast_to(origins, length) for origins, length in self.sources])


class RowStream:
    """Starts reading at once, in `threads`. The `reads` take turns, a split each."""

    def __init__(self, position: Position, *, world: World, reads: Sequence[Read], threads: Threads) -> None:
        self._start = position.copy()
        self._splits = position.plan.splits
        share = share_of(self._splits, world, None)
        self._progress = _Progress(self._start, share)
        left = [split for split in share if not self._start.place(split).done]
        budget = _SIDE_BY_SIDE_BYTES if len(reads) > 1 else _READ_AHEAD_BYTES
        self._lane = Lane(
            [
                threads.prefetch(self._feed(read, left[turn :: len(reads)]), budget, cost_of)
                for turn, read in enumerate(reads[: len(left)])
            ]
        )

    def batches(self, batch_size: int, *, drop_remainder: bool = False) -> Generator[Rows, None, None]:
        """Batches run on across splits, so only the last can be short."""
        while True:
            pieces = self._lane.take(batch_size)
            filled = [piece for piece in pieces if piece.size]
            size = sum(piece.size for piece in filled)
            if not size or (size < batch_size and drop_remainder):
                return
            advance = Advance(
                {piece.split: piece.end for piece in pieces}, fraction=self._progress.after(size)
            )
            rows = joined([piece.rows for piece in filled])
            yield Rows(rows, advance, [(piece.split, piece.size) for piece in filled])

    def _feed(self, read: Read, splits: list[int]) -> Generator[Piece, None, None]:
        for split in splits:
            with closing(read_pieces(read, split, self._splits[split], self._start.place(split))) as pieces:
                for piece in pieces:
                    if piece.end.done:
                        self._progress.counted(split, piece.end.row)
                    yield piece


def cost_of(piece: Piece) -> int:
    return max(_LEAST_PIECE_BYTES, 0 if piece.rows is None else piece.rows.nbytes)


def joined(parts: list[pa.RecordBatch]) -> pa.RecordBatch:
    return parts[0] if len(parts) == 1 else pa.concat_batches(parts)


class _Progress:
    """Estimates the rows of a rank's share from the splits whose rows are stated or counted so far."""

    def __init__(self, start: Position, share: list[int]) -> None:
        self._splits = start.plan.splits
        self._total_weight = sum(weight(self._splits[split]) for split in share)
        self._consumed = sum(start.place(split).row for split in share)
        self._counted_rows = self._counted_weight = 0
        self._fraction = 0.0
        self._rows: dict[int, int] = {}
        # Feeds report from their own threads, and only the consumer adds up.
        self._reports: deque[tuple[int, int]] = deque()
        for split in share:
            place = start.place(split)
            if (rows := place.row if place.done else self._splits[split].rows) is not None:
                self.counted(split, rows)

    def counted(self, split: int, rows: int) -> None:
        self._reports.append((split, rows))

    def after(self, rows: int) -> float | None:
        """The fraction that is consumed once `rows` more are."""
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

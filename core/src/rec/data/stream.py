"""One rank's rows for one epoch, cut into batches that know how far they have come."""

import itertools
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rec.data.changes import cut_short
from rec.data.lanes import Lane, Piece, Read, read_pieces
from rec.data.position import Advance, Place, Position, Stretch, Window
from rec.data.prefetch import Threads
from rec.data.sharing import MAX_LANES, Shuffle, permutation, share_of, shuffled_lanes, weight
from rec.world import World

_READ_AHEAD_BYTES = 16 << 20
_SIDE_BY_SIDE_BYTES = 64 << 20
"""For each of several feeds of one lane, which work at the same time only as far as they may read ahead."""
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


class _Shuffled(NamedTuple):
    """The rows of a window that are still to come, in their shuffled order."""

    window: Window
    rows: pa.RecordBatch
    origins: NDArray[np.int32]
    places: dict[int, Place]


def reads_wanted(num_workers: int) -> int:
    """The most splits that a stream reads at once: its lanes or feeds, and a window being read again."""
    return max(MAX_LANES, num_workers) + 1


class RowStream:
    """Starts reading at once, in `threads`. Each of `reads` is used for one split at a time."""

    def __init__(
        self,
        position: Position,
        *,
        world: World,
        shuffle: Shuffle | None,
        reads: Sequence[Read],
        threads: Threads,
        feeds: int = 1,
    ) -> None:
        self._start = position.copy()
        self._splits = position.plan.splits
        self._shuffle = shuffle
        self._threads = threads
        self._reread = reads[-1]
        self._share = share_of(self._splits, world, shuffle)
        mine = set(self._share)
        self._open_windows = [window for key, window in sorted(position.windows.items()) if key[0] in mine]
        self._progress = _Progress(self._start, self._share, self._open_windows)
        if shuffle:
            lanes = shuffled_lanes(self._splits, self._share, shuffle)
            self._quotas = [quota for _, quota in lanes]
            self._lanes = [
                self._lane(splits, [read], _READ_AHEAD_BYTES // len(lanes))
                for (splits, _), read in zip(lanes, reads, strict=False)
            ]
        else:
            budget = _SIDE_BY_SIDE_BYTES if feeds > 1 else _READ_AHEAD_BYTES
            self._lanes = [self._lane(self._share, reads[:feeds], budget)]

    def batches(self, batch_size: int, *, drop_remainder: bool = False) -> Generator[Rows, None, None]:
        """Batches run on across windows and splits, so only the last can be short."""
        shuffled = self._windows()
        current = next(shuffled, None)
        at = 0
        while True:
            parts: list[pa.RecordBatch] = []
            sources: list[tuple[Origins, int]] = []
            advance = Advance()
            wanted = batch_size
            while wanted and (current := current or next(shuffled, None)):
                part = current.rows.slice(at, wanted)
                parts.append(part)
                sources.append((current.origins[at : at + wanted], part.num_rows))
                if at == 0:
                    advance.places.update(current.places)
                at += part.num_rows
                wanted -= part.num_rows
                advance.windows.append(current.window._replace(taken=current.window.taken + at))
                if at == current.rows.num_rows:
                    current, at = None, 0
            for piece in () if self._shuffle else self._lanes[0].take(wanted):
                advance.places[piece.split] = piece.end
                if piece.rows is not None:
                    parts.append(piece.rows)
                    sources.append((piece.split, piece.size))
                    wanted -= piece.size
            if not parts or (wanted and drop_remainder):
                return
            advance.fraction = self._progress.after(batch_size - wanted)
            yield Rows(_joined(parts), advance, sources)

    def _lane(self, splits: list[int], reads: Sequence[Read], budget: int) -> Lane:
        left = [split for split in splits if not self._start.place(split).done]
        return Lane(
            [
                self._threads.prefetch(self._feed(read, left[turn :: len(reads)]), budget, cost_of)
                for turn, read in enumerate(reads[: len(left)])
            ]
        )

    def _feed(self, read: Read, splits: list[int]) -> Generator[Piece, None, None]:
        for split in splits:
            with closing(read_pieces(read, split, self._splits[split], self._start.place(split))) as pieces:
                for piece in pieces:
                    if piece.end.done:
                        self._progress.counted(split, piece.end.row)
                    yield piece

    def _windows(self) -> Iterator[_Shuffled]:
        for window in self._open_windows:
            yield _permuted(
                window, [p for stretch in window.stretches for p in self._read_again(stretch)], {}
            )
        while self._shuffle:
            pieces = [p for lane, n in zip(self._lanes, self._quotas, strict=True) for p in lane.take(n)]
            places = {piece.split: piece.end for piece in pieces}
            pieces = [piece for piece in pieces if piece.size]
            if not pieces:
                return
            seed = self._shuffle.seed_for("rows", pieces[0].split, pieces[0].start.row)
            yield _permuted(Window(_stretches(pieces), seed), pieces, places)

    def _read_again(self, stretch: Stretch) -> list[Piece]:
        split = self._splits[stretch.split]
        with closing(read_pieces(self._reread, stretch.split, split, stretch.start)) as feed:
            pieces = Lane([feed]).take(stretch.rows)
        if sum(piece.size for piece in pieces) < stretch.rows:
            raise cut_short(split)
        return pieces


def cost_of(piece: Piece) -> int:
    return max(_LEAST_PIECE_BYTES, 0 if piece.rows is None else piece.rows.nbytes)


def _joined(parts: list[pa.RecordBatch]) -> pa.RecordBatch:
    return parts[0] if len(parts) == 1 else pa.concat_batches(parts)


def _stretches(pieces: list[Piece]) -> tuple[Stretch, ...]:
    runs = (list(run) for _, run in itertools.groupby(pieces, key=lambda piece: piece.split))
    return tuple(Stretch(run[0].split, run[0].start, run[-1].end.row - run[0].start.row) for run in runs)


def _permuted(window: Window, pieces: list[Piece], places: dict[int, Place]) -> _Shuffled:
    order = permutation(window.size, window.seed)[window.taken :]
    origins = np.repeat(np.array([p.split for p in pieces], np.int32), [p.size for p in pieces])
    return _Shuffled(window, _joined([piece.rows for piece in pieces]).take(order), origins[order], places)


class _Progress:
    """Estimates the rows of a rank's share from the splits whose rows are stated or counted so far."""

    def __init__(self, start: Position, share: list[int], open_windows: list[Window]) -> None:
        self._splits = start.plan.splits
        self._total_weight = sum(weight(self._splits[split]) for split in share)
        self._consumed = sum(start.place(split).row for split in share)
        self._consumed -= sum(window.size - window.taken for window in open_windows)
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

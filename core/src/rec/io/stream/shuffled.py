"""One rank's rows for one epoch, in a random order.

Every row has a random key, which follows from the seed, its split and its number there. A round of splits is
read whole and sorted by key, so its order does not depend on chunks, threads or batches, and the last
consumed key says which of its rows are left.
"""

import math
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rec.columns.hashes import GOLDEN_GAMMA, splitmix
from rec.io.stream.packing import Packer
from rec.io.stream.pieces import Piece, RawBatch, Read, joined, read_pieces
from rec.io.stream.position import Advance, Offset, Position, Round
from rec.io.stream.prefetch import Threads
from rec.io.stream.sharing import Shuffle, rounds_of, share_of, weight
from rec.io.stream.spill import RUN_BYTES, Keys, Spill, keys_of
from rec.runtime.world import World

ROUND_BYTES = 2 << 30
"""About how much is shuffled together, as decoded. The temporary files hold two rounds."""
_LEAST_SPLITS = 8
"""A round has at least this many splits. Fewer would be no sample of the source, however large."""
_SAMPLE_ROWS = 256


class _Window(NamedTuple):
    """Consecutive rows of a sorted round, with each row's split and key."""

    rows: pa.RecordBatch
    splits: NDArray[np.int32]
    keys: Keys
    round: Round
    ends: dict[int, Offset]
    """The ends of the round's splits, if this is the round's last window."""
    fractions: tuple[float, float]
    """How much of the epoch is consumed before these rows, and after them."""


class ShuffledStream:
    """Each of `reads` reads one split at a time, in one of `threads`. The next round is read meanwhile."""

    def __init__(
        self,
        position: Position,
        *,
        schema: pa.Schema,
        world: World,
        shuffle: Shuffle,
        reads: Sequence[Read],
        threads: Threads,
    ) -> None:
        self._start = position.copy()
        self._splits = position.plan.splits
        self._shuffle, self._reads, self._threads = shuffle, reads, threads
        is_small = position.plan.is_small
        self._share = share_of(self._splits, World() if is_small else world, shuffle)
        # A small source is shuffled in less time than the kernels for packing take to load.
        self._packer = Packer(schema, is_enabled=not is_small)
        self._part = (world.rank, world.size) if is_small else (0, 1)

    def batches(self, batch_size: int, *, drop_remainder: bool = False) -> Generator[RawBatch, None, None]:
        """Batches run on across windows and rounds, so only the last can be short."""
        parts: list[tuple[pa.RecordBatch, NDArray[np.int32]]] = []
        advance, wanted = Advance(), batch_size
        with closing(self._windows()) as windows:
            for window in windows:
                at, size = 0, window.rows.num_rows
                while at < size:
                    part = window.rows.slice(at, wanted)
                    parts.append((part, window.splits[at : at + wanted]))
                    at, wanted = at + part.num_rows, wanted - part.num_rows
                    before, after = window.fractions
                    advance.fraction = after - (after - before) * (1 - at / size)
                    advance.rounds[window.round] = int(window.keys[at - 1])
                    if at == size:
                        advance.offsets.update(window.ends)
                    if not wanted:
                        yield _batch(parts, advance)
                        parts, advance, wanted = [], Advance(), batch_size
        if parts and not drop_remainder:
            yield _batch(parts, advance)

    def _windows(self) -> Generator[_Window, None, None]:
        rounds = rounds_of(self._splits, self._share, self._count_rounds(), self._shuffle)
        total = ahead = self._weight(self._share)
        ahead -= self._weight([split for split in self._share if self._start.offset(split).done])
        seed = self._shuffle.seed_for("rows")
        with ExitStack() as stack:
            readings = (
                stack.enter_context(
                    closing(_RoundRows(self._start, Round(seed, left, self._part), self._packer))
                )
                for members in rounds
                if (left := frozenset(split for split in members if not self._start.offset(split).done))
            )
            following = self._begun(next(readings, None))
            while reading := following:
                reading.wait()
                following = self._begun(next(readings, None))
                own = self._weight(list(reading.round.splits))
                ahead -= own
                left_rows, row_weight = reading.rows_left, own / max(reading.rows_read, reading.rows_left, 1)
                for rows in reading.spill.windows(reading.rows_read, self._shuffle.window_rows):
                    before = 1 - (ahead + left_rows * row_weight) / total
                    left_rows -= rows.num_rows
                    after = 1 - (ahead + left_rows * row_weight) / total
                    # A split that other ranks share is not finished when this rank's part of it is.
                    ends = {} if left_rows or self._part[1] > 1 else reading.ends
                    yield _Window(*self._sorted(rows), reading.round, ends, (before, after))
                reading.close()

    def _sorted(self, rows: pa.RecordBatch) -> tuple[pa.RecordBatch, NDArray[np.int32], Keys]:
        """Rows from the spill in the order of their keys, with their splits and those keys."""
        keys, width = keys_of(rows), rows.num_columns - 2
        order = np.argsort(keys)
        splits = rows.column(width).to_numpy()
        return self._packer.unpack(rows.select(range(width)), order), splits[order], keys[order]

    def _begun(self, reading: "_RoundRows | None") -> "_RoundRows | None":
        if reading:
            reading.begin(self._reads, self._threads)
        return reading

    def _weight(self, splits: list[int]) -> int:
        return sum(weight(self._splits[split]) for split in splits)

    def _count_rounds(self) -> int:
        """The count is estimated from a split of middle size, as sizes may be rows or compressed bytes."""
        most = len(self._share) // _LEAST_SPLITS
        by_size = sorted(self._share, key=lambda split: weight(self._splits[split]))
        for split in by_size[len(by_size) // 2 :] if most > 1 else ():
            rows, row_bytes = self._measure(split)
            if rows := rows * self._weight(self._share) // weight(self._splits[split]):
                needed = math.ceil(rows * row_bytes / ROUND_BYTES)
                return max(1, min(needed, most, rows // self._shuffle.window_rows))
        return 1

    def _measure(self, split: int) -> tuple[int, int]:
        """The rows of a split, and the bytes of one. Neither depends on how the reader cuts its chunks."""
        rows, sample = 0, []
        with closing(read_pieces(self._reads[0], split, self._splits[split], Offset())) as pieces:
            for piece in pieces:
                if piece.rows is not None and rows < _SAMPLE_ROWS:
                    sample.append(piece.rows.slice(0, _SAMPLE_ROWS - rows))
                rows += piece.size
        return rows, (pa.concat_batches(sample).nbytes // min(rows, _SAMPLE_ROWS) + 12 if rows else 0)


class _RoundRows:
    """Reads the unconsumed rows of one round into a spill, as sorted runs."""

    def __init__(self, start: Position, round_: Round, packer: Packer) -> None:
        self.round, self.spill = round_, Spill()
        self.ends: dict[int, Offset] = {}
        self.rows_left = self.rows_read = 0
        self._start, self._packer = start, packer
        self._feeds: list[Iterator[int]] = []

    def begin(self, reads: Sequence[Read], threads: Threads) -> None:
        splits = sorted(self.round.splits)
        self._feeds = [
            threads.prefetch(self._fill(read, splits[turn :: len(reads)]), budget=1, cost=lambda _: 0)
            for turn, read in enumerate(reads[: len(splits)])
        ]

    def wait(self) -> None:
        self.rows_left = sum(sum(feed) for feed in self._feeds)
        rows = sum(end.row - self._start.offset(split).row for split, end in self.ends.items())
        self.rows_read = rows // self.round.part[1]

    def close(self) -> None:
        self.spill.close()

    def _fill(self, read: Read, splits: list[int]) -> Generator[int, None, None]:
        """Yields how many rows it has added, after every piece, so that its thread can be stopped there."""
        held: list[Piece] = []
        size = 0
        for split in splits:
            stored, offset = self._start.plan.splits[split], self._start.offset(split)
            with closing(read_pieces(read, split, stored, offset)) as pieces:
                for piece in pieces:
                    if piece.end.done:
                        self.ends[split] = piece.end
                    for part in _parts_of(piece):
                        if size + _bytes(part) > RUN_BYTES and held:
                            yield self._add(held, in_memory=False)
                            held, size = [], 0
                        held.append(part)
                        size += _bytes(part)
                    yield 0
        if held:  # The last run stays in memory, so a small source never touches the disk.
            yield self._add(held, in_memory=True)

    def _add(self, pieces: list[Piece], *, in_memory: bool) -> int:
        splits = np.repeat(np.array([p.split for p in pieces], np.int32), [p.size for p in pieces])
        keys = np.concatenate([_keys(self.round.seed, piece) for piece in pieces])
        order = np.argsort(keys)
        if self._start.is_shuffled or self.round.part[1] > 1:
            order = order[np.concatenate([self._is_left(piece) for piece in pieces])[order]]
        rows = joined([piece.rows for piece in pieces])
        pieces.clear()
        run = self._packer.pack(rows, order).append_column("split", pa.array(splits[order]))
        run = run.append_column("key", pa.array(keys[order]))
        self.spill.add(run, in_memory=in_memory)
        return len(order)

    def _is_left(self, piece: Piece) -> NDArray[np.bool_]:
        is_left = _is_in_part(self.round, piece)
        for earlier, last_key in self._start.rounds.items():
            if piece.split in earlier.splits:
                is_left &= (_keys(earlier.seed, piece) > np.uint64(last_key)) | ~_is_in_part(earlier, piece)
        if taken := self._start.taken.get(piece.split):
            marks = taken.marks(piece.start.row, piece.end.row)
            is_left[: len(marks)] &= ~marks
        return is_left


def _bytes(piece: Piece) -> int:
    return 0 if piece.rows is None else int(piece.rows.nbytes)


def _parts_of(piece: Piece) -> Iterator[Piece]:
    """The piece's rows, in parts no larger than a run."""
    rest: Piece | None = piece
    count = math.ceil(piece.size / (_bytes(piece) // RUN_BYTES + 1))
    while rest and count:
        part, rest = rest.cut(count)
        yield part


def _keys(seed: int, piece: Piece) -> Keys:
    return _drawn(seed, _numbers(piece))


def _is_in_part(round_: Round, piece: Piece) -> NDArray[np.bool_]:
    """Of every few consecutive rows, each part gets one. Which one is drawn, as data may have a period."""
    part, count = round_.part
    groups, within = np.divmod(_numbers(piece), np.uint64(count))
    is_in: NDArray[np.bool_] = (_drawn(round_.seed + 1, groups) % np.uint64(count) + within) % count == part
    return is_in


def _numbers(piece: Piece) -> Keys:
    """A number for each row that is unique within the source."""
    return np.arange(piece.start.row, piece.end.row, dtype=np.uint64) + np.uint64(piece.split << 40)


def _drawn(seed: int, numbers: Keys) -> Keys:
    """SplitMix64, which gives no two numbers the same key. Saved positions rely on it never changing."""
    return splitmix(numbers * GOLDEN_GAMMA + np.uint64(seed))


def _batch(parts: list[tuple[pa.RecordBatch, NDArray[np.int32]]], advance: Advance) -> RawBatch:
    return RawBatch(
        joined([rows for rows, _ in parts]), advance, [(splits, len(splits)) for _, splits in parts]
    )

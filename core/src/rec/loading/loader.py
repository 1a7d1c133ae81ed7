"""Batches for one rank: shared out, shuffled, prefetched and resumable."""

import atexit
import os
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Literal

import numpy as np
import pyarrow as pa
import torch

from rec.errors import RecError
from rec.io.reader import ReaderConfig, open_stream, pinned, plan_pass
from rec.io.split import Plan, check_contents
from rec.io.stream.endless import BATCH_WAIT_SECONDS, endless_reads
from rec.io.stream.pieces import RawBatch
from rec.io.stream.position import Advance, Position
from rec.io.stream.prefetch import Prefetch, Threads
from rec.io.stream.sharing import Shuffle
from rec.loading.dataset import BaseDataset
from rec.loading.workers import PARSES_PER_WORKER, Parse, Workers
from rec.parsing.batch import Batch
from rec.parsing.parser import SAMPLE_MASK, SAMPLE_SEED, DataParser
from rec.runtime.resources import usable_cores
from rec.runtime.stopping import on_each_rank, on_leader
from rec.runtime.world import World

_BATCHES_AHEAD = 4


class Batches(Iterator[Batch]):
    """The batches of one pass, which are prepared ahead of their consumer."""

    def __init__(self, ahead: Prefetch[Batch | Future[Batch]]) -> None:
        self._ahead = ahead
        self.is_ready = ahead.is_ready

    def __next__(self) -> Batch:
        batch = next(self._ahead)
        return batch.result() if isinstance(batch, Future) else batch


class Loader:
    """Reads a source in batches, from a position that can be saved and resumed.

    Every rank must build its loader at the same point, because rank 0 plans the splits for all.
    """

    def __init__(
        self,
        source: ReaderConfig,
        parser: DataParser,
        *,
        batch_size: int,
        shuffle: bool = False,
        shuffle_buffer_size: int = 32,
        drop_remainder: bool = False,
        wait_seconds: float = BATCH_WAIT_SECONDS,
        num_workers: int = 0,
        seed: int = 0,
        keep: Sequence[str] | Literal["ALL_COLUMNS"] = (),
        transform_kept: Callable[[pa.RecordBatch], pa.RecordBatch] | None = None,
        sample_mask_prob: float = 0,
        world: World = World(),  # noqa: B008
        pin_memory: bool = False,
    ) -> None:
        if batch_size < 1:
            raise RecError(f"batch_size must be at least 1, not {batch_size}")
        dataset_cls: type[BaseDataset] = source.dataset or BaseDataset
        self._new_dataset = partial(
            dataset_cls, pinned(source, world), parser, batch_size=batch_size, keep=keep, world=world
        )
        self._window_rows = shuffle_buffer_size * batch_size if shuffle else None
        self._drop_remainder = drop_remainder
        self._wait_seconds = wait_seconds
        self.is_endless = source.is_endless
        self._num_workers = num_workers
        self._seed = seed
        self._transform_kept = transform_kept
        self._sample_mask_prob = sample_mask_prob
        self._pin_memory = pin_memory and torch.cuda.is_available()
        self._open_source()

    def _open_source(self) -> None:
        self.dataset = self._new_dataset()
        self.reader = self.dataset.reader
        self.reader.schema, self._plan = on_leader(
            self.dataset.world, lambda: (self.reader.schema, self._make_plan())
        )
        self._planned_at = time.monotonic()

    def _make_plan(self) -> Plan:
        shuffle = bool(self._window_rows)
        return plan_pass(self.reader, self.dataset.world, shuffle=shuffle, num_workers=self._num_workers)

    @property
    def schema(self) -> pa.Schema:
        """The columns that are read."""
        return self.reader.selected_schema

    def start(self, *, with_contents: bool = False) -> Position:
        """The position before an epoch's first row, in the source as it is now. Every rank calls this."""
        if self.is_outdated():
            self._open_source()
        contents = on_leader(self.dataset.world, self.reader.contents) if with_contents else {}
        return Position(self._plan, contents=contents)

    def is_outdated(self) -> bool:
        """Whether the next pass needs a new plan. Every rank calls this."""

        def look() -> bool:
            return (
                time.monotonic() - self._planned_at >= self.reader.plan_seconds or self.reader.is_outdated()
            )

        return not self.reader.keeps_plan and on_leader(self.dataset.world, look)

    def keep_plan(self, plan: Plan) -> None:
        """Read every epoch by a plan that an earlier run may have made."""
        if plan != self._plan:
            self.dataset.world.from_leader(lambda: self.reader.check_plan(plan.splits, plan.parts))
        self._plan = plan

    def check(self, position: Position) -> None:
        """Refuse a position whose source has changed under it. Every rank calls this."""
        if position.is_begun and not self.reader.keeps_plan:
            world, plan = self.dataset.world, position.plan
            on_each_rank(world, lambda: self.reader.check_plan(plan.splits, plan.parts))
            if position.contents and not self.reader.splits_keep_rows:
                check_contents(position.contents, on_leader(world, self.reader.contents))

    def on_checkpoint(self, position: Position) -> None:
        """Tell the reader that a checkpoint holds `position`."""
        self.reader.on_checkpoint(position.cursors())

    def __iter__(self) -> Iterator[Batch]:
        return self.batches()

    def batches(self, epoch: int = 0, position: Position | None = None) -> Generator[Batch, None, None]:
        """This rank's batches from `position` on. Closing the generator stops its threads and workers."""
        return self._batches(epoch, self._checked(position or self.start()))

    def _batches(self, epoch: int, position: Position) -> Generator[Batch, None, None]:
        with self._open(epoch, position) as batches:
            yield from batches

    def open(self, epoch: int, position: Position) -> AbstractContextManager[Batches]:
        """As `batches`, for a consumer that must not always wait."""
        return self._open(epoch, self._checked(position))

    def _checked(self, position: Position) -> Position:
        self.check(position)
        if not (position.is_begun or self.reader.keeps_plan or self.is_endless):
            # Nothing is consumed, so the source may have changed since. The caller goes on advancing it.
            position.plan = self._plan
        return position.copy()

    @contextmanager
    def _open(self, epoch: int, position: Position) -> Iterator[Batches]:
        with ExitStack() as stack:
            # A generator that is left open must not have threads in native code while Python shuts down.
            atexit.register(stack.close)
            stack.callback(atexit.unregister, stack.close)
            yield self._start_pipeline(stack, epoch, position)

    def _start_pipeline(self, stack: ExitStack, epoch: int, position: Position) -> Batches:
        world = self.dataset.world
        slots = self._num_workers or (_shuffle_threads() if self._window_rows else 1)
        if self.is_endless:
            slots = endless_reads(position, world)
        threads = Threads()
        parse: Parse
        if self._num_workers:
            # Fork before any thread of this pass exists.
            workers = Workers(
                self._num_workers, read=self.reader.read_chunks, reads=slots, parse=self.dataset.parse
            )
            stack.callback(workers.close)
            reads, parse, parsers = workers.reads, workers.parse, PARSES_PER_WORKER * self._num_workers
        else:
            reads, parse, parsers = [self.reader.read_chunks] * slots, self.dataset.parse, _parse_threads()
        pool = ThreadPoolExecutor(parsers, thread_name_prefix="rec-loader")
        stack.callback(pool.shutdown, cancel_futures=True)
        stack.callback(threads.close)
        if self._num_workers:
            stack.callback(workers.kill)

        stream = open_stream(
            self.reader,
            position,
            world=world,
            reads=reads,
            threads=threads,
            batch_size=self.dataset.batch_size,
            shuffle=Shuffle(self._window_rows, self._seed, epoch) if self._window_rows else None,
            drop_remainder=self._drop_remainder,
            wait_seconds=self._wait_seconds,
        )
        build = partial(self._build, parse, position.plan, epoch)
        if parsers == 1:
            return Batches(threads.prefetch((build(raw) for raw in stream), _BATCHES_AHEAD))
        futures = (pool.submit(build, raw) for raw in stream)
        return Batches(threads.prefetch(futures, _BATCHES_AHEAD + parsers))

    def _build(self, parse: Parse, plan: Plan, epoch: int, raw: RawBatch) -> Batch:
        def encode(columns: pa.RecordBatch) -> Batch:
            batch = self.dataset.to_batch(columns, parse(self._with_draws(columns, epoch, raw.advance)))
            if self._transform_kept:
                batch.kept_columns = self._transform_kept(batch.kept_columns)
            return batch

        try:
            batch = encode(raw.rows)
        except RecError as error:
            raise _with_origin(error, encode, plan, raw) from None
        if self._pin_memory:
            batch = batch.pin_memory()
        batch.checkpoint_meta = raw.advance
        return batch

    def _with_draws(self, columns: pa.RecordBatch, epoch: int, advance: Advance) -> pa.RecordBatch:
        """Add random columns, seeded by where the batch ends, so workers and resuming change nothing."""
        if not self._sample_mask_prob and not self.dataset.parser.takes_seed:
            return columns
        ends = [(key, 0, 1) for key in advance.rounds.values()]
        end = max(ends or [(split, offset.row, 0) for split, offset in advance.offsets.items()])
        rng = np.random.default_rng([self._seed, epoch, *end])
        if self._sample_mask_prob:
            mask = rng.random(len(columns)) < self._sample_mask_prob
            columns = columns.append_column(SAMPLE_MASK, pa.array(mask))
        return columns.append_column(SAMPLE_SEED, pa.repeat(rng.integers(2**63), len(columns)))


def _own_cores() -> int:
    return usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def _parse_threads() -> int:
    """Parsing gets few threads, since the trainer needs the cores and the interpreter lock more."""
    return max(1, min(4, _own_cores() // 4))


def _shuffle_threads() -> int:
    """Shuffled reading gets every core, since the trainer waits until the first round is read."""
    return max(1, min(8, _own_cores()))


def _with_origin(
    error: RecError, parse: Callable[[pa.RecordBatch], Batch], plan: Plan, raw: RawBatch
) -> RecError:
    """Find the file of the offending row, by parsing each file's rows apart."""
    splits = raw.splits()
    by_origin: dict[str, list[int]] = {}
    for split in np.unique(splits).tolist():
        by_origin.setdefault(plan.splits[split].origin, []).append(split)
    for origin, members in by_origin.items():
        try:
            parse(raw.rows.filter(np.isin(splits, members)))
        except RecError as narrowed:
            return narrowed.within(origin)
    return error

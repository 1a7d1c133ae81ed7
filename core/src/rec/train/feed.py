"""A run's training rows, and how far it has come in them."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rec.checkpoint.state import RunState
from rec.checkpoint.store import CheckpointStore
from rec.io.split import Plan
from rec.io.stream.position import Position
from rec.loading.loader import Batches, Loader
from rec.parsing.batch import Batch
from rec.runtime.stopping import on_leader, with_grace
from rec.runtime.world import World

logger = logging.getLogger(__name__)

_PATIENCE_SECONDS = 0.1


class Feed:
    def __init__(self, loader: Loader, world: World, store: CheckpointStore, state: RunState) -> None:
        self._loader = loader
        self._world, self._state = world, state
        self.position: Position | None = state.position and Position.from_json(state.position)
        """None between epochs."""
        self.contents: dict[str, str] = self.position.contents if self.position else {}
        """What the source held when the present or the latest epoch began."""
        self._first_epoch: Position | None = None
        self._waited = 0.0
        self.splits_keep_rows = loader.reader.splits_keep_rows
        if self._loader.reader.keeps_plan:
            self._loader.keep_plan(self.position.plan if self.position else self._first_plan(store))
        elif self.position:
            self._loader.check(self.position)

    def _first_plan(self, store: CheckpointStore) -> Plan:
        # Until a checkpoint exists, only an endless source would lose rows by starting where it is now.
        replace = not (self._state.step or self._loader.is_endless)
        saved = store.first_plan(self._loader.start().to_json(), replace=replace)
        return Position.from_json(saved).plan

    @contextmanager
    def batches(self) -> Iterator[Iterator[Batch]]:
        """The rest of the epoch. On an endless source, iteration pauses when no batch is ready."""
        self.position = self.position or self._loader.start(with_contents=True)
        self.contents = self.position.contents
        self.find_later_splits()
        with self._loader.open(self._state.epochs_done, self.position) as batches:
            yield _AtHand(batches) if self._loader.is_endless else self._timed(batches)

    def take_seconds_waited(self) -> float:
        waited, self._waited = self._waited, 0.0
        return waited

    def _timed(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        since = time.perf_counter()
        for batch in batches:
            self._waited += time.perf_counter() - since
            yield batch
            since = time.perf_counter()

    def end_epoch(self) -> None:
        if not self._state.epochs_done:
            self._first_epoch = self._merged()
        self._state.epochs_done += 1
        self.position = None

    def position_to_save(self) -> tuple[Any, Callable[[], None]]:
        """The position of all ranks as JSON, and a call that tells the reader that a checkpoint holds it."""
        position = self._merged()
        # A later epoch's position would take back what the reader has been told.
        furthest, self._first_epoch = self._first_epoch if self._state.epochs_done else position, None

        def tell_reader() -> None:
            if furthest:
                self._world.from_leader(lambda: with_grace(lambda: self._loader.on_checkpoint(furthest)))

        return position and position.to_json(), tell_reader

    def find_later_splits(self) -> bool:
        """Whether the source has gained splits. If so, they are shared out by the next `batches`."""
        if not self.position or not self._loader.is_endless:
            return False
        plan = self.position.plan
        if later := on_leader(self._world, lambda: self._loader.reader.later_splits(plan.splits)):
            logger.info("Also reading %s.", ", ".join(dict.fromkeys(split.origin for split in later)))
            self.position = self._merged()
            assert self.position is not None
            self.position.plan = Plan((*plan.splits, *later), plan.parts)
        return bool(later)

    def _merged(self) -> Position | None:
        return self.position and Position.merge(self._world.gather(self.position))


class _AtHand(Iterator[Batch]):
    """Waits a moment for a batch only while they keep coming, so that an idle rank slows no other."""

    def __init__(self, batches: Batches) -> None:
        self._batches = batches
        self._is_flowing = True

    def __next__(self) -> Batch:
        self._is_flowing = self._batches.is_ready(_PATIENCE_SECONDS if self._is_flowing else 0)
        if not self._is_flowing:
            raise StopIteration
        return next(self._batches)

"""Saving checkpoints while training goes on."""

import copy
import logging
import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from rec.checkpoint.checkpoint import Checkpoint
from rec.checkpoint.staging import Reserve, StagedTensors
from rec.checkpoint.state import RunState
from rec.checkpoint.store import CheckpointStore
from rec.errors import portable
from rec.runtime.ranks import second_world
from rec.runtime.resources import release_freed_memory
from rec.runtime.world import World

logger = logging.getLogger("rec.checkpoint")

_SECONDS_PER_LOOK = 0.2
_SECONDS_PER_BYTE = 5e-9
"""How long fresh memory may take to come, as in a virtual machine whose host takes free pages back."""

Contents = Callable[[], tuple[dict[str, Any], dict[str, bytes]]]
"""Gives the tensors and the files of a checkpoint."""


@dataclass
class _Flight:
    """One step's checkpoint, from the copy of its tensors until the main thread knows that it is whole."""

    step: int
    tensors: StagedTensors
    waited: float
    """How many seconds the main thread has spent on it."""
    writing: float = 0.0
    outcome: Future[Checkpoint] | None = None
    """That of the last work that was queued, which fails if earlier work has failed."""
    callbacks: list[Callable[[Checkpoint], None]] = field(default_factory=list)


class Saver:
    """Writes one checkpoint at a time, on a thread of its own. Every rank must make the same calls.

    While a checkpoint is in flight the store belongs to that thread, so call `finish` before using it.
    """

    def __init__(self, store: CheckpointStore, world: World) -> None:
        self._store, self._world = store, world
        self._flight: _Flight | None = None
        self._sizes: list[int] | None = None
        self._reserve: tuple[Reserve, Future[None]] | None = None

    @contextmanager
    def running(self) -> Iterator[None]:
        """Nothing is written after this block. An error in it does not cost the checkpoint in flight."""
        with second_world(self._world) as self._writers, ThreadPoolExecutor(1, "rec-saver") as self._thread:
            try:
                yield
                self.finish()
            except KeyboardInterrupt:
                if self._flight:
                    self._flight.tensors.cancel()
                raise
            except Exception:
                if self._flight and self._flight.outcome and (failure := self._flight.outcome.exception()):
                    logger.warning("Step %d was not saved: %s", self._flight.step, failure)
                raise
            finally:
                self._take_reserve()

    def expect(self, seconds: float, tensors: Callable[[], dict[str, Any]]) -> None:
        """Get memory ready, if a save in the background is due in about this time. Ranks need not agree."""
        if self._flight or self._reserve or math.isinf(seconds):
            return
        if self._sizes is None:
            self._sizes = StagedTensors(tensors(), self._world).large_sizes
        if seconds < sum(self._sizes) * _SECONDS_PER_BYTE:
            reserve = Reserve(self._sizes)
            self._reserve = reserve, self._thread.submit(reserve.touch)

    def save(
        self,
        state: RunState,
        contents: Contents,
        then: Callable[[Checkpoint], None],
        *,
        prunes: bool,
        in_background: bool,
    ) -> None:
        """Save the run as it is now. Once that is whole, the main thread calls `then`, here or in `poll`.

        A step that is saved a second time only gains the new `state`.
        """
        state = copy.deepcopy(state)
        if self._flight and self._flight.step != state.step:
            self.finish()
        tensors: dict[str, Any] | StagedTensors = {}
        files: dict[str, bytes] = {}
        if not self._flight and not self._store.is_newest(state.step):
            began = time.perf_counter()
            live, files = contents()
            if staged := self._stage(live, is_wanted=in_background):
                tensors, self._flight = staged, _Flight(state.step, staged, time.perf_counter() - began)
            else:
                tensors = live
                release_freed_memory()
        write = partial(self._write, state, tensors, files, prunes)
        if not (flight := self._flight):
            then(write())
            return
        flight.outcome = self._thread.submit(self._in_background, flight, flight.outcome, write)
        flight.callbacks.append(then)
        if not in_background:
            self.finish()

    def poll(self) -> None:
        """If the checkpoint in flight is whole, make the calls that wait for it. If it has failed, raise."""
        if not (flight := self._flight):
            return
        assert flight.outcome is not None
        own = flight.outcome.exception() if (is_done := flight.outcome.done()) else None
        shared = portable(own, f"On rank {self._world.rank}") if isinstance(own, Exception) else own
        dones, errors = zip(*self._world.gather((is_done, shared)), strict=True)
        if not all(dones):
            return
        self._flight = None
        if error := own or next(filter(None, errors), None):
            raise error
        seconds = {"waited": flight.waited, "writing": flight.writing}
        message = "Writing step %d took %.3f s, and training waited for %.3f s."
        logger.debug(message, flight.step, flight.writing, flight.waited, extra=seconds)
        for then in flight.callbacks:
            then(flight.outcome.result())

    def finish(self) -> None:
        """Wait until no checkpoint is in flight."""
        # The ranks keep meeting meanwhile, so that the watchdog can name one that has frozen.
        while self._flight:
            self._wait(_SECONDS_PER_LOOK)
            self.poll()

    def before_fork(self) -> None:
        """A child would inherit the locks that a remote store's client holds during a request."""
        if "://" in self._store.where:
            self._wait(None)

    def _stage(self, tensors: dict[str, Any], *, is_wanted: bool) -> StagedTensors | None:
        reserve = self._take_reserve()
        if is_wanted and (staged := StagedTensors(tensors, self._world)).copy(reserve, self._world):
            return staged
        return None

    def _take_reserve(self) -> Reserve:
        if not self._reserve:
            return Reserve([])
        (reserve, touching), self._reserve = self._reserve, None
        reserve.is_wanted = False
        touching.result()
        return reserve

    def _wait(self, seconds: float | None) -> None:
        if (flight := self._flight) and flight.outcome:
            began = time.perf_counter()
            wait([flight.outcome], seconds)
            flight.waited += time.perf_counter() - began

    def _write(
        self, state: RunState, tensors: dict[str, Any] | StagedTensors, files: dict[str, bytes], prunes: bool
    ) -> Checkpoint:
        checkpoint = self._store.save(state, tensors, files)
        if prunes:
            self._store.prune(state)
        return checkpoint

    def _in_background(
        self, flight: _Flight, earlier: Future[Checkpoint] | None, write: Callable[[], Checkpoint]
    ) -> Checkpoint:
        if earlier:
            earlier.result()
        began = time.perf_counter()
        try:
            with self._store.among(self._writers):
                return write()
        finally:
            flight.tensors.release()  # Each rank has copied the layers, but only one writes each of them.
            flight.writing += time.perf_counter() - began

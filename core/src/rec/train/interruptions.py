"""Holding back a signal or an error until the step has ended and what was trained has been saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import repeat
from types import FrameType
from typing import Any, Self

from rec.errors import Stopped, portable
from rec.parsing.batch import Batch
from rec.runtime.world import World
from rec.train.lockstep import sum_over_ranks


class StopRequest:
    """Within the block, the first SIGTERM or Ctrl-C is only noted. A second Ctrl-C acts as usual."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._signal = 0
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._handlers = {
                number: signal.signal(number, self._note) for number in (signal.SIGINT, signal.SIGTERM)
            }
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def check(self) -> None:
        """Raise `Stopped` on every rank, if any has been asked."""
        own: list[float] = [self._signal == signal.SIGINT, self._signal == signal.SIGTERM]
        interrupted, terminated = sum_over_ranks(own, self._world)
        if interrupted or terminated:
            raise Stopped(signal.SIGTERM if terminated else signal.SIGINT)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if self._signal == number == signal.SIGINT:
            raise KeyboardInterrupt
        self._signal = self._signal or number


class HeldFailure:
    """A hook or a reader fails on one rank, but saving takes them all, so they stop together."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._error: BaseException | None = None
        self.is_of_input = False

    @contextmanager
    def holding(self) -> Iterator[None]:
        """Keep the first error that such a block raises."""
        try:
            yield
        except (Exception, SystemExit) as error:  # A hook may call sys.exit.
            self._error = self._error or error

    def guard(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """These batches, which end where one cannot be read."""
        # Unlike a generator, `map` may be asked again after it has run out, as an endless source is.
        return map(self._next_of, repeat(batches))

    def _next_of(self, batches: Iterator[Batch]) -> Batch:
        try:
            if not self.is_of_input:
                return next(batches)
        except StopIteration:
            raise
        except Exception as error:
            self._error, self.is_of_input = self._error or error, True
        raise StopIteration

    def shared(self) -> BaseException | None:
        """The error of any rank. Every rank must ask at the same point."""
        failed, of_input = sum_over_ranks([self._error is not None, self.is_of_input], self._world)
        if not failed:
            return None
        self.is_of_input = bool(of_input)
        own = self._error
        errors = self._world.gather(
            portable(own, f"On rank {self._world.rank}") if isinstance(own, Exception) else own
        )
        return self._error or next(filter(None, errors))

"""Holding back a signal or an error until the step has ended and what was trained has been saved."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import repeat

from rec.errors import Stopped, portable
from rec.parsing.batch import Batch
from rec.runtime.stopping import stop_signal
from rec.runtime.world import World
from rec.train.lockstep import sum_over_ranks


def check_stop(world: World) -> None:
    """Raise `Stopped` on every rank, if any has been asked to stop."""
    own: list[float] = [stop_signal() == signal.SIGINT, stop_signal() == signal.SIGTERM]
    interrupted, terminated = sum_over_ranks(own, world)
    if interrupted or terminated:
        raise Stopped(signal.SIGTERM if terminated else signal.SIGINT)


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

"""A request to stop training. It waits for the step in progress, but not for a source that is down."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from types import FrameType
from typing import TypeVar

from rec.errors import Stopped
from rec.runtime.world import World

T = TypeVar("T")

GRACE_SECONDS = 3.0
"""How long a run that is stopping waits for work that it can do without."""


@dataclass
class _Request:
    signal: int = 0
    interrupts: bool = False
    """Whether the main thread is in work that the signal may cut short."""

    def note(self, number: int, frame: FrameType | None) -> None:
        if self.signal == number == signal.SIGINT:
            raise KeyboardInterrupt
        self.signal = self.signal or number
        if self.interrupts:
            self.interrupts = False  # A second signal must not cut the cleanup short.
            raise Stopped(self.signal)


_request = _Request()


@contextmanager
def noting_signals() -> Iterator[None]:
    """Within the block, the first SIGTERM or Ctrl-C is only noted. A second Ctrl-C acts as usual."""
    numbers = (signal.SIGINT, signal.SIGTERM) if _is_main_thread() else ()
    earlier = {number: signal.signal(number, _request.note) for number in numbers}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
        if earlier:
            _request.signal = 0


def stop_signal() -> int:
    """The signal that has asked this process to stop training, or 0."""
    return _request.signal


def interruptible(work: Callable[[], T]) -> T | Stopped:
    """The result of `work`, which involves no other rank, or `Stopped` if a request to stop comes first."""
    try:
        with _interrupting():
            return Stopped(_request.signal) if _request.signal else work()
    except Stopped as stop:
        return stop


def on_leader(world: World, work: Callable[[], T]) -> T:
    """`world.from_leader`, where a request to stop cuts the work short and raises `Stopped` on every rank."""
    outcome = world.from_leader(lambda: interruptible(work))
    if isinstance(outcome, Stopped):
        raise outcome
    return outcome


def on_each_rank(world: World, work: Callable[[], object]) -> None:
    """Do `work` on every rank. If a request to stop cuts it short on any, all raise `Stopped`."""
    outcome = interruptible(work)
    if number := max(world.gather(outcome.signal if isinstance(outcome, Stopped) else 0)):
        raise Stopped(number)


def with_grace(work: Callable[[], None]) -> None:
    """Do `work`. A request to stop cuts it short, but one that came earlier leaves it `GRACE_SECONDS`."""
    reminder = threading.Timer(GRACE_SECONDS, signal.pthread_kill, (threading.get_ident(), signal.SIGTERM))
    if is_timed := _request.signal and _is_main_thread():
        reminder.start()
    try:
        with suppress(Stopped), _interrupting():
            work()
    finally:
        if is_timed:
            reminder.cancel()
            reminder.join()


@contextmanager
def _interrupting() -> Iterator[None]:
    if not _is_main_thread():  # Python handles signals in no other.
        yield
        return
    _request.interrupts = True
    try:
        yield
    finally:
        _request.interrupts = False


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()

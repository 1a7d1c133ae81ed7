"""Names a rank that keeps the others waiting, and ends a hung command that was asked to stop."""

import logging
import mmap
import os
import select
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from rec.errors import OutageError, Stopped

SECONDS_TO_WARN = 30.0
SECONDS_TO_STOP = 20.0
"""After a request to stop, how long a process may stand still. Schedulers commonly allow 30 seconds."""
_SECONDS_PER_LOOK = 1.0
_LOOKS_TO_MISS = 5
_COLLECTIVES = ("torch.distributed", "torch.autograd", "torchrec")

logger = logging.getLogger("rec.io")  # Every rank's warnings are shown there.
_saving = threading.Event()
_stop_flags: list[mmap.mmap] = []
"""A byte of shared memory for each watchdog, so that forked loader workers see it too."""


class RankState(NamedTuple):
    """Where a rank's main thread is."""

    line: str
    is_waiting: bool
    """Whether it is in an exchange with the other ranks."""
    is_moving: bool
    """Whether it has moved since the last look, or is saving."""
    looks: int
    """How often its watchdog has looked. The count stands still in a process that is frozen."""


Exchange = Callable[[RankState, bool], dict[int, RankState | None]]
"""Publishes this rank's state and, if asked, gives those of the other ranks."""


def stop_was_requested() -> bool:
    """Whether the command has had SIGTERM or Ctrl-C, which training holds back until it has saved."""
    return any(flag[0] for flag in _stop_flags)


@contextmanager
def saving() -> Iterator[None]:
    """Mark a save. The watchdog waits for it however slow the storage is, unless a rank cannot join in."""
    _saving.set()
    try:
        yield
    finally:
        _saving.clear()


@contextmanager
def watched(give_up: Callable[[int, str], None], exchange: Exchange = lambda *_: {}) -> Iterator[None]:
    """Watch the block from a thread. `give_up` takes a signal and the reason, and ends the process."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    # Python runs no signal handler while the main thread is blocked, but it does write to this pipe.
    signals, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    earlier = signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
    watchdog = _Watchdog(signals, give_up, exchange)
    _stop_flags.append(watchdog.stop_flag)
    watchdog.start()
    try:
        yield
    except OutageError as error:
        if not (number := watchdog.stop_flag[0]):
            raise
        logger.warning("%s", error)
        raise Stopped(number) from None
    finally:
        signal.set_wakeup_fd(earlier)
        os.write(wakeup, b"\0")
        watchdog.join()
        _stop_flags.remove(watchdog.stop_flag)
        os.close(signals)
        os.close(wakeup)


class _Watchdog(threading.Thread):
    def __init__(self, signals: int, give_up: Callable[[int, str], None], exchange: Exchange) -> None:
        super().__init__(name="rec-watchdog", daemon=True)
        self._signals, self._give_up, self._exchange = signals, give_up, exchange
        self.stop_flag = mmap.mmap(-1, 1)
        self._heard: dict[int, tuple[int, int]] = {}
        """For each other rank, its last count of looks, and our own count when that changed."""

    def run(self) -> None:
        stop, looks, position = 0, 0, None
        since, patience = time.monotonic(), SECONDS_TO_WARN
        while True:
            if select.select([self._signals], [], [], _SECONDS_PER_LOOK)[0]:
                if not (number := os.read(self._signals, 1)[0]):
                    return
                if not stop and number in (signal.SIGINT, signal.SIGTERM):
                    stop, since = number, time.monotonic()
                    self.stop_flag[0] = number
            looks += 1
            before, (position, line, is_waiting) = position, _look()
            if has_moved := position != before:
                since, patience = time.monotonic(), SECONDS_TO_WARN
            seconds, is_saving = time.monotonic() - since, _saving.is_set()
            own = RankState(line, is_waiting, has_moved or is_saving, looks)
            others = self._exchange(own, not has_moved)
            late = self._late(others, looks, is_saving) if is_waiting else {}
            is_hopeless = not is_saving or any(not (other and other.is_moving) for other in late.values())
            if stop and seconds >= SECONDS_TO_STOP and is_hopeless:
                self._give_up(stop, _describe(late, seconds) or f"stuck for {seconds:.0f} s at {line}")
            if seconds >= patience:
                patience *= 4
                # Rank 0 alone fits vocabularies and writes exports, which may take long.
                if late and not (late.keys() == {0} and late[0] and late[0].is_moving):
                    logger.warning("%s", _describe(late, seconds))

    def _late(
        self, others: dict[int, RankState | None], looks: int, is_saving: bool
    ) -> dict[int, RankState | None]:
        """The ranks that are not waiting too. One that has fallen silent has no state."""
        late: dict[int, RankState | None] = {}
        # Writing a large table may keep a rank's watchdog from running for a while.
        most_missed = SECONDS_TO_STOP / _SECONDS_PER_LOOK if is_saving else _LOOKS_TO_MISS
        for rank, other in others.items():
            if other and (rank not in self._heard or self._heard[rank][0] != other.looks):
                self._heard[rank] = other.looks, looks
            if not other or looks - self._heard[rank][1] >= most_missed:
                late[rank] = None
            elif not other.is_waiting:
                late[rank] = other
        return late


def _look() -> tuple[object, str, bool]:
    """The main thread's position, its innermost line outside the libraries, and whether it awaits ranks."""
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    frames = []
    while frame:
        frames.append(frame)
        frame = frame.f_back
    modules = [each.f_globals.get("__name__", "") for each in frames]
    is_library = (
        name.partition(".")[0] in {"torch", "torchrec", *sys.stdlib_module_names} for name in modules
    )
    shown = next((each for each, skipped in zip(frames, is_library, strict=True) if not skipped), frames[0])
    line = f"{shown.f_code.co_filename}:{shown.f_lineno}, in {shown.f_code.co_name}"
    # Holding the frames would keep their tensors alive, so only their addresses are compared.
    return [(id(each), each.f_lasti) for each in frames], line, modules[0].startswith(_COLLECTIVES)


def _describe(late: dict[int, RankState | None], seconds: float) -> str:
    return "\n  ".join(
        f"rank {rank} has kept the others waiting for {seconds:.0f} s, and "
        + (f"is at {other.line}" if other else "does not answer")
        for rank, other in late.items()
    )

"""Signals outside the training loop, which has its own way to stop."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from types import FrameType
from typing import NoReturn

from rec.cli.failure import Failure

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Terminated(BaseException):
    """Raised on SIGTERM, as `KeyboardInterrupt` is on Ctrl-C."""


@contextmanager
def handling(handler: Callable[[int, FrameType | None], None], *numbers: int) -> Iterator[None]:
    is_allowed = threading.current_thread() is threading.main_thread()
    earlier = {number: signal.signal(number, handler) for number in numbers if is_allowed}
    try:
        yield
    finally:
        for number, previous in earlier.items():
            signal.signal(number, previous)


def unwinding_on_sigterm() -> AbstractContextManager[None]:
    """Raise `Terminated` on SIGTERM, so that a half-written output is removed."""
    return handling(_terminate, signal.SIGTERM)


def _terminate(number: int, frame: FrameType | None) -> NoReturn:
    signal.signal(number, signal.SIG_IGN)
    raise Terminated


def stopped_unsaved(number: int, reason: str) -> Failure:
    """The failure of a command that hung after a signal had asked it to stop."""
    remedy = "It was ended without saving. A run resumes from its last checkpoint."
    return Failure(128 + number, f"{reason}\n  {remedy}")


def exit_now(status: int) -> NoReturn:
    """Exit without cleanup, as tearing down a group in the middle of a collective may hang or abort."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()
    os._exit(status)

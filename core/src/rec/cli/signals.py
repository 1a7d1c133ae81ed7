"""Signals outside the training loop, which has its own way to stop."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FrameType
from typing import NoReturn

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Terminated(BaseException):
    """To SIGTERM what `KeyboardInterrupt` is to Ctrl-C."""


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
    """So that half an output is removed, not left behind."""
    return handling(_terminate, signal.SIGTERM)


def _terminate(number: int, frame: FrameType | None) -> NoReturn:
    signal.signal(number, signal.SIG_IGN)
    raise Terminated

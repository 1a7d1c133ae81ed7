"""Stopping at a step's end when asked to by a signal."""

import signal
import threading
from types import FrameType
from typing import Any, Self

from rec.errors import Stopped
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

"""Threads that run ahead of their consumers, and stop together."""

import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import CancelledError
from contextlib import closing
from typing import Any, Generic, TypeVar

from rec.runtime.stopping import stop_signal

T = TypeVar("T")

_PATIENCE_SECONDS = 5.0
_PATIENCE_BEFORE_A_STOP = 1.0


class Prefetch(Generic[T]):
    """The items of a generator that runs in a thread, until the `cost` of those waiting reaches `budget`."""

    def __init__(self, items: Generator[T, None, None], budget: int, cost: Callable[[T], int]) -> None:
        self._budget = budget
        self._waiting: deque[tuple[T, int]] = deque()
        self._end: BaseException | None = None
        self._cancelled = False
        self._changed = threading.Condition()
        self.thread = threading.Thread(target=self._fill, args=(items, cost), name="rec-loader", daemon=True)

    def _fill(self, items: Generator[T, None, None], cost: Callable[[T], int]) -> None:
        end: BaseException = StopIteration()
        try:
            with closing(items):
                for item in items:
                    price = cost(item)
                    with self._changed:
                        self._waiting.append((item, price))
                        self._budget -= price
                        self._changed.notify()
                        self._changed.wait_for(lambda: self._budget > 0 or self._cancelled)
                        if self._cancelled:
                            return
        except BaseException as error:
            end = error
        with self._changed:
            self._end = end
            self._changed.notify()

    def __iter__(self) -> Iterator[T]:
        return self

    def is_ready(self, seconds: float | None = 0) -> bool:
        """Whether `next` would answer at once, after waiting this long for it."""
        with self._changed:
            return self._changed.wait_for(
                lambda: bool(self._waiting) or self._end is not None or self._cancelled, seconds
            )

    def __next__(self) -> T:
        with self._changed:
            self.is_ready(None)
            if self._cancelled:
                raise CancelledError
            if self._end is not None and not self._waiting:
                raise self._end
            item, price = self._waiting.popleft()
            self._budget += price
            self._changed.notify()
            return item

    def cancel(self) -> None:
        with self._changed:
            self._cancelled = True
            self._waiting.clear()
            self._changed.notify_all()


class Threads:
    """The threads of one pass over a source. One may be waiting on another, so all are cancelled at once."""

    def __init__(self) -> None:
        self._started: list[Prefetch[Any]] = []

    def prefetch(
        self, items: Generator[T, None, None], budget: int, cost: Callable[[T], int] = lambda _: 1
    ) -> Prefetch[T]:
        prefetch = Prefetch(items, budget, cost)
        self._started.append(prefetch)
        prefetch.thread.start()
        return prefetch

    def close(self) -> None:
        for prefetch in self._started:
            prefetch.cancel()
        # A reader that hangs in a call must not keep the job from ending.
        deadline = time.monotonic() + (_PATIENCE_BEFORE_A_STOP if stop_signal() else _PATIENCE_SECONDS)
        for prefetch in self._started:
            if prefetch.thread is not threading.current_thread():
                prefetch.thread.join(max(0.0, deadline - time.monotonic()))

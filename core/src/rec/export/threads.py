"""Working on several batches at once, with torch's threads shared out between them.

Threads that split one operation wait for the slowest at its end, and the loader keeps interrupting one of
them. Threads that have a batch each never wait.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from itertools import cycle
from typing import TypeVar

import torch

from rec.parsing.batch import Batch

T = TypeVar("T")


def on_threads(
    workers: Sequence[Callable[[Batch], T]], batches: Iterable[Batch]
) -> Generator[tuple[Batch, T], None, None]:
    """Each batch with its result, in order. A worker has one batch at a time; a lone one works right here."""
    if len(workers) == 1:
        yield from ((batch, workers[0](batch)) for batch in batches)
        return
    threads = torch.get_num_threads()
    started: deque[tuple[Batch, Future[T]]] = deque()
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, threads)
        pools = [
            ThreadPoolExecutor(1, "rec-scorer", torch.set_num_threads, ((threads + turn) // len(workers),))
            for turn in range(len(workers))
        ]
        for pool in pools:
            stack.callback(pool.shutdown, cancel_futures=True)
        for batch, (pool, work) in zip(batches, cycle(zip(pools, workers, strict=True))):
            started.append((batch, pool.submit(work, batch)))
            if len(started) == 2 * len(workers):
                oldest, result = started.popleft()
                yield oldest, result.result()
        yield from ((batch, result.result()) for batch, result in started)

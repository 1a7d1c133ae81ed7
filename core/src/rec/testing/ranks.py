"""Ranks as threads of one process."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from threading import Barrier, BrokenBarrierError
from typing import Any, TypeVar

from rec.runtime.world import World

T = TypeVar("T")

_PATIENCE_SECONDS = 60


@dataclass(frozen=True, kw_only=True)
class _ThreadWorld(World):
    barrier: Barrier
    values: list[Any]

    def gather(self, value: T) -> list[T]:
        self.values[self.rank] = value
        self.barrier.wait()
        gathered = list(self.values)
        self.barrier.wait()
        return gathered

    def from_leader(self, work: Callable[[], T]) -> T:
        result: Any = work() if self.is_leader else None
        return self.gather(result)[0]  # type: ignore[no-any-return]


def on_ranks(size: int, work: Callable[[World], T]) -> list[T]:
    """Each rank's result. If one fails, its error is raised, not that of a rank that waited for it."""
    barrier, values = Barrier(size, timeout=_PATIENCE_SECONDS), [None] * size

    def as_rank(rank: int) -> T:
        try:
            return work(_ThreadWorld(rank, size, barrier=barrier, values=values))
        except BaseException:
            barrier.abort()
            raise

    with ThreadPoolExecutor(size) as pool:
        ranks = [pool.submit(as_rank, rank) for rank in range(size)]
    for rank in sorted(ranks, key=lambda rank: isinstance(rank.exception(), BrokenBarrierError)):
        rank.result()
    return [rank.result() for rank in ranks]

"""The processes that share a job."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from rec.errors import portable

T = TypeVar("T")


def is_launched() -> bool:
    """Whether a launcher such as torchrun started this process as a rank."""
    return "MASTER_ADDR" in os.environ and "WORLD_SIZE" in os.environ


@dataclass(frozen=True)
class World:
    """This process's rank and the number of ranks, with the means to communicate between them.

    Every rank must call the same methods in the same order.
    """

    rank: int = 0
    size: int = 1
    group: Any = None
    """A gloo process group for small messages. One process needs none."""

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in rank order, on every rank."""
        if self.size == 1:
            return [value]
        import torch.distributed as dist

        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self.group)
        return values

    def from_leader(self, work: Callable[[], T]) -> T:
        """Do `work` on rank 0 alone. All ranks get its result, or raise its error."""
        if self.size == 1:
            return work()
        import torch.distributed as dist

        outcome: list[Any] = [None, None]
        if self.is_leader:
            try:
                outcome[0] = work()
            except Exception as error:
                dist.broadcast_object_list([None, portable(error, "On rank 0")], src=0, group=self.group)
                raise
        dist.broadcast_object_list(outcome, src=0, group=self.group)
        if outcome[1] is not None:
            raise outcome[1]
        result: T = outcome[0]
        return result

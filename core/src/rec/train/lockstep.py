"""Keeping ranks in step when their data is unequal."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist
from torchrec.streamable import Pipelineable

from rec.data.batch import Batch
from rec.model.task import Task
from rec.world import World


@dataclass
class Turn(Pipelineable):  # type: ignore[misc]
    """One rank's part in a step that all ranks take."""

    batch: Batch
    is_blank: bool
    """This rank has no rows left, and only serves its tables to the others."""
    rows: int
    """Over all ranks."""
    total_weights: list[float]
    """Each task's sample weights, summed over all ranks."""

    def to(self, device: torch.device, non_blocking: bool = False) -> "Turn":
        return replace(self, batch=self.batch.to(device, non_blocking=non_blocking))

    def record_stream(self, stream: torch.Stream) -> None:
        self.batch.record_stream(stream)


def lockstep(batches: Iterator[Batch], blank: Batch, tasks: Sequence[Task], world: World) -> Iterator[Turn]:
    """Yield turns until every rank has run out."""
    while True:
        batch = next(batches, None)
        own = (
            [0.0] * (1 + len(tasks))
            if batch is None
            else [batch.size, *(t.total_weight(batch) for t in tasks)]
        )
        rows, *total_weights = sum_over_ranks(own, world)
        if not rows:
            return
        yield Turn(blank if batch is None else batch, batch is None, int(rows), total_weights)


def sum_over_ranks(values: list[float], world: World) -> list[float]:
    if world.size == 1:
        return values
    totals = torch.tensor(values, dtype=torch.float64)
    dist.all_reduce(totals, group=world.group)
    return totals.tolist()

"""Keeping ranks in step when their data is unequal."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count, islice

import torch
import torch.distributed as dist

from rec.errors import Stopped
from rec.model.target import Target
from rec.parsing.batch import Batch
from rec.runtime.stopping import interruptible
from rec.runtime.world import World


@dataclass
class MicroBatch:
    """One rank's batch in a pass that all ranks make. A step is one of these, or several that accumulate."""

    batch: Batch
    is_blank: bool
    """This rank has no rows left, and only serves its tables to the others."""
    step: int
    """Steps before this one."""
    left_in_step: int
    """In this step, after this micro-batch."""
    rows: int
    """Of the whole step, over all ranks."""
    total_weights: list[float]
    """Each target's sample weights, summed likewise."""

    def to(self, device: torch.device, non_blocking: bool = False) -> "MicroBatch":
        return replace(self, batch=self.batch.to(device, non_blocking=non_blocking))

    def record_stream(self, stream: torch.Stream) -> None:
        self.batch.record_stream(stream)


def lockstep(
    batches: Iterator[Batch],
    blank: Batch,
    world: World,
    *,
    targets: Sequence[Target] = (),
    first_step: int = 0,
    batches_per_step: int = 1,
) -> Iterator[MicroBatch]:
    """Yield micro-batches until every rank has run out, or any is asked to stop. The caller checks which."""
    for step in count(first_step):
        taken = interruptible(lambda: list(islice(batches, batches_per_step)))
        own = [] if isinstance(taken, Stopped) else taken
        sizes = [batch.size for batch in own] + [0] * (batches_per_step - len(own))
        weights = [sum(target.total_weight(batch) for batch in own) for target in targets]
        is_stopping, *totals = sum_over_ranks([isinstance(taken, Stopped), *sizes, *weights], world)
        rows = [int(size) for size in totals[:batches_per_step] if size]
        # The other ranks drop their batches too, so that the resumed run makes the very same step.
        if is_stopping or not rows:
            return
        for index in range(len(rows)):
            batch = own[index] if index < len(own) else blank
            yield MicroBatch(
                batch, batch is blank, step, len(rows) - index - 1, sum(rows), totals[batches_per_step:]
            )


def sum_over_ranks(values: list[float], world: World) -> list[float]:
    if world.size == 1:
        return values
    totals = torch.tensor(values, dtype=torch.float64)
    dist.all_reduce(totals, group=world.group)
    return totals.tolist()

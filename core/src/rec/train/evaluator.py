"""Metrics over the whole evaluation data."""

from collections.abc import Sequence
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING, Literal

import torch

from rec.errors import RecError
from rec.job.schema import Job
from rec.job.targets import metrics_of
from rec.loading.loader import Loader
from rec.metrics.tally import evaluation_of
from rec.model.target import Target
from rec.model.unknown import UnknownTotals, count_unknown
from rec.parsing.batch import Batch
from rec.plugins.hooks import Evaluation
from rec.runtime.stopping import on_leader
from rec.runtime.world import World
from rec.train.interruptions import check_stop
from rec.train.lockstep import lockstep
from rec.train.training_state import TrainingState, diverged

if TYPE_CHECKING:
    from rec.task.network import NetworkTask


class Measurement:
    """The metrics of one pass over evaluation rows. A subclass may measure something other than scores."""

    def __init__(self, job: Job, targets: Sequence[Target], step: int) -> None:
        self.step = step
        self.metrics = [(target, metrics_of(job, target)) for target in targets]
        self.rows = 0
        """How many rows this rank has added."""

    def add(self, batch: Batch, predictions: Sequence[torch.Tensor]) -> None:
        """Count a batch, given each target's scores."""
        self.rows += batch.size
        for (target, metrics), scores in zip(self.metrics, predictions, strict=True):
            self.require_finite(scores)
            metrics.add(target.outcome(scores, batch))

    def require_finite(self, scores: torch.Tensor) -> None:
        if not scores.isfinite().all():
            raise diverged("some scores are NaN or infinite", self.step)

    def result(self, key: Literal["eval", "test"], loader: Loader, notes: Sequence[str] = ()) -> Evaluation:
        """The evaluation of the rows that `loader` gave to all ranks. Every rank calls this."""
        world = loader.dataset.world
        if not (rows := sum(world.gather(self.rows))):
            raise RecError(
                "the source has no rows", where=f"data.{key}", remedy="Point it at data, or remove it."
            )
        return evaluation_of(
            self.metrics,
            world,
            step=self.step,
            rows=rows,
            source=f"data.{key}",
            weight_fields=loader.dataset.parser.sample_weight_fields,
            notes=notes,
        )


class Evaluator:
    """Measures a network. It is made before training starts, so that a fault in the source shows at once."""

    def __init__(self, task: "NetworkTask", world: World, rows: Literal["eval", "test"] = "eval") -> None:
        self._task, self._world, self._rows = task, world, rows
        self._loader = task.loader(rows, world)
        self._blank = task.blank_batch()

    def is_outdated(self) -> bool:
        """Whether the next evaluation will plan its source anew, and so may read other rows."""
        return self._loader.is_outdated()

    @torch.no_grad()
    def evaluate(self, training: TrainingState, step: int) -> Evaluation:
        network = training.network
        training.sync_buffers()
        network.head.eval()
        create = partial(self._task.create_measurement, network, training.device, step)
        # A task may read a source here. Several ranks cannot leave it together, but they have just saved.
        measurement = on_leader(self._world, create) if self._world.size == 1 else create()
        unknown = UnknownTotals(partial(count_unknown, network=network))
        with closing(self._loader.batches()) as batches:
            for micro_batch in lockstep(batches, self._blank, self._world):
                predictions = network.for_metrics(micro_batch.batch.to(training.device))
                if not micro_batch.is_blank:
                    unknown.add(micro_batch.batch)
                    measurement.add(micro_batch.batch, predictions)
        check_stop(self._world)
        return measurement.result(self._rows, self._loader, unknown.warnings(self._world))

"""The metrics of one evaluation."""

from collections.abc import Sequence
from typing import Literal

import torch

from rec.errors import RecError
from rec.job.schema import Job
from rec.job.targets import metrics_of
from rec.loading.loader import Loader
from rec.metrics.tally import evaluation_of
from rec.model.target import Target
from rec.parsing.batch import Batch
from rec.plugins.hooks import Evaluation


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


def diverged(what: str, step: int) -> RecError:
    remedy = "Lower the learning rates, or scale large raw features. Earlier checkpoints are intact."
    return RecError(what, where=f"step {step}", remedy=remedy)

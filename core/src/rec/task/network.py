"""The tasks whose model is a network of tables and layers, trained by the gradient loop.

The methods that train import the loop themselves. It needs TorchRec, which opening an export must not load.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import nn

from rec.checkpoint.checkpoint import Checkpoint
from rec.embedding.tables import Table
from rec.errors import RecError
from rec.export.format import Export
from rec.export.load import ExportedModel
from rec.export.network import NetworkExport, write_network
from rec.export.portable import try_portable
from rec.features.fitting.fit import Fitted
from rec.features.spec import FeatureSpec
from rec.job.compare import has_same_warm_start
from rec.job.schema import Job
from rec.model.base import BaseModel, MultiTaskRank
from rec.model.layout import Layout
from rec.model.network import Network
from rec.parsing.batch import Batch
from rec.parsing.parser import blank_batch
from rec.plugins.hooks import Evaluation
from rec.runtime.world import World
from rec.task.base import Checked, Measured, Run, create_task
from rec.task.features import FeatureTask
from rec.train.learned_rows import require_unlearned
from rec.train.measurement import Measurement
from rec.train.warm_start.base import WarmSource

logger = logging.getLogger(__name__)

SetRows = Callable[[Table, torch.Tensor, torch.Tensor], None]
"""The type of a function that sets rows of a table to new vectors, and clears their optimizer state."""


class NetworkTask(FeatureTask):
    """The base class of tasks that train a network by gradient descent.

    It supplies sharded tables, optimizers, checkpoints, warm starts and the export of the weights. A subclass
    says how its model is built, and may change the network, the targets and the measurement.
    """

    takes: ClassVar[tuple[str, ...]] = ("features", "feature_groups", "loss", "train", "export")
    network_class: ClassVar[type[Network]] = Network

    _layout: Layout | None = None

    def validate(self) -> None:
        super().validate()
        train = self.job.train
        if self.job.data.train.is_endless:
            by_epoch = {f"{key}.by_epoch": schedule.by_epoch for key, schedule in train.schedules.items()}
            for key in (
                key for key, is_set in ({"train.num_epochs": train.num_epochs} | by_epoch).items() if is_set
            ):
                remedy = "Remove it, or read the source only up to its current end."
                raise RecError("an endless source has no epochs", where=key, remedy=remedy)
        self.layout  # noqa: B018 (Building it checks the groups.)

    @property
    def layout(self) -> Layout:
        """The model's groups and tables. Their sizes are final once the features are fitted."""
        self._layout = self._layout or self.create_layout(self.parser("predict").specs)
        return self._layout

    def create_layout(self, specs: Sequence[FeatureSpec], **options: Any) -> Layout:
        job, outputs = self.job, max(target.loss.outputs for target in self.create_targets())
        groups, named = job.model.component.groups(job.model), job.model.component.reads(job.model)
        options["dropout"] = job.model.variational_dropout
        return Layout(specs, groups, job.feature_groups, outputs, job.model.sequences, named=named, **options)

    def unscaled_features(self) -> list[str]:
        names: list[str] = self.job.model.component.unscaled(self.job.model)
        return names

    def create_model(self, layout: Layout) -> BaseModel:
        """The job's model, with new weights."""
        model: BaseModel = self.job.model.component(self.job.model, layout)
        return model

    def create_network(self, lookups: nn.Module, device: torch.device) -> Network:
        """A new model with its targets, over the tables in `lookups`."""
        layout = self.layout
        try:
            model = self.create_model(layout)
        except RecError as error:
            raise error.within("model") from None
        return self.network_class(lookups, model, layout, self.create_targets(), device)

    def blank_batch(self) -> Batch:
        """What a rank sends through the network when it has no rows left."""
        return blank_batch(self.parser("predict"))

    def create_measurement(self, network: Network, device: torch.device, step: int) -> Measurement:
        """The metrics of one evaluation of the network. Every rank calls this."""
        return Measurement(self.job, network.targets, step)

    def start_from(self, source: WarmSource) -> None:
        """Take over from the source of a warm start whatever is neither a weight nor a fitted feature."""

    def begin_epoch(self, done: int, network: Network, device: torch.device, set_rows: SetRows) -> None:
        """Renew what the task derives from the weights, before the rows after `done` epochs are read.

        Every rank calls this, and again when a run resumes within that epoch. So keep the result in
        `prepared_files`, with a note of the epoch that it is for.
        """

    def check_machine(self, world: World) -> None:
        from rec.train.check import check_placement

        check_placement(self, world)

    def check(self, limit: int) -> Checked:
        from rec.train.check import try_network

        self.prepare(limit=limit)
        return Checked(feature_rows=self.feature_rows(limit), **try_network(self))

    def fit(self, run: Run) -> None:
        from rec.train.trainer import Trainer
        from rec.train.warm_start.start import WarmStart

        job, world, start = self.job, run.world, run.start
        if start and job.train.warm_start and not has_same_warm_start(start.job, job):
            logger.warning("train.warm_start has no effect, since this model_dir already holds a run.")
        world.from_leader(lambda: try_portable(self))
        warm = WarmStart(job.train.warm_start, world) if job.train.warm_start and not start else None
        if warm:
            if warm.source.checkpoint:
                require_unlearned(job, warm.source.checkpoint, world)
            self.start_from(warm.source)
        # Encoded rows go with what was fitted when they were encoded. Raw ones may have changed since.
        is_raw = job.data.fg_mode in ("dag", "normal")
        self.prepare(world, save=True, anew=is_raw, previous=warm.fitted if warm else None)
        trainer = Trainer(self, run)
        if start:
            trainer.training.restore(start)
        else:
            trainer.training.initialize()
        if warm:
            warm.load_into(trainer.training, self)
            trainer.training.average.restart()
        if world.size > 1:
            logger.info("%s", trainer.training.plan.rstrip())
        run.begin(trainer.training.plan)
        trainer.fit()

    def evaluate(self, checkpoint: Checkpoint, rows: Measured, world: World) -> Evaluation:
        from rec.train.evaluator import Evaluator
        from rec.train.training_state import TrainingState

        evaluator, training = Evaluator(self, world, rows), TrainingState(self, world)
        training.load_weights(checkpoint)
        return evaluator.evaluate(training, checkpoint.step)

    def export(self, checkpoint: Checkpoint, folder: Path) -> Mapping[str, Any]:
        return write_network(self, checkpoint.read, folder)

    def open(self, export: Export) -> ExportedModel:
        return NetworkExport(self, export)

    def _use_fitted(self, fitted: Fitted) -> None:
        super()._use_fitted(fitted)
        self._layout = None


class RankingTask(NetworkTask):
    """The task of ranking models, which score each row and learn from its labels."""

    def create_model(self, layout: Layout) -> BaseModel:
        model_class = self.job.model.component
        outputs = {target.name: target.loss.outputs for target in self.create_targets()}
        sizes = outputs if issubclass(model_class, MultiTaskRank) else outputs[""]
        model: BaseModel = model_class(self.job.model, layout, sizes)
        return model


def plan_tables(
    job: Job, *, nodes: int = 1, nproc: int = 1, memory_gib: float = 256, gpu_memory_gib: float | None = None
) -> str:
    """Where a run on `nodes` machines of `nproc` ranks each would put the job's tables, as text.

    The cluster need not exist, and no table is allocated. Without `gpu_memory_gib`, ranks train on CPUs.
    Tables that would not fit are a `RecError`.
    """
    from rec.train.placement import Cluster, Placement

    if not isinstance(task := create_task(job), NetworkTask):
        raise RecError(f"{job.model.type} has no tables to place", where="model")
    task.prepare(scale=False)
    device, gpu_bytes = ("cuda", int(gpu_memory_gib * 2**30)) if gpu_memory_gib else ("cpu", None)
    cluster = Cluster(device, nodes * nproc, nproc, int(memory_gib * 2**30), gpu_bytes)
    placement = Placement(job, task.layout.tables, cluster)
    return placement.describe(placement.plan())

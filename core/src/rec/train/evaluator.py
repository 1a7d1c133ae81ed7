"""Metrics over the whole evaluation data."""

from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING, Literal

import torch

from rec.model.unknown import UnknownTotals, count_unknown
from rec.plugins.hooks import Evaluation
from rec.runtime.stopping import on_leader
from rec.runtime.world import World
from rec.train.interruptions import check_stop
from rec.train.lockstep import lockstep
from rec.train.training_state import TrainingState

if TYPE_CHECKING:
    from rec.task.network import NetworkTask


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

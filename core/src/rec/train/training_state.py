"""A sharded network with its optimizers: all that a checkpoint holds."""

import logging
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from rec.checkpoint.checkpoint import Checkpoint
from rec.embedding.cpu_tables import CpuTables
from rec.embedding.tables import Table
from rec.embedding.zero_collision import ID_MAPS
from rec.runtime.ranks import local_device
from rec.runtime.world import World
from rec.train.averaging import WeightAverage
from rec.train.objective import Objective
from rec.train.optimizers import Optimizers
from rec.train.placement import Cluster, Placement
from rec.train.sharding import empty_caches, fill_rows, local_shards, shard
from rec.train.task_state import fit_label_scales

if TYPE_CHECKING:
    from rec.task.network import NetworkTask

logger = logging.getLogger(__name__)


class TrainingState:
    """Its tables hold nothing of use until `initialize`, `load_weights` or `restore`."""

    def __init__(self, task: "NetworkTask", world: World) -> None:
        self.device = local_device()
        job, layout = task.job, task.layout
        self._task, self._world, self._seed = task, world, job.seed
        if layout.unused:
            logger.warning("The model does not use these features: %s", ", ".join(layout.unused))
        self.tables = layout.tables
        placement = Placement(job, self.tables, Cluster.here(self.device, world.size))
        if self.tables and not placement.kernel:
            logger.info(
                "%s, so tables are trained unfused: every rank holds them whole.", placement.no_kernel
            )
        plans = world.from_leader(placement.plan)
        self.has_shards = bool(plans)
        self.plan = placement.describe(plans)
        self._lookups = CpuTables(self.tables) if placement.is_unsharded else placement.lookups
        torch.manual_seed(job.seed)
        self.network = task.create_network(self._lookups, self.device)
        self.objective = Objective(self.network, self.device, world)
        if not placement.is_unsharded:
            self.objective = shard(self.objective, placement, plans, self.device)
        self.optimizers = Optimizers(job.train, self.network.head, self._lookups, self.device)
        self.average = WeightAverage(self.network.head, job.train.ema_decay)

    def initialize(self) -> None:
        weights = self.weights()
        for table in self.tables:
            for values, (row, column) in local_shards(weights[table.key]):
                table.initialize(values, row, column, self._seed)
        if self._task.job.data.conventions != "pyfg":
            fit_label_scales(self._task, self.network.targets, self._world)

    def sync_buffers(self) -> None:
        """Give every rank the leader's running statistics, so that all hold the same model."""
        if self._world.size > 1:
            for buffer in self.network.head.buffers():
                dist.broadcast(buffer, src=0)

    def weights(self) -> dict[str, Any]:
        """The tensors themselves, which may be read or written until the next look-up."""
        if isinstance(self._lookups, CpuTables):
            return self.network.layer_state() | self._lookups.weights
        for collection in self._lookups.shardable().values():
            empty_caches(collection)
        tables = {
            table.key: collection.state_dict()[weight] for table, collection, weight in self._lookups.places()
        }
        return self.network.layer_state() | tables

    def state(self) -> dict[str, Any]:
        return self.weights() | self.average.state() | self.network.id_maps.state() | self.optimizers.state()

    def load_weights(self, checkpoint: Checkpoint) -> None:
        unsaved = self.network.unsaved_task_state(checkpoint.entries)
        checkpoint.load({name: value for name, value in self.weights().items() if name not in unsaved})
        self.network.id_maps.load_state(checkpoint.read(lambda name: name.startswith(ID_MAPS)))

    def restore(self, checkpoint: Checkpoint) -> None:
        self.load_weights(checkpoint)
        self.average.restore(checkpoint)
        checkpoint.load(self.optimizers.fused_state)
        self.optimizers.load_unfused(checkpoint.read(self.optimizers.holds_unfused), checkpoint.state.step)

    def has_finite_layers(self) -> bool:
        return all(bool(value.isfinite().all()) for value in self.network.layer_state().values())

    def reset_rows(self, table: Table, rows: Tensor, step: int) -> None:
        """A row that has passed to another id starts afresh."""
        self.set_rows(table, rows, table.draw(len(rows), f"{self._seed}/step {step}"))

    @torch.no_grad()
    def set_rows(self, table: Table, rows: Tensor, vectors: Tensor) -> None:
        rows, whole = rows.to(self.device), pad(vectors.to(self.device), (0, table.width - vectors.shape[1]))
        fill_rows(self.weights()[table.key], rows, whole)
        self.optimizers.reset_rows(table, rows)

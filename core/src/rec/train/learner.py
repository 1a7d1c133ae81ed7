"""A sharded network with its optimizers: what takes a step, and what a checkpoint holds."""

import hashlib
import logging
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from rec.errors import RecError
from rec.job.assemble import create_layout, create_network, create_parser
from rec.job.schema import Job
from rec.model.id_maps import ID_MAPS
from rec.model.lookups import Lookups
from rec.model.network import Network
from rec.model.optimizer import BaseOptimizer, FusedKernel
from rec.model.tables import Table
from rec.ranks import local_device
from rec.train.checkpoint import Checkpoint
from rec.train.lockstep import Turn, sum_over_ranks
from rec.train.optimizers import Optimizers
from rec.train.sharding import fill_rows, local_shards, shard
from rec.world import World

logger = logging.getLogger(__name__)


class Objective(nn.Module):
    """This rank's share of the weighted mean loss over all ranks' rows."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, turn: Turn) -> Tensor:
        outputs = self.network(turn.batch)
        if turn.is_blank:
            return torch.stack([output.sum() for output in outputs]).sum() * 0
        shares = [
            task.total_loss(output, turn.batch) / (total_weight or 1)
            for task, output, total_weight in zip(
                self.network.tasks, outputs, turn.total_weights, strict=True
            )
        ]
        return torch.stack(shares).sum()


class Learner:
    def __init__(self, job: Job, world: World) -> None:
        self.device = local_device()
        self._world, self._seed = world, job.seed
        dense, sparse = (
            config.component(config) for config in (job.train.dense_optimizer, job.train.sparse_optimizer)
        )
        kernel = _kernel_on(self.device, sparse)

        layout = create_layout(job, create_parser(job, "train").specs)
        if layout.unused:
            logger.warning("The model does not use these features: %s", ", ".join(layout.unused))
        self.tables = layout.tables
        self._lookups = Lookups(
            self.tables, replicated=[table.name for table in self.tables if not kernel or not table.trainable]
        )
        torch.manual_seed(job.seed)
        self.network = create_network(job, layout, self._lookups, self.device)
        self._objective = shard(
            Objective(self.network), self._lookups, kernel, job.data.batch_size, world, self.device
        )
        self.optimizers = Optimizers(self.network.head, self._lookups, dense, sparse, kernel)

    def initialize(self) -> None:
        weights = self.weights()
        for table in self.tables:
            for values, (row, column) in local_shards(weights[table.key]):
                table.initialize(values, row, column, self._seed)

    def step(self, turn: Turn, number: int) -> float:
        """Learn from one turn, and give the loss over all ranks."""
        self._reseed(number)
        self.network.id_maps.observe(turn.batch, self._world, partial(self._reset_rows, step=number))
        turn = turn.to(self.device, non_blocking=True)
        turn.batch = self.network.id_maps.remap(turn.batch)
        self._set_mode(turn)
        loss = self._objective(turn)
        # DDP and TorchRec both divide gradients by the number of ranks.
        (loss * self._world.size).backward()
        self.optimizers.step()
        return sum_over_ranks([loss.item()], self._world)[0]

    def settle(self) -> None:
        """Give every rank the leader's running statistics, so that all hold the same model."""
        if self._world.size > 1:
            for buffer in self.network.head.buffers():
                dist.broadcast(buffer, src=0)

    def weights(self) -> dict[str, Any]:
        tables = {
            table.key: collection.state_dict()[weight] for table, collection, weight in self._lookups.places()
        }
        return self.network.layer_state() | tables

    def state(self) -> dict[str, Any]:
        return self.weights() | self.network.id_maps.state() | self.optimizers.state()

    def load_weights(self, checkpoint: Checkpoint) -> None:
        checkpoint.load(self.weights())
        self.network.id_maps.load_state(checkpoint.read(lambda name: name.startswith(ID_MAPS)))

    def restore(self, checkpoint: Checkpoint) -> None:
        self.load_weights(checkpoint)
        checkpoint.load(self.optimizers.fused_state)
        self.optimizers.load_unfused(checkpoint.read(self.optimizers.holds_unfused), checkpoint.state.step)

    def has_finite_layers(self) -> bool:
        return all(bool(value.isfinite().all()) for value in self.network.layer_state().values())

    def _reset_rows(self, table: Table, rows: Tensor, step: int) -> None:
        """A row that has passed to another id starts afresh."""
        fresh = table.draw(len(rows), f"{self._seed}/step {step}").to(self.device)
        fill_rows(self.weights()[table.key], rows, fresh)
        self.optimizers.reset_rows(table, rows)

    def _set_mode(self, turn: Turn) -> None:
        """Batch norm can learn nothing from a single row, and must learn nothing from a blank one."""
        self.network.head.train()
        if turn.batch.size == 1:
            for module in self.network.head.modules():
                if isinstance(module, nn.modules.batchnorm._BatchNorm):
                    module.eval()

    def _reseed(self, step: int) -> None:
        """Random draws follow from the step, so a checkpoint holds them for any number of ranks."""
        digest = hashlib.blake2b(f"{self._seed}/{step}/{self._world.rank}".encode(), digest_size=7).digest()
        torch.default_generator.manual_seed(int.from_bytes(digest))
        if self.device.type == "cuda":
            torch.cuda.manual_seed(int.from_bytes(digest))


def diverged(what: str, step: int) -> RecError:
    remedy = "Lower the learning rates, or scale large raw features. Earlier checkpoints are intact."
    return RecError(what, where=f"step {step}", remedy=remedy)


def _kernel_on(device: torch.device, optimizer: BaseOptimizer) -> FusedKernel | None:
    kernel = optimizer.fused()
    if kernel and (device.type == "cuda" or not kernel.needs_gpu):
        return kernel
    logger.info(
        "%s has no fused kernel on %s, so tables are trained unfused: every rank holds them whole.",
        optimizer.config.type,
        device.type,
    )
    return None

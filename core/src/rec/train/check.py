"""Trying a network on a few batches, without training or writing anything."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch

from rec.checkpoint.store import CheckpointStore
from rec.embedding.plain_lookups import PlainLookups
from rec.embedding.zero_collision import IdMaps
from rec.errors import RecError
from rec.export.portable import try_portable
from rec.job.schema import Job
from rec.model.network import Network
from rec.parsing.batch import Batch
from rec.runtime.ranks import local_device
from rec.runtime.world import World
from rec.train.optimizers import group_parameters
from rec.train.placement import Cluster, Placement, unfused_copies

if TYPE_CHECKING:
    from rec.task.network import NetworkTask


@torch.no_grad()
def try_network(task: "NetworkTask") -> dict[str, Any]:
    """Send a few batches of each source through the layers. The result has the fields of `Checked`."""
    job, layout, cpu = task.job, task.layout, torch.device("cpu")
    # The real tables may need a cluster. One row each is enough to run the layers.
    lookups = PlainLookups(
        layout.tables, {table.name: torch.zeros(1, table.width) for table in layout.tables}
    )
    network = task.create_network(lookups, cpu).eval()
    network.id_maps = IdMaps([], cpu)
    if not CheckpointStore(job, World()).has_any():
        for table in layout.tables:
            table.pretrained_vectors()
    rows = {
        key: sum(_try(batch, key == "train", network) for batch in task.trial_batches(key))
        for key in task.row_keys
    }
    try_portable(task)
    placement = Placement(job, layout.tables, Cluster.here(local_device(), 1))
    return {
        "rows": rows,
        "tables": layout.tables,
        "training_bytes": {table.name: placement.training_bytes(table) for table in layout.tables},
        "layer_parameters": sum(parameter.numel() for parameter in network.head.parameters()),
        "unused_features": layout.unused,
        "misfit": _misfit(placement),
    }


def _misfit(placement: Placement) -> RecError | None:
    try:
        placement.plan()
    except RecError as error:
        error.remedy += " All else is in order. To size the job for a cluster, use rec plan."
        return error
    return None


def check_placement(task: "NetworkTask", world: World) -> None:
    """Before any data is read, refuse layers that do not fit and tables that cannot be trained here."""
    job, layout = task.job, task.layout
    cluster = Cluster.here(local_device(), world.size)
    with _layers_within(cluster.rank_memory, job):
        network = task.create_network(torch.nn.Identity(), torch.device("cpu"))
    group_parameters(job.train, network.head)
    Placement(job, layout.tables, cluster)


@contextmanager
def _layers_within(memory: int, job: Job) -> Iterator[None]:
    """Count parameters before they are filled. Linux grants too much memory, and later kills its user."""
    optimizer = job.train.dense_optimizer
    copies, sizes = unfused_copies(optimizer.component(optimizer)), dict[int, int]()

    def count(module: torch.nn.Module, name: str, parameter: torch.nn.Parameter) -> None:
        if not torch.nn.parameter.is_lazy(parameter):
            sizes[id(parameter)] = parameter.nbytes * (copies if parameter.requires_grad else 1)
        if (needed := sum(sizes.values())) > memory:
            raise RecError(
                f"training the layers takes at least {needed / 2**30:,.1f} GiB of memory on every rank, "
                f"and one has {memory / 2**30:,.1f} GiB",
                remedy="Make the layers smaller, or use more memory.",
            )

    with torch.nn.modules.module.register_module_parameter_registration_hook(count):
        yield


def _try(batch: Batch, is_training: bool, network: Network) -> int:
    for ids in batch.sparse_features.values():
        ids.values().zero_()
    if is_training:
        for target, outputs in zip(network.targets, network(batch).per_target, strict=True):
            target.total_loss(outputs, batch)
    else:
        network.for_metrics(batch)
    return batch.size

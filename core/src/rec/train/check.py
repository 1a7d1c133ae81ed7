"""Trying a job on a few batches, without training or writing anything."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import get_args

import torch

from rec.checkpoint.model_dir import ModelDir
from rec.checkpoint.resuming import find_start
from rec.checkpoint.store import CheckpointStore
from rec.embedding.plain_lookups import PlainLookups
from rec.embedding.tables import Table
from rec.embedding.zero_collision import IdMaps
from rec.errors import RecError
from rec.export.portable import try_portable
from rec.io.overlap import require_unseen
from rec.job.assemble import Rows, create_dataloader, create_layout, create_network, create_parser
from rec.job.catalogue import with_catalogue
from rec.job.figures import Figures, feature_figures
from rec.job.fitting import with_fitted
from rec.job.schema import Job
from rec.model.network import Network
from rec.model.towers import MatchNetwork
from rec.runtime.ranks import local_device
from rec.runtime.world import World
from rec.train.parameter_groups import group_parameters
from rec.train.placement import Cluster, Placement, unfused_copies

BATCHES = 3


@dataclass(frozen=True)
class Checked:
    rows: dict[str, int]
    """How many were tried, by source."""
    tables: list[Table]
    training_bytes: dict[str, int]
    """Of each table, with its optimizer's state."""
    layer_parameters: int
    unused_features: list[str]
    figures: Figures
    misfit: RecError | None
    """Why the tables cannot be trained on this machine. They may still suit a cluster."""


@torch.no_grad()
def check(job: Job, limit: int) -> Checked:
    """Vocabularies and figures come from the first `limit` rows."""
    check_placement(job, World())
    require_unseen(job.data)
    ModelDir(job).check()
    store = CheckpointStore(job, World())
    start, job = find_start(store, World()), store.job
    job = with_catalogue(start.knowing_job(job) if start else with_fitted(job, World(), limit=limit))
    layout = create_layout(job, create_parser(job, "train").specs)
    # The real tables may need a cluster. One row each is enough to run the layers.
    lookups = PlainLookups(
        layout.tables, {table.name: torch.zeros(1, table.width) for table in layout.tables}
    )
    network = create_network(job, layout, lookups, torch.device("cpu")).eval()
    network.id_maps = IdMaps([], torch.device("cpu"))
    if not start:
        for table in layout.tables:
            table.pretrained_vectors()
    rows = {mode: _try(job, mode, network) for mode in get_args(Rows) if getattr(job.data, mode)}
    try_portable(job)
    placement = Placement(job, layout.tables, Cluster.here(local_device(), 1))
    return Checked(
        rows,
        layout.tables,
        {table.name: placement.training_bytes(table) for table in layout.tables},
        sum(parameter.numel() for parameter in network.head.parameters()),
        layout.unused,
        feature_figures(job, limit),
        _misfit(placement),
    )


def _misfit(placement: Placement) -> RecError | None:
    try:
        placement.plan()
    except RecError as error:
        error.remedy += " All else is in order. To size the job for a cluster, use rec plan."
        return error
    return None


def check_placement(job: Job, world: World) -> None:
    """Before any data is read, refuse layers that do not fit and tables that cannot be trained here."""
    layout = create_layout(job, create_parser(job, "train").specs)
    cluster = Cluster.here(local_device(), world.size)
    with _layers_within(cluster.rank_memory, job):
        network = create_network(job, layout, torch.nn.Identity(), torch.device("cpu"))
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


def _try(job: Job, mode: Rows, network: Network) -> int:
    rows = 0
    data = job.data.model_copy(update={"train": job.data.train.up_to_now(), "shuffle": False})
    with closing(create_dataloader(job.model_copy(update={"data": data}), mode).batches()) as batches:
        for batch in islice(batches, BATCHES):
            for ids in batch.sparse_features.values():
                ids.values().zero_()
            if mode == "train":
                for task, outputs in zip(network.tasks, network(batch).per_task, strict=True):
                    task.total_loss(outputs, batch)
            else:
                (network.user_vectors if isinstance(network, MatchNetwork) else network)(batch)
            rows += batch.size
    if not rows and not getattr(job.data, mode).is_endless:
        raise RecError("the source gave no batch", where=f"data.{mode}", remedy="Point it at data.")
    return rows

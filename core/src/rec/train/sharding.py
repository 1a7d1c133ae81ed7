"""Placing tables on ranks, with TorchRec's planner."""

import os
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch import Tensor, nn
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.model_parallel import DefaultDataParallelWrapper
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.planner.storage_reservations import FixedPercentageStorageReservation
from torchrec.distributed.planner.types import PlannerError
from torchrec.distributed.types import ShardedTensor, ShardingEnv, ShardingPlan

from rec.errors import RecError
from rec.model.lookups import Lookups
from rec.model.optimizer import FusedKernel
from rec.world import World


def shard(
    root: nn.Module,
    lookups: Lookups,
    kernel: FusedKernel | None,
    batch_size: int,
    world: World,
    device: torch.device,
) -> Any:
    """Give `root`'s tables their memory, on the ranks that the planner picks, and replicate the rest."""
    fused = {"optimizer": EmbOptimType(kernel.name), **kernel.options} if kernel else {}
    sharders = [
        EmbeddingBagCollectionSharder(fused_params=fused),
        EmbeddingCollectionSharder(fused_params=fused),
    ]
    shardable = lookups.shardable()
    plans = (
        world.from_leader(lambda: _plan(lookups, sharders, batch_size, world, device)) if shardable else {}
    )
    paths = {module: path for path, module in root.named_modules()}
    for key, collection in lookups.collections.items():
        if key not in shardable:
            collection.to_empty(device=device)
    for table, collection, weight in lookups.places():
        collection.get_parameter(weight).requires_grad_(table.trainable)
    return DistributedModelParallel(
        root,
        env=ShardingEnv.from_process_group(dist.group.WORLD),
        device=device,
        plan=ShardingPlan({paths[module]: plans[key] for key, module in shardable.items()}),
        sharders=sharders,
        init_parameters=False,
        init_data_parallel=world.size > 1,
        # This also keeps DDP from reordering its buckets, which would make sums depend on when a run resumed.
        data_parallel_wrapper=DefaultDataParallelWrapper(static_graph=False, find_unused_parameters=True),
    )


def local_shards(tensor: Any) -> Iterator[tuple[Tensor, list[int]]]:
    """This rank's parts of a table or of its optimizer's state, each with its offsets in the whole."""
    if isinstance(tensor, ShardedTensor):
        yield from ((shard.tensor, shard.metadata.shard_offsets) for shard in tensor.local_shards())
    else:
        yield tensor, [0] * tensor.ndim


def fill_rows(tensor: Any, rows: Tensor, values: Tensor | float) -> None:
    """`tensor[rows] = values`, in the parts that this rank holds."""
    for part, offsets in local_shards(tensor):
        own = (rows >= offsets[0]) & (rows < offsets[0] + len(part))
        columns = slice(offsets[-1], offsets[-1] + part.shape[-1])
        part[rows[own] - offsets[0]] = values[own, columns] if isinstance(values, Tensor) else values


def _plan(lookups: Lookups, sharders: list[Any], batch_size: int, world: World, device: torch.device) -> Any:
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE", world.size))
    topology = Topology(
        world_size=world.size,
        local_world_size=local_size,
        compute_device=device.type,
        ddr_cap=os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // local_size,
        hbm_cap=torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None,
    )
    constraints = {
        alias: ParameterConstraints(sharding_types=["table_wise"]) for alias in lookups.aliases.values()
    }
    planner = EmbeddingShardingPlanner(
        topology,
        batch_size=batch_size,
        constraints=constraints,
        storage_reservation=FixedPercentageStorageReservation(0.15),
    )
    try:
        return planner.plan(nn.ModuleDict(lookups.shardable()), sharders).plan
    except PlannerError as error:
        largest = max(lookups.tables, key=lambda table: table.rows * table.width)
        size = f"{largest.rows:,} rows and {largest.rows * largest.width * 4 / 2**30:.1f} GiB"
        raise RecError(
            f"the tables do not fit in the memory of {world.size} rank(s); "
            f"the largest is {largest.name!r}, with {size} before optimizer state",
            where="features",
            remedy="Give it fewer rows or a smaller embedding_dim, or use more machines.",
        ) from error

"""Sharded tables, and the parts of them that a rank holds."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed._shard.sharded_tensor import ShardedTensor

from rec.train.placement import Placement


def shard(root: nn.Module, placement: Placement, plans: dict[str, Any], device: torch.device) -> Any:
    """Give `root`'s tables their memory, on the ranks that the plans name, and replicate the rest."""
    from torchrec.distributed import DistributedModelParallel
    from torchrec.distributed.model_parallel import DefaultDataParallelWrapper
    from torchrec.distributed.types import ShardingEnv, ShardingPlan

    lookups = placement.lookups
    paths = {module: path for path, module in root.named_modules()}
    for key, collection in lookups.collections.items():
        if key not in plans:
            collection.to_empty(device=device)
    for table, collection, weight in lookups.places():
        collection.get_parameter(weight).requires_grad_(table.trainable)
    return DistributedModelParallel(
        root,
        env=ShardingEnv.from_process_group(dist.group.WORLD),
        device=device,
        plan=ShardingPlan({paths[lookups.collections[key]]: plan for key, plan in plans.items()}),
        sharders=placement.sharders,
        init_parameters=False,
        init_data_parallel=dist.get_world_size() > 1,
        # This also keeps DDP from reordering its buckets, which would make sums depend on when a run resumed.
        data_parallel_wrapper=DefaultDataParallelWrapper(static_graph=False, find_unused_parameters=True),
    )


def set_step_counter(fused_optimizer: Any, batches: int) -> None:
    """Tell FBGEMM how many batches it has learned. By itself, it counts those of evaluations too."""
    # Its `set_optimizer_step` waits for a GPU, and leaves the count on the host, which the kernels read.
    for _, optimizer in fused_optimizer.optimizers:
        optimizer._emb_module.iter.fill_(batches)
        optimizer._emb_module.iter_cpu.fill_(batches)


def empty_caches(collection: Any) -> None:
    """A GPU caches rows of a table in host memory. They would hide a write to it, and later undo it."""
    for _, optimizer in collection.fused_optimizer.optimizers:
        optimizer._emb_module.flush()
        optimizer._emb_module.reset_cache_states()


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

"""Where each table goes: the job's constraints, and TorchRec's planner.

TorchRec is imported where it is used, since that takes seconds and one process on a CPU seldom needs it.
"""

import io
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import rich.console
import rich.table
import torch
from torch import nn

from rec.embedding.tables import Table
from rec.errors import RecError, suggest
from rec.job.schema import Job
from rec.model.optimizer import BaseOptimizer, optimizer_state
from rec.runtime.installation import require_torchrec
from rec.runtime.resources import usable_memory
from rec.train.cpu_optimizer import has_cpu_rule
from rec.train.row_updates import fbgemm_arguments, needs_row_updates

if TYPE_CHECKING:
    from rec.embedding.lookups import Lookups

_RESERVED = 0.15
"""The share of memory left for layers, batches and activations."""
_NARROW = 128
"""By default, the planner cuts no shard narrower than this."""
_ID_MAP_BYTES = 32
"""For each row of a zero-collision table: its id, its index, and at most two counters."""


@dataclass(frozen=True)
class Cluster:
    device: str
    ranks: int
    ranks_per_node: int
    node_memory: int
    gpu_memory: int | None = None

    @classmethod
    def here(cls, device: torch.device, ranks: int) -> Self:
        return cls(
            device.type,
            ranks,
            int(os.environ.get("LOCAL_WORLD_SIZE", ranks)),
            usable_memory(),
            torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None,
        )

    @property
    def rank_memory(self) -> int:
        """The memory that one rank has on the device that it trains on."""
        return self.gpu_memory or self.node_memory // self.ranks_per_node


class Placement:
    """Plans a job's tables on a cluster. It refuses what the device cannot do, and never swaps optimizers."""

    def __init__(self, job: Job, tables: Sequence[Table], cluster: Cluster) -> None:
        self._job, self._tables, self._cluster = job, tables, cluster
        optimizer: BaseOptimizer = job.train.sparse_optimizer.component(job.train.sparse_optimizer)
        self._optimizer, kernel = optimizer, optimizer.fused()
        self.kernel = kernel if kernel and kernel.runs_on(cluster.device) else None
        name = job.train.sparse_optimizer.type
        self.no_kernel = (
            f"{name} has no fused kernel on {cluster.device}{'' if kernel else ' for its options'}"
        )
        if optimizer.fused_only and not self.kernel:
            raise RecError(
                f"{self.no_kernel}, and no unfused form",
                where="train.sparse_optimizer",
                remedy="Train on GPUs, or choose another, such as rowwise_adagrad or lazy_adam.",
            )
        for table in tables if self.kernel and self.kernel.needs_nonzero_rows else ():
            if table.trainable and table.starts_with_zero_row():
                raise RecError(
                    f"{name} scales each step to its row, and {table.name!r} starts with a row of zeros",
                    where="train.sparse_optimizer",
                    remedy="Start every row from a vector that is not zero, or choose lazy_adam.",
                )
        names = [table.name for table in tables]
        for name in job.train.sharding.keys() - {*names, "*"}:
            raise RecError(
                "there is no such table", where=f"train.sharding.{name}", remedy=suggest(name, names)
            )
        is_alone = cluster.device == "cpu" and cluster.ranks == 1
        needs_torchrec = (
            job.train.sharding or job.train.pipeline or not (self.kernel and has_cpu_rule(self.kernel))
        )
        self.is_unsharded = is_alone and bool(tables) and not needs_torchrec
        """Whether the tables are `CpuTables`, which need no plan."""
        self._types = {table.name: self._sharding_types(table) for table in tables}
        if not self.is_unsharded:
            require_torchrec()

    @cached_property
    def lookups(self) -> "Lookups":
        from rec.embedding.lookups import Lookups

        return Lookups(
            self._tables,
            [name for name, types in self._types.items() if types == ["data_parallel"]],
            # A pipeline must find a collection's ids in the batch as they are.
            singles_as_sums=self._cluster.device == "cpu" and not self._job.train.pipeline,
        )

    @cached_property
    def sharders(self) -> list[Any]:
        from torchrec.distributed.embedding import EmbeddingCollectionSharder
        from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder

        fused = fbgemm_arguments(self.kernel, self._cluster.device) if self.kernel else {}
        return [
            EmbeddingBagCollectionSharder(fused_params=fused),
            EmbeddingCollectionSharder(fused_params=fused),
        ]

    def plan(self) -> dict[str, Any]:
        """TorchRec's plan for each collection that is sharded."""
        memory = self._free_memory()
        if self.is_unsharded or not (shardable := nn.ModuleDict(self.lookups.shardable())):
            return {}
        from torchrec.distributed.planner.types import PlannerError

        # The planner sizes an optimizer's state by the class that it finds on the weights.
        for weight in shardable.parameters():
            weight._optimizer_classes = [_sized_like(self.kernel)]  # type: ignore[attr-defined]
        try:
            # Narrow shards are slow, so tables are cut into them only when nothing else fits.
            for narrow in (False, True):
                with suppress(PlannerError):
                    return dict(self._planner(*memory, narrow).plan(shardable, self.sharders).plan)
            raise self._too_large()
        finally:
            for weight in shardable.parameters():
                del weight._optimizer_classes  # type: ignore[attr-defined]

    def describe(self, plans: dict[str, Any]) -> str:
        """The plan as text, with a line for each table. A size includes the optimizer's state."""
        by_alias = {alias: entry for plan in plans.values() for alias, entry in plan.items()}
        lines = rich.table.Table(
            "table", "rows", "width", "GiB", "sharding", "kernel", "ranks", box=None, pad_edge=False
        )
        for table in self._tables:
            if self.is_unsharded:
                where = ("unsharded", "cpu" if table.trainable else "frozen", "0")
            elif entry := by_alias.get(self.lookups.aliases[table.name]):
                where = (entry.sharding_type, entry.compute_kernel, _ranges(entry.ranks))
            else:
                where = ("data_parallel", "unfused" if table.trainable else "frozen", "all")
            size = f"{self.training_bytes(table) / 2**30:.3f}"
            lines.add_row(table.name, f"{table.rows:,}", str(table.width), size, *where)
        text = io.StringIO()
        # Names are the user's text, so they are neither read as markup nor cut to fit a terminal.
        rich.console.Console(
            file=text, width=sys.maxsize, color_system=None, markup=False, emoji=False, force_jupyter=False
        ).print(lines)
        return "".join(f"{line.rstrip()}\n" for line in text.getvalue().splitlines())

    def _free_memory(self) -> tuple[int, int]:
        """A rank's memory on the host, and what its device has left for shards beside what it holds whole."""
        cluster, tables = self._cluster, self._tables
        host = int(cluster.node_memory * (1 - _RESERVED)) // cluster.ranks_per_node
        free = int(cluster.gpu_memory * (1 - _RESERVED)) if cluster.gpu_memory else host
        free -= sum(
            self.training_bytes(table)
            for table in tables
            if self.is_unsharded or self._types[table.name] == ["data_parallel"]
        )
        free -= sum(table.rows * _ID_MAP_BYTES for table in tables if table.zch)
        if free <= 0:
            raise self._too_large()
        return host, free

    def _planner(self, host: int, free: int, narrow: bool) -> Any:
        from torchrec.distributed.planner import EmbeddingShardingPlanner, Topology
        from torchrec.distributed.planner.storage_reservations import FixedPercentageStorageReservation

        cluster, aliases = self._cluster, self.lookups.aliases
        topology = Topology(
            world_size=cluster.ranks,
            local_world_size=cluster.ranks_per_node,
            compute_device=cluster.device,
            ddr_cap=host if cluster.gpu_memory else free,
            hbm_cap=free if cluster.gpu_memory else None,
        )
        return EmbeddingShardingPlanner(
            topology,
            batch_size=self._job.data.batch_size,
            constraints={aliases[table.name]: self._constraints(table, narrow) for table in self._tables},
            # `_free_memory` has made the reservation, which the planner would make only on GPUs.
            storage_reservation=FixedPercentageStorageReservation(0.0),
        )

    def training_bytes(self, table: Table) -> int:
        """The memory of a table's weights, and of all that training keeps for them."""
        if not table.trainable:
            per_row = table.width
        elif self._types[table.name] == ["data_parallel"]:
            per_row = table.width * unfused_copies(self._optimizer)
        else:
            assert self.kernel is not None
            per_row = table.width * (1 + len(self.kernel.state_names))
            if _has_row_state(self.kernel):
                per_row -= table.width - 1
        return table.rows * per_row * 4

    def _too_large(self) -> RecError:
        largest = max(self._tables, key=self.training_bytes)
        is_whole = self._types[largest.name] == ["data_parallel"]
        return RecError(
            f"the tables do not fit in the memory of {self._cluster.ranks} rank(s), "
            f"with {self._cluster.rank_memory / 2**30:,.1f} GiB each; "
            f"the largest is {largest.name!r}, with {largest.rows:,} rows and "
            f"{self.training_bytes(largest) / 2**30:,.1f} GiB in training"
            f"{' on every rank' if is_whole else ''}",
            where="features",
            remedy="Make it smaller, or shard it, which needs a fused optimizer such as adagrad or lazy_adam."
            if is_whole
            else "Make it smaller, allow it more shardings, or use more machines.",
        )

    def _sharding_types(self, table: Table) -> list[str]:
        key = table.name if table.name in self._job.train.sharding else "*"
        asked = self._job.train.sharding.get(key)
        if asked is None:
            usual = ["table_wise", "column_wise", "row_wise", "table_row_wise"]
            if self._cluster.ranks == 1:
                usual = usual[:2]  # One rank has all the rows anyway, and would sort ids by rank for nothing.
            return [kind for kind in usual if not self._obstacle(table, kind)] or ["data_parallel"]
        if key == "*" and not table.trainable:
            return ["data_parallel"]
        kinds: list[str] = [asked] if isinstance(asked, str) else list(asked)
        for kind in kinds:
            if obstacle := self._obstacle(table, kind, alone=len(kinds) == 1):
                raise RecError(
                    f"{table.name!r} cannot be {kind}: {obstacle}",
                    where=f"train.sharding.{key}",
                    remedy="Choose another sharding, or leave it to the planner.",
                )
        return kinds

    def _obstacle(self, table: Table, kind: str, *, alone: bool = False) -> str | None:
        optimizer = self._job.train.sparse_optimizer.type
        if kind == "data_parallel":
            if self._optimizer.fused_only and table.trainable:
                options = "" if type(self._optimizer).fused_only else " with these options"
                return f"{optimizer} has no unfused form{options}"
            return None if alone else "that cannot be one choice among several"
        if not table.trainable:
            return "a frozen table is held whole by every rank"
        if not self.kernel:
            return f"{self.no_kernel}, so each rank holds it whole"
        if kind == "column_wise" and self.kernel.needs_whole_rows:
            return f"{optimizer} would then see only a part of each row"
        if kind in ("row_wise", "table_row_wise") and self._cluster.device != "cuda":
            return "TorchRec shards by rows only on GPUs"
        if kind == "table_row_wise" and table.has_sequences:
            return "TorchRec does that only for tables that no sequence uses"
        return None

    def _constraints(self, table: Table, narrow: bool) -> Any:
        from torchrec.distributed.planner import ParameterConstraints

        types, columns = self._types[table.name], None
        if types == ["column_wise"] or (narrow and "column_wise" in types):
            widths = range(4, table.width // self._cluster.ranks + 1, 4)
            columns = max((width for width in widths if table.width % width == 0), default=4)
        elif table.width <= _NARROW:
            # The planner would call it column_wise and leave it in one piece.
            types = [kind for kind in types if kind != "column_wise"]
        # Row updates would write past the cache of a table that has spilled to host memory.
        kernels = ["fused"] if needs_row_updates(self.kernel, self._cluster.device) else None
        return ParameterConstraints(sharding_types=types, min_partition=columns, compute_kernels=kernels)


def unfused_copies(optimizer: BaseOptimizer) -> int:
    """How many tensors of a weight's size training holds: itself, its gradient and the optimizer's states."""
    return 2 + sum(getattr(state, "ndim", 0) == 2 for state in optimizer_state(optimizer, steps=1).values())


def _has_row_state(kernel: Any) -> bool:
    """Whether one of the kernel's states is a single number for each row."""
    return "row_wise" in kernel.name


def _sized_like(kernel: Any) -> type[Any]:
    """A torch optimizer whose state is about as large as the kernel's."""
    from torchrec.optim import RowWiseAdagrad

    if not kernel.state_names:
        return torch.optim.SGD
    if len(kernel.state_names) > 1:
        return torch.optim.Adagrad if _has_row_state(kernel) else torch.optim.Adam
    return RowWiseAdagrad if _has_row_state(kernel) else torch.optim.Adagrad


def _ranges(ranks: Sequence[int]) -> str:
    distinct = sorted(set(ranks))
    is_run = len(distinct) > 2 and distinct[-1] - distinct[0] == len(distinct) - 1
    return f"{distinct[0]}-{distinct[-1]}" if is_run else ",".join(map(str, distinct))

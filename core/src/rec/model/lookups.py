"""The TorchRec modules that hold the tables."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, EmbeddingCollection, EmbeddingConfig

from rec.data.batch import Batch
from rec.model.tables import Table


class Lookups(nn.Module):
    """Tables on the meta device, gathered in as few collections as TorchRec allows.

    A table that a sequence uses is looked up id by id. All others sum a row's ids in the kernel. Tables
    in `replicated` get collections of their own, which stay ordinary modules while the rest are sharded.
    """

    def __init__(self, tables: Sequence[Table], replicated: Collection[str]) -> None:
        super().__init__()
        self.tables = list(tables)
        # A module's name cannot hold every character that a table's can.
        self.aliases = {table.name: f"t{index}" for index, table in enumerate(tables)}
        members: dict[str, list[Table]] = defaultdict(list)
        for table in tables:
            form = f"sequences{table.width}" if table.has_sequences else "bags"
            members[f"{'replicated' if table.name in replicated else 'sharded'}_{form}"].append(table)
        self._members = dict(members)
        self.collections = nn.ModuleDict({key: self._collect(held) for key, held in members.items()})

    def forward(self, batch: Batch) -> list[Any]:
        """Each collection's KeyedTensor of sums, or its JaggedTensors by feature, perhaps still awaited."""
        return [collection(batch.all_ids) for collection in self.collections.values()]

    def shardable(self) -> dict[str, nn.Module]:
        return {key: module for key, module in self.collections.items() if key.startswith("sharded")}

    def places(self) -> Iterator[tuple[Table, nn.Module, str]]:
        """Each table, its collection, and the name of its weight there."""
        for key, tables in self._members.items():
            for table in tables:
                holder = "embeddings" if table.has_sequences else "embedding_bags"
                yield table, self.collections[key], f"{holder}.{self.aliases[table.name]}.weight"

    def _collect(self, tables: Sequence[Table]) -> Any:
        configs = [
            {
                "name": self.aliases[table.name],
                "num_embeddings": table.rows,
                "embedding_dim": table.width,
                "feature_names": [feature.name for feature in table.features],
                "init_fn": _leave_for_table_initialize,
            }
            for table in tables
        ]
        meta = torch.device("meta")
        if tables[0].has_sequences:
            return EmbeddingCollection([EmbeddingConfig(**config) for config in configs], device=meta)
        weighted = any(feature.is_weighted for table in tables for feature in table.features)
        bags = [EmbeddingBagConfig(**config) for config in configs]
        return EmbeddingBagCollection(bags, is_weighted=weighted, device=meta)


def _leave_for_table_initialize(weight: torch.Tensor) -> None:
    """TorchRec's own draws would differ from one sharding to the next."""

"""The TorchRec modules that hold the tables."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torchrec import (
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    JaggedTensor,
    KeyedJaggedTensor,
)

from rec.embedding.tables import Table
from rec.parsing.batch import Batch

_SINGLES = "sharded_singles_"


class Lookups(nn.Module):
    """Tables on the meta device, gathered in as few collections as TorchRec allows.

    A table that a sequence uses is looked up id by id. All others sum a row's ids in the kernel. Tables
    in `replicated` get collections of their own, which stay ordinary modules while the rest are sharded.

    On a CPU, FBGEMM's kernel for sums trains five times as fast as its kernel for single ids. With
    `singles_as_sums`, each id of a sequence's table is therefore made a sum of its own.
    """

    def __init__(
        self, tables: Sequence[Table], replicated: Collection[str], *, singles_as_sums: bool = False
    ) -> None:
        super().__init__()
        self.tables = list(tables)
        # A module's name cannot hold every character that a table's can.
        self.aliases = {table.name: f"t{index}" for index, table in enumerate(tables)}
        members: dict[str, list[Table]] = defaultdict(list)
        for table in tables:
            form = f"sequences{table.width}" if table.has_sequences else "bags"
            if table.name in replicated:
                members[f"replicated_{form}"].append(table)
            elif table.has_sequences and singles_as_sums:
                members[_SINGLES + self.aliases[table.name]].append(table)
            else:
                members[f"sharded_{form}"].append(table)
        self._members = dict(members)
        self.collections = nn.ModuleDict({key: self._collect(key) for key in members})

    def forward(self, batch: Batch) -> list[Any]:
        """Each collection's KeyedTensor of sums, or its JaggedTensors by feature, perhaps still awaited."""
        return [
            self._singles(key, batch.all_ids) if key.startswith(_SINGLES) else collection(batch.all_ids)
            for key, collection in self.collections.items()
        ]

    def shardable(self) -> dict[str, nn.Module]:
        return {key: module for key, module in self.collections.items() if key.startswith("sharded")}

    def places(self) -> Iterator[tuple[Table, nn.Module, str]]:
        """Each table, its collection, and the name of its weight there."""
        for key, tables in self._members.items():
            holder = "embeddings" if "_sequences" in key else "embedding_bags"
            for table in tables:
                yield table, self.collections[key], f"{holder}.{self.aliases[table.name]}.weight"

    def _collect(self, key: str) -> Any:
        tables = self._members[key]
        configs = [
            {
                "name": self.aliases[table.name],
                "num_embeddings": table.rows,
                "embedding_dim": table.width,
                "feature_names": [key] if key.startswith(_SINGLES) else [f.name for f in table.features],
                "init_fn": _leave_for_table_initialize,
            }
            for table in tables
        ]
        meta = torch.device("meta")
        if "_sequences" in key:
            return EmbeddingCollection([EmbeddingConfig(**config) for config in configs], device=meta)
        weighted = key.endswith("_bags") and any(f.is_weighted for table in tables for f in table.features)
        bags = [EmbeddingBagConfig(**config) for config in configs]
        return EmbeddingBagCollection(bags, is_weighted=weighted, device=meta)

    def _singles(self, key: str, all_ids: KeyedJaggedTensor) -> "Singles":
        (table,) = self._members[key]
        by_feature = {feature.name: all_ids[feature.name] for feature in table.features}
        ids = torch.cat([each.values() for each in by_feature.values()])
        # One more sum, of nothing, keeps the batch from being empty.
        lengths = torch.ones(len(ids) + 1, dtype=torch.int32)
        lengths[-1] = 0
        sums = KeyedJaggedTensor([key], ids, lengths=lengths, stride=len(lengths), length_per_key=[len(ids)])
        return Singles(self.collections[key](sums), by_feature)


class Singles(NamedTuple):
    """The vectors of several features' ids, end to end, perhaps still awaited."""

    sums: Any
    ids: dict[str, JaggedTensor]

    def wait(self) -> dict[str, JaggedTensor]:
        parts = self.sums.values().split([*(len(each.values()) for each in self.ids.values()), 1])
        return {
            name: JaggedTensor(vectors, lengths=ids.lengths())
            for (name, ids), vectors in zip(self.ids.items(), parts, strict=False)
        }


def _leave_for_table_initialize(weight: torch.Tensor) -> None:
    """TorchRec's own draws would differ from one sharding to the next."""

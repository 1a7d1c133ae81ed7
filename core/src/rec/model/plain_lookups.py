"""Look-ups in whole tables, for scoring."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchrec import JaggedTensor, KeyedTensor

from rec.data.batch import Batch
from rec.model.tables import Table

Weight = Tensor | Callable[[Tensor], Tensor]
"""A table, or for one that is stored in fewer bytes, what gives the rows of some ids."""


class PlainLookups(nn.Module):
    """Gives what `Lookups` gives. Each data group is looked up apart, so a tiled user is looked up once."""

    def __init__(self, tables: Sequence[Table], weights: Mapping[str, Weight]) -> None:
        super().__init__()
        self._tables = {
            feature.name: (table, weights[table.name]) for table in tables for feature in table.features
        }

    def forward(self, batch: Batch) -> list[Any]:
        results: list[Any] = []
        for group in batch.sparse_features.values():
            sums, items = {}, {}
            for name, ids in group.to_dict().items():
                if name not in self._tables:
                    continue
                table, weight = self._tables[name]
                rows = ids.values()
                if not isinstance(weight, Tensor):
                    weight, rows = weight(rows), torch.arange(len(rows), device=rows.device)
                if table.has_sequences:
                    items[name] = JaggedTensor(functional.embedding(rows, weight), lengths=ids.lengths())
                else:
                    sums[name] = functional.embedding_bag(
                        rows,
                        weight,
                        ids.offsets().long(),
                        mode="sum",
                        per_sample_weights=ids.weights_or_none(),
                        include_last_offset=True,
                    )
            if sums:
                widths = [vectors.shape[1] for vectors in sums.values()]
                results.append(KeyedTensor(list(sums), widths, torch.cat(list(sums.values()), dim=1)))
            results.append(items)
        return results

"""Look-ups in whole tables, for scoring."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from rec.embedding.tables import Table
from rec.parsing.batch import Batch
from rec.parsing.containers import KeyedLists, KeyedVectors, Lists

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
            for name, rows, weights, lengths, offsets in _by_feature(group):
                if name not in self._tables:
                    continue
                table, weight = self._tables[name]
                if not isinstance(weight, Tensor):
                    weight, rows = weight(rows), torch.arange(len(rows), device=rows.device)
                if table.has_sequences:
                    items[name] = Lists(functional.embedding(rows, weight), lengths=lengths)
                else:
                    sums[name] = functional.embedding_bag(
                        rows,
                        weight,
                        offsets,
                        mode="sum",
                        per_sample_weights=weights,
                        include_last_offset=True,
                    )
            if sums:
                widths = [vectors.shape[1] for vectors in sums.values()]
                results.append(KeyedVectors(list(sums), widths, torch.cat(list(sums.values()), dim=1)))
            results.append(items)
        return results


def _by_feature(ids: KeyedLists) -> Iterator[tuple[str, Tensor, Tensor | None, Tensor, Tensor]]:
    """Each one's name, ids, weights, lengths and offsets. `to_dict` is slow for small batches."""
    names, counts, weights = ids.keys(), ids.length_per_key(), ids.weights_or_none()
    lengths = ids.lengths().view(len(names), ids.stride())
    return zip(
        names,
        ids.values().split(counts),
        [None] * len(names) if weights is None else weights.split(counts),
        lengths,
        functional.pad(lengths.cumsum(1), (1, 0)),
        strict=True,
    )

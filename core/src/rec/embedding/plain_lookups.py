"""Look-ups in whole tables, for scoring."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from rec.embedding.cpu_kernels import gather_feature
from rec.embedding.tables import Block, Table
from rec.errors import RecError
from rec.parsing.batch import Batch
from rec.parsing.containers import KeyedLists, KeyedVectors, Lists

Weight = Tensor | Callable[[Tensor], Tensor]
"""A table, or for one that is stored in fewer bytes, what gives the rows of some ids."""

_NO_SCALES = np.empty(0, np.float32)


class _Bags(NamedTuple):
    """One feature's ids in a batch, and the weight whose rows they name."""

    name: str
    table: Table
    weight: Tensor
    ids: Tensor
    scales: Tensor | None
    lengths: Tensor
    offsets: Tensor


class PlainLookups(nn.Module):
    """Gives what `Lookups` gives. Each data group is looked up apart, so a tiled user is looked up once."""

    def __init__(self, tables: Sequence[Table], weights: Mapping[str, Weight]) -> None:
        super().__init__()
        self._tables = {
            spec.name: (table, weights[table.name]) for table in tables for spec in table.features
        }
        self._shapes = {
            spec.name: (table.dim, table.first_order, spec.embedding and spec.embedding.pooling)
            for table in tables
            for spec in table.features
        }

    def forward(self, batch: Batch) -> list[Any]:
        results: list[Any] = []
        for group in batch.sparse_features.values():
            summed, items = [], {}
            for bags in self._bags_of(group):
                if bags.table.has_sequences:
                    items[bags.name] = Lists(
                        functional.embedding(bags.ids, bags.weight), lengths=bags.lengths
                    )
                else:
                    summed.append(bags)
            if all(_suits_kernel(bags.weight) for bags in summed):
                runs = groupby(summed, lambda bags: self._shapes[bags.name])
                results += [_gathered(list(run), group.stride()) for _, run in runs]
            else:
                results.append(_sums(summed))
            results.append(items)
        return results

    def _bags_of(self, keyed: KeyedLists) -> Iterator[_Bags]:
        names, counts, all_scales = keyed.keys(), keyed.length_per_key(), keyed.weights_or_none()
        all_lengths = keyed.lengths().view(len(names), keyed.stride())
        for name, ids, scales, lengths, offsets in zip(
            names,
            keyed.values().split(counts),
            [None] * len(names) if all_scales is None else all_scales.split(counts),
            all_lengths,
            functional.pad(all_lengths.cumsum(1), (1, 0)),
            strict=True,
        ):
            if name not in self._tables:
                continue
            table, weight = self._tables[name]
            if not isinstance(weight, Tensor):
                weight, ids = weight(ids), torch.arange(len(ids), device=ids.device)
            yield _Bags(name, table, weight, ids, scales, lengths, offsets)


def _suits_kernel(weight: Tensor) -> bool:
    is_plain = weight.dtype == torch.float32 and weight.is_contiguous() and not weight.requires_grad
    return is_plain and weight.device.type == "cpu"


def _gathered(run: Sequence[_Bags], rows: int) -> Block:
    """The sums of features of one shape, written straight into the tensors that a model reads."""
    sizes = run[0].table.dim, run[0].table.first_order
    pair = [torch.empty(rows, len(run), size, dtype=torch.float32, device="cpu") for size in sizes]
    arrays = [tensor.numpy().ravel() for tensor in pair]
    for index, bags in enumerate(run):
        weights, width = bags.weight.numpy().ravel(), bags.weight.shape[1]
        ids, bounds = bags.ids.numpy(), bags.offsets.numpy()
        scales = _NO_SCALES if bags.scales is None else bags.scales.numpy()
        if width < sum(sizes) or not gather_feature(
            weights, width, ids, bounds, scales, index, len(run), *sizes, *arrays
        ):
            raise RecError(
                f"its ids do not fit its table, whose shape is {list(bags.weight.shape)}",
                where=f"features.{bags.name}",
                remedy="Score with the same plugins that trained the model.",
            )
    return Block([bags.name for bags in run], *pair)


def _sums(summed: Sequence[_Bags]) -> KeyedVectors:
    """The same sums by torch, which has them on every device, and their gradients too."""
    sums = [
        functional.embedding_bag(
            bags.ids,
            bags.weight,
            bags.offsets,
            mode="sum",
            per_sample_weights=bags.scales,
            include_last_offset=True,
        )
        for bags in summed
    ]
    return KeyedVectors([bags.name for bags in summed], [each.shape[1] for each in sums], torch.cat(sums, 1))

"""Batches of pairs of a user and a node, made from features that are parsed only once."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch

from rec import BASE_DATA_GROUP, NEG_DATA_GROUP, Batch
from rec.task import Int64s, KeyedLists, KeyedVectors, Lists
from rec_models.tree.tree import ranges


class _Cells:
    """One feature's list for each row."""

    def __init__(self, lists: Lists) -> None:
        self._lists, self._lengths = lists, lists.lengths().numpy()
        self._starts = self._lengths.cumsum() - self._lengths

    def take(self, rows: Int64s) -> tuple[Lists, Any]:
        """The lists of these rows, and where their values were."""
        lengths, weights = self._lengths[rows], self._lists.weights_or_none()
        at = ranges(self._starts[rows], lengths)
        values, weights = (x if x is None else _taken(x, at) for x in (self._lists.values(), weights))
        assert values is not None
        return Lists(values, weights, lengths=torch.from_numpy(lengths)), at


class ParsedRows:
    """One data group of a batch on the CPU, whose rows can be taken in any order and any number of times."""

    def __init__(self, batch: Batch, group: str) -> None:
        self._batch, self._group = batch, group
        self._sequences = batch.sequence_names.get(group, [])
        keyed = batch.sparse_features.get(group)
        self.ids: dict[str, Lists] = {name: keyed[name] for name in keyed.keys()} if keyed else {}  # noqa: SIM118
        """By feature. They may be replaced until the first rows are taken."""

    @cached_property
    def _cells(self) -> list[dict[str, _Cells]]:
        key_lengths = {x: lists for x, lists in self._batch.sequence_key_lengths.items() if x in self.ids}
        kinds = self.ids, self._batch.dense_sequences(self._group), key_lengths
        return [{name: _Cells(lists) for name, lists in kind.items()} for kind in kinds]

    def add_to(self, batch: Batch, rows: Int64s) -> None:
        """Make these rows the data group of `batch`."""
        own, group, (ids, dense_sequences, key_lengths) = self._batch, self._group, self._cells
        if ids:
            batch.sparse_features[group] = _keyed({name: ids[name].take(rows)[0] for name in ids})
        if dense := own.dense_features.get(group):
            values = _taken(dense.values(), rows)
            batch.dense_features[group] = KeyedVectors(dense.keys(), dense.length_per_key(), values)
        if group in own.missing:
            batch.missing[group] = _taken(own.missing[group], rows)
        for name, cells in dense_sequences.items():
            batch.sequence_dense_features[name], at = cells.take(rows)
            if name in own.missing:
                batch.missing[name] = _taken(own.missing[name], at)
        batch.sequence_key_lengths |= {name: cells.take(rows)[0] for name, cells in key_lengths.items()}
        batch.sequence_names[group] = self._sequences


class Nodes(ParsedRows):
    """The features of every node of a tree."""

    def __init__(self, batch: Batch, item_count: int, first_rows: Mapping[str, int]) -> None:
        """In each feature of `first_rows`, the inner nodes are given the table's rows from that one on."""
        super().__init__(batch, NEG_DATA_GROUP)
        inner = batch.size - item_count
        for name, first in first_rows.items():
            ids = self.ids[name]
            lengths, weights = ids.lengths()[:item_count], ids.weights_or_none()
            kept = int(lengths.sum())
            self.ids[name] = Lists(
                torch.cat([ids.values()[:kept], first + torch.arange(inner)]),
                None if weights is None else torch.cat([weights[:kept], weights.new_ones(inner)]),
                lengths=torch.cat([lengths, lengths.new_ones(inner)]),
            )

    def paired(self, nodes: Int64s, users: ParsedRows, rows: Int64s) -> Batch:
        """A batch that has a row for each of `nodes`, with the user of `rows` beside it."""
        batch = Batch(len(nodes))
        users.add_to(batch, rows)
        self.add_to(batch, nodes)
        return batch


def users_of(batch: Batch) -> ParsedRows:
    return ParsedRows(batch, BASE_DATA_GROUP)


def _keyed(features: Mapping[str, Lists]) -> KeyedLists:
    lists: Sequence[Lists] = list(features.values())
    has_weights = lists[0].weights_or_none() is not None  # A data group has them for all its ids, or none.
    return KeyedLists(
        list(features),
        _joined([each.values() for each in lists]),
        _joined([each.weights() for each in lists]) if has_weights else None,
        lengths=_joined([each.lengths() for each in lists]),
        stride=len(lists[0].lengths()),
        length_per_key=[len(each.values()) for each in lists],
    )


# numpy does the copying, since torch would wake the pool of threads that the trainer is using.
def _taken(values: torch.Tensor, at: Int64s) -> torch.Tensor:
    return torch.from_numpy(values.numpy()[at])


def _joined(parts: Sequence[torch.Tensor]) -> torch.Tensor:
    return torch.from_numpy(np.concatenate([part.numpy() for part in parts]))

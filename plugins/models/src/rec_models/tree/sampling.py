"""Training pairs: a row's item and its ancestors are positives, and others of their levels negatives."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from rec import Batch, RecError
from rec.task import SAMPLE_SEED, Columns, Int64s, Target
from rec_models.retrieval.parsers import TowerParser
from rec_models.retrieval.softmax import Softmax
from rec_models.tree.config import TreeConfig
from rec_models.tree.pairs import users_of
from rec_models.tree.tree import Tree

if TYPE_CHECKING:
    from rec_models.tree.task import TreeTask

LABEL, _WEIGHT = "__label__", "__weight__"


@dataclass(frozen=True)
class PairTarget(Target):
    """Whether a node leads to the row's item. It is learned on pairs, and measured on ranked lists."""

    @property
    def measured_kind(self) -> Any:
        return "ranking"

    @property
    def default_metrics(self) -> tuple[str, ...]:
        return Softmax.default_metrics

    def row_weights(self, batch: Batch) -> Tensor | None:
        return batch.sample_weights.get(_WEIGHT, self.sample_weights(batch))


def draw_pairs(
    tree: Tree, items: Int64s, config: TreeConfig, rng: np.random.Generator
) -> tuple[Int64s, Int64s]:
    """The nodes that each item is learned with, [items, n], and the label of each column, [n]."""
    counts, paths = np.broadcast_to(config.negatives, len(tree.levels)), tree.paths(items)
    nodes, labels = [], []
    for depth in _draw_levels(len(tree.levels), config, rng):
        level, own = tree.levels[depth], paths[depth][:, None]
        others = _distinct(len(level) - 1, min(counts[depth], len(level) - 1), len(items), rng)
        nodes.append(level.nodes[np.hstack([own, (own + 1 + others) % len(level)])])
        labels += [1, *[0] * others.shape[1]]
    return np.hstack(nodes), np.array(labels)


def _draw_levels(count: int, config: TreeConfig, rng: np.random.Generator) -> list[int]:
    inner = count - 1
    if config.level_share == 1 or not inner:
        return list(range(count))
    depths = np.arange(1, count)
    chances = {"uniform": np.ones(inner), "arithmetic": depths, "reciprocal": 1 / (count - depths)}
    shares = chances[config.level_chances] / chances[config.level_chances].sum()
    return [*rng.choice(inner, max(1, round(config.level_share * inner)), replace=False, p=shares), inner]


def _distinct(size: int, count: int, rows: int, rng: np.random.Generator) -> Int64s:
    """[rows, count]: numbers below `size`, distinct within a row, and all equally likely.

    A circle of the numbers is turned at random and cut into `count` arcs, and each arc gives one.
    """
    if not count:
        return np.empty((rows, 0), np.int64)
    arcs = np.arange(count + 1) * size // count
    return (rng.integers(arcs[:-1], arcs[1:], (rows, count)) + rng.integers(size, size=(rows, 1))) % size


class PairParser(TowerParser):
    """Parses training rows into pairs. A row counts if its item is known and any label is above 0."""

    takes_seed = True

    def __init__(self, task: "TreeTask", **options: Any) -> None:
        super().__init__(task.job.features, task.sides, **options)
        self._task, self._field = task, task.config.item_id_field
        (self._target,) = task.create_targets()
        self.columns = list(dict.fromkeys([*self.users.columns, self._field]))
        self.text_columns = {*self.users.text_columns, self._field}
        self.number_columns = self.number_columns.intersection(self.columns) - {self._field}

    def parse(self, columns: Columns) -> dict[str, Tensor]:
        rows, task = pa.table(columns), self._task
        if pa.types.is_nested(rows[self._field].type):
            remedy = "Give each training row one item. Only evaluation takes several."
            raise RecError("it holds lists", where=f"column {self._field!r}", remedy=remedy)
        tensors, items = self.users.parse(rows), task.catalogue.index.find(rows[self._field])
        weights = (items >= 0).astype(np.float32)
        if self._target.space:
            weights *= tensors[self._target.space].numpy() > 0
        if self._target.sample_weight:
            weights *= tensors[self._target.sample_weight].numpy()
        # A batch must have rows, so if none counts, the first stays with its weight of 0.
        kept = np.flatnonzero(weights) if weights.any() else np.zeros(1, np.int64)
        rng = np.random.default_rng(
            rows[SAMPLE_SEED][0].as_py() if SAMPLE_SEED in rows.column_names else None
        )
        nodes, labels = draw_pairs(task.tree, items[kept], task.job.tree, rng)
        users = kept.repeat(len(labels))
        pairs = {
            "__users__": users,
            "__nodes__": nodes.ravel(),
            LABEL: np.tile(labels, len(kept)),
            _WEIGHT: weights[users],
        }
        return tensors | {key: torch.from_numpy(array) for key, array in pairs.items()}

    def to_batch(self, tensors: Mapping[str, Tensor]) -> Batch:
        users = users_of(self.users.to_batch(tensors))
        batch = self._task.nodes.paired(tensors["__nodes__"].numpy(), users, tensors["__users__"].numpy())
        batch.labels[self._target.label], batch.sample_weights[_WEIGHT] = tensors[LABEL], tensors[_WEIGHT]
        return batch

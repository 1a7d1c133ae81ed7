"""From a batch of features to the columns of numbers that trees split on."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from rec import Batch, DataParser, FeatureSpec
from rec.task import Int64s

Matrix = NDArray[np.float32]

_MOST_CATEGORIES = 10_000
"""The rarer ids of a feature share one category."""
_MOST_COUNTED = 64
"""A feature with several ids in a row gets a column for each of this many of its commonest ids."""


class Cells(NamedTuple):
    """One feature of a batch. It has a single row if all the batch's rows share one user."""

    values: NDArray[Any]
    """Ids, or [items, width] numbers in which a missing one is NaN."""
    lengths: NDArray[Any]
    weights: NDArray[Any] | None = None

    @property
    def owners(self) -> Int64s:
        """The row of each value."""
        return np.arange(len(self.lengths)).repeat(self.lengths)

    def first(self, values: NDArray[Any]) -> Matrix:
        """Of one value for each of these cells' own, that which starts each row, or NaN."""
        found = np.full((len(self.lengths), *values.shape[1:]), np.nan, np.float32)
        found[self.lengths > 0] = values[(self.lengths.cumsum() - self.lengths)[self.lengths > 0]]
        return found


def cells_of(batch: Batch) -> Iterator[tuple[str, Cells]]:
    """Every feature of a batch, with its name."""

    def with_nan(key: str, numbers: Any) -> Matrix:
        missing = batch.missing.get(key)
        found: Matrix = (numbers if missing is None else numbers.masked_fill(missing, np.nan)).numpy()
        return found

    for group, dense in batch.dense_features.items():
        blocks = np.split(with_nan(group, dense.values()), dense.offset_per_key()[1:-1], axis=1)
        for name, block in zip(dense.keys(), blocks, strict=True):
            yield name, Cells(block, np.ones(len(block), np.int32))
    for name, items in batch.sequence_dense_features.items():
        yield name, Cells(with_nan(name, items.values()), items.lengths().numpy())
    for sparse in batch.sparse_features.values():
        ids, weights, offsets = sparse.values().numpy(), sparse.weights_or_none(), sparse.offset_per_key()
        lengths = sparse.lengths().numpy().reshape(len(sparse.keys()), -1)
        for position, name in enumerate(sparse.keys()):
            own = slice(offsets[position], offsets[position + 1])
            yield name, Cells(ids[own], lengths[position], None if weights is None else weights[own].numpy())


class IdCounts:
    """Counts the ids of the training rows, from which the columns follow."""

    def __init__(self, parser: DataParser) -> None:
        self._parser = parser
        self._parts = {spec.name: [np.empty((2, 0), np.int64)] for spec in parser.specs if spec.embedding}
        self._several = {spec.name for spec in parser.specs if spec.is_sequence or spec.is_weighted}

    def add(self, batch: Batch) -> None:
        for name, cells in cells_of(batch):
            if (parts := self._parts.get(name)) is None:
                continue
            parts.append(np.stack(np.unique(cells.values, return_counts=True)))
            if len(parts) * parts[-1].size > 2 * parts[0].size + (1 << 16):
                parts[:] = [_merged(parts)]
            if cells.lengths.max(initial=0) > 1:
                self._several.add(name)

    def columns(self) -> "TreeColumns":
        commonest = {}
        for name, parts in self._parts.items():
            ids, counts = _merged(parts)
            commonest[name] = ids[np.argsort(-counts, kind="stable")[:_MOST_CATEGORIES]]
        names = [spec.name for spec in self._parser.specs]
        return TreeColumns(self._parser, commonest, np.isin(names, list(self._several)))


def _merged(parts: list[Int64s]) -> Int64s:
    """Each part is [2, ids]: distinct ids, and their counts."""
    ids, counts = np.hstack(parts)
    distinct, positions = np.unique(ids, return_inverse=True)
    return np.stack([distinct, np.bincount(positions, counts, len(distinct)).astype(np.int64)])


class TreeColumns:
    """The columns of all the features, in the job's order."""

    def __init__(self, parser: DataParser, ids: Mapping[str, Int64s], has_several: NDArray[np.bool_]) -> None:
        """`ids` are each feature's, commonest first. `has_several` marks the features with lists of ids."""
        self._ids, self._has_several = ids, has_several
        ordered = {each.config.name for each in parser.features if getattr(each.config, "boundaries", None)}
        self._features: dict[str, tuple[slice, _Numbers | _Buckets | _Ids]] = {}
        self.width = 0
        self.categories: list[int] = []
        """The columns whose numbers name things, and so have no order."""
        for spec, is_list in zip(parser.specs, has_several.tolist(), strict=True):
            feature: _Numbers | _Buckets | _Ids
            if not spec.embedding:
                feature = _Numbers(spec)
            elif spec.name in ordered and not is_list:
                feature = _Buckets(spec.embedding.rows - spec.embedding.spare_rows)
            else:
                feature = _Ids(spec, ids[spec.name], is_list)
                self.categories.append(self.width)
            self._features[spec.name] = slice(self.width, self.width + feature.width), feature
            self.width += feature.width

    def __call__(self, batch: Batch) -> Matrix:
        matrix = np.empty((batch.size, self.width), np.float32)
        for name, cells in cells_of(batch):
            columns, feature = self._features[name]
            matrix[:, columns] = feature(cells)
        return matrix

    def save(self, path: Path) -> None:
        """Arrays are stored in order, since a feature's name may be any text."""
        np.savez(path, self._has_several, *self._ids.values(), allow_pickle=False)

    @classmethod
    def load(cls, parser: DataParser, path: Path) -> Self:
        with np.load(path) as saved:
            has_several, *ids = saved.values()
        names = [spec.name for spec in parser.specs if spec.embedding]
        return cls(parser, dict(zip(names, ids, strict=True)), has_several)


class _Numbers:
    """Numbers as they are. A sequence of them gives its first item, its mean and its length."""

    def __init__(self, spec: FeatureSpec) -> None:
        self._is_sequence = spec.is_sequence
        self.width = 2 * spec.value_dim + 1 if spec.is_sequence else spec.value_dim

    def __call__(self, cells: Cells) -> NDArray[Any]:
        if not self._is_sequence:
            return cells.values
        sums, counts = np.zeros((2, len(cells.lengths), cells.values.shape[1]))
        np.add.at(sums, cells.owners, np.nan_to_num(cells.values))
        np.add.at(counts, cells.owners, ~np.isnan(cells.values))
        means = sums / np.where(counts > 0, counts, np.nan)
        return np.column_stack([cells.first(cells.values), means, cells.lengths])


class _Buckets:
    """The bucket of a number, which keeps its order. The row after the buckets is that of a missing one."""

    width = 1

    def __init__(self, buckets: int) -> None:
        self._buckets = buckets

    def __call__(self, cells: Cells) -> NDArray[Any]:
        return cells.first(np.where(cells.values < self._buckets, cells.values, np.nan))[:, None]


class _Ids:
    """A category: the first id of a sequence, or else the commonest id in the cell.

    A list also gives its length, and how often (or with what weight) it holds each of the commonest ids.
    """

    def __init__(self, spec: FeatureSpec, ids: Int64s, is_list: bool) -> None:
        self._spec, self._is_list, self._counted = spec, is_list, min(len(ids), _MOST_COUNTED)
        self.width = 2 + self._counted if is_list else 1
        # The last entries serve an id that is above all the known ones.
        self._sorted, self._codes = np.append(np.sort(ids), -1), np.append(np.argsort(ids), len(ids))

    def __call__(self, cells: Cells) -> NDArray[Any]:
        at = self._sorted[:-1].searchsorted(cells.values)
        codes = self._codes[np.where(self._sorted[at] == cells.values, at, -1)]
        category = cells.first(codes)
        if not self._spec.is_sequence and cells.lengths.max(initial=0) > 1:
            np.fmin.at(category, cells.owners, codes.astype(np.float32))
        if not self._is_list:
            return category[:, None]
        counts, is_counted = np.zeros((len(category), self._counted), np.float32), codes < self._counted
        weights = 1 if cells.weights is None else cells.weights[is_counted]
        np.add.at(counts, (cells.owners[is_counted], codes[is_counted]), weights)
        return np.column_stack([category, cells.lengths, counts])

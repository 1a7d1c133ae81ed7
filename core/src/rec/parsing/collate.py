"""Joins the tensors of many features into a batch's containers, and tiles one user over many items.

numpy does the joining: torch would wake its thread pool, which the trainer is using.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from copy import copy
from itertools import chain

import numpy as np
import pyarrow as pa
import torch

from rec.columns.limits import check_size, most_values
from rec.columns.ragged import Ragged, sum_runs
from rec.columns.values import Numbers
from rec.errors import RecError
from rec.features.engine.base import DenseData, FeatureData, SparseData
from rec.features.engine.encoder import IdRange
from rec.features.spec import FeatureSpec
from rec.parsing.batch import BASE_DATA_GROUP, Batch
from rec.parsing.containers import KeyedLists, KeyedVectors, Lists

USER_DATA_GROUP = f"{BASE_DATA_GROUP}_user"
TILE_SIZE = "__tile_size__"
"""Among parsed tensors, how many rows each row of the user's features stands for."""


def is_tiled(spec: FeatureSpec, input_tile: int | None) -> bool:
    """Whether the feature belongs in `USER_DATA_GROUP`."""
    return spec.is_user and (input_tile == 3 or (input_tile == 2 and spec.embedding is None))


def spread(
    features: Mapping[str, FeatureData], specs: Sequence[FeatureSpec], rows: int, input_tile: int | None
) -> tuple[dict[str, FeatureData], int]:
    """Repeat one-row features to `rows`, except a single user's tiled ones. Also give the tile size."""
    tiled = {spec.name for spec in specs if is_tiled(spec, input_tile)}
    if not rows or any(_rows_of(features[name]) != 1 for name in tiled):
        tiled = set()
    for name, data in features.items():
        # A tiled bag is pooled before it is repeated, but a model repeats a sequence item by item.
        if not isinstance(data, DenseData):
            is_repeated = _rows_of(data) == 1 and not (name in tiled and isinstance(data, SparseData))
            try:
                check_size(len(data.values) * (rows if is_repeated else 1), most_values(rows))
            except RecError as error:
                raise error.within(f"feature {name!r}") from None
    spread_out = {
        name: data if name in tiled or _rows_of(data) == rows else _repeated(data, rows)
        for name, data in features.items()
    }
    return spread_out, rows if tiled else 1


def _rows_of(data: FeatureData) -> int:
    return len(data.values if isinstance(data, DenseData) else data.lengths)


def _repeated(data: FeatureData, times: int) -> FeatureData:
    arrays = {name: array for name, array in vars(data).items() if array is not None}
    return type(data)(**{name: np.tile(array, (times, 1)[: array.ndim]) for name, array in arrays.items()})


_POOLED_BYTES = 1 << 17
"""malloc returns blocks of this size to the system, so each batch would fault their pages in anew."""
_Names = dict[str, list[str]]
"""The names of features, by data group."""


class Collator:
    def __init__(
        self,
        specs: Sequence[FeatureSpec],
        unchecked: Mapping[str, IdRange],
        input_tile: int | None,
    ) -> None:
        """`unchecked` are the features whose ids may still lie outside their tables."""
        self._groups = [
            (spec, USER_DATA_GROUP if is_tiled(spec, input_tile) else BASE_DATA_GROUP) for spec in specs
        ]
        self._label_fields: Sequence[str] = ()
        self._sample_weight_fields: Sequence[str] = ()
        self._unchecked = unchecked

    def with_labels(self, label_fields: Sequence[str], sample_weight_fields: Sequence[str]) -> "Collator":
        other = copy(self)
        other._label_fields, other._sample_weight_fields = label_fields, sample_weight_fields
        return other

    def narrowed(self, specs: Sequence[FeatureSpec], group: str) -> "Collator":
        """A collator that gathers only these features, into this data group."""
        other = copy(self)
        other._groups = [(spec, group) for spec in specs]
        return other

    def collate(self, tensors: Mapping[str, torch.Tensor]) -> Batch:
        tile_size = int(tensors.get(TILE_SIZE, -1))
        batch = Batch(size=tile_size if tile_size > 1 else self._count_rows(tensors), tile_size=tile_size)
        sparse, dense = self._sort(tensors, batch)
        for group, names in sparse.items():
            batch.sparse_features[group] = _keyed_ids({x: self._row_ids(x, tensors, batch) for x in names})
        for group, names in dense.items():
            vectors = {name: tensors[f"{name}.values"].numpy() for name in names}
            batch.dense_features[group] = _keyed_vectors(vectors, group, batch)
        for name in self._label_fields:
            if (lengths := tensors.get(f"{name}.lengths")) is None:
                batch.labels[name] = tensors[name]
            else:
                batch.jagged_labels[name] = Lists(tensors[f"{name}.values"], lengths=lengths)
        # A column that is also a label was parsed as one.
        batch.sample_weights = {name: tensors[name].float() for name in self._sample_weight_fields}
        return batch

    def collate_apart(self, tensors: Mapping[str, torch.Tensor]) -> Batch:
        """The features alone, for a traced graph, which cannot use numpy: none is joined, and NaN stays."""
        batch = Batch(size=self._count_rows(tensors))
        for spec, _ in self._groups:
            torch._check(_one_for_each_row(spec.name, tensors).shape[0] == batch.size)
        sparse, dense = self._sort(tensors, batch)
        for group, names in sparse.items():
            batch.sparse_features[group] = {  # type: ignore[assignment]
                name: Lists(
                    tensors[f"{name}.values"],
                    tensors.get(f"{name}.weights"),
                    lengths=tensors[f"{name}.lengths"],
                )
                for name in names
            }
        for name in chain(*dense.values()):
            values = tensors[f"{name}.values"]
            batch.dense_features[name] = KeyedVectors([name], [values.shape[1]], values)
        return batch

    def _sort(self, tensors: Mapping[str, torch.Tensor], batch: Batch) -> tuple[_Names, _Names]:
        """Put on `batch` what sequences hold apart. Give the features with ids, and the other dense ones."""
        sparse: _Names = defaultdict(list)
        dense: _Names = defaultdict(list)
        for spec, group in self._groups:
            name = spec.name
            if spec.embedding or not spec.is_sequence:
                (sparse if spec.embedding else dense)[group].append(name)
            else:
                values = tensors[f"{name}.values"]
                if spec.marks_missing and not torch.compiler.is_exporting():
                    values = _without_nan(values, name, batch)
                batch.sequence_dense_features[name] = Lists(values, lengths=tensors[f"{name}.lengths"])
            if spec.is_sequence:
                batch.sequence_names.setdefault(group, []).append(name)
            if spec.embedding and (key_lengths := tensors.get(f"{name}.key_lengths")) is not None:
                batch.sequence_key_lengths[name] = Lists(key_lengths, lengths=tensors[f"{name}.lengths"])
        return sparse, dense

    def _count_rows(self, tensors: Mapping[str, torch.Tensor]) -> int:
        names = [
            *(spec.name for spec, _ in self._groups[:1]),
            *self._label_fields,
            *self._sample_weight_fields,
        ]
        return _one_for_each_row(names[0], tensors).shape[0] if names else 0

    def _row_ids(self, name: str, tensors: Mapping[str, torch.Tensor], batch: Batch) -> Ragged[Numbers]:
        """A sparse feature's ids and weights by row. The counts of its unknown ids are noted on `batch`."""
        ids, lengths = tensors[f"{name}.values"].numpy(), tensors[f"{name}.lengths"].numpy()
        out_of_range = int(tensors.get(f"{name}.out_of_range", 0))
        if name in self._unchecked:
            try:
                ids, out_of_range = self._unchecked[name].confine(ids, ids)
            except RecError as error:
                raise error.within(f"feature {name!r}, column {name!r}") from None
        if out_of_range:
            batch.out_of_range[name] = out_of_range
        if unknown := int(tensors.get(f"{name}.unknown", 0)):
            batch.unknown[name] = unknown
        if (key_lengths := tensors.get(f"{name}.key_lengths")) is not None:
            lengths = sum_runs(key_lengths.numpy(), lengths)
        weights = tensors.get(f"{name}.weights")
        return Ragged(ids, lengths, None if weights is None else weights.numpy())


def _one_for_each_row(name: str, tensors: Mapping[str, torch.Tensor]) -> torch.Tensor:
    return next(tensors[key] for key in (f"{name}.lengths", f"{name}.values", name) if key in tensors)


def _keyed_ids(features: Mapping[str, Ragged[Numbers]]) -> KeyedLists:
    columns = list(features.values())
    length_per_key, weights = [len(cells.values) for cells in columns], None
    if any(cells.paired is not None for cells in columns):
        weights = _joined(
            [
                cells.paired
                if isinstance(cells.paired, np.ndarray)
                else np.ones(len(cells.values), np.float32)
                for cells in columns
            ]
        )
    return KeyedLists(
        keys=list(features),
        values=_joined([cells.values for cells in columns]),
        weights=weights,
        lengths=_joined([cells.lengths for cells in columns]),
        stride=len(columns[0]),
        length_per_key=length_per_key,
    )


def _keyed_vectors(features: Mapping[str, Numbers], group: str, batch: Batch) -> KeyedVectors:
    return KeyedVectors(
        keys=list(features),
        length_per_key=[vectors.shape[1] for vectors in features.values()],
        values=_without_nan(_joined(list(features.values()), axis=1), group, batch),
    )


def _without_nan(values: torch.Tensor, key: str, batch: Batch) -> torch.Tensor:
    """Replace each missing number with 0, and mark it in `batch.missing`."""
    numbers = values.numpy()
    if not (missing := np.isnan(numbers)).any():
        return values
    batch.missing[key] = torch.from_numpy(missing)
    # Multiplying the bits has no branch to mispredict, as `np.where` has.
    return torch.from_numpy((numbers.view(f"i{numbers.itemsize}") * ~missing).view(numbers.dtype))


def _joined(arrays: Sequence[Numbers], axis: int = 0) -> torch.Tensor:
    if (size := sum([array.size for array in arrays])) * arrays[0].itemsize < _POOLED_BYTES:
        return torch.from_numpy(np.concatenate(arrays, axis))
    dtype = np.result_type(*arrays)
    joined = np.frombuffer(pa.allocate_buffer(size * dtype.itemsize), dtype)
    return torch.from_numpy(np.concatenate(arrays, axis, out=joined.reshape(*arrays[0].shape[:axis], -1)))

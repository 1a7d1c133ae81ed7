"""From Arrow columns to tensors, and from tensors to a batch."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Annotated, Any, TypeAlias

import numpy as np
import pyarrow as pa
import torch
from torchrec import JaggedTensor

from rec.data.batch import BASE_DATA_GROUP, Batch
from rec.data.collate import keyed_ids, keyed_vectors
from rec.data.label_range import LabelRange
from rec.data.labels import read_labels, read_weights
from rec.errors import RecError, suggest
from rec.features.base import BaseFeature
from rec.features.columns import ArrowColumn
from rec.features.engine import FG_MODES, FeatureEngine
from rec.features.id_range import IdRange
from rec.features.ragged import Ragged, sum_runs
from rec.features.spec import FeatureSpec
from rec.features.values import Numbers
from rec.plugins.config import Component, ComponentConfig, Config, validate
from rec.plugins.registry import Plugins

Columns: TypeAlias = Mapping[str, ArrowColumn] | pa.RecordBatch | pa.Table


class _Features(Config):
    features: list[Annotated[ComponentConfig, Component("rec.features")]]


class DataParser:
    """The one way from columns to a model's input, in training and ever after. Threads may share it."""

    def __init__(
        self,
        features: Sequence[ComponentConfig],
        *,
        fg_mode: str = "dag",
        fg_encoded_multival_sep: str = "\x03",
        label_fields: Sequence[str] = (),
        label_ranges: Mapping[str, LabelRange] | None = None,
        sample_weight_fields: Sequence[str] = (),
        training: bool = True,
    ) -> None:
        """Unless `training`, an id outside its table takes the default row and is counted."""
        fg_mode = fg_mode.lower().removeprefix("fg_")
        if fg_mode not in FG_MODES:
            raise RecError(f"{fg_mode!r} is not a mode", where="fg_mode", remedy=suggest(fg_mode, FG_MODES))
        if len(fg_encoded_multival_sep) != 1:
            raise RecError(
                f"{fg_encoded_multival_sep!r} is not one character", where="fg_encoded_multival_sep"
            )
        built: list[BaseFeature] = [config.component(config) for config in features]
        self.specs = [feature.spec for feature in built]
        self.label_fields = list(label_fields)
        self._label_ranges = label_ranges or {}
        self.sample_weight_fields = list(sample_weight_fields)
        _check_names(self.specs, self.label_fields)
        _check_shared_tables(self.specs)

        self._separator = fg_encoded_multival_sep
        self._engine = FeatureEngine(built, fg_mode=fg_mode, multival_sep=self._separator, training=training)
        for name in set(label_fields) & set(self._engine.columns):
            remedy = "Remove that feature: a model that is shown its label learns nothing."
            raise RecError(f"a feature reads the label {name!r}", where="features", remedy=remedy)
        self.columns = list(dict.fromkeys([*self._engine.columns, *label_fields, *sample_weight_fields]))
        self.text_columns = set(self._engine.columns)
        # Encoded ids are parsed as they stand, and meet their tables only on the way into a batch.
        self._unchecked = {
            feature.spec.name: IdRange.of(feature, training=training)
            for feature in built
            if feature.bucketizer and fg_mode == "none"
        }

    @classmethod
    def from_config(cls, features: Sequence[Mapping[str, Any]], **options: Any) -> "DataParser":
        """Take features as a job file writes them, and the constructor's other options."""
        return cls(validate(_Features, {"features": features}, Plugins()).features, **options)

    def parse(self, columns: Columns) -> dict[str, torch.Tensor]:
        """Give `<feature>.values`, `.lengths` and so on, and labels and weights under their own names."""
        _retain_freed_memory()
        arrays = self._select(columns)
        generated = self._engine.run(arrays)
        tensors = {
            f"{name}.{part}": _tensor(array)
            for name, data in generated.features.items()
            for part, array in vars(data).items()
            if array is not None
        }
        for name, count in generated.out_of_range.items():
            tensors[f"{name}.out_of_range"] = torch.tensor(count)
        for name in self.sample_weight_fields:
            try:
                tensors[name] = _tensor(read_weights(arrays[name]))
            except RecError as error:
                raise error.within(f"sample weight column {name!r}") from None
        for name in self.label_fields:
            try:
                labels, lengths = read_labels(arrays[name], self._separator)
                if name in self._label_ranges:
                    self._label_ranges[name].check(labels)
            except RecError as error:
                raise error.within(f"label column {name!r}") from None
            if lengths is None:
                tensors[name] = _tensor(labels)
            else:
                tensors[f"{name}.values"], tensors[f"{name}.lengths"] = _tensor(labels), _tensor(lengths)
        return tensors

    def to_batch(self, tensors: Mapping[str, torch.Tensor]) -> Batch:
        """Gather what `parse` gave. Every id in the result is inside its table."""
        batch = Batch(size=self._count_rows(tensors))
        sparse: dict[str, Ragged[Numbers]] = {}
        dense: dict[str, Numbers] = {}
        for spec in self.specs:
            name, values = spec.name, tensors[f"{spec.name}.values"]
            if spec.embedding:
                sparse[name] = self._row_ids(name, tensors, batch)
            elif spec.is_sequence:
                batch.sequence_dense_features[name] = JaggedTensor(values, lengths=tensors[f"{name}.lengths"])
            else:
                dense[name] = values.numpy()
            if spec.is_sequence:
                batch.sequence_names.setdefault(BASE_DATA_GROUP, []).append(name)
        if sparse:
            batch.sparse_features[BASE_DATA_GROUP] = keyed_ids(sparse, batch.size)
        if dense:
            batch.dense_features[BASE_DATA_GROUP] = keyed_vectors(dense)
        for name in self.label_fields:
            if (lengths := tensors.get(f"{name}.lengths")) is None:
                batch.labels[name] = tensors[name]
            else:
                batch.jagged_labels[name] = JaggedTensor(tensors[f"{name}.values"], lengths=lengths)
        # A column that is also a label was parsed as one.
        batch.sample_weights = {name: tensors[name].float() for name in self.sample_weight_fields}
        return batch

    def _select(self, columns: Columns) -> dict[str, ArrowColumn]:
        if isinstance(columns, pa.RecordBatch | pa.Table):
            columns = dict(zip(columns.schema.names, columns.columns, strict=True))
        for name in self.columns:
            if name not in columns:
                raise RecError(f"there is no column {name!r}", remedy=suggest(name, columns))
            if len(columns[name]) != len(columns[first := self.columns[0]]):
                sizes = f"{len(columns[name])} rows, but {first!r} has {len(columns[first])}"
                raise RecError(f"column {name!r} has {sizes}")
        return {name: columns[name] for name in self.columns}

    def _count_rows(self, tensors: Mapping[str, torch.Tensor]) -> int:
        for name in [*(spec.name for spec in self.specs[:1]), *self.label_fields, *self.sample_weight_fields]:
            for key in (f"{name}.lengths", f"{name}.values", name):
                if key in tensors:
                    return len(tensors[key])
        return 0

    def _row_ids(self, name: str, tensors: Mapping[str, torch.Tensor], batch: Batch) -> Ragged[Numbers]:
        """A sparse feature's ids by row. Its key lengths and its count of stray ids go on `batch`."""
        ids, lengths = tensors[f"{name}.values"].numpy(), tensors[f"{name}.lengths"].numpy()
        strays = int(tensors.get(f"{name}.out_of_range", 0))
        if name in self._unchecked:
            try:
                ids, strays = self._unchecked[name].confine(ids, ids)
            except RecError as error:
                raise error.within(f"feature {name!r}, column {name!r}") from None
        if strays:
            batch.out_of_range[name] = strays
        if (key_lengths := tensors.get(f"{name}.key_lengths")) is not None:
            batch.sequence_key_lengths[name] = JaggedTensor(key_lengths, lengths=tensors[f"{name}.lengths"])
            lengths = sum_runs(key_lengths.numpy(), lengths)
        return Ragged(ids, lengths)


@cache
def _retain_freed_memory() -> None:
    """Stop glibc from returning each batch's arrays to the system, and faulting them in again for the next.

    It keeps twice the largest block under 32 MiB that it has seen freed. This one is never touched.
    """
    np.empty(30 << 20, np.uint8)


def _tensor(array: Numbers) -> torch.Tensor:
    # A view may be of the caller's own column, which a write to the tensor must not reach.
    return torch.from_numpy(array if array.flags.owndata or array.ndim > 1 else array.copy())


def _check_names(specs: Sequence[FeatureSpec], label_fields: Sequence[str]) -> None:
    for name, count in Counter(spec.name for spec in specs).items():
        if count > 1:
            remedy = "Rename one. Its `expression` can still name the same column."
            raise RecError(f"{count} features are named {name!r}", where="features", remedy=remedy)
        if name in label_fields:
            remedy = "Remove the feature: a model that is shown its label learns nothing."
            raise RecError(f"{name!r} is both a feature and a label", where="features", remedy=remedy)


def _check_shared_tables(specs: Sequence[FeatureSpec]) -> None:
    first_users: dict[str, tuple[str, str]] = {}
    for spec in specs:
        if table := spec.embedding:
            shape = f"{table.rows} rows and embedding_dim {table.dim or 'unset'}"
            first, first_shape = first_users.setdefault(table.table, (spec.name, shape))
            if shape != first_shape:
                raise RecError(
                    f"{first!r} has {first_shape}, but {spec.name!r} has {shape}",
                    where=f"shared table {table.table!r}",
                    remedy="Give both the same bucketizer and embedding_dim, or tables of their own.",
                )

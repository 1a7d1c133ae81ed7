"""The unit that a model is fed."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

import pyarrow as pa
import torch
from torchrec import JaggedTensor, KeyedJaggedTensor, KeyedTensor
from torchrec.streamable import Pipelineable

BASE_DATA_GROUP = "__BASE__"
NEG_DATA_GROUP = "__NEG__"
CROSS_NEG_DATA_GROUP = "__CNEG__"


class DataGroup(NamedTuple):
    """The features of one data group."""

    dense: KeyedTensor | None
    sparse: KeyedJaggedTensor | None
    """Sequences included."""
    sequence_dense: dict[str, JaggedTensor]
    sequence_sparse: dict[str, JaggedTensor]
    """Views of `sparse`, by feature."""


@dataclass
class Batch(Pipelineable):  # type: ignore[misc]
    """Rows, as tensors."""

    size: int
    """The number of rows, sampled ones apart."""
    dense_features: dict[str, KeyedTensor] = field(default_factory=dict)
    """By data group."""
    sparse_features: dict[str, KeyedJaggedTensor] = field(default_factory=dict)
    """By data group, sequences included. Lengths count a row's ids."""
    sequence_dense_features: dict[str, JaggedTensor] = field(default_factory=dict)
    """By feature: values [items, dim], and items per row."""
    sequence_key_lengths: dict[str, JaggedTensor] = field(default_factory=dict)
    """By sequence feature whose items hold several ids: ids per item as values, and items per row."""
    labels: dict[str, torch.Tensor] = field(default_factory=dict)
    jagged_labels: dict[str, JaggedTensor] = field(default_factory=dict)
    sample_weights: dict[str, torch.Tensor] = field(default_factory=dict)
    hard_neg_indices: torch.Tensor | None = None
    tile_size: int = -1
    kept_columns: pa.RecordBatch | None = None
    """Input columns as they were read, for the output or for metrics."""
    checkpoint_meta: Any = None
    """How far reading has come once this batch is consumed."""
    out_of_range: dict[str, int] = field(default_factory=dict)
    """By feature, how many ids were outside its table and took the default row, where any were."""
    sequence_names: dict[str, list[str]] = field(default_factory=dict)
    """By data group, the features that are sequences."""

    def group(self, name: str = BASE_DATA_GROUP) -> DataGroup:
        """One data group's features."""
        sequences, dense = self.sequence_names.get(name, []), self.sequence_dense_features
        return DataGroup(
            self.dense_features.get(name),
            self.sparse_features.get(name),
            {key: dense[key] for key in sequences if key in dense},
            {key: self.sparse_features[name][key] for key in sequences if key not in dense},
        )

    def to(self, device: torch.device | str, non_blocking: bool = False) -> "Batch":
        """A batch with its tensors on `device`."""
        return self._map(lambda part: part.to(torch.device(device), non_blocking=non_blocking))

    def pin_memory(self) -> "Batch":
        """A batch in page-locked memory, from which a copy to a GPU can overlap with compute."""
        return self._map(_pinned)

    def record_stream(self, stream: torch.Stream) -> None:
        """Keep the memory of every tensor from reuse until `stream` is done with it."""
        self._map(lambda part: part.record_stream(stream))

    def _map(self, function: Callable[[Any], Any]) -> "Batch":
        def apply(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: apply(part) for key, part in value.items()}
            is_tensor = isinstance(value, (torch.Tensor, JaggedTensor, KeyedJaggedTensor, KeyedTensor))
            return function(value) if is_tensor else value

        names = [each.name for each in fields(self) if each.name != "checkpoint_meta"]
        return replace(self, **{name: apply(getattr(self, name)) for name in names})


def _pinned(part: Any) -> Any:
    # TorchRec gives only its keyed jagged tensor this method.
    if isinstance(part, KeyedTensor):
        return KeyedTensor(part.keys(), part.length_per_key(), part.values().pin_memory(), part.key_dim())
    if isinstance(part, JaggedTensor):
        return JaggedTensor(part.values().pin_memory(), lengths=part.lengths().pin_memory())
    return part.pin_memory()

"""The unit that a model is fed."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

import pyarrow as pa
import torch
from torch.nn.functional import pad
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


class Candidates(NamedTuple):
    """The items of `NEG_DATA_GROUP`: each row's own, then the shared negatives, then the hard ones."""

    item_index: torch.Tensor
    """The index of each in the catalogue, or -1."""
    log_q: torch.Tensor
    """The log of how often each negative is drawn. With in-batch softmax, the rows' own items come first."""
    excluded: torch.Tensor | None
    """[rows, shared negatives]: those that are no negatives for that row."""
    learns_history: bool = True
    """Whether a sequential model also learns each step of the histories, or only each row's own item."""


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
    """[hard negatives, 2]: the row of each, and its rank among that row's."""
    tile_size: int = -1
    kept_columns: pa.RecordBatch | None = None
    """Input columns as they were read, for the output or for metrics."""
    checkpoint_meta: Any = None
    """How far reading has come once this batch is consumed."""
    out_of_range: dict[str, int] = field(default_factory=dict)
    """By feature, how many ids were outside its table, where any were."""
    sequence_names: dict[str, list[str]] = field(default_factory=dict)
    """By data group, the features that are sequences."""
    candidates: Candidates | None = None
    """In the training of a retrieval model."""
    missing: dict[str, torch.Tensor] = field(default_factory=dict)
    """Which dense numbers are missing, and so 0, in the shape of their values: by data group, or by feature
    for a sequence. There is no entry where none is missing."""
    unknown: dict[str, int] = field(default_factory=dict)
    """By feature, how many values were outside its vocabulary, where their ids do not show it."""

    @property
    def all_ids(self) -> KeyedJaggedTensor:
        """The ids of rows and candidates, padded to one size, since a table is looked up once in a step."""
        groups = [self.sparse_features.get(name) for name in (BASE_DATA_GROUP, NEG_DATA_GROUP)]
        first, *others = present = [group for group in groups if group is not None]
        return _joined(present) if others else first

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
            if isinstance(value, Candidates):
                return Candidates(*map(apply, value))
            is_tensor = isinstance(value, (torch.Tensor, JaggedTensor, KeyedJaggedTensor, KeyedTensor))
            return function(value) if is_tensor else value

        names = [each.name for each in fields(self) if each.name != "checkpoint_meta"]
        return replace(self, **{name: apply(getattr(self, name)) for name in names})


def _joined(groups: list[KeyedJaggedTensor]) -> KeyedJaggedTensor:
    rows, weights = max(ids.stride() for ids in groups), [ids.weights_or_none() for ids in groups]
    lengths = [pad(ids.lengths().view(len(ids.keys()), -1), (0, rows - ids.stride())) for ids in groups]
    is_weighted = any(each is not None for each in weights)
    return KeyedJaggedTensor(
        [key for ids in groups for key in ids.keys()],  # noqa: SIM118
        torch.cat([ids.values() for ids in groups]),
        torch.cat([_weights_of(ids) for ids in groups]) if is_weighted else None,
        torch.cat(lengths).flatten(),
        stride=rows,
        length_per_key=[length for ids in groups for length in ids.length_per_key()],
    )


def _weights_of(ids: KeyedJaggedTensor) -> torch.Tensor:
    weights: torch.Tensor | None = ids.weights_or_none()
    return torch.ones_like(ids.values(), dtype=torch.float32) if weights is None else weights


def _pinned(part: Any) -> Any:
    # TorchRec gives only its keyed jagged tensor this method.
    if isinstance(part, KeyedTensor):
        return KeyedTensor(part.keys(), part.length_per_key(), part.values().pin_memory(), part.key_dim())
    if isinstance(part, JaggedTensor):
        return JaggedTensor(part.values().pin_memory(), lengths=part.lengths().pin_memory())
    return part.pin_memory()

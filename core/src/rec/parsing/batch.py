"""The unit that a model is fed."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import pyarrow as pa
import torch
from torch.nn.functional import pad

from rec.parsing.containers import Container, KeyedLists, KeyedVectors, Lists

if TYPE_CHECKING:
    from torchrec import JaggedTensor, KeyedJaggedTensor, KeyedTensor

BASE_DATA_GROUP = "__BASE__"
"""The key of the data group in a `Batch` that holds the rows' own features."""
NEG_DATA_GROUP = "__NEG__"
"""The key of the data group that holds the item features of a retrieval batch's candidates."""
CROSS_NEG_DATA_GROUP = "__CNEG__"
"""The key of the data group that holds features which read both a user and a candidate item."""


class DataGroup(NamedTuple):
    """The features of one data group, in TorchRec's containers."""

    dense: "KeyedTensor | None"
    sparse: "KeyedJaggedTensor | None"
    """Sequences included."""
    sequence_dense: "dict[str, JaggedTensor]"
    sequence_sparse: "dict[str, JaggedTensor]"
    """Views of `sparse`, by feature."""


class Candidates(NamedTuple):
    """The items of `NEG_DATA_GROUP`: each row's own, then the shared negatives, then the hard ones."""

    item_index: torch.Tensor
    """The index of each in the catalogue, or -1."""
    log_q: torch.Tensor
    """The log of how often each negative is drawn. With in-batch softmax, the rows' own items come first."""
    excluded: torch.Tensor | None
    """[rows, shared negatives]: true where an item must not count as a negative for that row."""
    learns_history: bool = True
    """Whether a sequential model also learns each step of the histories, or only each row's own item."""
    most_hard: int = 0
    """The most hard negatives that a row has. It is counted on the host, so that no step waits for it."""


@dataclass
class Batch:
    """The features, labels and weights of some rows, as tensors.

    Features are kept by data group. The rows' own features are in `BASE_DATA_GROUP`, and retrieval adds
    groups for sampled items. `group` and `all_ids` return the features in TorchRec's containers.

    Examples:
        >>> import pyarrow as pa
        >>> import rec
        >>> features = [{"name": "item", "type": "id", "num_buckets": 10}]
        >>> parser = rec.DataParser.from_config(features, label_fields=["clicked"])
        >>> batch = parser.to_batch(parser.parse(pa.table({"item": [3, 7], "clicked": [1, 0]})))
        >>> batch.size, batch.labels["clicked"].tolist()
        (2, [1, 0])
        >>> batch.sparse_features[rec.BASE_DATA_GROUP]["item"].values().tolist()
        [3, 7]
    """

    size: int
    """The number of rows, not counting sampled negatives."""
    dense_features: dict[str, KeyedVectors] = field(default_factory=dict)
    """The dense features of each data group."""
    sparse_features: dict[str, KeyedLists] = field(default_factory=dict)
    """The sparse features of each data group, including sequences. A length is a row's number of ids."""
    sequence_dense_features: dict[str, Lists] = field(default_factory=dict)
    """By feature: values [items, dim], and items per row."""
    sequence_key_lengths: dict[str, Lists] = field(default_factory=dict)
    """By sequence feature whose items hold several ids: ids per item as values, and items per row."""
    labels: dict[str, torch.Tensor] = field(default_factory=dict)
    jagged_labels: dict[str, Lists] = field(default_factory=dict)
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
    """The sampled items. They are present only while a retrieval model trains."""
    missing: dict[str, torch.Tensor] = field(default_factory=dict)
    """Which dense numbers are missing, and so 0, in the shape of their values: by data group, or by feature
    for a sequence. There is no entry where none is missing."""
    unknown: dict[str, int] = field(default_factory=dict)
    """By feature, how many values were outside its vocabulary, where their ids do not show it."""
    on_host: "Batch | None" = None
    """For a batch on a GPU, the one that it was copied from. Reading that does not wait for the GPU."""

    @property
    def all_ids(self) -> "KeyedJaggedTensor":
        """The ids of rows and candidates, padded to one size, since a table is looked up once in a step."""
        groups = [self.sparse_features.get(name) for name in (BASE_DATA_GROUP, NEG_DATA_GROUP)]
        first, *others = present = [group for group in groups if group is not None]
        return (_joined(present) if others else first).to_torchrec()

    def group(self, name: str = BASE_DATA_GROUP) -> DataGroup:
        """One data group's features."""
        dense, sparse = self.dense_features.get(name), self.sparse_features.get(name)
        sequences = self.dense_sequences(name)
        with_ids = [key for key in self.sequence_names.get(name, []) if key not in sequences]
        return DataGroup(
            dense and dense.to_torchrec(),
            sparse and sparse.to_torchrec(),
            {key: items.to_torchrec() for key, items in sequences.items()},
            {key: self.sparse_features[name][key].to_torchrec() for key in with_ids},
        )

    def dense_sequences(self, group: str) -> dict[str, Lists]:
        """The part of `sequence_dense_features` that is in one data group."""
        dense = self.sequence_dense_features
        return {key: dense[key] for key in self.sequence_names.get(group, []) if key in dense}

    def to(self, device: torch.device | str, non_blocking: bool = False) -> "Batch":
        """A batch with its tensors on `device`."""
        device = torch.device(device)
        moved = self._map(lambda part: part.to(device, non_blocking=non_blocking))
        moved.on_host = None if device.type == "cpu" else self.on_host or self
        return moved

    def pin_memory(self) -> "Batch":
        """A batch in page-locked memory, from which a copy to a GPU can overlap with compute."""
        return self._map(lambda part: part.pin_memory())

    def record_stream(self, stream: torch.Stream) -> None:
        """Keep the memory of every tensor from reuse until `stream` is done with it."""
        self._map(lambda part: part.record_stream(stream))

    def _map(self, function: Callable[[torch.Tensor], Any]) -> "Batch":
        def apply(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: apply(part) for key, part in value.items()}
            if isinstance(value, Candidates):
                return Candidates(*map(apply, value))
            if isinstance(value, Container):
                return value.map(function)
            return function(value) if isinstance(value, torch.Tensor) else value

        names = [each.name for each in fields(self) if each.name != "checkpoint_meta"]
        return replace(self, **{name: apply(getattr(self, name)) for name in names})


def _joined(groups: list[KeyedLists]) -> KeyedLists:
    rows, weights = max(ids.stride() for ids in groups), [ids.weights_or_none() for ids in groups]
    lengths = [pad(ids.lengths().view(len(ids.keys()), -1), (0, rows - ids.stride())) for ids in groups]
    is_weighted = any(each is not None for each in weights)
    return KeyedLists(
        [key for ids in groups for key in ids.keys()],  # noqa: SIM118
        torch.cat([ids.values() for ids in groups]),
        torch.cat([_weights_of(ids) for ids in groups]) if is_weighted else None,
        lengths=torch.cat(lengths).flatten(),
        stride=rows,
        length_per_key=[length for ids in groups for length in ids.length_per_key()],
    )


def _weights_of(ids: KeyedLists) -> torch.Tensor:
    weights = ids.weights_or_none()
    return torch.ones_like(ids.values(), dtype=torch.float32) if weights is None else weights

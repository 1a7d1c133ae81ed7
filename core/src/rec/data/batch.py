"""The unit that a model is fed."""

from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import torch
from torchrec import JaggedTensor, KeyedJaggedTensor, KeyedTensor
from torchrec.streamable import Pipelineable

BASE_DATA_GROUP = "__BASE__"
NEG_DATA_GROUP = "__NEG__"
CROSS_NEG_DATA_GROUP = "__CNEG__"


@dataclass
class Batch(Pipelineable):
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

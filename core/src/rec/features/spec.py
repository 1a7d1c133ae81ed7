"""What a model needs to know of a feature."""

from dataclasses import dataclass
from typing import Literal

from rec.features.table_options import ZchConfig


@dataclass(frozen=True)
class EmbeddingSpec:
    """How a sparse feature's ids become vectors."""

    table: str
    """`embedding_name`, or else the feature's name."""
    rows: int
    dim: int | None
    """None where the job gives no `embedding_dim`, which only a model needs."""
    pooling: Literal["sum", "mean"] = "sum"
    pretrained: str | None = None
    trainable: bool = True
    zch: ZchConfig | None = None
    spare_rows: int = 0
    """How many of `rows` follow the bucketizer's own, for a missing number or an id outside the table."""
    unknown_row: int | None = None
    """The row of unknown values, if no known value has it too."""


@dataclass(frozen=True)
class FeatureSpec:
    """The shape of one feature's output."""

    name: str
    embedding: EmbeddingSpec | None
    """None for a dense feature."""
    value_dim: int = 1
    """The width of a dense feature. For a sparse one, the most ids in a row or item; 0 is any number."""
    is_sequence: bool = False
    is_weighted: bool = False
    is_user: bool = False
    """Whether it has one value per request, being fed only by `user` inputs."""
    marks_missing: bool = False
    """Whether a dense feature's missing cell is parsed as NaN, and reaches the model with a flag."""
    keeps_empty: bool = False
    """Whether an empty sequence may stay empty, where pyfg's conventions give it one default item."""
    skips_unknown: bool = False
    """Whether a model leaves out the items of this sequence that have the table's `unknown_row`."""

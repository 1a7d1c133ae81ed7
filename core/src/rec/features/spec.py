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

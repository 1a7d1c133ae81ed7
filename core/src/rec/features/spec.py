"""What a model needs to know of a feature and of its table."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self, get_args

from pydantic import ConfigDict, Field, PositiveFloat, PositiveInt, model_validator

from rec.config.base import Config
from rec.features.vectors import InitConfig, NumberVectorConfig

ZCH_HASH_SIZE = 2**63 - 1
"""A zero-collision feature's ids are hashes below this, which the model maps to rows."""


def _with_policy_blocks(schema: dict[str, Any], block: type[Any]) -> None:
    """Tell editors of the spelling that `_read_policy_block` accepts."""
    for policy in get_args(block.model_fields["policy"].annotation):
        schema["properties"][policy] = {"type": "object"}


class ZchConfig(Config):
    """A table that gives each id a row of its own, and evicts ids when it is full."""

    model_config = ConfigDict(json_schema_extra=_with_policy_blocks)

    zch_size: int = Field(ge=2, lt=2**63)
    """The number of rows in the table. The last row is shared by all ids that have no row of their own."""
    eviction_interval: PositiveInt = 5
    """Every this many steps, new ids are admitted to the table."""
    policy: Literal["lfu", "lru", "distance_lfu"] = "lfu"
    """Which id is evicted first: the one with the lowest count (`lfu`), the lowest 1 / age (`lru`), or the
    lowest count / age (`distance_lfu`)."""
    decay_exponent: PositiveFloat = 1.0
    """The power to which the age is raised in `lru` and `distance_lfu`."""
    admission: Literal["all", "average", "dynamic", "probabilistic"] = "all"
    """Which of the ids seen in an interval may get a row: all of them, or those that pass one of TorchRec's
    threshold filters."""
    admission_parameter: PositiveFloat | None = None
    """For `dynamic`, the multiplier of the threshold, which is 10 by default. For `probabilistic`, the chance
    that each occurrence admits an id, which is 0.01 by default."""

    @model_validator(mode="before")
    @classmethod
    def _read_policy_block(cls, zch: Any) -> Any:
        """`lru: {decay_exponent: 2}`, as TorchEasyRec writes it, is `policy: lru, decay_exponent: 2`."""
        if isinstance(zch, Mapping) and "policy" not in zch:
            for policy in get_args(cls.model_fields["policy"].annotation):
                if isinstance(block := zch.get(policy), Mapping) and not block.keys() & zch.keys():
                    return {key: zch[key] for key in zch if key != policy} | {"policy": policy, **block}
        return zch

    @model_validator(mode="after")
    def _check_effects(self) -> Self:
        if self.policy == "lfu" and self.decay_exponent != 1:
            raise ValueError("decay_exponent has no effect with the policy lfu")
        if self.admission_parameter and self.admission in ("all", "average"):
            raise ValueError(f"admission_parameter has no effect with the admission {self.admission}")
        return self


@dataclass(frozen=True)
class EmbeddingSpec:
    """How a sparse feature's ids become vectors."""

    table: str
    """`embedding_name`, or else the feature's name."""
    rows: int
    dim: int | None
    """None where the job gives no `embedding_dim`, which only a model needs."""
    pooling: Literal["sum", "mean", "weighted_mean"] = "sum"
    pretrained: str | None = None
    trainable: bool = True
    zch: ZchConfig | None = None
    spare_rows: int = 0
    """How many of `rows` follow the bucketizer's own, for a missing number or an id outside the table."""
    unknown_row: int | None = None
    """The row of unknown values, if no known value has it too."""
    init: InitConfig | None = None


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
    number_vector: tuple[NumberVectorConfig, int] | None = None
    """How a model turns a dense feature into a vector, and the width of that."""

    @property
    def dense_width(self) -> int:
        """A dense feature's numbers, and its flag if it `marks_missing`."""
        return self.value_dim + self.marks_missing

"""Options of a feature that concern only its table."""

from collections.abc import Mapping
from typing import Any, Literal, Self, get_args

from pydantic import ConfigDict, Field, PositiveFloat, PositiveInt, model_validator

from rec.config.base import Config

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
    """The table's rows. The last is shared by the ids that have none."""
    eviction_interval: PositiveInt = 5
    """Steps between admissions of new ids."""
    policy: Literal["lfu", "lru", "distance_lfu"] = "lfu"
    """Evicts the lowest count, 1 / age, or count / age."""
    decay_exponent: PositiveFloat = 1.0
    """The power of the age, for `lru` and `distance_lfu`."""
    admission: Literal["all", "average", "dynamic", "probabilistic"] = "all"
    """Which of an interval's ids may get a row: all, or those that pass a threshold filter of TorchRec."""
    admission_parameter: PositiveFloat | None = None
    """The multiplier of `dynamic` (unset, 10), or the chance per sighting of `probabilistic` (0.01)."""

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

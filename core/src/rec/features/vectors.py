"""How a table's vectors start, and how a number becomes a vector without a table."""

from typing import Any, ClassVar, Literal, Self

from pydantic import Field, FiniteFloat, model_validator

from rec.config.base import Config


class _Typed(Config):
    """Options whose `type` decides which of the others apply. A bare name stands for `{type: ...}`."""

    options_of: ClassVar[dict[str, tuple[str, ...]]]
    type: str

    @model_validator(mode="before")
    @classmethod
    def _read_name(cls, options: Any) -> Any:
        return {"type": options} if isinstance(options, str) else options

    @model_validator(mode="after")
    def _check_effects(self) -> Self:
        for name, field in type(self).model_fields.items():
            if name not in ("type", *self.options_of[self.type]) and getattr(self, name) != field.default:
                raise ValueError(f"{name} has no effect with the type {self.type}")
        return self


class InitConfig(_Typed):
    """The distribution that a table's vectors start from."""

    options_of: ClassVar[dict[str, tuple[str, ...]]] = {
        "normal": ("mean", "std", "low", "high", "scale_by"),
        "uniform": ("low", "high", "scale_by"),
        "constant": ("value",),
    }

    type: Literal["normal", "uniform", "constant"] = "normal"
    """The distribution."""
    mean: FiniteFloat = 0.0
    """The mean of `normal`."""
    std: FiniteFloat = Field(0.01, gt=0)
    """The standard deviation of `normal`."""
    low: FiniteFloat | None = None
    """The lower end of `uniform`. With `high`, it also truncates `normal`."""
    high: FiniteFloat | None = None
    """The upper end of `uniform`, or of the truncated `normal`."""
    value: FiniteFloat = 0.0
    """The value with which `constant` fills the table."""
    scale_by: Literal["dim", "rows", "both"] | None = None
    """Divides each initial value by the square root of the table's `embedding_dim` (`dim`), of its number of
    rows (`rows`), or of their sum (`both`)."""

    @model_validator(mode="after")
    def _check_ends(self) -> Self:
        has_ends = self.type == "uniform" or (self.low, self.high) != (None, None)
        if has_ends and (self.low is None or self.high is None or self.low >= self.high):
            raise ValueError("this needs both low and high, with low below high")
        return self


class NumberVectorConfig(_Typed):
    """Layers that turn a dense feature into a vector of its `embedding_dim`."""

    options_of: ClassVar[dict[str, tuple[str, ...]]] = {
        "linear": (),
        "autodis": ("buckets", "temperature", "residual"),
    }

    type: Literal["linear", "autodis"]
    """`linear` multiplies a learned vector by the number. `autodis` mixes the vectors of learned buckets."""
    buckets: int = Field(16, ge=1, le=4096)
    """How many vectors `autodis` mixes."""
    temperature: FiniteFloat = Field(0.1, gt=0)
    """Divides the buckets' logits. The lower it is, the more a number falls into one bucket alone."""
    residual: FiniteFloat = 0.8
    """The weight of the skip connection in `autodis`, which adds the output of its first layer to the logits
    of its second."""

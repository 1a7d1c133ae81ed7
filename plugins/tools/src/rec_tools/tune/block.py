"""The block `tune`. Every job that has it imports this, so it loads nothing heavy."""

from collections.abc import Iterator, Mapping
from typing import Any, Self

from pydantic import ConfigDict, FiniteFloat, ValidationError, model_validator

from rec import Config, JobBlock, RecError

_FORMS = "Write choices as [8, 16, 32], or a range as {low: 0.001, high: 0.1, log: true}."


class Range(Config):
    """The numbers between two ends. They are whole numbers if both ends are written as such."""

    low: int | FiniteFloat
    high: int | FiniteFloat
    log: bool = False

    @model_validator(mode="after")
    def _check_ends(self) -> Self:
        if self.low >= self.high:
            raise RecError("low must be less than high")
        if self.log and self.low <= 0:
            raise RecError("low must be above 0 on a log scale")
        return self


Values = list[Any] | Range
Space = dict[str, Values]
"""The values to try, by the dotted key of the job."""


def read_space(options: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Values]]:
    """Keys may be dotted or nested."""
    for name, given in options.items():
        key = prefix + name
        if isinstance(given, list) and given:
            yield key, given
        elif isinstance(given, Mapping) and given.keys() & {"low", "high"}:
            try:
                yield key, Range.model_validate(given)
            except ValidationError as error:
                fault = error.errors()[0]["msg"].removeprefix("Value error, ").partition("\n")[0]
                raise RecError(f"{key} is not a range: {fault}", remedy=_FORMS) from None
        elif isinstance(given, Mapping) and given:
            yield from read_space(given, f"{key}.")
        else:
            is_option = key in ("trials", "minutes", "metric", "jobs", "storage", "study", "seeds", "leaders")
            remedy = f"Give rec tune the option --{key}." if is_option else _FORMS
            raise RecError(f"{key} has neither choices nor a range", remedy=remedy)


class TuneBlock(JobBlock):
    """The keys of the job that `rec tune` searches, each with its choices or a range `{low, high, log}`."""

    model_config = ConfigDict(extra="allow")

    shapes_result = False

    @property
    def space(self) -> Space:
        return dict(read_space(self.model_extra or {}))

    @model_validator(mode="after")
    def _check_space(self) -> Self:
        self.space  # noqa: B018 (Reading it checks it.)
        return self

"""Rates chosen by hand."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import pairwise
from typing import Self

from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator

from rec import BaseLR, RecError


class Manual(BaseLR):
    """Uses the optimizer's `lr` until the first milestone, and then the rates that you list."""

    class Config(BaseLR.Config):
        milestones: list[PositiveInt] = Field(min_length=1)
        """The steps (or epochs) at which the learning rate changes, counted from the end of the warm-up."""
        rates: list[NonNegativeFloat]
        """The learning rate from each milestone on."""

        @model_validator(mode="after")
        def _check_milestones(self) -> Self:
            if any(earlier >= later for earlier, later in pairwise(self.milestones)):
                raise RecError("each must be later than the one before", where="milestones")
            if len(self.rates) != len(self.milestones):
                what = f"there are {len(self.rates)} for {len(self.milestones)} milestone(s)"
                raise RecError(what, where="rates", remedy="Give one for each.")
            return self

    config: Config

    def rate(self, time: int, scores: Sequence[float]) -> float:
        return [self.lr, *self.config.rates][bisect_right(self.config.milestones, time)]

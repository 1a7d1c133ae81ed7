"""The contract for an optimizer."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Self

import torch
from pydantic import ConfigDict, PositiveFloat, model_validator

from rec.errors import RecError
from rec.plugins.config import Component, ComponentConfig


@dataclass(frozen=True)
class FusedKernel:
    """An FBGEMM kernel that updates a table's rows during backward."""

    name: str
    """A value of FBGEMM's `EmbOptimType`, such as `exact_adagrad`."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """Further arguments of the kernel, such as `eps`."""
    state_names: Mapping[str, str] = field(default_factory=dict)
    """The torch optimizer's name for each FBGEMM state, so that either can resume from the other."""
    initial_state: Mapping[str, float] = field(default_factory=dict)
    """FBGEMM states that do not start at zero."""
    needs_gpu: bool = False
    needs_whole_rows: bool = False
    """Whether a weight's update depends on the rest of its row, which rules out sharding by columns."""


class BaseOptimizer(ABC):
    """Serves for layers and tables alike."""

    class Config(ComponentConfig):
        """The optimizer's options."""

        model_config = ConfigDict(allow_inf_nan=False)

        lr: PositiveFloat = 0.001
        """The learning rate."""
        schedule: Annotated[Any, Component("rec.schedulers")] | None = None
        """How the rate changes over the run. Unset, it does not."""

        @model_validator(mode="after")
        def _check_schedule(self) -> Self:
            try:
                if self.schedule:
                    self.schedule.component(self.schedule, self.lr)
            except RecError as error:
                raise error.within("schedule") from None
            return self

    def __init__(self, config: Any) -> None:
        self.config = config

    @abstractmethod
    def build(self, parameters: Sequence[torch.nn.Parameter]) -> torch.optim.Optimizer:
        """A torch optimizer for these parameters."""

    def fused(self) -> FusedKernel | None:
        """The kernel that does the same for tables. Without one, they are trained through `build`."""
        return None

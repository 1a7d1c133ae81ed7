"""The contract for an optimizer."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Self

import torch
from pydantic import ConfigDict, PositiveFloat, model_validator

from rec.config.base import Component, ComponentConfig
from rec.errors import RecError


@dataclass(frozen=True)
class FusedKernel:
    """A rule that updates the rows of a batch during backward, in the terms of FBGEMM's kernels.

    Each row that the batch looks up is updated once, by the sum of its gradients. No other row changes.
    """

    name: str
    """A value of FBGEMM's `EmbOptimType`, such as `exact_adagrad`."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """Further arguments of the kernel, such as `eps`.

    `adam` shrinks a row by `weight_decay` times the rate. The Adagrads add that share of it to its gradient.
    """
    state_names: Mapping[str, str] = field(default_factory=dict)
    """The torch optimizer's name for each FBGEMM state, so that either can resume from the other."""
    initial_state: Mapping[str, float] = field(default_factory=dict)
    """FBGEMM states that do not start at zero."""
    needs_gpu: bool = False
    needs_whole_rows: bool = False
    """Whether a weight's update depends on the rest of its row, which rules out sharding by columns."""
    needs_nonzero_rows: bool = False
    """Whether a step is scaled to its row's norm, so that a row of zeros could never learn."""

    @property
    def lookup_decay(self) -> float:
        return float(self.options.get("weight_decay", 0.0))

    def runs_on(self, device_type: str) -> bool:
        return device_type == "cuda" or not self.needs_gpu


class BaseOptimizer(ABC):
    """The base class of optimizers. One class serves for both dense layers and embedding tables."""

    class Config(ComponentConfig):
        """The optimizer's options."""

        model_config = ConfigDict(allow_inf_nan=False)

        lr: PositiveFloat = 0.001
        """The learning rate."""
        schedule: Annotated[Any, Component("rec.schedulers")] | None = None
        """How the learning rate changes over the run. By default, it is constant."""

        @model_validator(mode="after")
        def _check_schedule(self) -> Self:
            try:
                if self.schedule:
                    self.schedule.component(self.schedule, self.lr)
            except RecError as error:
                where = f"schedule.{error.where}" if error.where else "schedule"
                raise RecError(error.what, where=where, remedy=error.remedy) from None
            return self

    fused_only: bool = False
    """Whether it has no torch form, with its options. `build` is then never called.

    It trains neither layers nor `data_parallel` tables, whose gradients do not say what was looked up.
    """

    def __init__(self, config: Any) -> None:
        self.config = config

    @abstractmethod
    def build(self, parameters: Sequence[torch.nn.Parameter]) -> torch.optim.Optimizer:
        """A torch optimizer for these parameters."""

    def fused(self) -> FusedKernel | None:
        """Return the fused kernel that applies the same rule to tables. Without one, tables use `build`.

        Return None if the kernel would ignore an option, or interpret it differently from `build`.
        """
        return None


def optimizer_state(optimizer: BaseOptimizer, *, steps: int) -> dict[str, Any]:
    """What its torch form keeps for a small table after some steps."""
    weight = torch.nn.Parameter(torch.zeros(2, 4))
    weight.grad = torch.zeros(2, 4)
    trial = optimizer.build([weight])
    for _ in range(steps):
        trial.step()
    return dict(trial.state[weight])

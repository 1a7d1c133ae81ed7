"""The contract of a metric."""

import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Generic, Literal, TypeAlias, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pydantic import Field

from rec.config.base import AT_K, ComponentConfig

PredictionKind = Literal["probability", "classes", "value", "ranking"]
"""What a model predicts: the chance of a 1 `[B]`, the chance of each class `[B, C]`, a number `[B]`, or the
best items `[B, k]`."""

Weights: TypeAlias = NDArray[np.floating[Any]] | None
"""Each row's sample weight, which is above 0, or None where every row counts once."""

State = TypeVar("State")


class MetricConfig(ComponentConfig):
    """The options of every metric."""

    name: Annotated[str, Field(min_length=1)] | None = None
    """The name under which the metric is reported. By default, it is the metric's type, except that a type
    such as `recall_at_k` is reported as `recall@10`."""
    slice_by: Annotated[str, Field(min_length=1)] | None = None
    """An input column. The metric is also reported for each of its values, as `name/column=value`."""
    weighted: bool = True
    """Whether rows are weighted by their task's sample weight, if the task has one."""

    @property
    def reported_name(self) -> str:
        if self.type.endswith(AT_K) and (k := getattr(self, "k", None)):
            return self.name or f"{self.type.removesuffix(AT_K)}@{k}"
        return self.name or self.type


@dataclass(frozen=True)
class MetricValue:
    """The value of a metric over all rows, with an optional note."""

    value: float
    note: str = ""
    """What a reader of the value should know."""

    @classmethod
    def undefined(cls, reason: str) -> "MetricValue":
        """A value of NaN, with a note that gives the `reason`."""
        return cls(math.nan, f"undefined, as {reason}")


class BaseMetric(ABC, Generic[State]):
    """The base class of metrics. A subclass implements `measure`, `merge` and `finish`.

    `measure` reduces a batch to a state, `merge` combines states, and `finish` computes the value. rec holds
    the states, and pickles them to send them between ranks. The value must not depend on how the rows were
    divided into batches, or on their order.

    Examples:
        >>> import numpy as np
        >>> import rec
        >>> class LargestError(rec.BaseMetric):
        ...     higher_is_better = False
        ...     kinds = ("value",)
        ...
        ...     def measure(self, predictions, labels, columns):
        ...         return float(np.abs(predictions - labels).max())
        ...
        ...     def merge(self, states):
        ...         return max(states)
        ...
        ...     def finish(self, state):
        ...         return rec.MetricValue(state)
        >>> metric = LargestError(LargestError.Config())
        >>> state = metric.measure(np.array([1.0, 4.0]), np.array([1.5, 2.0]), columns=None)
        >>> metric.finish(metric.merge([state, 0.5])).value
        2.0
    """

    Config: ClassVar[type[MetricConfig]] = MetricConfig
    higher_is_better: ClassVar[bool | None]
    """None where neither direction is better, which rules out early stopping on the metric."""
    grows_with_rows: ClassVar[bool] = False
    """Whether more rows alone raise the value. It then has no interval, which rules out a gate on it."""
    kinds: tuple[PredictionKind, ...]
    """The kinds of prediction that the metric can judge."""

    def __init__(self, config: Any) -> None:
        self.config = config

    @property
    def columns(self) -> tuple[str, ...]:
        """The input columns that `measure` needs."""
        return ()

    @property
    def depth(self) -> int:
        """How many items of each row's ranking `measure` needs. By default, the option `k`."""
        return getattr(self.config, "k", None) or 1

    @property
    def takes_weights(self) -> bool:
        return "weights" in inspect.signature(self.measure).parameters

    @abstractmethod
    def measure(self, predictions: NDArray[Any], labels: NDArray[Any], columns: pa.RecordBatch) -> State:
        """Reduce one or more rows to a state.

        The predictions are finite. The state may keep the arrays, but must not change them. To support sample
        weights, add the parameter `weights=None`.
        """

    @abstractmethod
    def merge(self, states: Sequence[State]) -> State:
        """Combine one or more `states` into the state of all their rows, without changing them."""

    @abstractmethod
    def finish(self, state: State) -> MetricValue:
        """Compute the metric's value. Return `MetricValue.undefined` if the rows do not define one."""

    def finish_subsets(self, states: Sequence[State], subsets: NDArray[np.bool_]) -> NDArray[np.float64]:
        """The value of each subset of `states`, or NaN. `subsets` is [subsets, states].

        Intervals are made from these. A metric whose `finish` is slow may give the same values more quickly.
        """
        chosen = ([states[index] for index in np.flatnonzero(subset).tolist()] for subset in subsets)
        return np.array([self.finish(self.merge(own)).value if own else math.nan for own in chosen], float)

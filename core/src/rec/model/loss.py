"""The contract for a loss."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rec.config.base import ComponentConfig
from rec.errors import RecError
from rec.metrics.base import PredictionKind
from rec.parsing.labels import LabelRange


class AuxiliaryOutputs(NamedTuple):
    """A value for `loss_terms` that applies a task's own loss and row weights to additional outputs."""

    outputs: Tensor
    """[rows, outputs], as `predict` gives them."""
    task: int = 0
    """The index of the task among the model's tasks."""


class BaseLoss(ABC):
    """The base class of losses. A subclass implements `predictions` and `per_row`.

    A loss turns a model's raw outputs into predictions, and gives each row its error. rec applies the sample
    weights. If the loss is also an `nn.Module`, its parameters are trained and saved with the model's layers.

    Examples:
        >>> import rec
        >>> from rec.testing import check_loss
        >>> class AbsoluteError(rec.BaseLoss):
        ...     default_metrics = ("mae",)
        ...
        ...     def predictions(self, outputs):
        ...         return outputs[:, 0]
        ...
        ...     def per_row(self, outputs, labels):
        ...         return (outputs[:, 0] - labels).abs()
        >>> check_loss({"type": AbsoluteError})
    """

    class Config(ComponentConfig):
        """The loss's options."""

    kind: PredictionKind = "value"
    """What `predictions` gives, which decides the metrics that fit."""
    outputs: int = 1
    """How many numbers the model must give per row."""
    label_range: LabelRange = LabelRange()
    """The range of valid labels. A label outside it stops the run."""
    default_metrics: tuple[str, ...] = ()
    """What evaluation reports when the job names no metrics."""
    grouping_key: str | None = None
    """An input column whose equal values mark the rows that `per_row_in_groups` compares. An option of
    this name sets it."""
    groups_weightless_rows: bool = False
    """Whether a row of weight 0 stays in its group, and so affects the loss of the other rows."""
    summands: Sequence[tuple[float, "BaseLoss"]] = ()
    """If this loss is a sum, each factor and loss in it. Pareto weights treat each as a loss of its own."""

    def __init__(self, config: Any) -> None:
        if isinstance(self, nn.Module) and "_parameters" not in vars(self):
            nn.Module.__init__(self)
        self.config = config
        if key := getattr(config, "grouping_key", None):
            with suppress(AttributeError):  # A subclass may have made it a property.
                self.grouping_key = key

    @property
    def scales_labels(self) -> bool:
        """Whether the model's output is in standard deviations from the labels' mean.

        By default it is so for a plain regression, whose prediction is its one output as it stands.
        """
        if self.kind != "value" or self.outputs != 1 or self.grouping_key:
            return False
        probe = torch.tensor([-1e6, -0.5, 0.0, 3.0, 1e6])
        with without_learning(self):
            return torch.equal(self.predictions(probe.unsqueeze(1)), probe)

    @abstractmethod
    def predictions(self, outputs: Tensor) -> Tensor:
        """Turn raw outputs, [rows, outputs], into scores of shape [rows] or [rows, classes]."""

    @abstractmethod
    def per_row(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Return each row's loss, [rows], given the raw outputs, [rows, outputs], and the labels, [rows]."""

    def per_row_in_groups(self, outputs: Tensor, labels: Tensor, groups: Tensor) -> Tensor:
        """Replaces `per_row` if there is a `grouping_key`. `groups` has each row's group number, from 0."""
        return self.per_row(outputs, labels)


@contextmanager
def without_learning(loss: BaseLoss) -> Iterator[None]:
    """Calls within leave no gradient, and change no running statistics."""
    module = loss if isinstance(loss, nn.Module) else nn.Module()
    was_training = module.training
    module.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        module.train(was_training)


def check_declarations(loss: BaseLoss, config: Any) -> None:
    """Refuse whatever a loss declares that training would ignore."""
    where = f"loss {config.type!r}"
    for _, summand in loss.summands:
        check_declarations(summand, summand.config)
    compares_groups = type(loss).per_row_in_groups is not BaseLoss.per_row_in_groups
    if (key := getattr(config, "grouping_key", None)) and not loss.grouping_key:
        remedy = "Call super().__init__(config) in its constructor."
        raise RecError(f"it does not take up its option grouping_key, {key!r}", where=where, remedy=remedy)
    if loss.grouping_key and not compares_groups:
        remedy = "Define per_row_in_groups, or remove the key."
        raise RecError(
            "it has a grouping_key, and no per_row_in_groups to use it", where=where, remedy=remedy
        )
    if compares_groups and not loss.grouping_key and not hasattr(config, "grouping_key"):
        remedy = "Add the option grouping_key to its Config."
        raise RecError(
            "it has per_row_in_groups, and no grouping_key to form groups", where=where, remedy=remedy
        )
    registered = {id(each) for each in loss.parameters()} if isinstance(loss, nn.Module) else set()
    for holder in (loss, *type(loss).__mro__):
        for name, value in vars(holder).items():
            if any(id(each) not in registered for each in _trainable_in(value)):
                raise RecError(
                    f"its parameters in {name!r} would be neither trained nor saved",
                    where=where,
                    remedy="Derive it from torch.nn.Module too, and set each nn.Parameter or layer as an "
                    "attribute in its constructor.",
                )


def _trainable_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor) and value.requires_grad:
        yield value
    elif isinstance(value, nn.Module):
        yield from (each for each in value.parameters() if each.requires_grad)
    elif isinstance(value, dict | list | tuple):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _trainable_in(inner)

"""Several losses on the same outputs."""

from collections.abc import Sequence
from typing import Annotated, Any, Self

import torch
from pydantic import Field, PositiveFloat, model_validator
from torch import Tensor, nn

from rec import BaseLoss, Component, LabelRange, RecError


class Sum(BaseLoss, nn.Module):
    """Adds several losses, each of which interprets the model's outputs in its own way.

    The first loss determines the score.
    """

    class Config(BaseLoss.Config):
        losses: list[Annotated[Any, Component("rec.losses")]] = Field(min_length=1)
        """The losses. They must take the same number of outputs."""
        weights: list[PositiveFloat] | None = None
        """A factor for each loss. By default, all are 1."""

        @model_validator(mode="after")
        def _check_weights(self) -> Self:
            if self.weights is not None and len(self.weights) != len(self.losses):
                raise ValueError(f"weights has {len(self.weights)} values for {len(self.losses)} losses")
            return self

        @property
        def grouping_key(self) -> str | None:
            return next(filter(None, (getattr(each, "grouping_key", None) for each in self.losses)), None)

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        losses: list[BaseLoss] = [each.component(each) for each in config.losses]
        self.summands = list(zip(config.weights or [1.0] * len(losses), losses, strict=True))
        self.learned = nn.ModuleDict(
            {str(index): loss for index, loss in enumerate(losses) if isinstance(loss, nn.Module)}
        )
        self.kind, self.default_metrics = losses[0].kind, losses[0].default_metrics
        self.outputs = _agreed([loss.outputs for loss in losses], "number of outputs")
        if grouped := [loss for loss in losses if loss.grouping_key]:
            self.grouping_key = _agreed([loss.grouping_key for loss in grouped], "grouping_key")
            self.groups_weightless_rows = _agreed(
                [loss.groups_weightless_rows for loss in grouped], "rule for rows without weight"
            )
        ranges = [loss.label_range for loss in losses]
        self.label_range = LabelRange(
            max(each.low for each in ranges),
            min(each.high for each in ranges),
            any(each.whole for each in ranges),
        )

    @property
    def scales_labels(self) -> bool:
        return all(loss.scales_labels for _, loss in self.summands)

    def predictions(self, outputs: Tensor) -> Tensor:
        _, first = self.summands[0]
        return first.predictions(outputs)

    def per_row(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return torch.stack([weight * loss.per_row(outputs, labels) for weight, loss in self.summands]).sum(0)

    def per_row_in_groups(self, outputs: Tensor, labels: Tensor, groups: Tensor) -> Tensor:
        terms = [weight * loss.per_row_in_groups(outputs, labels, groups) for weight, loss in self.summands]
        return torch.stack(terms).sum(0)


def _agreed(values: Sequence[Any], what: str) -> Any:
    if len(set(values)) > 1:
        raise RecError(
            f"the losses of a sum must have the same {what}, and these have {', '.join(map(str, values))}",
            where="loss",
            remedy="Give each its own task, on the same label.",
        )
    return values[0]

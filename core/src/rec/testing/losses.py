"""What training and evaluation rely on in a loss."""

import math
from typing import Annotated, Any

import torch
from torch import Tensor

from rec.config.base import Component, validate
from rec.metrics.evaluator import MetricSet
from rec.model.loss import BaseLoss, check_declarations
from rec.plugins.registry import Plugins
from rec.testing.subject import Subject, configured, require, surviving

_ROWS = 8
_SATURATING = 30.0
"""The sigmoid of this is exactly 1 in float32."""


def check_loss(loss: Subject) -> None:
    """Check that a loss gives each row a value, stays finite, and moves predictions towards the labels."""
    config = configured("rec.losses", loss)
    subject: BaseLoss = config.component(config)
    with surviving("checking what it declares", "Use or remove all that it declares."):
        check_declarations(subject, config)
    _check_declarations(subject)
    outputs = torch.randn(_ROWS, subject.outputs, generator=torch.Generator().manual_seed(0))
    labels = _labels(subject)
    _check_predictions(subject, outputs)
    _check_rows(subject, outputs, labels)
    _check_extremes(subject, outputs.sign() * _SATURATING, labels)
    _check_direction(subject, labels)


def _check_declarations(loss: BaseLoss) -> None:
    kinds = ("probability", "classes", "value")
    require(loss.kind in kinds, f"`kind` is {loss.kind!r}", f"Set it to one of {', '.join(kinds)}.")
    if loss.kind != "value":
        require(
            loss.label_range.low >= 0 and math.isfinite(loss.label_range.high),
            f"`label_range` admits labels that a prediction of the kind {loss.kind} cannot stand for",
            "Set it, as to rec.LabelRange(0, 1), so that a wrong label stops the run.",
        )
    with surviving("using `default_metrics`", "Name installed metrics that suit `kind`, in a tuple."):
        metrics = validate(list[Annotated[Any, Component("rec.metrics")]], loss.default_metrics, Plugins())
        MetricSet(metrics).check_kind(loss.kind)


def _check_predictions(loss: BaseLoss, outputs: Tensor) -> None:
    scores, is_classes = loss.predictions(outputs), loss.kind == "classes"
    require(
        scores.ndim == 1 + is_classes and len(scores) == _ROWS,
        f"`predictions` gave shape {list(scores.shape)} for {_ROWS} rows",
        "Give [rows, classes] for the kind classes, and otherwise [rows], as outputs[:, 0] is.",
    )
    if loss.kind != "value":
        adds_up = not is_classes or torch.allclose(scores.sum(1), torch.ones(_ROWS))
        require(
            adds_up and scores.min() >= 0 and scores.max() <= 1,
            "`predictions` gave what are not probabilities",
            "Apply the sigmoid or the softmax there: models do not.",
        )


def _check_rows(loss: BaseLoss, outputs: Tensor, labels: Tensor) -> None:
    losses = _per_row(loss, outputs, labels)
    require(
        losses.shape == (_ROWS,),
        f"`per_row` gave shape {list(losses.shape)} for {_ROWS} rows",
        "Give one number per row, unreduced. Outputs are [rows, outputs] and labels [rows].",
    )
    require(
        torch.allclose(_per_row(loss, outputs[:2], labels[:2]), losses[:2], atol=1e-6),
        "a row's loss depends on the rest of its batch",
        "Leave weighing and averaging to the core. To compare rows, set `grouping_key`.",
    )
    if torch.equal(labels, labels.round()):
        _per_row(loss, outputs, labels.long())


def _check_extremes(loss: BaseLoss, outputs: Tensor, labels: Tensor) -> None:
    losses = _per_row(loss, outputs.requires_grad_(), labels)
    require(losses.requires_grad, "the loss has no gradient", "Compute it from `outputs`, in torch.")
    (gradient,) = torch.autograd.grad(losses.sum(), outputs)
    require(
        all(each.isfinite().all() for each in (losses, gradient, loss.predictions(outputs))),
        f"the loss, its gradient or the prediction is not finite for outputs of ±{_SATURATING:g}",
        "Work in logs, with such as logsigmoid, softplus and log_softmax.",
    )


def _check_direction(loss: BaseLoss, labels: Tensor) -> None:
    outputs = torch.zeros(_ROWS, loss.outputs, requires_grad=True)
    for _ in range(40):
        (gradient,) = torch.autograd.grad(_per_row(loss, outputs, labels).sum(), outputs)
        outputs = outputs - 0.05 * gradient.sign()
    scores = loss.predictions(outputs)
    low, high = (scores.argmax(1) if loss.kind == "classes" else scores)[:2].tolist()
    require(
        low < high,
        f"minimising it predicts {low:.3g} for the label {labels[0]:g}, and {high:.3g} for {labels[1]:g}",
        "Check the sign, and that `predictions` reads the outputs as `per_row` does.",
    )


def _labels(loss: BaseLoss) -> Tensor:
    """A low label and a high one, in turns."""
    allowed = loss.label_range
    low = min(max(allowed.low, 0), allowed.high - 1)
    pair = torch.tensor([max(low, allowed.low), min(low + 3, allowed.high)], dtype=torch.float32)
    return pair.repeat(_ROWS // 2)


def _per_row(loss: BaseLoss, outputs: Tensor, labels: Tensor) -> Tensor:
    remedy = "Outputs are [rows, outputs]. Labels are [rows], of int64 or of float32: cast them."
    with surviving(f"`per_row` with labels of {labels.dtype}", remedy):
        if loss.grouping_key:
            return loss.per_row_in_groups(outputs, labels, torch.arange(len(labels)) // 2)
        return loss.per_row(outputs, labels)

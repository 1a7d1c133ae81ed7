"""Where a new run's targets start: the scale of a regression's labels, and the parameters of a loss."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from rec.job.compare import job_record
from rec.job.schema import Job
from rec.model.loss import without_learning
from rec.model.network import Head
from rec.model.target import LabelScale, Target
from rec.runtime.world import World

if TYPE_CHECKING:
    from rec.task.features import FeatureTask

logger = logging.getLogger(__name__)

_ENOUGH_LABELS = 100_000
_MOST_ROWS = 4_000_000
"""Reading stops here, even if a target with a narrow space has too few labels."""


def fit_label_scales(task: "FeatureTask", targets: Sequence[Target], world: World) -> None:
    """Rank 0 reads a sample of the training rows for all, so the number of ranks does not matter."""
    if not (scaled := [target for target in targets if target.label_scale]):
        return
    samples = world.from_leader(lambda: _sample_labels(task, scaled))
    for target, (labels, weights) in zip(scaled, samples, strict=True):
        assert target.label_scale is not None
        if len(labels):
            _fit(target, target.label_scale, labels, weights)
            mean, deviation = float(target.label_scale.mean), float(target.label_scale.deviation)
            logger.info(
                "Scores for %s start from its mean, %.6g, and its scale, %.6g.", target.label, mean, deviation
            )
        else:
            logger.warning(
                "No training row has a label for %s yet, so its scores start from 0.", target.label
            )


def _sample_labels(task: "FeatureTask", targets: Sequence[Target]) -> list[tuple[Tensor, Tensor]]:
    """For each target, the labels and the weights of rows that count in its loss."""
    loader = task.loader("train", shuffle=not task.job.data.train.up_to_now().is_ordered, up_to_now=True)
    labels, weights = ([[torch.empty(0)] for _ in targets] for _ in range(2))
    rows, counts = 0, [0] * len(targets)
    with closing(loader.batches()) as batches:
        for batch in batches:
            for index, target in enumerate(targets):
                given = target.row_weights(batch)
                own = torch.ones(target.size(batch)) if given is None else given
                labels[index].append(target.labels(batch)[own > 0].float())
                weights[index].append(own[own > 0])
                counts[index] += len(weights[index][-1])
            rows += batch.size
            if min(counts) >= _ENOUGH_LABELS or rows >= _MOST_ROWS:
                break
    return list(zip(map(torch.cat, labels), map(torch.cat, weights), strict=True))


def _fit(target: Target, scale: LabelScale, labels: Tensor, weights: Tensor) -> None:
    def average(values: Tensor) -> float:
        return float((values.cpu().double() * weights).sum() / weights.double().sum())

    def loss_at(prediction: float) -> float:
        outputs = torch.full((len(labels), 1), prediction, device=scale.mean.device)
        with without_learning(target.loss):
            return average(target.loss.per_row(outputs, labels.to(outputs.device)))

    mean = average(labels)
    deviation = math.sqrt(average((labels.double() - mean).square())) if labels.max() > labels.min() else 1.0
    # For a squared error this is the variance.
    unit = (loss_at(mean - deviation) + loss_at(mean + deviation)) / 2 - loss_at(mean)
    scale.mean.fill_(mean)
    scale.deviation.fill_(deviation)
    scale.loss_unit.fill_(unit if 0 < unit < math.inf else 1.0)


def carry_task_state(
    head: Head,
    job: Job,
    source_job: Mapping[str, Any],
    shapes: Mapping[str, Sequence[int]],
    read: Callable[[str], Tensor],
) -> list[str]:
    """In a warm start that keeps layers, load what gives their outputs a meaning. Gives what was loaded."""
    loaded = []
    pairs = zip(head.targets, _objectives(source_job), _objectives(job_record(job)), strict=False)
    for index, (target, then, now) in enumerate(pairs):
        if (
            target.label_scale
            and then[0] == now[0]
            and (then == now or f"label_scales.{index}.mean" in shapes)
        ):
            # A source that saved no scale has layers that give the label's own unit.
            saved = _saved(target.label_scale, f"label_scales.{index}.", shapes, read)
            target.label_scale.load_state_dict(saved or LabelScale().state_dict())
            loaded.append(f"the scale of the label {target.label}")
        if (
            then == now
            and isinstance(target.loss, nn.Module)
            and (saved := _saved(target.loss, f"losses.{index}.", shapes, read))
        ):
            target.loss.load_state_dict(saved)
            loaded.append(f"the parameters of the loss on {target.label}")
    return loaded


def _objectives(record: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Each target's label and type of loss. A job without a `loss` has none."""
    if not (loss := record.get("loss")):
        return []
    targets = record["model"].get("tasks") or [{"name": name} for name in record["data"]["label_fields"][:1]]
    return [(task.get("label") or task["name"], (task.get("loss") or loss)["type"]) for task in targets]


def _saved(
    module: nn.Module, prefix: str, shapes: Mapping[str, Sequence[int]], read: Callable[[str], Tensor]
) -> dict[str, Tensor]:
    """All of a module's tensors, or none if the source lacks one in its shape."""
    state = module.state_dict()
    fits = all(shapes.get(prefix + name) == tuple(value.shape) for name, value in state.items())
    return {name: read(prefix + name) for name in state} if fits else {}

"""Where a new run's tasks start: the scale of a regression's labels, and the parameters of a loss."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from typing import Any

import torch
from torch import Tensor, nn

from rec.job.assemble import create_dataloader
from rec.job.compare import job_record
from rec.job.schema import Job
from rec.model.loss import without_learning
from rec.model.network import Head
from rec.model.task import LabelScale, Task
from rec.runtime.world import World

logger = logging.getLogger(__name__)

_ENOUGH_LABELS = 100_000
_MOST_ROWS = 4_000_000
"""Reading stops here, even if a task with a narrow space has too few labels."""


def fit_label_scales(job: Job, tasks: Sequence[Task], world: World) -> None:
    """Rank 0 reads a sample of the training rows for all, so the number of ranks does not matter."""
    if not (scaled := [task for task in tasks if task.label_scale]):
        return
    samples = world.from_leader(lambda: _sample_labels(job, scaled))
    for task, (labels, weights) in zip(scaled, samples, strict=True):
        assert task.label_scale is not None
        if len(labels):
            _fit(task, task.label_scale, labels, weights)
            mean, deviation = float(task.label_scale.mean), float(task.label_scale.deviation)
            logger.info(
                "Scores for %s start from its mean, %.6g, and its scale, %.6g.", task.label, mean, deviation
            )
        else:
            logger.warning("No training row has a label for %s yet, so its scores start from 0.", task.label)


def _sample_labels(job: Job, tasks: Sequence[Task]) -> list[tuple[Tensor, Tensor]]:
    """For each task, the labels and the weights of rows that count in its loss."""
    source = job.data.train.up_to_now()
    data = job.data.model_copy(update={"train": source, "shuffle": not source.is_ordered})
    labels, weights = ([[torch.empty(0)] for _ in tasks] for _ in range(2))
    rows, counts = 0, [0] * len(tasks)
    with closing(create_dataloader(job.model_copy(update={"data": data})).batches()) as batches:
        for batch in batches:
            for index, task in enumerate(tasks):
                own = torch.ones(batch.size) if (given := task.row_weights(batch)) is None else given
                labels[index].append(task.labels(batch)[own > 0].float())
                weights[index].append(own[own > 0])
                counts[index] += len(weights[index][-1])
            rows += batch.size
            if min(counts) >= _ENOUGH_LABELS or rows >= _MOST_ROWS:
                break
    return list(zip(map(torch.cat, labels), map(torch.cat, weights), strict=True))


def _fit(task: Task, scale: LabelScale, labels: Tensor, weights: Tensor) -> None:
    def average(values: Tensor) -> float:
        return float((values.cpu().double() * weights).sum() / weights.double().sum())

    def loss_at(prediction: float) -> float:
        outputs = torch.full((len(labels), 1), prediction, device=scale.mean.device)
        with without_learning(task.loss):
            return average(task.loss.per_row(outputs, labels.to(outputs.device)))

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
    pairs = zip(head.tasks, _objectives(source_job), _objectives(job_record(job)), strict=False)
    for index, (task, then, now) in enumerate(pairs):
        if task.label_scale and then[0] == now[0] and (then == now or f"label_scales.{index}.mean" in shapes):
            # A source that saved no scale has layers that give the label's own unit.
            saved = _saved(task.label_scale, f"label_scales.{index}.", shapes, read)
            task.label_scale.load_state_dict(saved or LabelScale().state_dict())
            loaded.append(f"the scale of the label {task.label}")
        if (
            then == now
            and isinstance(task.loss, nn.Module)
            and (saved := _saved(task.loss, f"losses.{index}.", shapes, read))
        ):
            task.loss.load_state_dict(saved)
            loaded.append(f"the parameters of the loss on {task.label}")
    return loaded


def _objectives(record: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Each task's label and type of loss. A retrieval job has no loss, and so none."""
    if not (loss := record.get("loss")):
        return []
    tasks = record["model"].get("tasks") or [{"name": name} for name in record["data"]["label_fields"][:1]]
    return [(task.get("label") or task["name"], (task.get("loss") or loss)["type"]) for task in tasks]


def _saved(
    module: nn.Module, prefix: str, shapes: Mapping[str, Sequence[int]], read: Callable[[str], Tensor]
) -> dict[str, Tensor]:
    """All of a module's tensors, or none if the source lacks one in its shape."""
    state = module.state_dict()
    fits = all(shapes.get(prefix + name) == tuple(value.shape) for name, value in state.items())
    return {name: read(prefix + name) for name in state} if fits else {}

"""What a job predicts, and how it is measured."""

from typing import TYPE_CHECKING

from rec.errors import RecError, suggest
from rec.metrics.evaluator import MetricSet
from rec.model.task import Task
from rec.plugins.config import configure

if TYPE_CHECKING:
    from rec.job.schema import Job, ModelJob


def tasks_of(job: "ModelJob") -> list[Task]:
    """A single-task model takes the first label and the first sample weight."""
    if not job.data.label_fields:
        raise RecError(
            "a model needs a label",
            where="data.label_fields",
            remedy="Name its column: label_fields: [clicked].",
        )
    weight = next(iter(job.data.sample_weight_fields), None)
    return [Task("", job.data.label_fields[0], job.loss.component(job.loss), weight)]


def metrics_of(job: "Job", task: Task) -> MetricSet:
    configs = job.metrics
    if configs is None:
        configs = [
            configure(job.registry.load("rec.metrics", name), {"type": name}, job.registry)
            for name in task.loss.default_metrics
        ]
    try:
        metrics = MetricSet(configs)
        metrics.check_kind(task.loss.kind)
    except RecError as error:
        error.where = "metrics"
        raise
    return metrics


def metric_directions(job: "Job") -> dict[str, bool]:
    """Each metric's name in `metrics.json`, and whether higher is better."""
    sets = [(task, metrics_of(job, task)) for task in tasks_of(job)]
    return {
        task.qualify(name): metrics.higher_is_better(name) for task, metrics in sets for name in metrics.names
    }


def check_tasks(job: "Job") -> None:
    names = metric_directions(job)
    stopping = job.train.early_stopping
    if stopping and stopping.metric not in names:
        raise RecError(
            f"the job has no metric {stopping.metric!r}",
            where="train.early_stopping.metric",
            remedy=suggest(stopping.metric, names),
        )
    for key in ("early_stopping", "eval_every_steps"):
        if getattr(job.train, key) and job.data.eval is None:
            raise RecError("this needs rows to evaluate on", where=f"train.{key}", remedy="Set data.eval.")

"""What a job predicts, and how it is measured."""

from collections import Counter
from typing import TYPE_CHECKING, Annotated, Any

from rec.config.base import Component, configure, validate
from rec.errors import RecError, suggest
from rec.io.reader import ReaderConfig
from rec.job.towers import check_kind_of_model
from rec.metrics.evaluator import MetricSet
from rec.model.base import BaseModel, MultiTaskRank, TaskConfig
from rec.model.loss import check_declarations
from rec.model.match import SequentialModel
from rec.model.match_task import MatchTask, Similarity
from rec.model.task import Task
from rec.parsing.labels import LabelRange
from rec.runtime.world import World

if TYPE_CHECKING:
    from rec.job.schema import Job, ModelJob

_METRICS = list[Annotated[Any, Component("rec.metrics")]]


def model_with_tasks(job: "ModelJob") -> Any:
    """The model's options, with a task for each label if it has several tasks and names none."""
    model = job.model
    if not issubclass(model.component, BaseModel):
        raise RecError(
            f"{model.type!r} is not a model", where="model", remedy="Derive it from rec.RankModel."
        )
    check_kind_of_model(job)
    if not job.data.label_fields and not job.retrieval:
        remedy = "Name its column: label_fields: [clicked]."
        raise RecError("a model needs a label", where="data.label_fields", remedy=remedy)
    if not issubclass(model.component, MultiTaskRank) or model.tasks:
        return model
    try:
        return configure(model.component, dict(model) | {"tasks": job.data.label_fields}, job.registry)
    except RecError as error:
        raise RecError(error.what, where="model", remedy=error.remedy) from None


def tasks_of(job: "ModelJob") -> list[Task]:
    """A single-task model takes the first label and the first sample weight."""
    weight = next(iter(job.data.sample_weight_fields), None)
    if job.retrieval:
        label = next(iter(job.data.label_fields), None)
        history = job.model.history[0] if issubclass(job.model.component, SequentialModel) else None
        is_sampled = bool(getattr(job.retrieval, "eval_negatives", None))
        return [
            MatchTask(
                "", label or "", Similarity(None), weight, space=label, history=history, is_sampled=is_sampled
            )
        ]
    if not issubclass(job.model.component, MultiTaskRank):
        return [Task("", job.data.label_fields[0], job.loss.component(job.loss), weight)]
    for name, count in Counter(config.name for config in job.model.tasks).items():
        if count > 1:
            raise RecError(f"{count} tasks are named {name!r}", where="model.tasks", remedy="Rename one.")
    return [_task(job, config, f"model.tasks.{index}") for index, config in enumerate(job.model.tasks)]


def _task(job: "ModelJob", config: TaskConfig, where: str) -> Task:
    label, loss = config.label or config.name, config.loss or job.loss
    for column, key in [
        (label, "label_fields"),
        (config.space, "label_fields"),
        (config.sample_weight, "sample_weight_fields"),
    ]:
        if column is not None and column not in (listed := getattr(job.data, key)):
            raise RecError(
                f"{column!r} is not in data.{key}", where=where, remedy=f"Add it. {suggest(column, listed)}"
            )
    if config.out_of_space_weight and not config.space:
        raise RecError("out_of_space_weight has no effect without a space", where=where, remedy="Set space.")
    return Task(
        config.name,
        label,
        loss.component(loss),
        config.sample_weight,
        config.weight,
        config.space,
        config.out_of_space_weight,
    )


def label_ranges(job: "ModelJob") -> dict[str, LabelRange]:
    """For each label, the values that every loss on it can learn from."""
    ranges: dict[str, LabelRange] = {}
    for task in tasks_of(job):
        own, other = task.loss.label_range, ranges.get(task.label, LabelRange())
        low, high = max(own.low, other.low), min(own.high, other.high)
        ranges[task.label] = LabelRange(low, high, own.whole or other.whole)
    return ranges


def metric_weight_fields(job: "Job", source: ReaderConfig, world: World) -> list[str]:
    """The weight columns that metrics follow and `source` has. Rows that were not sampled need none."""
    wanted = {task.sample_weight for task in tasks_of(job) if metrics_of(job, task).is_weighted}
    if not (names := [name for name in job.data.sample_weight_fields if name in wanted]):
        return []
    required = [job.retrieval.item_id_field] if job.retrieval else job.data.label_fields
    present = world.from_leader(
        lambda: source.component(source, columns=required, text_columns=[*required, *names]).schema.names
    )
    return [name for name in names if name in present]


def metrics_of(job: "Job", task: Task) -> MetricSet:
    configs, where = job.metrics, "metrics"
    for index, own in enumerate(job.model.tasks if task.name else ()):
        if own.name == task.name and own.metrics is not None:
            configs, where = own.metrics, f"model.tasks.{index}.metrics"
    if configs is None:
        configs = validate(_METRICS, list(task.loss.default_metrics), job.registry)
    try:
        metrics = MetricSet(configs)
        metrics.check_kind(task.loss.kind)
    except RecError as error:
        error.where = where
        raise
    return metrics


def metric_directions(job: "Job") -> dict[str, bool | None]:
    """Each metric's name in `metrics.json`, and whether higher is better."""
    sets = [(task, metrics_of(job, task)) for task in tasks_of(job)]
    return {
        task.qualify(name): metrics.higher_is_better(name) for task, metrics in sets for name in metrics.names
    }


def check_tasks(job: "Job") -> None:
    if not job.retrieval:
        is_multi_task = issubclass(job.model.component, MultiTaskRank)
        for config in [task.loss or job.loss for task in job.model.tasks] if is_multi_task else [job.loss]:
            check_declarations(config.component(config), config)
    for task in tasks_of(job):
        if task.loss.kind not in job.model.component.kinds:
            remedy = f"Choose a loss whose prediction is a {' or '.join(job.model.component.kinds)}."
            raise RecError(
                f"{job.model.type} cannot learn with {task.loss.config.type}", where="loss", remedy=remedy
            )
    directions = metric_directions(job)
    if stopping := job.train.early_stopping:
        _check_watchable(stopping.metric, directions, "train.early_stopping.metric")
    for metric, where in job.train.scheduling_metrics.items():
        _check_watchable(metric, directions, where)
        _require_eval(job, where)
    for key in ("early_stopping", "eval_every_steps", "eval_every_minutes"):
        if getattr(job.train, key):
            _require_eval(job, f"train.{key}")
    if job.data.sample_weight_fields and not any(task.sample_weight for task in tasks_of(job)):
        remedy = "Name one as a task's sample_weight."
        raise RecError("no task uses these weights", where="data.sample_weight_fields", remedy=remedy)


def _check_watchable(metric: str, directions: dict[str, bool | None], where: str) -> None:
    if metric not in directions:
        raise RecError(f"the job has no metric {metric!r}", where=where, remedy=suggest(metric, directions))
    if directions[metric] is None:
        remedy = "Watch another metric, such as log_loss."
        raise RecError(f"{metric!r} is better neither higher nor lower", where="train", remedy=remedy)


def _require_eval(job: "Job", where: str) -> None:
    if job.data.eval is None:
        raise RecError("this needs rows to evaluate on", where=where, remedy="Set data.eval.")

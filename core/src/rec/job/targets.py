"""What a job predicts, and how it is measured."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any

from rec.config.base import Component, configure, validate
from rec.errors import RecError, suggest
from rec.metrics.base import MetricConfig
from rec.metrics.evaluator import MetricSet
from rec.model.base import MultiTaskRank, TaskConfig
from rec.model.loss import check_declarations
from rec.model.target import Target, pareto_floors
from rec.parsing.labels import LabelRange
from rec.plugins.registry import Plugins

if TYPE_CHECKING:
    from rec.job.schema import Job, ModelJob

_METRICS = list[Annotated[Any, Component("rec.metrics")]]


def model_with_tasks(job: "ModelJob") -> Any:
    """The model's options, with a task for each label if it has several tasks and names none."""
    model = job.model
    if not issubclass(model.component, MultiTaskRank) or model.tasks or not job.data.label_fields:
        return model
    try:
        return configure(model.component, dict(model) | {"tasks": job.data.label_fields}, job.registry)
    except RecError as error:
        raise RecError(error.what, where="model", remedy=error.remedy) from None


def targets_of(job: "ModelJob") -> list[Target]:
    """A single-task model takes the first label and the first sample weight."""
    if not job.data.label_fields:
        remedy = "Name its column: label_fields: [clicked]."
        raise RecError("a model needs a label", where="data.label_fields", remedy=remedy)
    weight = next(iter(job.data.sample_weight_fields), None)
    if not issubclass(job.model.component, MultiTaskRank):
        return [Target("", job.data.label_fields[0], job.loss.component(job.loss), weight)]
    for name, count in Counter(config.name for config in job.model.tasks).items():
        if count > 1:
            raise RecError(f"{count} tasks are named {name!r}", where="model.tasks", remedy="Rename one.")
    targets = [_target(job, config, f"model.tasks.{index}") for index, config in enumerate(job.model.tasks)]
    if (least := sum(pareto_floors(targets))) >= 1:
        what = f"the losses' min_pareto_weight add up to {least:g}, which leaves no weight to share out"
        raise RecError(what, where="model.tasks", remedy="Keep their sum below 1.")
    if targets and not any(target.weight for target in targets):
        raise RecError("every task has a weight of 0", where="model.tasks", remedy="Give one a weight.")
    return targets


def _target(job: "ModelJob", config: TaskConfig, where: str) -> Target:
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
    if config.min_pareto_weight and not job.model.pareto_weights:
        remedy = "Set model.pareto_weights: true."
        raise RecError("min_pareto_weight has no effect without pareto_weights", where=where, remedy=remedy)
    return Target(
        config.name,
        label,
        loss.component(loss),
        config.sample_weight,
        config.weight,
        config.space,
        config.out_of_space_weight,
        min_pareto_weight=config.min_pareto_weight if job.model.pareto_weights else None,
    )


def label_ranges(targets: Sequence[Target]) -> dict[str, LabelRange]:
    """For each label, the values that every loss on it can learn from."""
    ranges: dict[str, LabelRange] = {}
    for target in targets:
        own, other = target.label_range, ranges.get(target.label, LabelRange())
        low, high = max(own.low, other.low), min(own.high, other.high)
        ranges[target.label] = LabelRange(low, high, own.whole or other.whole)
    return ranges


def read_metrics(metrics: Sequence[Any], plugins: Plugins) -> list[MetricConfig]:
    """The options of metrics, from a list as a job writes it."""
    configs: list[MetricConfig] = validate(_METRICS, list(metrics), plugins)
    return configs


def own_metrics(job: "ModelJob", target: str) -> tuple[list[MetricConfig], str] | None:
    """The metrics that one of the model's tasks names for itself, and their key in the job."""
    for index, task in enumerate(getattr(job.model, "tasks", ()) if target else ()):
        if task.name == target and task.metrics is not None:
            return task.metrics, f"model.tasks.{index}.metrics"
    return None


def metrics_of(job: "Job", target: Target) -> MetricSet:
    """Create a `MetricSet` of the metrics that the job asks for a target, or else of the default ones."""
    configs, where = own_metrics(job, target.name) or (job.metrics, "metrics")
    if configs is None:
        configs = read_metrics(target.default_metrics, job.registry)
    try:
        metrics = MetricSet(configs)
        metrics.check_kind(target.measured_kind)
    except RecError as error:
        error.where = where
        raise
    return metrics


def training_metrics_of(job: "Job", target: Target) -> MetricSet:
    """A fresh set of those of a target's metrics that `train.metrics` names, without their slices."""
    names = job.train.metrics.names if job.train.metrics else ()
    configs = metrics_of(job, target).configs if names else ()
    named = [config for config in configs if target.qualify(config.reported_name) in names]
    return MetricSet([config.model_copy(update={"slice_by": None}) for config in named])


def metric_directions(job: "Job", targets: Sequence[Target]) -> dict[str, bool | None]:
    """Each metric's name in `metrics.json`, and whether higher is better."""
    sets = [(target, metrics_of(job, target)) for target in targets]
    return {
        each.qualify(name): metrics.higher_is_better(name) for each, metrics in sets for name in metrics.names
    }


def check_targets(job: "Job", targets: Sequence[Target], directions: Mapping[str, bool | None]) -> None:
    """Refuse losses, metrics and sample weights that do not fit the model or each other."""
    is_multi_task = issubclass(job.model.component, MultiTaskRank)
    for config in [task.loss or job.loss for task in job.model.tasks] if is_multi_task else [job.loss]:
        if config is None:
            continue
        check_declarations(loss := config.component(config), config)
        if loss.kind not in job.model.component.kinds:
            remedy = f"Choose a loss whose prediction is a {' or '.join(job.model.component.kinds)}."
            raise RecError(f"{job.model.type} cannot learn with {config.type}", where="loss", remedy=remedy)
    if stopping := job.train.early_stopping:
        _check_watchable(stopping.metric, directions, "train.early_stopping.metric")
    for metric, where in job.train.scheduling_metrics.items():
        _check_watchable(metric, directions, where)
        _require_eval(job, where)
    for name in job.train.metrics.names if job.train.metrics else ():
        if any(target.measured_kind == "ranking" for target in targets):
            what = "training ranks no catalogue, so a retrieval model is measured only by evaluation"
            raise RecError(what, where="train.metrics", remedy="Set train.eval_every_steps instead.")
        if name not in directions:
            remedy = f"List it under metrics too. {suggest(name, directions)}"
            raise RecError(f"the job has no metric {name!r}", where="train.metrics", remedy=remedy)
    for key in ("early_stopping", "eval_every_steps", "eval_every_minutes"):
        if getattr(job.train, key):
            _require_eval(job, f"train.{key}")
    if job.data.sample_weight_fields and not any(target.sample_weight for target in targets):
        remedy = "Name one as a task's sample_weight."
        raise RecError("no task uses these weights", where="data.sample_weight_fields", remedy=remedy)


def _check_watchable(metric: str, directions: Mapping[str, bool | None], where: str) -> None:
    if metric not in directions:
        raise RecError(f"the job has no metric {metric!r}", where=where, remedy=suggest(metric, directions))
    if directions[metric] is None:
        remedy = "Watch another metric, such as log_loss."
        raise RecError(f"{metric!r} is better neither higher nor lower", where="train", remedy=remedy)


def _require_eval(job: "Job", where: str) -> None:
    if job.data.eval is None:
        raise RecError("this needs rows to evaluate on", where=where, remedy="Set data.eval.")

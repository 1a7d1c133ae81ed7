"""What a search varies, and the metric that it chooses by."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)

import rec
from rec import RecError
from rec.nn import MLPConfig
from rec.task import JobFile, suggest
from rec_tools.tune.block import Range, Space, TuneBlock, Values, read_space

Settings = dict[str, Any]
"""One value for each of some dotted keys."""

_NOT_TUNED = (
    *("model_dir", "seed", "plugins", "export", "tune", "train.checkpoint"),
    *("metrics", "log", "data.train", "data.eval", "data.test", "data.holdout"),
    *("data.label_fields", "data.label_values", "data.sample_weight_fields"),
)
_MOST_ROWS_TO_DECAY = 300_000
"""With `weight_decay`, each step updates every row of the tables."""


def choose_metric(job: rec.Job, metric: str | None, direction: str | None) -> tuple[str, bool]:
    """The metric's name, and whether higher is better."""
    known = rec.create_task(job).metric_directions
    if metric is None and job.train.early_stopping:
        metric = job.train.early_stopping.metric
    metric = metric or next((name for name, higher in known.items() if higher is not None), None)
    if metric is None:
        raise RecError("the job has no metric to choose by", remedy="Give --metric and --direction.")
    if known and metric not in known:
        remedy = suggest(metric, known)
        raise RecError(f"{metric!r} is not among the job's metrics", where="--metric", remedy=remedy)
    if (higher := direction == "max" if direction else known.get(metric)) is None:
        remedy = "Choose another metric, or give --direction."
        raise RecError(f"it is not known whether a higher {metric} is better", remedy=remedy)
    return metric, higher


def space_of(file: JobFile, job: rec.Job) -> Space:
    """The job's own space, all of which the job must accept, or else the defaults that it accepts."""
    if (block := job.block(TuneBlock)) and (space := block.space):
        for key in space:
            _refuse_fixed(key, job)
        space = {key: _whole_where_needed(file, key, values) for key, values in space.items()}
        for key in space:
            if error := _refusal(file, key, space):
                raise error.within(f"tune.{key}")
        return space
    own = {f"model.{key}": values for key, values in job.model.component.search_space(job.model).items()}
    offered = dict(read_space(dict(_network_space(job)) | own))
    if not (space := {key: each for key, each in offered.items() if not _refusal(file, key, offered)}):
        remedy = "Add a block such as `tune: {model.KEY: [1, 2, 4]}` to the job."
        raise RecError(f"{job.model.type} has no settings that are tuned by default", remedy=remedy)
    return space


def _whole_where_needed(file: JobFile, key: str, values: Values) -> Values:
    """A range such as 1e3 to 1e5 holds whole numbers if the job takes no fractions for its key."""
    if isinstance(values, list) or _is_whole(values) or values.low % 1 or values.high % 1:
        return values
    low, high = int(values.low), int(values.high)
    if _refusal(file, key, {key: [low]}) or not _refusal(file, key, {key: [low + 0.5]}):
        return values
    return [low, high] if high - low == 1 else Range(low=low, high=high, log=values.log)


def _refuse_fixed(key: str, job: rec.Job) -> None:
    for fixed in (*_NOT_TUNED, *job.task_class.measuring_keys):
        if all(own in (step, "*") for own, step in zip(key.split("."), fixed.split("."), strict=False)):
            raise RecError(
                f"{fixed} cannot be tuned, since it decides what is measured or where a run is kept",
                where=f"tune.{key}",
                remedy="Remove this key.",
            )


def _refusal(file: JobFile, key: str, space: Space) -> RecError | None:
    """Why the job does not take one of a key's values. A value may depend on a choice for another key."""
    others = [
        {other: choice}
        for other, values in space.items()
        if other != key and isinstance(values, list)
        for choice in values
    ]
    contexts = [{}, {other: _ends(values)[0] for other, values in space.items()}, *others]
    for value in _ends(space[key]):
        errors = []
        for context in contexts:
            try:
                file.changed(in_order(context | {key: value})).load()
                break
            except RecError as error:
                errors.append(error)
        else:
            return RecError(f"the job does not take {label(value)}: {errors[0]}")
    return None


def in_order(settings: Settings) -> Settings:
    """A block comes before the keys within it, which it would otherwise replace."""
    return dict(sorted(settings.items(), key=lambda pair: pair[0].count(".")))


def _ends(values: Values) -> list[Any]:
    if isinstance(values, list):
        return values
    return [values.low, values.high] if _is_whole(values) else [float(values.low), float(values.high)]


def _is_whole(values: Range) -> bool:
    # Nobody who writes {low: 0, high: 1} means only those two.
    return (
        isinstance(values.low, int) and isinstance(values.high, int) and (values.low, values.high) != (0, 1)
    )


def _table_decay(train: Any, *, is_large: bool) -> Iterator[tuple[str, Any]]:
    """`weight_decay` for small tables, unless the job rules it out. Otherwise `lookup_decay`."""
    options = dict(train.sparse_optimizer)
    is_replicated = any("data_parallel" in kinds for kinds in train.sharding.values())
    if "weight_decay" in options and not (is_large or options.get("lookup_decay")):
        yield "train.sparse_optimizer.weight_decay", {"low": 1e-5, "high": 0.05, "log": True}
    elif "lookup_decay" in options and not (is_replicated or options.get("weight_decay")):
        yield "train.sparse_optimizer.lookup_decay", {"low": 1e-4, "high": 1.0, "log": True}


def _network_space(job: rec.Job) -> Iterator[tuple[str, Any]]:
    """For a model of tables and layers: rates, regularisation and sizes, around the job's own."""
    if not issubclass(job.model.component, rec.BaseModel):
        return
    train, features = job.train, rec.create_task(job).parser("predict").features  # type: ignore[attr-defined]
    tables = [feature.config for feature in features if feature.config.embedding_dim]
    dense, sparse = train.dense_optimizer.lr, train.sparse_optimizer.lr
    yield "train.dense_optimizer.lr", {"low": dense / 4, "high": dense * 5.0, "log": True}
    if tables:
        yield "train.sparse_optimizer.lr", {"low": sparse / 2, "high": sparse * 10.0, "log": True}
        sizes = (getattr(each, key, None) for each in tables for key in ("num_buckets", "hash_bucket_size"))
        yield from _table_decay(train, is_large=sum(filter(None, sizes)) > _MOST_ROWS_TO_DECAY)
    yield "train.ema_decay", list(dict.fromkeys([train.ema_decay, 0.99]))
    yield "data.batch_size", _around(job.data.batch_size)
    if not (train.early_stopping or train.num_steps or train.schedules):
        yield "train.num_epochs", _around(train.num_epochs or 1)
    if isinstance(job.model, MLPConfig):
        yield "model.dropout", {"low": 0.0, "high": 0.5}
    # Weights that come from elsewhere fix the shapes.
    if not (train.warm_start or any(each.pretrained for each in tables)):
        if isinstance(job.model, MLPConfig):
            yield "model.norm", list(dict.fromkeys([job.model.norm, None, "batch"]))
        if len(dims := {each.embedding_dim for each in tables}) == 1:
            yield "features.*.embedding_dim", _around(dims.pop())


def _around(size: int) -> list[int]:
    return sorted({max(size // 2, 1), size, size * 2})


def label(value: Any) -> str:
    """A value as the study and the page show it: with `${NAME}` as it was written, and no credentials."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key}: {label(inner)}" for key, inner in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(label, value))}]"
    if isinstance(value, str):
        return rec.without_credentials(str(getattr(value, "spelling", value)))
    return json.dumps(value)


def distributions_of(space: Space) -> dict[str, BaseDistribution]:
    """Optuna stores only scalars, so it is given the labels of the choices."""
    distributions: dict[str, BaseDistribution] = {}
    for key, values in space.items():
        if isinstance(values, list):
            distributions[key] = CategoricalDistribution(list(dict.fromkeys(map(label, values))))
        elif _is_whole(values):
            distributions[key] = IntDistribution(int(values.low), int(values.high), log=values.log)
        else:
            distributions[key] = FloatDistribution(values.low, values.high, log=values.log)
    return distributions


def settings_of(params: Mapping[str, Any], space: Space) -> Settings:
    """The job's values for what Optuna has drawn. Three digits are as good as more, and easier to read."""
    settings = {}
    for key, drawn in params.items():
        if isinstance(values := space[key], list):
            settings[key] = next(value for value in values if label(value) == drawn)
        elif _is_whole(values):
            settings[key] = drawn
        else:
            settings[key] = float(min(max(float(f"{drawn:.3g}"), values.low), values.high))
    return in_order(settings)

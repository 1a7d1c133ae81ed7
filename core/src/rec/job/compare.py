"""How a job differs from the one that trained a checkpoint."""

import io
import json
import os
from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from rec.config.base import ComponentConfig, Config
from rec.config.blocks import JobBlock, keys_not_exported
from rec.errors import RecError
from rec.io.reader import ReaderConfig
from rec.job.dump import job_options
from rec.runtime.files import checksum
from rec.runtime.secrets import without_credentials
from rec.runtime.stores.drivers import open_file

if TYPE_CHECKING:
    from rec.job.schema import Job

PLUGIN_CODE = "plugin_code"
"""The key of a job's record that lists the checksums of the local plugin files that its model needs."""
SAVED_FROM = "saved_from"
"""The key of a checkpoint's job record that names the `model_dir` of its run."""
MODEL_KEYS = (
    "features",
    "feature_order",
    "feature_groups",
    "model",
    "loss",
    "data.label_fields",
    "data.conventions",
)
"""These keys give the weights their meaning."""
_RESUME_KEYS = (
    *MODEL_KEYS,
    "data.fg_mode",
    "data.holdout",
    "data.label_values",
    "data.fg_encoded_multival_sep",
    "train.dense_optimizer.type",
    "train.sparse_optimizer.type",
)
_HOUSEKEEPING = {
    "model_dir",
    "plugins",
    "export",
    "data.batch_wait_seconds",
    "data.eval_batch_size",
    "data.fg_threads",
    "data.num_workers",
    "data.test",
    "train.checkpoint",
    "train.export_every_minutes",
    "train.export_every_steps",
    "train.log_every_steps",
    "train.metrics",
    "train.pipeline",
    "train.report",
    "train.sharding",
    "train.tensorboard",
}
_LIMITS = ("num_epochs", "num_steps")
_ABSENT = "absent"
_BLOCKS = "blocks"


def job_record(job: "Job") -> dict[str, Any]:
    """The options that shape a run's result, as JSON."""
    shaping = sorted(key for key, block in job.blocks.items() if block.shapes_result)
    record = job_options(job, without=_HOUSEKEEPING | (job.blocks.keys() - shaping), assets=content_of)
    record[_BLOCKS] = shaping
    record["features"] = {feature["name"]: feature for feature in record["features"]}
    for feature in record["features"].values():
        feature.pop("pretrained", None)  # It matters only before the first step.
    record["feature_order"] = list(record["features"])
    record["train"]["early_stopping"] = record["train"]["early_stopping"] or {"metric": None}
    for source in _sources_in([record[key] for key in ("data", *shaping)]):
        source["uri"] = portable_uris(source["uri"], job.model_dir)
    record[PLUGIN_CODE] = sorted(plugin_checksums(job).values())
    return record


def needed_plugins(job: "Job") -> dict[str, bytes]:
    """The code of each local plugin file that gives the weights their meaning, by its path."""
    exported = [block for block in job.blocks.values() if block.exported()]
    return _code_providing(
        job, [job.features, job.model, job.task_class, job.loss, job.data.fg_engine, exported]
    )


def plugin_checksums(job: "Job") -> dict[str, str]:
    return {file: checksum(io.BytesIO(code)) for file, code in needed_plugins(job).items()}


def measuring_options(job: "Job") -> dict[str, Any]:
    """The options and the local code that decide what an evaluation measures, as JSON."""
    options = job_options(job, without={"features"})
    for source in _sources_in([options[key] for key in ("data", *job.blocks)]):
        source["uri"] = None
    rows = "eval" if options["data"]["eval"] else "train"  # A holdout's rows are read as data.train's are.
    keys = (*_measuring_keys(job), f"data.{rows}", "data.holdout", "data.sample_weight_fields")
    code = _code_providing(job, [job.metrics, job.data.eval]).values()
    return {key: _at(options, key) for key in keys} | {"code": [checksum(io.BytesIO(each)) for each in code]}


def require_same_model(saved: dict[str, Any], job: "Job") -> None:
    """Refuse to pair saved weights with a job whose export would describe another model."""
    left_out = keys_not_exported(job.blocks)
    exported = [key for key in _fixed_block_keys(job) if not left_out & {key, key.partition(".")[0]}]
    _require_same(saved, job, [*MODEL_KEYS, *exported], "these weights were trained by another job")


def require_resumable(
    saved: dict[str, Any], job: "Job", *, moved: Collection[str] = (), has_evaluated: bool = True
) -> None:
    """`moved` has the keys of the sources whose files are the same under another URI."""
    keys, groups = [*_RESUME_KEYS, *_fixed_block_keys(job), _BLOCKS], job.train.parameter_groups
    if has_evaluated:
        keys.append("train.early_stopping.metric")
        keys += _measuring_keys(job) if job.train.early_stopping or job.train.scheduling_metrics else ()
    if len(saved["train"]["parameter_groups"]) != len(groups):
        keys.append("train.parameter_groups")
    for index in range(len(groups)):
        keys += [f"train.parameter_groups.{index}.{key}" for key in ("pattern", "optimizer.type")]
    _require_same(saved, job, keys, "this run was begun by another job", moved)


def require_same_job(saved: dict[str, Any], job: "Job", *, moved: Collection[str] = ()) -> None:
    """Refuse to build on saved parts after any change, except to what is measured."""
    keys = [key for key in saved if key not in ("data", "metrics")]
    keys += [f"data.{key}" for key in saved["data"] if key != "eval"]
    _require_same(saved, job, keys, "this run was begun by another job", moved)


def require_same_result(saved: dict[str, Any], job: "Job", *, moved: Collection[str] = ()) -> None:
    what = "this run has finished, so these changes would have no effect"
    if has_same_warm_start(saved, job):
        saved = saved | {"train": saved["train"] | {"warm_start": job_record(job)["train"]["warm_start"]}}
    # A higher limit makes the gradient loop go on, so one that gets here is already met.
    saved = saved | {"train": {key: value for key, value in saved["train"].items() if key not in _LIMITS}}
    _require_same(saved, job, list(saved), what, moved)


def has_same_warm_start(saved: dict[str, Any], job: "Job") -> bool:
    """Whether `train.warm_start` names the same folder, or one that has moved along with `model_dir`."""
    then, now = saved["train"].get("warm_start"), job_record(job)["train"]["warm_start"]
    if then == now or not (then and now and SAVED_FROM in saved):
        return bool(then == now)
    return portable_uris([then], saved[SAVED_FROM]) == portable_uris([now], job.model_dir)


def portable_uris(uris: Sequence[str], model_dir: str) -> list[str]:
    """Paths as seen from `model_dir`, so that a project that was moved whole is still the same."""
    return [without_credentials(uri) if "://" in uri else os.path.relpath(uri, model_dir) for uri in uris]


def content_of(asset: str) -> str:
    with open_file(asset) as file:
        return f"a file with checksum {checksum(file)}"


def _fixed_block_keys(job: "Job") -> list[str]:
    """The dotted keys of plugins' blocks that must stay as they were when the run began.

    In a block where the task names no `resume_keys`, these are all but its `measuring_keys`.
    """
    task, keys = job.task_class, list(job.task_class.resume_keys)
    for name in sorted(job.blocks.keys() - {key.partition(".")[0] for key in keys}):
        own = [f"{name}.{field.alias or key}" for key, field in type(job.blocks[name]).model_fields.items()]
        keys += [key for key in own if key not in task.measuring_keys and name not in task.measuring_keys]
    return keys


def _measuring_keys(job: "Job") -> list[str]:
    """Evaluations can be compared only if these keys are the same."""
    return ["data.eval", "metrics", *job.task_class.measuring_keys]


def _sources_in(options: Any) -> Iterator[dict[str, Any]]:
    if isinstance(options, dict) and "uri" in options:
        yield options
    elif isinstance(options, dict | list):
        for inner in options.values() if isinstance(options, dict) else options:
            yield from _sources_in(inner)


def _code_providing(job: "Job", options: Any) -> dict[str, bytes]:
    files = job.registry.local_files_providing(_components_in(options))
    return {file: job.registry.code_of(file) for file in files}


def _components_in(options: Any) -> Iterator[type[Any]]:
    if isinstance(options, ComponentConfig):
        yield options.component
    elif isinstance(options, JobBlock | type):
        yield options if isinstance(options, type) else type(options)
    if isinstance(options, Config | dict):
        options = list(dict(options).values())
    if isinstance(options, list):
        for inner in options:
            yield from _components_in(inner)


def _at(options: Any, path: str) -> Any:
    for key in path.split("."):
        options = options and options[key]
    return options


def _require_same(
    saved: dict[str, Any], job: "Job", keys: Sequence[str], what: str, moved: Collection[str] = ()
) -> None:
    new_uris = {f"{key}.uri" for key in moved}
    mappings = {"features", *_mappings_in(job, "")}
    for feature in job.features:
        mappings.update(_mappings_in(feature, f"features.{feature.name}"))
    differences = [
        f"{path} was {_brief(then)} and is now {_brief(now)}"
        for path, then, now in _differences(saved, job_record(job), "", mappings)
        if path not in new_uris and any(f"{path}.".startswith(f"{key}.") for key in keys)
    ]
    if differences:
        raise RecError(
            "\n    ".join([f"{what}:", *differences]),
            where=job.model_dir,
            remedy="Undo the change, or train in another model_dir. To measure other data, use rec eval.",
        )


def _mappings_in(options: Any, path: str) -> Iterator[str]:
    """The dotted paths of the options whose keys the user chooses, except those that reach a source."""
    inner: dict[Any, Any] = {}
    if isinstance(options, dict):
        yield path
        inner = options
    elif isinstance(options, list | tuple):
        inner = dict(enumerate(options))
    elif isinstance(options, Config) and not isinstance(options, ReaderConfig):
        aliases = {key: field.alias for key, field in type(options).model_fields.items()}
        inner = {aliases.get(key) or key: value for key, value in options}
    for key, value in inner.items():
        yield from _mappings_in(value, f"{path}.{key}" if path else key)


def _differences(
    saved: Any, now: Any, path: str, mappings: Collection[str]
) -> Iterator[tuple[str, Any, Any]]:
    if isinstance(saved, dict) and isinstance(now, dict):
        # An option that only one side knows came with a later release, whose default changes nothing.
        # A key of a mapping is the user's, so there it is a change.
        for key in saved | now:
            if path in mappings or (key in saved and key in now) or (path, key) == ("", "loss"):
                inner = f"{path}.{key}" if path else key
                yield from _differences(saved.get(key, _ABSENT), now.get(key, _ABSENT), inner, mappings)
    elif _are_lists_of_blocks(saved, now):
        for index, (then, later) in enumerate(zip(saved, now, strict=True)):
            yield from _differences(then, later, f"{path}.{index}", mappings)
    elif saved != now and (path != "feature_order" or sorted(saved) == sorted(now)):
        yield path, saved, now


def _are_lists_of_blocks(saved: Any, now: Any) -> bool:
    are_alike = isinstance(saved, list) and isinstance(now, list) and len(saved) == len(now)
    return are_alike and any(isinstance(item, dict) for item in saved)


def _brief(value: Any) -> str:
    text = value if value is _ABSENT else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 80 else f"{text[:77]}..."

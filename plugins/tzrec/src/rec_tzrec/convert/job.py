"""A whole config as a job."""

from collections.abc import Callable
from copy import deepcopy
from pathlib import Path
from typing import NamedTuple

from rec import RecError
from rec_tzrec.convert import hstu, matching, multi_task, ranking, sid, tdm
from rec_tzrec.convert.block import Block, Options
from rec_tzrec.convert.data import data_of, is_endless
from rec_tzrec.convert.draft import Draft
from rec_tzrec.convert.dropout import dropout_of
from rec_tzrec.convert.features import Features
from rec_tzrec.convert.fine_tuning import fine_tune
from rec_tzrec.convert.groups import Groups
from rec_tzrec.convert.leftovers import leftovers
from rec_tzrec.convert.locations import Locations
from rec_tzrec.convert.notes import Kind, Note
from rec_tzrec.convert.objectives import compares_rows, objective, take_train_metrics
from rec_tzrec.convert.prototext import parse
from rec_tzrec.convert.samplers import SAMPLERS
from rec_tzrec.convert.training import export_of, train_of

_JOBS: dict[str, Callable[[str, Draft], Options]] = {
    **dict.fromkeys(matching.MODELS, matching.matching_job),
    "hstu_match": hstu.matching_job,
    "tdm": tdm.tdm_job,
    **dict.fromkeys(sid.MODELS, sid.sid_job),
}
"""For the models that are neither rankers nor multi-task ones, what gives `model` and the keys beside it."""
_MODELS = [*ranking.MODELS, *multi_task.MODELS, *hstu.RANKERS, *_JOBS]
_BESIDE_THE_MODEL = ("feature_groups", "losses", "metrics", "train_metrics", "variational_dropout")


class Conversion(NamedTuple):
    """A job, and all in which it departs from its config."""

    job: Options
    notes: list[Note]
    model_key: str
    """The model's key in `model_config`."""
    draft: Draft
    config: Block


def convert_config(path: Path, folder: Path, export: Path | None = None) -> Conversion:
    """Convert the config at `path`, for a job file in `folder`. `export` is where its weights will be."""
    config, locations = Block(parse(_text_of(path), str(path)), str(path), []), Locations(folder)
    model_config, data_config = config.block("model_config"), config.block("data_config")
    key = _model_key(model_config)
    data = data_of(config, data_config, locations)
    features = Features(config, data["fg_mode"], locations)
    groups = Groups(model_config, features, _sampled_columns(data_config))
    draft = Draft(model_config, data_config, locations, data, features, groups)

    parts = _model_parts(key, draft)
    groups.finish(parts)
    if dropout := dropout_of(key, draft):
        parts["model"]["variational_dropout"] = dropout
    if groups.sequences:
        parts["model"]["sequences"] = groups.sequences
    _settle_data(parts, draft)
    job = {
        "model_dir": _model_dir(config, locations, path),
        "data": data,
        "features": features.entries,
        "feature_groups": groups.chosen,
        **parts,
    }
    if export:
        features.note_hash(config)
    if key == sid.KMEANS:
        sid.leave_training(config)
    else:
        train = train_of(config, features, is_endless=is_endless(data))
        if metrics := take_train_metrics(job, train.get("gradient_accumulation_steps", 1)):
            train["metrics"] = metrics
        job |= {"train": train, **export_of(config)}
        fine_tune(config, job, locations, export)
    return Conversion(job, [*config.notes, *leftovers(config)], key, draft, config)


def _text_of(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except OSError as error:
        raise RecError(f"cannot read the config: {error.strerror}", where=str(path)) from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise RecError("this is not UTF-8 text", where=f"{path}:{line}", remedy="Save it as UTF-8.") from None


def _model_key(block: Block) -> str:
    if key := block.which(_MODELS):
        return key
    remedy = f"These convert: {', '.join(_MODELS)}."
    for field in block.fields:
        if isinstance(field.value, list) and field.key not in _BESIDE_THE_MODEL:
            raise block.error(field.key, f"rec has no equivalent of the model {field.key}", remedy)
    raise RecError("the config names no model in model_config", where=block.source, remedy=remedy)


def _sampled_columns(data_config: Block) -> list[str]:
    """The features that read these columns have tables apart from the others'."""
    if data_config.get("force_base_data_group", False):
        return []
    # A copy, so that the keys of a sampler which the model ignores still count as unread.
    block = deepcopy(data_config)
    return [name for key in SAMPLERS for name in block.block(key).all("attr_fields", str)]


def _model_parts(key: str, draft: Draft) -> Options:
    """The job's `model`, and its `loss`, `metrics` and `retrieval` where it has them."""
    if key in _JOBS:
        return _JOBS[key](key, draft)
    for option in (*SAMPLERS, "negative_sample_mask_prob"):
        kind = Kind.MODEL if option in SAMPLERS else Kind.RUNTIME
        draft.data_config.leave(kind, option, "only a retrieval model takes sampled negatives")
    if key in hstu.RANKERS:
        return {"model": hstu.ranking_model(key, draft)}
    if key in multi_task.MODELS:
        return {"model": multi_task.multi_task_model(key, draft)}
    model = ranking.MODELS[key](draft.model_config.block(key), draft.groups)
    is_weighted = bool(draft.data.get("sample_weight_fields"))
    return {"model": model, **objective(draft.model_config, draft.features, has_weightless_rows=is_weighted)}


def _settle_data(parts: Options, draft: Draft) -> None:
    """Leave out what TorchEasyRec ignores and rec would refuse."""
    block, data, features = draft.data_config, draft.data, draft.features
    if (share := block.get("sample_mask_prob", 0.0)) and features.has_mask():
        data["sample_mask_prob"] = share
    elif share:
        block.note(Kind.RUNTIME, "sample_mask_prob", "no feature has use_mask")

    tasks = parts["model"].get("tasks", [])
    if data.get("shuffle") and any(compares_rows(each.get("loss")) for each in (parts, *tasks)):
        data["shuffle"] = False
        block.note(Kind.MODEL, "shuffle", "a loss that compares a session's rows needs them in order")
    learned = {name for task in tasks for name in (task.get("label", task["name"]), task.get("space"))}
    inputs = {*features.outputs, *map(features.column, features.outputs)}
    for label in sorted(inputs & {*data["label_fields"]} - (learned or {*data["label_fields"][:1]}), key=str):
        data["label_fields"].remove(label)
        block.note(Kind.RUNTIME, "label_fields", f"{label!r} is a feature's input, and no task's label")


def _model_dir(config: Block, locations: Locations, path: Path) -> str:
    folder, instead = locations.one(config, "model_dir"), f"runs/{path.stem}"
    if folder and "://" not in folder:
        return folder
    config.note(Kind.CHECK, "model_dir", f"it names no folder on a mounted disk, so it is {instead}")
    return instead

"""The loss and the metrics of a model, or of one of its tasks."""

from collections import Counter
from typing import Any

from rec_tzrec.convert.block import Block, Options, present, unless
from rec_tzrec.convert.features import Features
from rec_tzrec.convert.notes import Kind
from rec_tzrec.convert.optimizers import in_steps

_LOSSES: dict[str, tuple[str, dict[str, type]]] = {
    "binary_cross_entropy": ("binary_cross_entropy", {"label_smoothing": float}),
    "softmax_cross_entropy": ("softmax_cross_entropy", {"label_smoothing": float}),
    "l2_loss": ("l2", {}),
    "jrc_loss": ("jrc", {"alpha": float}),
    "binary_focal_loss": ("tzrec_focal", {"gamma": float, "alpha": float}),
}
# Each metric's name in rec, and the predictions that it measures.
_METRICS = {
    "auc": ("auc", {"binary"}),
    "grouped_auc": ("grouped_auc", {"binary"}),
    "normalized_entropy": ("normalized_entropy", {"binary"}),
    "accuracy": ("accuracy", {"binary", "classes"}),
    "multiclass_auc": ("multiclass_auc", {"classes"}),
    "mean_absolute_error": ("mae", {"binary", "number"}),
    "mean_squared_error": ("mse", {"binary", "number"}),
    "xauc": ("xauc", {"binary", "number"}),
    "grouped_xauc": ("grouped_xauc", {"binary", "number"}),
}
_IN_TRAINING = "train_metrics"
_PREDICTIONS = {"softmax_cross_entropy": "classes", "l2": "number"}


def objective(block: Block, features: Features, *, has_weightless_rows: bool = False) -> Options:
    """The keys `loss` and `metrics`, which a job and a task both have, and one for `take_train_metrics`."""
    whole, loss = _losses(block, features, has_weightless_rows)
    asked = [metric for holder in block.blocks("metrics") if (metric := _metric(holder, loss, features))]
    watched = [(x, metric) for x in block.blocks(_IN_TRAINING) if (metric := _metric(x, loss, features))]
    metrics = distinct([*asked, *(metric for _, metric in watched)])
    watched = [(holder, metrics[metrics.index(metric)]) for holder, metric in watched]
    counts = Counter(metric["type"] for metric in metrics)
    for metric in (metric for metric in metrics if counts[metric["type"]] > 1 and len(metric) > 1):
        metric.setdefault("name", "_".join(map(str, metric.values())))
    names = [(holder, metric.get("name", metric["type"])) for holder, metric in watched]
    listed = [short(metric) for metric in metrics]
    return present({"loss": short(whole), "metrics": listed or None, _IN_TRAINING: names or None})


def take_train_metrics(parts: Options, batches_per_step: int) -> Options | None:
    """The job's `train.metrics`, from what `objective` has left in these parts of it."""
    watched = parts.pop(_IN_TRAINING, [])
    for task in parts["model"].get("tasks", ()):
        watched += [(holder, f"{name}_{task['name']}") for holder, name in task.pop(_IN_TRAINING, ())]
    if not watched:
        return None
    windows = [(holder.get("decay_step", 100), holder.get("decay_rate", 0.9)) for holder, _ in watched]
    for (holder, _), window in zip(watched, windows, strict=True):
        if window != windows[0]:
            holder.note(Kind.MEASURE, "decay_step", "all take the first one's decay_step and decay_rate")
    names, (steps, decay) = list(dict.fromkeys(name for _, name in watched)), windows[0]
    return {"names": names, "every_steps": in_steps(steps, batches_per_step), "decay": decay}


def compares_rows(loss: Any) -> bool:
    """Whether a loss, as `objective` writes it, compares the rows of a group."""
    return isinstance(loss, dict) and (
        "grouping_key" in loss or any(map(compares_rows, loss.get("losses", ())))
    )


def distinct(metrics: list[Options]) -> list[Options]:
    """Each once: two may have differed only in what rec has no use for, such as an AUC's bins."""
    return [metric for place, metric in enumerate(metrics) if metric not in metrics[:place]]


def short(component: Options) -> object:
    """A component without options is written as its name."""
    return component["type"] if len(component) == 1 else component


def _losses(block: Block, features: Features, has_weightless_rows: bool) -> tuple[Options, Options]:
    """The whole loss, and the part of it that gives the score."""
    holders: dict[str, Block] = {}
    for holder in block.blocks("losses"):
        if key := holder.which(_LOSSES):
            if key in holders:
                holders[key].abandon(Kind.RUNTIME, f"a later {key} replaces it")
            holders[key] = holder
    classes = block.get("num_class", 1)
    if not holders:
        key = "softmax_cross_entropy" if classes > 1 else "binary_cross_entropy"
        block.note(Kind.CHECK, "losses", f"there is none that rec has, so the loss is {key}")
        usual: Options = {"type": key} | ({"num_classes": classes} if classes > 1 else {})
        return usual, usual
    # The first gives the score, and beside a loss of probabilities the squared error has only their logit.
    keys = sorted(holders, key=lambda key: key == "l2_loss")
    losses = [_loss(key, holders[key].block(key), classes, features, has_weightless_rows) for key in keys]
    if classes != 1 and (single := [key for key in keys if key not in ("softmax_cross_entropy", "jrc_loss")]):
        block.note(Kind.MODEL, "num_class", f"{single[0]} has one output")
    if len(keys) > 1 and "l2_loss" in keys:
        holders["l2_loss"].note(
            Kind.MEASURE, "l2_loss", "the score is the probability, and all metrics measure that"
        )
    weights = [holders[key].get("weight", 1.0) for key in keys]
    if weights == [1]:
        return losses[0], losses[0]
    whole = {"type": "sum", "losses": list(map(short, losses)), "weights": unless(weights, [1.0] * len(keys))}
    return present(whole), losses[0]


def _loss(key: str, block: Block, classes: int, features: Features, has_weightless_rows: bool) -> Options:
    kind, kinds = _LOSSES[key]
    loss: Options = {"type": "tzrec_jrc" if kind == "jrc" and has_weightless_rows else kind}
    if kind == "softmax_cross_entropy":
        loss["num_classes"] = classes
    elif kind == "jrc":
        loss["grouping_key"] = _grouping_key(block, "session_name", features)
    return loss | block.given(kinds)


def _metric(holder: Block, loss: Options, features: Features) -> Options | None:
    if not (key := holder.which(_METRICS)):
        return None
    (kind, measures), block = _METRICS[key], holder.block(key)
    prediction = _PREDICTIONS.get(loss["type"], "binary")
    if kind == "auc" and loss.get("num_classes") == 2:
        return {"type": "multiclass_auc", "name": "auc"}  # With two classes, each has the same AUC.
    if prediction not in measures:
        block.abandon(Kind.MEASURE, f"rec's {kind} does not measure what {loss['type']} predicts")
        return None
    metric: Options = {"type": kind}
    if kind.endswith("xauc"):
        metric["ties"] = "wrong"
    if kind.startswith("grouped_"):
        metric["grouping_key"] = _grouping_key(block, "grouping_key", features)
    elif kind == "multiclass_auc":
        metric |= block.given({"average": str})
    elif kind == "accuracy":
        metric |= block.given({"threshold": float} if prediction == "binary" else {"top_k": int})
        unused = "top_k" if prediction == "binary" else "threshold"
        block.leave(Kind.RUNTIME, unused, f"it does not apply to what {loss['type']} predicts")
    return metric


def _grouping_key(block: Block, key: str, features: Features) -> str:
    """TorchEasyRec groups rows by a feature's id, and rec by a column's value."""
    name = block.require(key, str)
    column = features.column(name)
    if column is None or (features.outputs.get(name, {}).get("boundaries") and not features.is_encoded):
        block.note(
            Kind.CHECK, key, f"rec groups rows by a column, so name one that holds the ids of {name!r}"
        )
    return column or name

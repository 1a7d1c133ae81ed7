"""The model and its training, by the size of the data."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rec_tools.init.features import Feature
from rec_tools.init.labels import Label
from rec_tools.init.spelling import new_name, rounded

_MOST_ROWS_FOR_DECAY = 1_000_000
_MOST_TABLE_ROWS_FOR_DECAY = 300_000
_RATE = 0.002


@dataclass(frozen=True)
class Recipe:
    batch_size: int
    model: dict[str, Any]
    objective: dict[str, Any]
    """The job's `loss` and `metrics`, unless the model's tasks have their own."""
    train: dict[str, Any]


def choose_recipe(rows: int, held_out: float, features: Sequence[Feature], labels: Sequence[Label]) -> Recipe:
    """`held_out` is the share of the rows that are evaluated on."""
    table_rows = sum(feature.table_rows for feature in features)
    batch_size = min(max(2 ** round(math.log2(rows / 64)), 32), 1024 if rows < _MOST_ROWS_FOR_DECAY else 4096)
    units = [64, 32] if rows < 5000 else [128, 64] if rows < 150_000 else [256, 128]
    layers = {"hidden_units": units, "norm": "batch", "dropout": 0.2 if rows < 150_000 else 0.1}
    first, objective, suffix = labels[0], {}, ""
    if len(labels) > 1:
        tasks = _tasks(labels)
        model, suffix = {"type": "mmoe", **layers, "tasks": tasks}, f"_{tasks[0]['name']}"
    else:
        has_pairs = first.classes and sum(feature.table_rows > 0 for feature in features) > 1
        model, objective = {"type": "deepfm" if has_pairs else "dcn_v2", **layers}, _objective(first)

    # Weight decay touches every row of every table at each step. Without it, tables soon overfit.
    decays = rows < _MOST_ROWS_FOR_DECAY and table_rows < _MOST_TABLE_ROWS_FOR_DECAY
    epochs = (30 if rows < 5000 else 12 if rows < 300_000 else 6) if decays else 2 if rows < 10**7 else 1
    steps = math.ceil(rows / batch_size)
    train: dict[str, Any] = {"num_epochs": epochs}
    schedule = {"schedule": {"type": "cosine", "period": epochs, "by_epoch": True}} if decays else {}
    train["dense_optimizer"] = {"type": "adam", "lr": _RATE if decays else _RATE / 2, **schedule}
    if table_rows and decays:
        decay = 0.02 * max(1 if label.classes else 4 for label in labels)
        train["sparse_optimizer"] = {"type": "adam", "lr": _RATE, "weight_decay": rounded(decay), **schedule}
    elif table_rows:
        train["sparse_optimizer"] = {"type": "adagrad", "lr": 0.02}
    if held_out and not decays:
        train["eval_every_steps"] = math.ceil(steps / 4)
    # With only a handful of evaluation rows, early stopping would follow noise.
    if held_out * min(first.rarest or rows, rows / 4) >= 30:
        metric = {0: "mse", 2: "auc"}.get(first.classes, "log_loss")
        train["early_stopping"] = {"metric": metric + suffix, "patience": max(3, epochs // 2)}
    return Recipe(batch_size, model, objective, train)


def _objective(label: Label) -> dict[str, Any]:
    if not label.classes:
        return {"loss": "l2", "metrics": ["mse", "mae"]}
    if label.classes == 2:
        return {"loss": "binary_cross_entropy", "metrics": ["auc", "log_loss"]}
    loss = {"type": "softmax_cross_entropy", "num_classes": label.classes}
    return {"loss": loss, "metrics": ["accuracy", "multiclass_auc", "log_loss"]}


def _tasks(labels: Sequence[Label]) -> list[dict[str, Any]]:
    tasks: list[dict[str, Any]] = []
    for label in labels:
        name = new_name(label.column, [task["name"] for task in tasks])
        tasks.append(
            {"name": name} | ({} if name == label.column else {"label": label.column}) | _objective(label)
        )
        if not label.classes:
            tasks[-1]["weight"] = 0.25
    return tasks

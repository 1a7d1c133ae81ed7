"""Permutation importance: how much worse the model does when a feature is shuffled among the rows."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

import rec
from rec_tools.report.tasks import Array, Task, joined

SECONDS = 2.0
"""No further batch is begun that would end after this long."""

Tensors = Mapping[str, torch.Tensor]


@dataclass(frozen=True)
class Importance:
    rows: int
    by_task: list[dict[str, float]]
    """How much worse the task's metric became for each feature, the most important first."""


def measure_importance(
    tasks: Sequence[Task],
    specs: Sequence[rec.FeatureSpec],
    batches: Sequence[Tensors],
    score: Callable[[int, Tensors], list[Array]],
    random: np.random.Generator,
) -> Importance:
    """Generated features are shuffled, so nothing is parsed twice and every `fg_mode` is alike.

    `score` is given a batch's index, and tensors to use in its place.
    """
    groups, start = _groups(specs, batches), time.perf_counter()
    scores: list[list[list[Array]]] = [[] for _ in groups]
    for index, tensors in enumerate(batches):
        for group, own in zip(groups, scores, strict=True):
            own.append(score(index, {**tensors, **_shuffled(tensors, group, random)}))
        if (time.perf_counter() - start) * (index + 2) / (index + 1) > SECONDS:
            break
    by_group = [joined(own) for own in scores]
    rows, by_task = len(by_group[0][0]), []
    for index, task in enumerate(tasks):
        intact, sign = task.measure(task.scores[:rows]), -1 if task.metric.higher_is_better else 1
        losses = {
            ", ".join(group): sign * (task.measure(own[index]) - intact)
            for group, own in zip(groups, by_group, strict=True)
        }
        by_task.append(dict(sorted(losses.items(), key=lambda item: -item[1])))
    return Importance(rows, by_task)


def _groups(specs: Sequence[rec.FeatureSpec], batches: Sequence[Tensors]) -> list[list[str]]:
    """Sequences of the same lengths go together, since a model may pair their items."""
    groups: dict[str | bytes, list[str]] = defaultdict(list)
    for spec in specs:
        if spec.is_sequence:
            lengths = torch.cat([tensors[f"{spec.name}.lengths"] for tensors in batches])
            groups[lengths.numpy().tobytes()].append(spec.name)
        else:
            groups[spec.name].append(spec.name)
    return list(groups.values())


def _shuffled(tensors: Tensors, names: Sequence[str], random: np.random.Generator) -> Tensors:
    rows = len(tensors.get(f"{names[0]}.lengths", tensors[f"{names[0]}.values"]))
    order, shuffled = random.permutation(rows), {}
    for name in names:
        # From rows to their items, and from those to their values.
        places: Array = order
        for part in ("lengths", "key_lengths", "values", "weights"):
            if (tensor := tensors.get(key := f"{name}.{part}")) is not None:
                shuffled[key] = torch.from_numpy(tensor.numpy()[places])
                if part.endswith("lengths"):
                    places = _members(tensor.numpy(), places)
    return shuffled


def _members(lengths: Array, runs: Array) -> Array:
    """Where the members of these runs are, among those of all runs."""
    taken = lengths[runs]
    shifts = np.cumsum(lengths)[runs] - np.cumsum(taken)
    return np.asarray(np.repeat(shifts, taken) + np.arange(taken.sum()))

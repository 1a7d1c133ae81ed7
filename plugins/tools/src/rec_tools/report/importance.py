"""Permutation importance: how much worse the model does when a feature is shuffled among the rows."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch

import rec
from rec_tools.report.targets import Array, ScoredTarget, joined

SECONDS = 2.0
"""No further batch is begun that would end after this long."""
MOST_SINGLES = 150
"""Each shuffle scores all features again, so more than this many are shuffled in blocks."""
FIRST_BLOCKS, MOST_BLOCKS = 16, 64

Tensors = Mapping[str, torch.Tensor]
Block = list[list[str]]
"""Features that are shuffled at once and get one figure. Those of an inner list share one permutation."""


@dataclass(frozen=True)
class Importance:
    rows: int
    by_target: list[dict[str, float]]
    """How much worse the target's metric became for each feature, the most important first."""
    has_blocks: bool
    """Whether some figures are for many features at once."""


def measure_importance(
    targets: Sequence[ScoredTarget],
    specs: Sequence[rec.FeatureSpec],
    batches: Sequence[Tensors],
    score: Callable[[int, Tensors], list[Array]],
    random: np.random.Generator,
) -> Importance:
    """Generated features are shuffled, so nothing is parsed twice and every `fg_mode` is alike.

    `score` is given a batch's index, and tensors to use in its place.
    """

    def score_shuffled(index: int, block: Block) -> list[Array]:
        tensors = dict(batches[index])
        for group in block:
            tensors |= _shuffled(batches[index], group, random)
        return score(index, tensors)

    groups = _groups(specs, batches)
    if len(groups) <= MOST_SINGLES:
        blocks = [[group] for group in groups]
    else:
        blocks = _blocks(groups, len(targets), lambda block: _losses(targets, score_shuffled(0, block)))
    scores: list[list[list[Array]]] = [[] for _ in blocks]
    start = time.perf_counter()
    for index in range(len(batches)):
        for block, own in zip(blocks, scores, strict=True):
            own.append(score_shuffled(index, block))
        if (time.perf_counter() - start) * (index + 2) / (index + 1) > SECONDS:
            break
    by_block = [joined(own) for own in scores]
    named = {_name(block): _losses(targets, own) for block, own in zip(blocks, by_block, strict=True)}
    by_target = [
        dict(sorted(((name, own[index]) for name, own in named.items()), key=lambda item: -item[1]))
        for index in range(len(targets))
    ]
    return Importance(len(by_block[0][0]), by_target, has_blocks=len(blocks) < len(groups))


def _losses(targets: Sequence[ScoredTarget], scores: Sequence[Array]) -> list[float]:
    """How much worse each target's metric is with these scores for the first rows."""
    return [
        (-1 if target.metric.higher_is_better else 1)
        * (target.measure(own) - target.measure(target.scores[: len(own)]))
        for target, own in zip(targets, scores, strict=True)
    ]


def _blocks(groups: Block, targets: int, losses_of: Callable[[Block], list[float]]) -> list[Block]:
    """Cut the features into blocks, then halve the one that matters most, to each target in turn."""

    def cut(block: Block, parts: int) -> list[tuple[Block, Array]]:
        ends = [len(block) * part // parts for part in range(parts + 1)]
        return [(block[low:high], np.nan_to_num(losses_of(block[low:high]))) for low, high in pairwise(ends)]

    found = cut(groups, FIRST_BLOCKS)
    for turn in range(MOST_BLOCKS - FIRST_BLOCKS):
        at = int(
            np.argmax([losses[turn % targets] if len(block) > 1 else -np.inf for block, losses in found])
        )
        found[at : at + 1] = cut(found[at][0], 2)
    return [block for block, _ in found]


def _name(block: Block) -> str:
    names = [name for group in block for name in group]
    if len(block) <= 2:
        return ", ".join(names)
    return f"{block[0][0]} to {block[-1][0]} ({len(names)} features)"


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
        # The order of the rows gives that of their items, which gives that of their values.
        indices: Array = order
        for part in ("lengths", "key_lengths", "values", "weights"):
            if (tensor := tensors.get(key := f"{name}.{part}")) is not None:
                shuffled[key] = torch.from_numpy(tensor.numpy()[indices])
                if part.endswith("lengths"):
                    indices = _members(tensor.numpy(), indices)
    return shuffled


def _members(lengths: Array, runs: Array) -> Array:
    """The indices of the members of `runs`, in a flat array that `lengths` cuts into runs."""
    taken = lengths[runs]
    shifts = np.cumsum(lengths)[runs] - np.cumsum(taken)
    return np.asarray(np.repeat(shifts, taken) + np.arange(taken.sum()))

"""How good a set of codes is."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from rec import Batch, Evaluation, Job, RecError
from rec.task import Int64s, Loader, Measurement

_DIRECTIONS = {
    "mse": False,
    "relative_error": False,
    "unique_ratio": True,
    "collision_rate": False,
    "max_collision": False,
    "gini": False,
    "entropy": True,
}


def directions(levels: int) -> dict[str, bool | None]:
    """The name of each metric, and whether higher is better."""
    return {**_DIRECTIONS, **{f"usage_{level + 1}": True for level in range(levels)}}


def numbered(codes: Int64s) -> Int64s:
    """A number from 0 for each row of codes. Equal rows have the same, and the numbers follow their order."""
    numbers = np.zeros(len(codes), np.int64)
    for level in codes.T:
        numbers = np.unique(numbers * (int(level.max()) + 1) + level, return_inverse=True)[1]
    return numbers


def spread_of(codes: Int64s, sizes: Sequence[int]) -> dict[str, float]:
    """How evenly the items, [items, levels], are spread over the ids in use and over each level's entries."""
    counts = np.sort(np.bincount(numbered(codes)))
    shares, ids = counts / len(codes), len(counts)
    return {
        "unique_ratio": ids / len(codes),
        "collision_rate": float(shares[counts > 1].sum()),
        "max_collision": float(counts[-1]),
        "gini": float((2 * np.arange(ids) - ids + 1) @ counts / (ids * len(codes))),
        "entropy": float(shares @ np.log2(1 / shares)),
        **{f"usage_{level + 1}": len(np.unique(codes[:, level])) / size for level, size in enumerate(sizes)},
    }


def errors_of(vectors: Tensor, reconstructions: Tensor) -> Tensor:
    """[2]: the sums over the rows of their mean squared error and of their mean relative error."""
    differences = (vectors - reconstructions).abs()
    relative = differences / torch.maximum(vectors.abs(), reconstructions.abs()).clamp(min=1e-30)
    return torch.stack([differences.square(), relative]).mean(2).cpu().double().sum(1)


class CodeMeasurement(Measurement):
    """Holds the codes of all the rows, since any two may collide."""

    def __init__(self, job: Job, step: int) -> None:
        super().__init__(job, [], step)
        self._sizes: list[int] = job.model.codebook
        self._codes: list[Int64s] = []
        self._errors = np.zeros(2)

    def add(self, batch: Batch, predictions: Sequence[Tensor]) -> None:
        """`predictions` are the codes, the vectors and their reconstructions."""
        codes, vectors, reconstructions = predictions
        self.require_finite(reconstructions)
        self._codes.append(codes.cpu().numpy())
        self._errors += errors_of(vectors, reconstructions).numpy()

    def result(self, key: Literal["eval", "test"], loader: Loader, notes: Sequence[str] = ()) -> Evaluation:
        world = loader.dataset.world
        if not (parts := [part for own in world.gather(self._codes) for part in own]):
            remedy = "Point it at data, or remove it."
            raise RecError("the source has no rows", where=f"data.{key}", remedy=remedy)
        codes = np.concatenate(parts)
        mse, relative = (np.sum(world.gather(self._errors), axis=0) / len(codes)).tolist()
        metrics = {"mse": mse, "relative_error": relative, **spread_of(codes, self._sizes)}
        return Evaluation(self.step, len(codes), metrics, tuple(notes))

"""What every model of semantic ids has: codebooks that quantize a vector, level by level."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Self

import torch
from pydantic import Field, NonNegativeInt, PositiveInt, model_validator
from torch import Tensor, nn
from torch.nn.functional import normalize

from rec import Config, Embedded, Layout

GROUP = "item"
"""The group of features that is coded."""


class CodebookConfig(Config):
    codebook: list[PositiveInt] = Field([256, 256, 256], min_length=1)
    """The number of entries (learned vectors) in the codebook of each level. An item gets one code from each
    level."""
    normalize_residuals: bool = False
    """Scale the residual vector to unit length before each level, including the first."""
    candidates: NonNegativeInt = 0
    """Also output this many of the nearest semantic ids that differ only in their last code, with their
    distances."""

    @model_validator(mode="after")
    def _check_candidates(self) -> Self:
        if self.candidates > self.codebook[-1]:
            raise ValueError(f"the last level has only {self.codebook[-1]} entries to give as candidates")
        return self


class Coded(NamedTuple):
    codes: Tensor
    """[rows, levels]."""
    candidates: Tensor
    """[rows, k]: the last level's nearest entries, the nearest first."""
    distances: Tensor
    """[rows, k]: how far each of them is."""


class Coder(nn.Module):
    """Turns vectors into codes and back."""

    config: Any
    codebooks: nn.ParameterList
    """[entries, dim] for each level."""
    encoder: nn.Module
    decoder: nn.Module

    def distances(self, residuals: Tensor, codebook: Tensor) -> Tensor:
        """[rows, entries]."""
        raise NotImplementedError

    def residuals(self, remainder: Tensor) -> Tensor:
        return normalize(remainder) if self.config.normalize_residuals else remainder

    @torch.no_grad()
    def encode(self, vectors: Tensor, candidates: int = 1) -> Coded:
        """Each level takes the entry that is nearest to what the levels before it have left."""
        remainder, codes = self.encoder(vectors), []
        for codebook in self.codebooks:
            residuals = self.residuals(remainder)
            distances = self.distances(residuals, codebook)
            codes.append(distances.argmin(1))
            remainder = residuals - codebook[codes[-1]]
        # Among equally near entries, `topk` might not put the chosen one first.
        ranked = distances.scatter(1, codes[-1].unsqueeze(1), -torch.inf)
        nearest = ranked.topk(candidates, largest=False).indices
        return Coded(torch.stack(codes, 1), nearest, distances.gather(1, nearest))

    @torch.no_grad()
    def decode(self, codes: Tensor) -> Tensor:
        """The vectors that these codes, [rows, levels], stand for."""
        entries = [codebook[own] for codebook, own in zip(self.codebooks, codes.T, strict=True)]
        vectors: Tensor = self.decoder(torch.stack(entries).sum(0))
        return vectors


def distances_between(points: Tensor, entries: Tensor, kind: Literal["l2", "cosine"] = "l2") -> Tensor:
    """[points, entries]: the squared distance, or minus the cosine."""
    if kind == "cosine":
        return -normalize(points) @ normalize(entries).T
    return (points.square().sum(1, keepdim=True) + entries.square().sum(1) - 2 * points @ entries.T).relu()


def width_of(layout: Layout, names: Sequence[str]) -> int:
    """The width of `vectors_of`."""
    return sum(layout.dim(name) - _has_flag(layout, name) for name in names)


def vectors_of(features: Embedded, layout: Layout, names: Sequence[str]) -> Tensor:
    """These features side by side. The flags of missing numbers are no part of an item's vector."""
    return torch.cat([features.flat([name])[:, : width_of(layout, [name])] for name in names], 1).float()


def _has_flag(layout: Layout, name: str) -> bool:
    spec = layout.specs.get(name)
    return spec is not None and spec.marks_missing and not spec.number_vector

"""RQ-KMeans: codebooks from k-means on the residuals of each level."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn.functional import normalize

from rec import ComponentConfig, Config, GroupKind, Model
from rec_models.semantic.codebooks import GROUP, CodebookConfig, Coder, distances_between

_DISTANCES_AT_A_TIME = 2**22
_SEEDING_ROWS_PER_ENTRY = 16


class KMeansConfig(Config):
    iterations: PositiveInt = 25
    """The most rounds of k-means at each level."""
    restarts: PositiveInt = 1
    """How many times each level is fitted, each time from different starting points. The best fit is kept."""
    spherical: bool = False
    """Keep the entries at unit length."""
    rows_per_entry: PositiveInt = 256
    """A level is fitted on at most this many rows for each of its entries."""


class RQKMeans(Coder, Model):
    """Gives each item a semantic id by residual k-means.

    The first level clusters the items' vectors, and each later level clusters the residuals of the one
    before.
    """

    task = "kmeans_codes"

    class Config(KMeansConfig, CodebookConfig, ComponentConfig):
        sample_size: PositiveInt | None = None
        """How many training rows are sampled. By default, `rows_per_entry` times the size of the largest
        codebook."""

    @classmethod
    def groups(cls, config: Config) -> dict[str, GroupKind]:
        return {GROUP: GroupKind.DENSE}

    @classmethod
    def search_space(cls, config: Config) -> Mapping[str, Any]:
        return {"restarts": [1, 3], "iterations": [25, 100]}

    def __init__(self, config: Config, codebooks: Iterable[Tensor]) -> None:
        super().__init__()
        self.config, self.codebooks = config, nn.ParameterList(codebooks)
        self.encoder = self.decoder = nn.Identity()

    def distances(self, residuals: Tensor, codebook: Tensor) -> Tensor:
        return distances_between(residuals, codebook)


def fit_codebooks(
    vectors: Tensor, levels: CodebookConfig, options: KMeansConfig, generator: torch.Generator
) -> list[Tensor]:
    """There must be at least as many vectors as the largest codebook has entries."""
    codebooks = []
    for size in levels.codebook:
        vectors = normalize(vectors) if levels.normalize_residuals else vectors
        points = vectors[torch.randperm(len(vectors), generator=generator)[: size * options.rows_per_entry]]
        fits = (_kmeans(points, size, options, generator) for _ in range(options.restarts))
        codebooks.append(codebook := min(fits, key=lambda fit: fit[1])[0])
        vectors = vectors - codebook[_nearest(vectors, codebook)[1]]
    return codebooks


def _kmeans(
    points: Tensor, size: int, options: KMeansConfig, generator: torch.Generator
) -> tuple[Tensor, float]:
    """Lloyd's algorithm on shuffled points. It gives the centres, and the sum of squared distances."""
    finished = normalize if options.spherical else torch.clone
    centres = finished(_spread_out(points[: size * _SEEDING_ROWS_PER_ENTRY], size, generator))
    distances, nearest = _nearest(points, centres)
    for _ in range(options.iterations):
        counts = nearest.bincount(minlength=size)
        means = torch.zeros_like(centres).index_add_(0, nearest, points) / counts.clamp(min=1).unsqueeze(1)
        # A centre that has lost all its points moves to one that is served worst.
        means[counts == 0] = points[distances.topk(int((counts == 0).sum())).indices]
        centres, before = finished(means), nearest
        distances, nearest = _nearest(points, centres)
        if torch.equal(nearest, before):
            break
    return centres, float(distances.sum())


def _spread_out(points: Tensor, size: int, generator: torch.Generator) -> Tensor:
    """Greedy k-means++: of a few points that are drawn by their distance, the most useful is taken."""
    chosen, distances = [], torch.full((len(points),), torch.inf)
    chances, squares = torch.ones(len(points)), points.square().sum(1)
    for _ in range(size):
        drawn = torch.multinomial(chances, 4, replacement=True, generator=generator)
        to_drawn = (squares[drawn].unsqueeze(1) + squares - 2 * points[drawn] @ points.T).relu()
        after = torch.minimum(to_drawn, distances)
        best = after.sum(1).argmin()
        chosen.append(drawn[best])
        distances = after[best]
        chances = distances + 1e-30  # Every point may already lie on a centre.
    return points[torch.stack(chosen)]


def _nearest(points: Tensor, centres: Tensor) -> tuple[Tensor, Tensor]:
    blocks = points.split(max(1, _DISTANCES_AT_A_TIME // len(centres)))
    found = [distances_between(block, centres).min(1) for block in blocks]
    return torch.cat([each.values for each in found]), torch.cat([each.indices for each in found])

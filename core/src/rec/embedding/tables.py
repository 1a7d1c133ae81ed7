"""Embedding tables: their layout and initial values."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch

from rec.embedding.pretrained import open_vectors
from rec.errors import RecError
from rec.features.spec import EmbeddingSpec, FeatureSpec, ZchConfig
from rec.features.vectors import InitConfig

_ROWS_PER_DRAW = 65536


@dataclass(frozen=True)
class Table:
    """A row is an id's vector, then its first-order weights, then padding.

    One look-up thus serves both parts, and the padding gives FBGEMM's GPU kernels a multiple of 4.
    """

    name: str
    rows: int
    dim: int
    first_order: int
    features: tuple[FeatureSpec, ...]

    @property
    def key(self) -> str:
        """Its name among a checkpoint's tensors."""
        return f"tables.{self.name}"

    @property
    def width(self) -> int:
        return -(-(self.dim + self.first_order) // 4) * 4

    @property
    def has_sequences(self) -> bool:
        return any(feature.is_sequence for feature in self.features)

    @property
    def trainable(self) -> bool:
        return all(embedding.trainable for embedding in self._embeddings)

    @property
    def zch(self) -> ZchConfig | None:
        return next((embedding.zch for embedding in self._embeddings), None)

    @property
    def init(self) -> InitConfig:
        return next((embedding.init for embedding in self._embeddings if embedding.init), InitConfig())

    @property
    def _embeddings(self) -> list[EmbeddingSpec]:
        return [feature.embedding for feature in self.features if feature.embedding]

    def pretrained_vectors(self) -> Callable[[int, int], torch.Tensor] | None:
        path = next((embedding.pretrained for embedding in self._embeddings if embedding.pretrained), None)
        spare_rows = max((embedding.spare_rows for embedding in self._embeddings), default=0)
        return open_vectors(path, self.rows, self.dim, spare_rows) if path else None

    def starts_with_zero_row(self) -> bool:
        """Only pretrained or constant vectors can be all zeros."""
        if not (pretrained := self.pretrained_vectors()):
            return self.init.type == "constant" and not self.init.value
        starts = range(0, self.rows, _ROWS_PER_DRAW)
        return not all(pretrained(at, min(at + _ROWS_PER_DRAW, self.rows)).any(1).all() for at in starts)

    def draw(self, rows: int, seed: str) -> torch.Tensor:
        """Fresh rows: vectors as `init` says, and zeros after them."""
        digest = hashlib.blake2b(f"{seed}/{self.name}".encode(), digest_size=7).digest()
        generator = torch.Generator().manual_seed(int.from_bytes(digest))
        block = torch.empty(rows, self.width)
        _fill(block, self.init, generator)
        if by := self.init.scale_by:
            block /= math.sqrt({"dim": self.dim, "rows": self.rows, "both": self.dim + self.rows}[by])
        block[:, self.dim :] = 0
        return block

    @torch.no_grad()
    def initialize(self, shard: torch.Tensor, first_row: int, first_column: int, seed: int) -> None:
        """Fill a shard. Each block of rows has its own seed, so the values do not depend on the sharding."""
        rows, columns = shard.shape
        pretrained = self.pretrained_vectors()
        for start in range(first_row - first_row % _ROWS_PER_DRAW, first_row + rows, _ROWS_PER_DRAW):
            stop = min(start + _ROWS_PER_DRAW, self.rows)
            block = self.draw(stop - start, f"{seed}/{start}")
            if pretrained:
                block[:, : self.dim] = pretrained(start, stop)
            low, high = max(start, first_row), min(stop, first_row + rows)
            shard[low - first_row : high - first_row] = block[
                low - start : high - start, first_column : first_column + columns
            ]


def _fill(block: torch.Tensor, init: InitConfig, generator: torch.Generator) -> None:
    if init.type == "constant":
        block.fill_(init.value)
    elif init.low is None or init.high is None:
        block.normal_(init.mean, init.std, generator=generator)
    elif init.type == "uniform":
        block.uniform_(init.low, init.high, generator=generator)
    else:
        torch.nn.init.trunc_normal_(block, init.mean, init.std, init.low, init.high, generator)


@dataclass(frozen=True)
class Block:
    """The pooled embeddings of neighbouring features that have the same shape."""

    names: list[str]
    vectors: torch.Tensor
    """[rows, features, dim]"""
    first_order: torch.Tensor
    """[rows, features, outputs]"""


def plan_tables(specs: Sequence[FeatureSpec], first_order: Mapping[str, int]) -> list[Table]:
    """The tables of these features. `first_order` says how many first-order weights a feature needs."""
    sharing: dict[tuple[str, int, int], list[FeatureSpec]] = defaultdict(list)
    for spec in specs:
        if embedding := spec.embedding:
            if embedding.dim is None:
                raise RecError(
                    "a model needs this feature's embedding_dim",
                    where=f"features.{spec.name}",
                    remedy="Add one, such as embedding_dim: 16.",
                )
            if embedding.zch and (embedding.pretrained or not embedding.trainable):
                raise RecError(
                    "a zero-collision table's rows change hands, so it can be neither pretrained nor frozen",
                    where=f"features.{spec.name}",
                    remedy="Use a vocabulary.",
                )
            sharing[embedding.table, embedding.rows, embedding.dim].append(spec)
    return [
        Table(name, rows, dim, max(first_order.get(spec.name, 0) for spec in features), tuple(features))
        for (name, rows, dim), features in sharing.items()
    ]

"""RQ-VAE (Lee et al., 2022), which TIGER (Rajput et al., 2023) uses for semantic ids."""

import math
from typing import Literal, NamedTuple, Self

import torch
import torch.distributed as dist
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.functional import normalize

from rec import BaseModel, Config, Embedded, GroupKind, Layout, RecError
from rec.nn import MLP, Linear, MLPConfig
from rec_models.semantic.codebooks import (
    GROUP,
    CodebookConfig,
    Coder,
    distances_between,
    vectors_of,
    width_of,
)
from rec_models.semantic.kmeans import KMeansConfig, fit_codebooks

Error = Literal["l2", "l1", "cosine"]

_TINY = 1e-8


class SinkhornConfig(Config):
    """Spreads the rows of a training step evenly over each codebook, so that no entry goes unused."""

    iterations: PositiveInt = 5
    """The number of Sinkhorn iterations, each of which balances the entries and then the rows."""
    sharpness: PositiveFloat = 10.0
    """The higher it is, the more strongly each row prefers its nearest entry."""


class CommitmentConfig(Config):
    """Draws the encoding and the sum of its entries so far together, at each level."""

    error: Error = "l2"
    """How the commitment loss measures the difference between the encoding and the sum of its entries."""
    encoder_weight: NonNegativeFloat = 1.0
    """The weight of the commitment loss on the encoder."""
    codebook_weight: NonNegativeFloat = 0.5
    """The weight of the commitment loss on the codebooks."""


class ContrastiveConfig(Config):
    """Teaches pairs of related items to have similar codes."""

    partner: list[str] = Field(min_length=1)
    """The features of the row's second, related item. Their total width must equal that of the first item's
    features."""
    flag: str
    """A feature with one number. A row where it is above 0.5 is a pair, and gets the contrastive loss instead
    of the reconstruction loss."""


class Pass(NamedTuple):
    """One way through the encoder, the codebooks and the decoder."""

    vectors: Tensor
    encodings: Tensor
    sums: Tensor
    """[rows, levels, dim]: the sum of the chosen entries up to each level."""
    reconstructions: Tensor


class RQVAE(BaseModel, Coder):
    """Gives each item a semantic id with an autoencoder whose encoding is quantized level by level."""

    task = "vae_codes"

    class Config(CodebookConfig, BaseModel.Config):
        hidden_units: list[PositiveInt] | None = None
        """The width of each of the encoder's ReLU layers, which the decoder mirrors. By default, one layer
        that is half as wide as the input."""
        embedding_dim: PositiveInt = 64
        """The width of the encoding, and of each codebook entry."""
        distance: Literal["l2", "cosine"] = "l2"
        """The distance by which the nearest codebook entry is chosen."""
        gradient: Literal["straight_through", "rotation", "gumbel"] = "straight_through"
        """How the decoder's gradient reaches the encoder. `straight_through` passes it on unchanged.
        `rotation` passes it through the rotation and scaling that turn the encoding into the sum of its
        entries. `gumbel` passes it through a Gumbel-softmax draw of each entry."""
        sinkhorn: SinkhornConfig | None = SinkhornConfig()
        """Spreads each training step's rows evenly over the entries, so that few go unused. With `null`,
        training takes the nearest entries. With `gradient: gumbel`, it draws them instead."""
        kmeans_init: bool = False
        """Initialize the codebooks by k-means on the rows of the first step. That step needs at least as many
        rows as the largest codebook has entries."""
        reconstruction: Error | None = "l2"
        """How the loss measures the reconstruction error. With `null`, the loss has no such term."""
        commitment: CommitmentConfig = CommitmentConfig()
        contrastive: ContrastiveConfig | None = None

        @model_validator(mode="after")
        def _check_sinkhorn(self) -> Self:
            if self.gradient == "gumbel" and self.sinkhorn not in (None, SinkhornConfig()):
                raise ValueError("sinkhorn has no effect with gradient: gumbel")
            return self

    @classmethod
    def groups(cls, config: Config) -> dict[str, GroupKind]:
        return {GROUP: GroupKind.FLAT}

    @classmethod
    def reads(cls, config: Config) -> list[str]:
        return [*config.contrastive.partner, config.contrastive.flag] if config.contrastive else []

    def __init__(self, config: Config, inputs: Layout) -> None:
        super().__init__(inputs)
        if inputs.dropout:
            what = "an autoencoder would learn to drop the very features that it must reconstruct"
            raise RecError(what, where="variational_dropout", remedy="Remove it.")
        self.config, self.layout = config, inputs
        width, dim = width_of(inputs, inputs.groups[GROUP]), config.embedding_dim
        hidden = [max(width // 2, 1)] if config.hidden_units is None else config.hidden_units
        self.encoder, self.decoder = _stack(width, hidden, dim), _stack(dim, hidden[::-1], width)
        self.codebooks = nn.ParameterList(
            nn.init.kaiming_uniform_(torch.empty(size, dim)) for size in config.codebook
        )
        self.is_seeded = nn.Buffer(torch.tensor([not config.kmeans_init]))
        self._may_be_unseeded = config.kmeans_init  # Reading the buffer would wait for a GPU at each step.
        if pairs := config.contrastive:
            for key, names, needed in (("partner", pairs.partner, width), ("flag", [pairs.flag], 1)):
                if (found := width_of(inputs, names)) != needed:
                    what = f"this is {found} numbers wide, and must be {needed}"
                    raise RecError(what, where=f"contrastive.{key}")
            self.log_scales = nn.Parameter(torch.full((3,), math.log(1 / 0.07)))

    def distances(self, residuals: Tensor, codebook: Tensor) -> Tensor:
        return distances_between(residuals, codebook, self.config.distance)

    def vectors(self, features: Embedded) -> Tensor:
        return vectors_of(features, self.layout, self.layout.groups[GROUP])

    def predict(self, features: Embedded) -> list[Pass]:
        """The item's pass, and then its partner's if the model learns from pairs."""
        passes = [self._pass(self.vectors(features))]
        if pairs := self.config.contrastive:
            passes.append(self._pass(vectors_of(features, self.layout, pairs.partner)))
        return passes

    def reconstruction_losses(self, features: Embedded, outputs: list[Pass]) -> Tensor:
        """[rows], whose mean is the mean over the rows that are no pairs."""
        item, kind = outputs[0], self.config.reconstruction
        losses = _error(item.reconstructions, item.vectors, kind or "l2") * bool(kind)
        if not self.config.contrastive:
            return losses
        is_single = ~self._is_pair(features)
        return losses * is_single * len(losses) / is_single.sum().clamp(min=1)

    def loss_terms(self, features: Embedded, outputs: list[Pass]) -> dict[str, Tensor]:
        terms = {"commitment": torch.stack([self._commitment(each) for each in outputs]).mean()}
        if self.config.contrastive:
            terms["contrastive"] = self._contrastive(outputs[0], outputs[1], self._is_pair(features))
        return terms

    def _pass(self, vectors: Tensor) -> Pass:
        encodings = self.encoder(vectors).float()
        with torch.autocast(vectors.device.type, enabled=False):  # Half precision would blur the distances.
            if self.training and self._may_be_unseeded:
                self._seed(encodings.detach())
            sums = self._entries(encodings).cumsum(1)
            quantized = sums[:, -1]
            if self.training and self.config.gradient == "straight_through":
                quantized = encodings + (quantized - encodings).detach()
            elif self.training and self.config.gradient == "rotation":
                quantized = _rotated(encodings, quantized.detach())
        return Pass(vectors, encodings, sums, self.decoder(quantized).float())

    def _entries(self, remainder: Tensor) -> Tensor:
        """[rows, levels, dim]: the entries that the loss is computed from."""
        entries = []
        for codebook in self.codebooks:
            residuals = self.residuals(remainder)
            if self.training and self.config.gradient == "gumbel":
                draws = functional.gumbel_softmax(-self.distances(residuals, codebook), hard=True)
                entries.append(draws @ codebook)
            else:
                distances = self.distances(residuals.detach(), codebook.detach())
                sinkhorn = self.config.sinkhorn if self.training else None
                codes = _balanced(distances, sinkhorn) if sinkhorn else distances.argmin(1)
                entries.append(functional.embedding(codes, codebook))
            remainder = residuals - entries[-1].detach()
        return torch.stack(entries, 1)

    @torch.no_grad()
    def _seed(self, encodings: Tensor) -> None:
        """Every rank fits the same codebooks, on the rows of all."""
        self._may_be_unseeded = False
        if self.is_seeded:
            return
        parts = [encodings.cpu()]
        if dist.is_initialized():
            parts *= dist.get_world_size()
            dist.all_gather_object(parts, parts[0])
        if len(points := torch.cat(parts)) < (largest := max(self.config.codebook)):
            raise RecError(
                f"the first batch has {len(points):,} rows, too few for a codebook of {largest:,} entries",
                where="model.kmeans_init",
                remedy="Raise data.batch_size, or remove this option.",
            )
        generator = torch.Generator().manual_seed(0)
        fitted = fit_codebooks(points, self.config, KMeansConfig(iterations=10), generator)
        for codebook, entries in zip(self.codebooks, fitted, strict=True):
            codebook.copy_(entries)
        self.is_seeded.fill_(True)

    def _is_pair(self, features: Embedded) -> Tensor:
        return features.flat([self.config.contrastive.flag])[:, 0] > 0.5

    def _commitment(self, one: Pass) -> Tensor:
        config, encodings = self.config.commitment, one.encodings.unsqueeze(1)
        of_encoder = _error(encodings, one.sums.detach(), config.error).mean()
        of_codebooks = _error(encodings.detach(), one.sums, config.error).mean()
        total: Tensor = config.encoder_weight * of_encoder + config.codebook_weight * of_codebooks
        return total

    def _contrastive(self, item: Pass, partner: Pass, is_pair: Tensor) -> Tensor:
        """Among the batch's pairs, a reconstruction must find its partner's, its partner, and its source."""
        scales, losses = self.log_scales.clamp(max=math.log(100)).exp(), []
        for own, other in ((item, partner), (partner, item)):
            queries = normalize(own.reconstructions)
            targets = (normalize(other.reconstructions), other.vectors, own.vectors)
            for scale, keys in zip(scales, targets, strict=True):
                logits = (scale * queries @ keys.T).float().masked_fill(~is_pair, -1e30)
                losses.append(-logits.log_softmax(1).diagonal().where(is_pair, 0))
        return torch.stack(losses).mean(0).sum() / is_pair.sum().clamp(min=1)


def _stack(width: int, hidden_units: list[int], outputs: int) -> nn.Sequential:
    layers = MLP(width, MLPConfig(hidden_units=hidden_units))
    return nn.Sequential(layers, Linear(layers.width, outputs))


def _error(first: Tensor, second: Tensor, kind: Error) -> Tensor:
    if kind == "cosine":
        return 1 - functional.cosine_similarity(first, second, dim=-1)
    return ((first - second).square() if kind == "l2" else (first - second).abs()).mean(-1)


def _balanced(distances: Tensor, config: SinkhornConfig) -> Tensor:
    """An entry for each row, such that the rows of all ranks use the entries about equally."""
    deviation, mean = torch.std_mean(distances, correction=0)
    costs = (distances - mean) / (deviation + 1e-12)
    shares = (-config.sharpness * (costs - costs.min())).exp()
    rows, entries = _over_ranks(shares.new_full((), len(shares))), shares.shape[1]
    shares = shares / (_over_ranks(shares.sum()) + _TINY)
    for _ in range(config.iterations):
        shares = shares / (_over_ranks(shares.sum(0)) + _TINY) / entries
        shares = shares / (shares.sum(1, keepdim=True) + _TINY) / rows
    # The shares of a row that is far from every entry may all round to zero.
    return shares.argmax(1).where(shares.amax(1) > 0, distances.argmin(1))


def _over_ranks(values: Tensor) -> Tensor:
    if dist.is_initialized() and dist.get_world_size() > 1:
        dist.all_reduce(values)
    return values


def _rotated(encodings: Tensor, targets: Tensor) -> Tensor:
    """The targets, as a fixed rotation and scaling of the encodings (Fifty et al., 2025)."""
    start, end = normalize(encodings.detach()), normalize(targets)
    middle = normalize(start + end)
    mirrored = encodings - 2 * (encodings * middle).sum(1, keepdim=True) * middle
    turned = mirrored + 2 * (encodings * start).sum(1, keepdim=True) * end
    scale: Tensor = targets.norm(dim=1, keepdim=True) / (encodings.detach().norm(dim=1, keepdim=True) + _TINY)
    return turned * scale

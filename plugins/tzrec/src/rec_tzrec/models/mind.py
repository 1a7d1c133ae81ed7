"""MIND as TorchEasyRec has it, which differs from rec's in its routing, its MLPs and its score."""

from typing import Literal

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from rec import Config, Embedded, GroupKind, Layout, MatchModel
from rec_models.match.tower import TowerConfig, tower


class RoutingConfig(Config):
    """How the history's items are grouped into interests by dynamic routing."""

    max_k: PositiveInt = 5
    """The most interests that a user has."""
    const_caps_num: bool = False
    """Give every user `max_k` interests. Otherwise their number is log2 of the history's length, rounded
    up."""
    max_seq_len: PositiveInt = 64
    """How many of a history's first items are routed."""
    high_dim: PositiveInt = 64
    """The width of an interest's vector."""
    num_iters: PositiveInt = 3
    """The number of routing iterations."""
    routing_logits_scale: PositiveFloat = 20.0
    """The factor on the routing logits in each iteration's softmax."""
    routing_logits_stddev: NonNegativeFloat = 1.0
    """The standard deviation of the initial routing logits. With 0, all of a user's interests come out
    alike."""
    squash_pow: PositiveFloat = 1.0
    """The exponent of the squash function: an interest's vector of length n is scaled to the length (n² / (1
    + n²)) raised to this power."""


class EndedMLPConfig(TowerConfig):
    """An MLP that ends in a plain linear layer."""

    output_dim: PositiveInt = 64
    """The width of the linear layer that ends this MLP."""


class Routing(nn.Module):
    """Padded histories to [rows, max_k, high_dim]."""

    def __init__(self, width: int, config: RoutingConfig) -> None:
        super().__init__()
        self.config = config
        self.bilinear = nn.Parameter(torch.randn(width, config.high_dim))
        noise = torch.randn(config.max_seq_len, config.max_k, generator=torch.Generator().manual_seed(0))
        self.first_logits = nn.Buffer(noise * config.routing_logits_stddev)

    def are_used(self, lengths: Tensor) -> Tensor:
        """[rows, max_k]: which places hold an interest. The whole history counts, not only what is routed."""
        places = torch.arange(self.config.max_k, device=lengths.device)
        return (lengths.unsqueeze(1) > 2.0**places) | (places == 0) | self.config.const_caps_num

    def starting_logits(self, rows: int, length: int) -> Tensor:
        """Training draws them anew. Scoring does not, so that a history always gives the same interests."""
        fixed = self.first_logits[:length].expand(rows, -1, -1)
        return torch.randn_like(fixed) * self.config.routing_logits_stddev if self.training else fixed

    def forward(self, items: Tensor, is_item: Tensor, is_used: Tensor) -> Tensor:
        config = self.config
        items, is_item = items[:, : config.max_seq_len] @ self.bilinear, is_item[:, : config.max_seq_len]

        def shares_of(logits: Tensor) -> Tensor:
            scaled = (config.routing_logits_scale * logits).masked_fill(~is_used.unsqueeze(1), -torch.inf)
            return scaled.softmax(2) * is_item.unsqueeze(2)

        with torch.no_grad():
            shares, directions = (
                shares_of(self.starting_logits(*is_item.shape)),
                functional.normalize(items, dim=2),
            )
            for _ in range(config.num_iters - 1):
                # A round adds to the shares of the one before, and not to its logits.
                shares = shares_of(shares + directions @ (items.mT @ shares))
        sums = shares.mT @ items
        lengths = sums.norm(dim=2, keepdim=True).clamp(min=1e-7)
        interests: Tensor = sums / lengths * (lengths**2 / (1 + lengths**2)) ** config.squash_pow
        return interests


class TzrecMIND(MatchModel):
    """`mind` as TorchEasyRec computes it.

    The score of a user and an item is a weighted mix over all interests, as it is in training.

    Feature groups: `user` and `item`.
    """

    class Config(MatchModel.Config):
        """The options of the towers."""

        similarity: Literal["dot", "cosine"] = "cosine"
        """How the score is computed from an interest's vector and an item's vector."""
        temperature: PositiveFloat = 0.1
        """The loss divides the scores by this number."""
        history: list[str] = Field(min_length=1)
        """The sequence features that describe the history's items. Their vectors are concatenated."""
        hist_seq_mlp: EndedMLPConfig | None = None
        """An MLP over each of the history's items, before routing. Its last layer has no bias."""
        capsules: RoutingConfig = RoutingConfig()
        """How the history's items are grouped into interests by dynamic routing."""
        user_mlp: EndedMLPConfig | None = None
        """An MLP over the group `user`, whose output is concatenated with each interest. By default, the
        model has no such group."""
        concat_mlp: TowerConfig = TowerConfig()
        """The MLP over each interest."""
        item_tower: TowerConfig = TowerConfig()
        """The MLP over the group `item`."""
        output_dim: PositiveInt | None = 64
        """The width of the linear layer that ends each tower. With `null` there is none."""
        simi_pow: NonNegativeFloat = 10.0
        """How strongly the interest that is nearest to the item is favoured. With 0, all interests count
        equally."""

    @classmethod
    def groups(cls, config: Config) -> dict[str, GroupKind]:
        return dict.fromkeys(["user", "item"] if config.user_mlp else ["item"], GroupKind.FLAT)

    def __init__(self, config: Config, inputs: Layout) -> None:
        super().__init__(config, inputs)
        width, of_items = sum(map(inputs.dim, config.history)), config.hist_seq_mlp
        self.history_mlp = tower(width, of_items, of_items.output_dim) if of_items else nn.Identity()
        self.capsules = Routing(of_items.output_dim if of_items else width, config.capsules)
        width = config.capsules.high_dim
        if of_users := config.user_mlp:
            self.user_mlp = tower(inputs.width("user"), of_users, of_users.output_dim, bias=True)
            width += of_users.output_dim
        self.user_tower = tower(width, config.concat_mlp, config.output_dim)
        self.item_tower = tower(inputs.width("item"), config.item_tower, config.output_dim, bias=True)

    def user_vectors(self, features: Embedded) -> Tensor:
        # Padding and unused places pass through the MLPs as zeros, since batch norm counts them.
        history = features.history(self.config.history)
        (items, is_item), is_used = history.padded(), self.capsules.are_used(history.lengths)
        items = self.history_mlp(items.flatten(0, 1)).unflatten(0, is_item.shape)
        interests = self.capsules(items, is_item, is_used)
        if self.config.user_mlp:
            users = self.user_mlp(features["user"]).unsqueeze(1).expand(*is_used.shape, -1)
            interests = torch.cat([users, interests], dim=2)
        vectors = self.user_tower((interests * is_used.unsqueeze(2)).flatten(0, 1)).unflatten(
            0, is_used.shape
        )
        # A place without an interest repeats the first, and so changes no item's best score.
        return torch.where(is_used.unsqueeze(2), vectors, vectors[:, :1])

    def item_vectors(self, items: Tensor) -> Tensor:
        vectors: Tensor = self.item_tower(items)
        return vectors

    def queries(self, features: Embedded, interests: Tensor, items: Tensor) -> Tensor:
        is_used = self.capsules.are_used(features.history(self.config.history).lengths)
        logits = self.config.simi_pow * (interests * items.unsqueeze(1)).sum(2)
        weights: Tensor = logits.masked_fill(~is_used, -torch.inf).softmax(1)
        return (weights.unsqueeze(2) * interests).sum(1)

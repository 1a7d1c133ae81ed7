"""MIND (Li et al., 2019)."""

from typing import Literal

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from rec import Embedded, GroupKind, Layout, MatchModel, RecError
from rec.nn import MLP, Jagged
from rec_models.match.capsules import CapsuleConfig, Capsules
from rec_models.match.tower import TowerConfig, tower


class MIND(MatchModel):
    """A retrieval model that gives each user several vectors, one for each interest.

    Feature groups: `item`, and also `user` if `user_mlp` is set.
    """

    class Config(MatchModel.Config):
        """The options of the towers."""

        similarity: Literal["dot", "cosine"] = "cosine"
        """How the score is computed from an interest's vector and an item's vector."""
        temperature: PositiveFloat = 0.1
        """The loss divides the scores by this number."""
        history: list[str] = Field(min_length=1)
        """The sequence features that describe the history's items, with the newest item first."""
        user_seq_combine: Literal["sum", "concat"] = "sum"
        """How the history's features are combined into one vector for each item."""
        hist_seq_mlp: TowerConfig | None = None
        """An MLP over each of the history's items, before routing."""
        capsules: CapsuleConfig = CapsuleConfig()
        """How the history's items are grouped into interests by dynamic routing."""
        user_mlp: TowerConfig | None = None
        """An MLP over the group `user`, whose output is concatenated with each interest. By default, the
        model has no such group."""
        concat_mlp: TowerConfig = TowerConfig()
        """The MLP over each interest."""
        item_tower: TowerConfig = TowerConfig()
        """The MLP over the group `item`."""
        output_dim: PositiveInt = 64
        """The width of the linear layer that ends each tower."""
        simi_pow: NonNegativeFloat = 10.0
        """How strongly training favours the interest that is nearest to the row's item. With 0, all interests
        count equally."""

    @classmethod
    def groups(cls, config: Config) -> dict[str, GroupKind]:
        return dict.fromkeys(["user", "item"] if config.user_mlp else ["item"], GroupKind.FLAT)

    def __init__(self, config: Config, inputs: Layout) -> None:
        super().__init__(config, inputs)
        self.history, self.simi_pow = list(config.history), config.simi_pow
        widths = [inputs.dim(name) for name in self.history]
        self.summands = len(widths) if config.user_seq_combine == "sum" else 1
        if self.summands > 1 and len(set(widths)) > 1:
            raise RecError(
                f"the history's features cannot be summed, as their widths are {widths}",
                where="user_seq_combine",
                remedy="Set it to concat, or give them the same embedding_dim.",
            )
        width = sum(widths) // self.summands
        self.history_mlp = MLP(width, config.hist_seq_mlp or TowerConfig(hidden_units=[]))
        self.capsules = Capsules(self.history_mlp.width, config.capsules)
        self.user_mlp = MLP(inputs.width("user"), config.user_mlp) if config.user_mlp else None
        width = config.capsules.high_dim + (0 if self.user_mlp is None else self.user_mlp.width)
        self.user_tower = tower(width, config.concat_mlp, config.output_dim)
        self.item_tower: nn.Module = tower(inputs.width("item"), config.item_tower, config.output_dim)

    def user_vectors(self, features: Embedded) -> Tensor:
        history = features.history(self.history)
        items = self.history_mlp(history.values.unflatten(1, (self.summands, -1)).sum(1))
        interests: Jagged = self.capsules(history.with_values(items))
        parts = [interests.values]
        if self.user_mlp is not None:
            parts.append(interests.spread(self.user_mlp(features["user"])))
        vectors: Tensor = self.user_tower(torch.cat(parts, dim=1))

        # A place without an interest repeats the first, and so changes no item's best score.
        counts = interests.lengths.unsqueeze(1)
        places = torch.arange(self.capsules.config.max_k, device=counts.device)
        return vectors[counts.cumsum(0) - counts + places * (places < counts)]

    def item_vectors(self, items: Tensor) -> Tensor:
        vectors: Tensor = self.item_tower(items)
        return vectors

    def attend(self, interests: Tensor, items: Tensor) -> Tensor:
        is_repeat = (interests == interests[:, :1]).all(2)
        is_repeat[:, 0] = False
        logits = self.simi_pow * (interests * items.unsqueeze(1)).sum(2)
        return (logits.masked_fill(is_repeat, -torch.inf).softmax(1).unsqueeze(2) * interests).sum(1)

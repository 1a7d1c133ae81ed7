"""The contracts for retrieval models: a vector for each user, and one for each item."""

from abc import abstractmethod
from typing import Any, ClassVar, Literal

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor

from rec.errors import RecError
from rec.model.base import BaseModel
from rec.model.embedded import Embedded
from rec.model.layout import GroupKind, Layout
from rec.nn.jagged import Jagged


class MatchModel(BaseModel):
    """The base class of two-tower retrieval models, which give a vector to each user and each item.

    The task compares the vectors, draws negatives and searches the catalogue.
    """

    class Config(BaseModel.Config):
        similarity: Literal["dot", "cosine"] = "dot"
        """How the score is computed from a user's vector and an item's vector."""
        temperature: PositiveFloat = 1.0
        """The loss divides the scores by this number. With `cosine`, try 0.05 to 0.1."""

    task = "retrieval"
    kinds = ("ranking",)
    item_groups: ClassVar[tuple[str, ...]] = ("item",)
    """The flat groups that are the item tower's input, side by side in this order."""

    @classmethod
    def groups(cls, config: Any) -> dict[str, GroupKind]:
        """The model's feature groups. Each one that is not in `item_groups` belongs to the user tower.

        So do the sequences that an option named `history` lists, which no group takes by default.
        """
        return {"user": GroupKind.FLAT, "item": GroupKind.FLAT}

    @classmethod
    def search_space(cls, config: Any) -> dict[str, Any]:
        is_cosine = config.similarity == "cosine"
        return {"temperature": {"low": 0.02, "high": 0.5, "log": True}} if is_cosine else {}

    def __init__(self, config: Any, inputs: Layout) -> None:
        super().__init__(inputs)
        self.config = config
        self.is_cosine: bool = config.similarity == "cosine"
        self.temperature: float = config.temperature

    @abstractmethod
    def user_vectors(self, features: Embedded) -> Tensor:
        """Return the users' vectors: [rows, dim], or [rows, interests, dim].

        With several interests, an item's score is its best score over them.
        """

    @abstractmethod
    def item_vectors(self, items: Tensor) -> Tensor:
        """Map the concatenated `item_groups`, [items, width], to the items' vectors, [items, dim]."""

    def attend(self, interests: Tensor, items: Tensor) -> Tensor:
        """Reduce the interests, [rows, interests, dim], to [rows, dim] for training, given each row's own
        item.
        """
        best = (interests * items.unsqueeze(1)).sum(2).argmax(1)
        return interests[torch.arange(len(interests), device=interests.device), best]

    def queries(self, features: Embedded, interests: Tensor, items: Tensor) -> Tensor:
        """The [rows, dim] that each row's own item is scored with. Outside training, the best interest."""
        return self.attend(interests, items) if self.training else MatchModel.attend(self, interests, items)

    def item_inputs(self, features: Embedded) -> Tensor:
        """What `item_vectors` takes."""
        parts = [features[group] for group in self.item_groups]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)

    def predict(self, features: Embedded) -> tuple[Tensor, Tensor]:
        return self.user_vectors(features), self.item_vectors(self.item_inputs(features))


class SequentialModel(MatchModel):
    """The base class of next-item models.

    Such a model predicts each item of a history from the earlier ones, and the row's item from all of them.
    """

    class Config(MatchModel.Config):
        history: list[str] = Field(min_length=1)
        """The sequence features of the history, with the newest item first. Each feature of the item needs
        one here that shares its embedding table."""

    @classmethod
    def groups(cls, config: Any) -> dict[str, GroupKind]:
        return {"item": GroupKind.FLAT}

    def __init__(self, config: Any, inputs: Layout) -> None:
        super().__init__(config, inputs)
        if inputs.dropout:
            what = "a sequential model shares its items' features with the history, so it cannot drop them"
            raise RecError(what, where="variational_dropout", remedy="Remove it.")
        self.history = list(config.history)
        self._keeps_empty = inputs.specs[self.history[0]].keeps_empty

    @abstractmethod
    def states(self, history: Jagged) -> Tensor:
        """[items, dim]: the user's vector after each item. It may depend on older items, never on newer."""

    def user_vectors(self, features: Embedded) -> Tensor:
        history = self.steps(features)
        return Jagged(self.states(history), history.lengths).first()

    def steps(self, features: Embedded) -> Jagged:
        """The histories. An empty one is one fixed vector, from which the model learns how users start."""
        history = features.history(self.history)
        # It is as small as a new item's vector, and not constant, which a layer norm would turn into zeros.
        return self._started(history, torch.linspace(-0.02, 0.01, history.values.shape[1]))

    def step_ids(self, features: Embedded) -> Tensor:
        """[items]: the row in the table of each of `steps`, or -1 for the fixed vector."""
        return self._started(features.history_ids(self.history), torch.tensor([-1])).values[:, 0]

    def _started(self, history: Jagged, start: Tensor) -> Jagged:
        found = history.on_host().lengths
        if not self._keeps_empty or found.all():
            return history
        lengths, device = found.clamp(min=1), history.values.device
        is_item = (found > 0).repeat_interleave(lengths.long())
        sources = (is_item.cumsum(0) * is_item).to(device, non_blocking=True)  # The start is source 0.
        start = start.to(device, history.values.dtype, non_blocking=True)
        values = torch.cat([start.unsqueeze(0), history.values]).index_select(0, sources)
        return Jagged(values, history.lengths.clamp(min=1), lengths)

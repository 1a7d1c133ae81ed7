"""The contract for turning a history into one vector."""

from abc import ABC, abstractmethod
from typing import Annotated, Any, ClassVar

from pydantic import Field, PositiveInt
from torch import Tensor, nn

from rec.config.base import Component, ComponentConfig, Config
from rec.nn.jagged import Jagged


class SequenceEncoder(nn.Module, ABC):
    """The base class of encoders, which reduce a sequence to one vector for each row.

    Any model can use an encoder through its option `sequences`.
    """

    class Config(ComponentConfig):
        """The encoder's options."""

    takes_query: ClassVar[bool] = True

    @classmethod
    def width(cls, config: Any, query_width: int, item_width: int) -> int:
        """The width of the vector that it gives."""
        return item_width

    def __init__(self, config: Any, query_width: int, item_width: int) -> None:
        super().__init__()

    @abstractmethod
    def forward(self, query: Tensor, history: Jagged) -> Tensor:
        """Map a query, [rows, query_width], and each row's items, if it has any, to [rows, width]."""


class SequenceConfig(Config):
    """A history, and how the model sees it."""

    history: list[str] = Field(min_length=1)
    """The sequence features that describe the history's items. Their vectors are concatenated for each
    item."""
    query: list[str] = []
    """The features that the history is compared with, such as the candidate's id."""
    encoder: Annotated[Any, Component("rec.encoders")] = "din"
    """The encoder that turns the history and the query into one vector."""
    max_length: PositiveInt | None = None
    """Use only this many items from the start of the history."""
    group: str | None = None
    """The feature group to which the vector is added. By default, the model's first group that can take
    it."""

"""The contract for a model: layers, and a prediction from embedded features."""

from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor, nn

from rec.model.embedded import Embedded
from rec.model.layout import GroupKind, Layout
from rec.plugins.config import ComponentConfig


class BaseModel(nn.Module, ABC):
    """Holds only layers. Tables, devices, losses, metrics and saving are the core's concern."""

    class Config(ComponentConfig):
        """The model's options."""

    @classmethod
    def groups(cls, config: Any) -> dict[str, GroupKind]:
        """The feature groups that the model takes."""
        return {"deep": GroupKind.FLAT}


class RankModel(BaseModel):
    """Scores each row for one task."""

    def __init__(self, config: Any, inputs: Layout, outputs: int) -> None:
        """`outputs` is how many numbers per row the job's loss needs."""
        super().__init__()

    @abstractmethod
    def predict(self, features: Embedded) -> Tensor:
        """[rows, outputs], before any sigmoid or softmax."""

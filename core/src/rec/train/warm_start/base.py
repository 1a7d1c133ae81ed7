"""What a warm start may ask of the checkpoint or export that it begins from."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from rec.checkpoint.checkpoint import Checkpoint
from rec.features.fitting.fit import Fitted


class WarmSource(ABC):
    """The checkpoint or export that a warm start begins from."""

    uri: str
    """The folder of the checkpoint or export."""
    description: str
    job: dict[str, Any]
    """The options that trained it, as `job_record` gives them."""
    checkpoint: Checkpoint | None = None
    """That of these weights. An export has one only while it lies in its run's folder."""
    fitted: Fitted | None = None
    shapes: dict[str, tuple[int, ...]]

    @abstractmethod
    def fill(self, target: Tensor, name: str, offsets: Sequence[int]) -> None:
        """Copy the part of a saved tensor that starts at `offsets` and is as large as `target`."""

    @abstractmethod
    def read(self, name: str) -> Tensor:
        """The whole of a saved tensor."""

"""The contract for a sampler of negatives."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rec.config.base import ComponentConfig
from rec.data.catalogue import Catalogue


@dataclass(frozen=True)
class Negatives:
    """What a sampler draws for one batch. Items are places in the catalogue."""

    shared: NDArray[np.int64]
    """Negatives for every row. One that is a row's own item is masked by the loss."""
    excluded: NDArray[np.bool_] | None = None
    """[rows, shared]: those that are no negatives for that row."""
    hard: NDArray[np.int64] | None = None
    """Negatives for one row each."""
    hard_rows: NDArray[np.int64] | None = None
    """The row of each of those, in ascending order."""


class BaseSampler(ABC):
    """Built once, before loader workers are forked. Several threads may then draw at once."""

    class Config(ComponentConfig):
        """The sampler's options."""

        needs_user: ClassVar[bool] = False
        """Whether the job must have a `retrieval.user_id_field`."""

    def __init__(self, config: Any, catalogue: Catalogue) -> None:
        self.config = config
        self.catalogue = catalogue

    @abstractmethod
    def sample(self, items: NDArray[np.int64], users: pa.Array | None, rng: np.random.Generator) -> Negatives:
        """Negatives for rows with these items (-1 if unknown) and raw user ids. Only `rng` is random."""

    @abstractmethod
    def expected_counts(self, items: NDArray[np.int64]) -> NDArray[np.float64]:
        """How many times each of these items is among one batch's shared negatives, on average."""

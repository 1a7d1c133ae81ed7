"""Negatives drawn by weight from the whole catalogue."""

from typing import Any

import numpy as np
import pyarrow as pa
from pydantic import Field, PositiveInt

from rec import BaseSampler, Catalogue, Negatives
from rec.task import Floats, Int64s
from rec_models.retrieval.samplers.kernels import pair_aliases

_REDRAWS = 3


class NegativeSampler(BaseSampler):
    """Draws one set of negatives for all rows of a batch, by the items' weights and with replacement."""

    class Config(BaseSampler.Config):
        """The sampler's options."""

        num_sample: PositiveInt = 1024
        """How many negatives are drawn for each batch. All of its rows share them."""
        power: float = Field(1.0, ge=0, allow_inf_nan=False)
        """Each item's weight is raised to this power before drawing. With 0, all items whose weight is above
        0 are equally likely."""
        avoid_batch_items: bool = False
        """If a drawn item is the item of a row in the batch, draw again, up to three times."""

    def __init__(self, config: Any, catalogue: Catalogue) -> None:
        super().__init__(config, catalogue)
        weights = catalogue.weights
        scaled = np.where(weights > 0, (weights / weights.max()) ** config.power, 0.0)
        self._chances: Floats = scaled / scaled.sum()
        self._shares, self._aliases = _alias_table(self._chances)

    def sample(self, items: Int64s, users: pa.Array | None, rng: np.random.Generator) -> Negatives:
        drawn = self._draw(self.config.num_sample, rng)
        for _ in range(_REDRAWS if self.config.avoid_batch_items else 0):
            again = np.flatnonzero(np.isin(drawn, items))
            drawn[again] = self._draw(len(again), rng)
        return Negatives(drawn)

    def expected_counts(self, items: Int64s) -> Floats:
        return self._chances[items] * float(self.config.num_sample)

    def _draw(self, count: int, rng: np.random.Generator) -> Int64s:
        slots = rng.integers(len(self._shares), size=count)
        return np.where(rng.random(count) < self._shares[slots], slots, self._aliases[slots])


def _alias_table(chances: Floats) -> tuple[Floats, Int64s]:
    """Walker's method: every slot is equally likely, and is shared between its own item and one other."""
    shares = chances * len(chances)
    is_small = shares < 1
    order = np.concatenate([np.flatnonzero(is_small), np.flatnonzero(~is_small)])
    # What rounding leaves unpaired goes to an item that is certain to have a weight.
    aliases = np.full(len(chances), chances.argmax(), np.int64)
    pair_aliases(shares, order, int(np.count_nonzero(is_small)), aliases)
    return shares, aliases

"""Negatives of each row's own, from a table of those that are hard for its user."""

from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
from pydantic import PositiveInt

from rec import Catalogue, Negatives, Source
from rec.task import Int64s
from rec_models.retrieval.samplers.edges import Edges, EdgeTable
from rec_models.retrieval.samplers.kernels import draw_edges
from rec_models.retrieval.samplers.negative import NegativeSampler
from rec_models.retrieval.samplers.unseen import UnseenNegativeSampler


class HardNegativeSampler(NegativeSampler):
    """Works like `negative`, and also gives each row some of its user's hard negatives from `hard_edges`."""

    class Config(NegativeSampler.Config):
        """The sampler's options."""

        needs_user: ClassVar[bool] = True

        num_hard_sample: PositiveInt
        """The most hard negatives that a row gets. They are distinct, and never the row's own item."""
        hard_edges: Source
        """A table with a row for each pair of a user and a hard negative, such as an item that was shown and
        not clicked."""
        hard_user_field: str | None = None
        """The column of users in `hard_edges`. By default, `retrieval.user_id_field`."""
        hard_item_field: str | None = None
        """The column of items in `hard_edges`. By default, `retrieval.item_id_field`."""
        hard_weight_field: str | None = None
        """The column of sampling weights in `hard_edges`. By default, all of a user's hard negatives are
        equally likely."""

    def __init__(self, config: Any, catalogue: Catalogue) -> None:
        super().__init__(config, catalogue)
        table = EdgeTable.of(config.hard_edges, config.hard_user_field, config.hard_item_field, catalogue)
        table = replace(table, weight_field=config.hard_weight_field or table.weight_field)
        self.hard_edges, weights = table.read(catalogue, without=self._never_hard())
        users = self.hard_edges.keys // len(catalogue)
        # Each user's weights sum to 1, so that one's large ones do not round away another's small ones.
        self._bounds = np.append(0.0, np.cumsum(weights / np.bincount(users, weights)[users]))
        self._draw_edges = draw_edges.compiled  # Once, rather than in each worker.

    def sample(self, items: Int64s, users: pa.Array | None, rng: np.random.Generator) -> Negatives:
        drawn, edges = super().sample(items, users, rng), self.hard_edges
        user_index = edges.users.find(users)
        starts, ends = edges.spans(user_index)
        own = edges.find(user_index, items)
        counts = np.minimum(ends - starts - (own >= 0), self.config.num_hard_sample)
        offsets = np.append(0, np.cumsum(counts))
        chosen, room = np.empty(offsets[-1], np.int64), np.empty(counts.max(initial=0) + 1, np.int64)
        self._draw_edges(self._bounds, starts, ends, own, offsets, rng.random(len(chosen)), room, chosen)
        rows = np.repeat(np.arange(len(counts)), counts)
        return replace(drawn, hard=edges.keys[chosen] % edges.item_count, hard_rows=rows)

    def _never_hard(self) -> Edges | None:
        return None


class HardUnseenNegativeSampler(HardNegativeSampler, UnseenNegativeSampler):
    """Combines `hard_negative` and `unseen_negative`. A user's positive is never used as a hard negative."""

    class Config(HardNegativeSampler.Config, UnseenNegativeSampler.Config):
        """The sampler's options."""

    def _never_hard(self) -> Edges | None:
        return self.positives

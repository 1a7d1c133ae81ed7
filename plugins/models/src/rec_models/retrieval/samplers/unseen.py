"""Negatives that leave out what each user has already had."""

from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from rec import Catalogue, Negatives, Source
from rec.task import Int64s
from rec_models.retrieval.samplers.edges import EdgeTable
from rec_models.retrieval.samplers.kernels import mark_edges
from rec_models.retrieval.samplers.negative import NegativeSampler


class UnseenNegativeSampler(NegativeSampler):
    """Works like `negative`, but never uses an item as a negative for a user who has had it."""

    class Config(NegativeSampler.Config):
        """The sampler's options."""

        needs_user: ClassVar[bool] = True

        positive_edges: Source
        """A table with a row for each pair of a user and an item that the user has had. It may be the
        training data, whose held-out rows are then left out."""
        positive_user_field: str | None = None
        """The column of users in `positive_edges`. By default, `retrieval.user_id_field`."""
        positive_item_field: str | None = None
        """The column of items in `positive_edges`. By default, `retrieval.item_id_field`."""

    def __init__(self, config: Any, catalogue: Catalogue) -> None:
        super().__init__(config, catalogue)
        table = EdgeTable.of(
            config.positive_edges, config.positive_user_field, config.positive_item_field, catalogue
        )
        self.positives, _ = replace(table, weight_field=None).read(catalogue)
        self._mark_edges = mark_edges.compiled  # Once, rather than in each worker.

    def sample(self, items: Int64s, users: pa.Array | None, rng: np.random.Generator) -> Negatives:
        drawn, edges = super().sample(items, users, rng), self.positives
        user_index = edges.users.find(users)
        starts, ends = edges.spans(user_index)
        excluded = np.zeros((len(user_index), len(drawn.shared)), np.bool_)
        bases = user_index * edges.item_count
        self._mark_edges(edges.keys, starts, ends, bases, drawn.shared, excluded.reshape(-1))
        return replace(drawn, excluded=excluded)

"""EASE (Steck, 2019): a linear model that predicts each of a user's items from the others."""

from collections.abc import Mapping
from math import isqrt
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, PositiveInt
from scipy import sparse
from scipy.linalg import lapack

from rec import Ragged, RecError
from rec.task import usable_memory
from rec_models.counts.base import CountingModel
from rec_models.counts.events import Events, Indices
from rec_models.counts.ranking import Lists, Popularity, blocks, spread
from rec_models.retrieval.history import Measure

_BYTES_PER_PAIR = 12
"""The inverse is computed in float64, and copied to float32."""


class EASE(CountingModel):
    """A linear model with a weight for each pair of items, which is fitted in closed form.

    It ignores the order of a history, and counts a repeated item once.
    """

    class Config(CountingModel.Config):
        """The penalty, and the size of the model."""

        l2: float = Field(500.0, gt=0, allow_inf_nan=False)
        """The L2 penalty on the weights. A log with more users needs a larger one."""
        max_items: PositiveInt | None = None
        """Learn only this many of the most common items, and give the others the score 0. By default, a
        catalogue that is too large is an error."""

    config: Config

    @classmethod
    def search_space(cls, config: Config) -> dict[str, Any]:
        return {"l2": {"low": config.l2 / 50, "high": config.l2 * 20, "log": True}}

    def check(self, popularity: NDArray[Any]) -> None:
        self._size(popularity)

    def fit_events(self, events: Events, measure: Measure | None = None) -> None:
        had = events.pairs()
        if np.diff(had.indptr).max(initial=0) < 2:
            raise RecError(
                "ease learns from users who have several items, and there is none",
                where="data.train",
                remedy="Set retrieval.user_id_field to the column that says whose each row is.",
            )
        users = np.bincount(had.indices, minlength=events.item_count).astype(np.float64)
        self.popularity = Popularity.of(self.catalogue, users)
        self.weights = _solve(had[:, self.popularity.order[: self._size(users)]], self.config.l2)

    def _size(self, counts: NDArray[Any]) -> int:
        """How many items are learned. Too many for the memory are refused."""
        size = min(int(np.count_nonzero(counts)), self.config.max_items or len(counts))
        if size > (most := isqrt(usable_memory() // 2 // _BYTES_PER_PAIR)):
            raise RecError(
                f"ease needs {_BYTES_PER_PAIR * size**2 / 2**30:,.1f} GiB for {size:,} items, "
                "which is more than half of the memory",
                where="model",
                remedy=f"Set max_items to {most:,} or less to keep the commonest items, or use item_knn.",
            )
        return size

    def top_k(self, histories: Ragged[Indices], k: int, excluded: Ragged[Indices] | None) -> Lists:
        size, order = len(self.weights), self.popularity.order
        had = self._had(histories)

        def scores(block: slice) -> sparse.csr_array:
            dense = had[block] @ self.weights
            offsets = size * np.arange(len(dense) + 1)
            return sparse.csr_array(
                (dense.ravel(), np.tile(order[:size], len(dense)), offsets), (len(dense), len(order))
            )

        return self.popularity.best_in_blocks(
            scores, np.full(len(histories), size), k, excluded, order[size:]
        )

    def scores_of(self, histories: Ragged[Indices], rows: Indices, items: Indices) -> NDArray[np.float32]:
        """The score of each of the `items` for the history in its row. One that was not learned scores 0."""
        ranks = self.popularity.ranks[items]
        is_learned, scores = ranks < len(self.weights), np.zeros(len(items), np.float32)
        scores[is_learned] = (self._had(histories) @ self.weights)[rows[is_learned], ranks[is_learned]]
        return scores

    def _had(self, histories: Ragged[Indices]) -> sparse.csr_array:
        """Histories by the learned items, in order of popularity."""
        size = len(self.weights)
        rows, ranks = spread(histories.lengths)[0], self.popularity.ranks[histories.values]
        known = ranks < size
        return sparse.csr_array(
            (np.ones(known.sum(), np.float32), (rows[known], ranks[known])), (len(histories), size)
        )

    def state(self) -> dict[str, NDArray[Any]]:
        return {"order": self.popularity.order, "weights": self.weights}

    def load(self, state: Mapping[str, NDArray[Any]]) -> None:
        self.popularity, self.weights = Popularity(state["order"]), state["weights"]


def _solve(had: sparse.csr_array, l2: float) -> NDArray[np.float32]:
    """Invert XᵀX + l2·I, divide each column by minus its diagonal entry, and zero the diagonal."""
    size = had.shape[1]
    by_item, gram = had.T.tocsr().astype(np.float64), np.empty((size, size))
    had, runs = had.astype(np.float64), list(blocks(np.full(size, size)))
    for block in runs:
        gram[block] = (by_item[block] @ had).toarray()
    gram[np.diag_indices(size)] += l2

    # LAPACK works in place on the transpose. It fills one triangle, and zeroes the other.
    factor, failed = lapack.dpotrf(gram.T, overwrite_a=True)
    if failed:
        raise RecError(
            f"{l2} is too small for the weights to be solved", where="model.l2", remedy="Raise it."
        )
    inverse, _ = lapack.dpotri(factor, overwrite_c=True)
    weights = np.empty((size, size), np.float32)
    for block in runs:
        weights[block] = (inverse[block] + inverse.T[block]) / -inverse.diagonal()
    np.fill_diagonal(weights, 0)
    return weights

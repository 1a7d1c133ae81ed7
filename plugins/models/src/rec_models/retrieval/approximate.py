"""Each user's best items, sought with faiss in only the likeliest parts of the catalogue."""

import math
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from rec import Ragged, RecError
from rec_models.retrieval.filters import Mask
from rec_models.retrieval.search import ItemLists, best_of, top_k

PROBES = 128

_SPARE = 40
_RESULTS_AT_A_TIME = 1 << 21


class Clusters:
    """The items in sqrt(items) clusters. faiss shortlists by 4 bits a number, and true scores decide."""

    def __init__(self, items: Tensor) -> None:
        try:
            import faiss
        except ImportError as error:
            what = f"this index needs faiss, which does not load ({error})"
            raise RecError(what, remedy="pip install 'rec-core[faiss]'") from None
        self._items, (count, dim) = items, items.shape
        self._options: Any = faiss.SearchParametersIVF
        kind = f"IVF{math.isqrt(count)},PQ{dim}x4fs"
        self._index = cast(Any, faiss.index_factory(dim, kind, faiss.METRIC_INNER_PRODUCT))
        for clustering in (self._index.cp, self._index.pq.cp):
            clustering.min_points_per_centroid, clustering.max_points_per_centroid = 1, 64
        if count > _SPARE:  # Fewer would all be on any shortlist, and are too few to train on.
            vectors = items.cpu().numpy()
            self._index.train(vectors)
            self._index.add(vectors)

    def top_k(
        self, users: Tensor, k: int, seen: ItemLists | None, probes: int, allowed: Mask | None = None
    ) -> tuple[Tensor, Tensor]:
        """As the exact `top_k`, within `probes` clusters for each interest, or all if those hold too few."""
        k, rows = min(k, len(self._items)), len(users)
        seen = Ragged(np.empty(0, np.int64), np.zeros(rows, np.int32)) if seen is None else seen
        item_index, scores = users.new_full((rows, k), -1, dtype=torch.int64), users.new_empty(rows, k)
        # Seen items may all come first. Rows ask in groups, so that one long history does not slow the rest.
        depths = _SPARE + 4 * k + np.where(seen.lengths, 2 << np.frexp(seen.lengths)[1].astype(np.int64), 0)
        count = len(self._items) if allowed is None else max(1, int(np.count_nonzero(allowed)))
        # Where few items are allowed, the search goes deeper and wider, until an exact one is as cheap.
        depths, probes = depths * len(self._items) // count, probes * len(self._items) // count
        for depth in np.unique(depths[depths < count]).tolist():
            alike, step = np.flatnonzero(depths == depth), _RESULTS_AT_A_TIME // (depth * users.shape[1]) or 1
            for some in np.split(alike, range(step, len(alike), step)):
                shortlist = self._shortlist(users[some], depth, seen.take(some), probes, allowed)
                item_index[some], scores[some] = best_of(users[some], self._items, shortlist, k)
        short = np.flatnonzero((item_index[:, -1] < 0).cpu().numpy())
        item_index[short], scores[short] = top_k(users[short], self._items, k, seen.take(short), allowed)
        return item_index, scores

    def _shortlist(
        self, users: Tensor, depth: int, seen: ItemLists, probes: int, allowed: Mask | None
    ) -> Tensor:
        """[rows, interests * depth]: each interest's best items, with -1 for the seen and the disallowed."""
        options, rows = self._options(nprobe=min(probes, self._index.nlist)), np.arange(len(users))
        found = self._index.search(users.flatten(0, 1).cpu().numpy(), depth, params=options)[1]
        found, starts = found.reshape(len(users), -1), rows * (len(self._items) + 1)
        found[np.isin(starts[:, None] + found, starts.repeat(seen.lengths) + seen.values)] = -1
        if allowed is not None:
            found[~allowed[found]] = -1
        return torch.from_numpy(found).to(users.device)

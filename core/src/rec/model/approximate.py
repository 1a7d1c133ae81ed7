"""Each user's best items, sought with faiss in only the likeliest parts of the catalogue."""

import math

import numpy as np
import torch
from torch import Tensor

from rec.errors import RecError
from rec.features.ragged import Ragged
from rec.model.search import Places, best_of, top_k

PROBES = 32

_RESULTS_AT_A_TIME = 1 << 21


class Clusters:
    """The items in sqrt(items) clusters. Vectors are kept whole, so only unvisited clusters lose any."""

    def __init__(self, items: Tensor) -> None:
        try:
            import faiss
        except ImportError as error:
            what = f"this index needs faiss, which does not load ({error})"
            raise RecError(what, remedy="pip install 'rec-core[faiss]'") from None
        self._items, self._options = items, faiss.SearchParametersIVF
        vectors = items.cpu().numpy()
        self._index = faiss.index_factory(
            items.shape[1], f"IVF{math.isqrt(len(items))},Flat", faiss.METRIC_INNER_PRODUCT
        )
        self._index.cp.min_points_per_centroid, self._index.cp.max_points_per_centroid = 1, 64
        self._index.train(vectors)
        self._index.add(vectors)

    def top_k(self, users: Tensor, k: int, seen: Places | None, probes: int) -> tuple[Tensor, Tensor]:
        """As the exact `top_k`, within `probes` clusters for each interest, or all if those hold too few."""
        k, rows = min(k, len(self._items)), len(users)
        seen = Ragged(np.empty(0, np.int64), np.zeros(rows, np.int32)) if seen is None else seen
        places, scores = users.new_full((rows, k), -1, dtype=torch.int64), users.new_empty(rows, k)
        # Seen items may all come first. Rows ask in groups, so that one long history does not slow the rest.
        depths = k + np.where(seen.lengths, 1 << np.frexp(seen.lengths)[1].astype(np.int64), 0)
        for depth in np.unique(depths[depths < len(self._items)]).tolist():
            alike, step = np.flatnonzero(depths == depth), _RESULTS_AT_A_TIME // (depth * users.shape[1]) or 1
            for some in np.split(alike, range(step, len(alike), step)):
                shortlist = self._shortlist(users[some], depth, k, seen.take(some), probes)
                places[some], scores[some] = best_of(users[some], self._items, shortlist, k)
        short = np.flatnonzero((places[:, -1] < 0).cpu().numpy())
        places[short], scores[short] = top_k(users[short], self._items, k, seen.take(short))
        return places, scores

    def _shortlist(self, users: Tensor, depth: int, k: int, seen: Places, probes: int) -> Tensor:
        """[rows, interests * k]: each interest's best places that are not seen, or -1."""
        options, rows = self._options(nprobe=min(probes, self._index.nlist)), np.arange(len(users))
        found = self._index.search(users.flatten(0, 1).cpu().numpy(), depth, params=options)[1]
        found, starts = found.reshape(len(users), -1, depth), rows * (len(self._items) + 1)
        found[np.isin(starts[:, None, None] + found, starts.repeat(seen.lengths) + seen.values)] = -1
        first = np.argsort(found < 0, axis=2, kind="stable")[:, :, :k]
        return torch.from_numpy(np.take_along_axis(found, first, axis=2)).flatten(1).to(users.device)

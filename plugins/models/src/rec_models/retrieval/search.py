"""Each user's best items, found exactly and in bounded memory."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from rec import Ragged
from rec.nn import affine, pad_rows
from rec_models.retrieval.filters import Found, Search

ItemLists = Ragged[NDArray[np.int64]]
"""For each row, some items by their index in the catalogue."""

_ITEMS_AT_A_TIME = 32768
_NUMBERS_AT_A_TIME = 1 << 22
_NUMBERS_AT_A_TIME_ON_GPU = 1 << 26
_FEWEST_ROWS_TO_PAD = 64
_BUNDLE = 32
_LAST_INDEX = (1 << 32) - 1


@torch.no_grad()
def top_k(
    users: Tensor,
    items: Tensor,
    k: int,
    seen: ItemLists | None = None,
    allowed: NDArray[np.bool_] | None = None,
) -> tuple[Tensor, Tensor]:
    """Item indices and scores, both [rows, min(k, items)] and best first, for users [rows, interests, dim].

    A score is the best dot product over the interests, and of equal ones the earlier item wins. A row's
    `seen` items are left out, as are those not `allowed`. A short list ends in -1 and -inf.
    """
    if allowed is not None:
        return _top_k_among(users, items, min(k, len(items)), seen, allowed)
    users, k = users.float(), min(k, len(items))
    rows, interests, dim = users.shape
    budget = _NUMBERS_AT_A_TIME_ON_GPU if users.is_cuda else _NUMBERS_AT_A_TIME
    best = users.new_empty(rows, 0, dtype=torch.int64)
    for first in range(0, len(items) if rows and k else 0, _ITEMS_AT_A_TIME):
        block = items[first : first + _ITEMS_AT_A_TIME].float()
        longest, hidden = block.norm(dim=1).max(), _within(seen, rows, first, len(block))
        step = max(1, budget // max(interests * len(block), dim * min(k, len(block))))
        found = []
        for start in range(0, rows, step):
            own = hidden[:, slice(*hidden[0].searchsorted([start, start + step]))] - [[start], [0]]
            pairs = torch.from_numpy(own).to(users.device)
            found.append(_best_of_block(users[start : start + step], block, longest, k, pairs) - first)
        best = torch.cat([best, torch.cat(found)], dim=1)
        best = best.topk(min(k, best.shape[1])).values
    return _unpacked(best.reshape(rows, k))


def searching(
    top_k: Callable[[Tensor, int, ItemLists | None], tuple[Tensor, Tensor]],
    users: Tensor,
    seen: ItemLists | None,
) -> Search:
    """A search of these users, which a `Selection` can repeat for some of them."""

    def search(rows: NDArray[np.int64], depth: int) -> Found:
        item_index, scores = top_k(users[torch.from_numpy(rows)], depth, lists_at(seen, rows))
        return item_index.cpu().numpy(), scores.cpu().numpy()

    return search


def exact_search(
    users: Tensor, items: Tensor, seen: ItemLists | None, allowed: NDArray[np.bool_] | None
) -> Search:
    return searching(lambda some, k, own: top_k(some, items, k, own, allowed), users, seen)


def lists_at(lists: ItemLists | None, rows: NDArray[np.int64]) -> ItemLists | None:
    """The lists of some rows, which ascend."""
    return lists if lists is None or len(rows) == len(lists) else lists.take(rows)


def singly(items: NDArray[np.int64]) -> ItemLists:
    """A list for each item that holds only it."""
    return Ragged(items, np.ones(len(items), np.int32))


def best_of(users: Tensor, items: Tensor, item_index: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """As `top_k`, among each row's own items, [rows, k or more], which may hold repeats and -1."""
    item_index = item_index.sort().values
    is_void = item_index < 0
    is_void[:, 1:] |= item_index[:, 1:] == item_index[:, :-1]
    item_index, step = (
        item_index.clamp(min=0),
        max(1, _NUMBERS_AT_A_TIME // (item_index.shape[1] * items.shape[1])),
    )
    parts = zip(users.split(step), item_index.split(step), strict=True)
    scores = torch.cat([_exact_scores(some, items[own]) for some, own in parts])
    return _unpacked(_packed(scores.masked_fill(is_void, -torch.inf), item_index).topk(k).values)


def _top_k_among(
    users: Tensor, items: Tensor, k: int, seen: ItemLists | None, allowed: NDArray[np.bool_]
) -> tuple[Tensor, Tensor]:
    # The last entry of each array serves the index -1.
    chosen = torch.from_numpy(np.append(np.flatnonzero(allowed), -1)).to(items.device)
    if seen is not None:
        seen = Ragged(np.append(np.where(allowed, allowed.cumsum() - 1, -1), -1)[seen.values], seen.lengths)
    found, scores = top_k(users, items[chosen[:-1]], k, seen)
    padding = (0, k - found.shape[1])
    return pad(chosen[found], padding, value=-1), pad(scores, padding, value=-torch.inf)


def _within(seen: ItemLists | None, rows: int, first: int, count: int) -> NDArray[np.int64]:
    """[2, pairs]: rows, in order, and their seen items within a block of items."""
    if seen is None:
        return np.empty((2, 0), np.int64)
    inside = (seen.values >= first) & (seen.values < first + count)
    return np.stack([np.arange(rows).repeat(seen.lengths)[inside], seen.values[inside] - first])


def _best_of_block(users: Tensor, items: Tensor, longest: Tensor, k: int, hidden: Tensor) -> Tensor:
    """The best k, packed and unordered. Rows that float32 cannot decide are scored again exactly."""
    rough = _rough_scores(users, items)
    rough[hidden[0], hidden[1]] = -torch.inf
    k = min(k, len(items))
    values, item_index = _largest(rough, min(k + 1, len(items)))
    scores = _exact_scores(users, items[item_index[:, :k]])
    best = _packed(scores.masked_fill(values[:, :k].isneginf(), -torch.inf), item_index[:, :k])
    if k < len(items):
        rounding = (users.shape[2] + 2) * torch.finfo().eps * longest * users.norm(dim=2).amax(1)
        if len(unsure := (values[:, k - 1] - values[:, k] <= rounding).nonzero()[:, 0]):
            scores = _exact_scores(users[unsure], items).masked_fill(rough[unsure].isneginf(), -torch.inf)
            best[unsure] = _packed(scores, torch.arange(len(items), device=items.device)).topk(k).values
    return best


def _scores(users: Tensor, items: Tensor) -> Tensor:
    products = users @ items.mT
    return products[:, 0] if users.shape[1] == 1 else products.amax(1)


def _rough_scores(users: Tensor, items: Tensor) -> Tensor:
    """`_scores` for items that all users share, by the faster library."""
    rows, interests, _ = users.shape
    if rows < _FEWEST_ROWS_TO_PAD:
        return _scores(users, items)
    products = affine(pad_rows(users.flatten(0, 1)), items)[: rows * interests]
    return products if interests == 1 else products.unflatten(0, (rows, interests)).amax(1)


def _exact_scores(users: Tensor, items: Tensor) -> Tensor:
    """Scores that are rounded only once. Sums in float32 vary with the shapes, and would break ties."""
    return _scores(users.double(), items.double()).float()


def _largest(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """`topk`, but faster: a maximum is cheap, and the k largest lie in the k bundles with the largest."""
    rows, width = scores.shape
    bundles = width // _BUNDLE
    if bundles < 4 * k:
        values, item_index = scores.topk(k)
        return values, item_index
    whole, everything = bundles * _BUNDLE, torch.arange(width, device=scores.device)
    chosen = scores[:, :whole].view(rows, _BUNDLE, bundles).amax(1).topk(k, sorted=False).indices
    members = (chosen.unsqueeze(2) + everything[:whole:bundles]).flatten(1)
    members = torch.cat([members, everything[whole:].expand(rows, -1)], dim=1)
    values, at = scores.gather(1, members).topk(k)
    return values, members.gather(1, at)


def _packed(scores: Tensor, item_index: Tensor) -> Tensor:
    """One int64 that grows with the score, and for equal scores falls with the item's index."""
    bits = (scores + 0.0).view(torch.int32)  # The sum turns -0.0 into 0.0.
    return (_in_order(bits).long() << 32) + (_LAST_INDEX - item_index)


def _unpacked(packed: Tensor) -> tuple[Tensor, Tensor]:
    scores = _in_order((packed >> 32).int()).view(torch.float32)
    return (_LAST_INDEX - (packed & _LAST_INDEX)).masked_fill(scores.isneginf(), -1), scores


def _in_order(bits: Tensor) -> Tensor:
    """Turn a float's bits into an integer that sorts as the float does. It is its own inverse."""
    return torch.where(bits < 0, bits ^ 0x7FFFFFFF, bits)

"""Exact search, against sorting every score."""

import numpy as np
import pytest
import torch

from rec.columns.ragged import Ragged
from rec_models.retrieval import search
from rec_models.retrieval.approximate import Clusters


def ragged(lists):
    return Ragged(
        np.array([x for own in lists for x in own], np.int64), np.array(list(map(len, lists)), np.int32)
    )


def brute_force(users, items, k, seen):
    places, scores = [], []
    for interests, own in zip(users.double().numpy(), seen, strict=True):
        every = (interests[:, None] * items.double().numpy()).sum(2).max(0).astype(np.float32)
        best = sorted(set(range(len(items))) - set(own), key=lambda place: (-every[place], place))[:k]
        missing = min(k, len(items)) - len(best)
        places.append(best + [-1] * missing)
        scores.append(every[best].tolist() + [-np.inf] * missing)
    return places, scores


def vectors(kind, *shape):
    if kind == "whole numbers":
        return torch.randint(-1, 2, shape).float()
    drawn = torch.randn(shape)
    return drawn[torch.randint(7, shape[:1])] if kind == "repeated" else drawn


@pytest.mark.parametrize("kind", ["distinct", "repeated", "whole numbers"])
@pytest.mark.parametrize(("items_at_a_time", "numbers"), [(32768, 1 << 22), (700, 1), (37, 900)])
@pytest.mark.parametrize(("interests", "k"), [(1, 1), (3, 4), (1, 50), (2, 2000)])
def test_the_best_items_in_any_blocks(monkeypatch, kind, items_at_a_time, numbers, interests, k):
    monkeypatch.setattr(search, "_ITEMS_AT_A_TIME", items_at_a_time)
    monkeypatch.setattr(search, "_NUMBERS_AT_A_TIME", numbers)
    torch.manual_seed(0)
    users, items = vectors(kind, 9, interests, 19), vectors(kind, 811, 19)
    users[4] = 0
    favourites = brute_force(users, items, 3, [[]] * 9)[0]
    seen = [[], [-1], list(range(811)), list(range(2, 811)), [0, 2, 2, -1], *favourites[5:]]
    for lists in (None, seen):
        places, scores = search.top_k(users, items, k, lists and ragged(lists))
        assert (places.dtype, scores.dtype) == (torch.int64, torch.float32)
        assert (places.tolist(), scores.tolist()) == brute_force(users, items, k, lists or [[]] * 9)


def test_no_users_or_no_items():
    assert search.top_k(torch.ones(0, 1, 4), torch.ones(5, 4), 3)[0].shape == (0, 3)
    assert search.top_k(torch.ones(2, 1, 4), torch.ones(0, 4), 3)[0].shape == (2, 0)


def test_a_shortlist_loses_its_repeats_and_gaps():
    items = torch.tensor([[5.0], [1.0], [3.0], [3.0]])
    places, scores = search.best_of(
        torch.ones(2, 1, 1), items, torch.tensor([[3, 1, 3, 2], [-1, 0, 0, -1]]), 3
    )
    assert places.tolist() == [[2, 3, 1], [0, -1, -1]]
    assert scores.tolist() == [[3, 3, 1], [5, -np.inf, -np.inf]]


@pytest.mark.parametrize(("interests", "dim"), [(1, 16), (3, 17)])
def test_faiss_misses_less_with_more_probes(interests, dim):
    torch.manual_seed(0)
    topics = torch.randn(30, dim)
    items = topics[torch.randint(30, (2500,))] + 0.7 * torch.randn(2500, dim)
    users = topics[torch.randint(30, (40, interests))] + 0.7 * torch.randn(40, interests, dim)
    favourites = search.top_k(users, items, 300)[0].tolist()
    seen = [
        list(range(2500)),
        list(range(3, 2500)),
        [-1],
        *(favourites[n][: n * n // 6] for n in range(3, 40)),
    ]
    exact, clusters = brute_force(users, items, 10, seen), Clusters(items)
    assert tuple(each.tolist() for each in clusters.top_k(users, 10, ragged(seen), 10**6)) == exact

    recalls = []
    for probes in (1, 16):
        found = clusters.top_k(users, 10, ragged(seen), probes)[0].tolist()
        assert found[:2] == exact[0][:2]
        for row in range(2, 40):
            assert len(set(found[row]) - {-1, *seen[row]}) == 10
        recalls.append(np.mean([np.isin(found[row], exact[0][row]) for row in range(2, 40)]))
    assert recalls[0] < 0.9 < recalls[1]

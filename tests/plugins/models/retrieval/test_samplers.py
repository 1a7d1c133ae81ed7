import logging
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple
from itertools import permutations

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rec import RecError
from rec.config.base import validate
from rec.io import whole_tables
from rec.plugins.registry import Plugins
from rec_models.retrieval.catalogue import load_catalogue
from rec_models.retrieval.config import RetrievalConfig

PLUGINS = Plugins()


@pytest.fixture
def build(tmp_path):
    """A sampler over the items 100, 101, ..., whose places are 0, 1, ..."""

    def written(name, content):
        if isinstance(content, str):
            (path := tmp_path / f"{name}.tsv").write_text(content)
        else:
            pq.write_table(pa.table(content), path := tmp_path / f"{name}.parquet")
        return str(path)

    def build(kind, weights=(1,) * 6, user_id_field="user", log_q=True, **options):
        sampler = {
            key: written(key, each) if key.endswith("edges") else each for key, each in options.items()
        }
        block = {
            "item_id_field": "item",
            "user_id_field": user_id_field,
            "items": written("items", {"item": 100 + np.arange(len(weights)), "weight": weights}),
            "weight_field": "weight",
            "log_q": log_q,
            "sampler": {"type": kind, **sampler},
        }
        config = validate(RetrievalConfig, block, PLUGINS)
        return config.sampler.component(config.sampler, load_catalogue(config, [], config.items))

    return build


def draw(sampler, users=("a",), items=None, seed=0):
    items = np.full(len(users), -1) if items is None else np.array(items, np.int64)
    return sampler.sample(items, pa.array(users), np.random.default_rng(seed))


def hard_by_row(drawn, rows):
    assert (np.diff(drawn.hard_rows) >= 0).all()
    return [sorted(drawn.hard[drawn.hard_rows == row].tolist()) for row in range(rows)]


def fits(observed, expected):
    """Pearson's chi-square test at p = 0.001, with the critical value by Wilson and Hilferty's formula."""
    observed, expected = np.array(observed), np.array(expected)
    freedom = len(expected) - 1
    critical = freedom * (1 - 2 / (9 * freedom) + 3.09 * np.sqrt(2 / (9 * freedom))) ** 3
    return ((observed - expected) ** 2 / expected).sum() < critical


@pytest.mark.parametrize("power", [0, 0.75, 1])
def test_draws_follow_the_weights(build, power):
    weights = np.random.default_rng(1).permutation(np.append(1 / np.arange(1, 201), np.zeros(50)))
    sampler = build("negative", weights, num_sample=500_000, power=power)
    counts = np.bincount(draw(sampler).shared, minlength=250)
    live = weights > 0
    expected = 500_000 * weights[live] ** power / (weights[live] ** power).sum()
    assert fits(counts[live], expected)
    assert not fits(counts[live], expected * np.resize([0.95, 1.05], 200))
    assert not counts[~live].any()
    assert sampler.expected_counts(np.flatnonzero(live)) == pytest.approx(expected)
    assert not sampler.expected_counts(np.flatnonzero(~live)).any()


@pytest.mark.parametrize(
    ("weights", "drawn"),
    [([3], {0}), ([0, 1e-300, 0], {1}), ([1e308, 0, 1e308], {0, 2}), ([0.1] * 49, {*range(49)})],
)
def test_extreme_weights(build, weights, drawn):
    assert set(draw(build("negative", weights, power=2)).shared) == drawn


@pytest.mark.parametrize(("num_sample", "stride"), [(1, 1), (40, 1), (40, 1024)])
def test_exactly_the_positives_are_excluded(build, monkeypatch, num_sample, stride):
    """Few draws against many edges are searched for, and items far apart share slots of a hash table."""
    monkeypatch.setattr(whole_tables, "_ROWS_AT_A_TIME", 64)
    rng = np.random.default_rng(0)
    users, items = rng.zipf(1.5, 600) % 20, 100 + stride * rng.integers(80, size=600)
    edges = {"user": users, "item": items}
    weights = np.resize(np.eye(1, stride)[0], 80 * stride)
    sampler = build("unseen_negative", weights, num_sample=num_sample, positive_edges=edges)
    asked = [*range(22), None]
    seen = set(zip(users, items - 100, strict=True))
    for seed in range(30):
        drawn = draw(sampler, [user if user is None else f"{user}.0" for user in asked], seed=seed)
        assert drawn.excluded.tolist() == [[(user, item) in seen for item in drawn.shared] for user in asked]


def test_a_user_who_has_seen_everything_has_no_negatives(build):
    edges = {"who": ["a"] * 6, "what": range(100, 106)}
    sampler = build(
        "unseen_negative", positive_edges=edges, positive_user_field="who", positive_item_field="what"
    )
    assert draw(sampler, ["a", "b"]).excluded.sum(axis=1).tolist() == [1024, 0]


def test_hard_negatives_are_distinct_and_never_the_rows_item(build):
    edges = {"who": [*"aaaab"], "what": [101, 102, 102, 105, 100]}
    options = {"hard_edges": edges, "hard_user_field": "who", "hard_item_field": "what"}
    drawn = draw(build("hard_negative", num_hard_sample=9, **options), [*"aabbc", None], [0, 2, 0, -1, 1, 1])
    assert hard_by_row(drawn, 6) == [[1, 2, 5], [1, 5], [], [0], [], []]
    assert drawn.excluded is None


@pytest.mark.parametrize("weight_field", [None, "weight"])
def test_hard_negatives_follow_their_weights_without_replacement(build, weight_field):
    edges = {"user": [*"zaaaaaaa"], "item": [100, 100, 101, 102, 103, 103, 104, 105]}
    edges["weight"] = [1e30, 1, 2, 9, 1, 3, 8, 0]
    weights = {0: 1, 1: 2, 3: 4, 4: 8} if weight_field else dict.fromkeys([0, 1, 3, 4, 5], 1)
    sampler = build("hard_negative", num_hard_sample=3, hard_edges=edges, hard_weight_field=weight_field)
    counts = Counter(map(tuple, draw(sampler, ["a"] * 30_000, [2] * 30_000).hard.reshape(30_000, 3).tolist()))
    expected = {}
    for order in permutations(weights, 3):
        each = np.array([weights[item] for item in order])
        expected[order] = 30_000 * np.prod(each / (sum(weights.values()) - each.cumsum() + each))
    assert counts.keys() == expected.keys()
    assert fits([counts[order] for order in expected], list(expected.values()))


def test_weights_that_round_away_still_give_distinct_hard_negatives(build):
    edges = {"user": [*"aaaa"], "item": range(100, 104), "weight": [1e-30, 1, 1e-30, 1e-30]}
    sampler = build("hard_negative", num_hard_sample=4, hard_edges=edges, hard_weight_field="weight")
    assert hard_by_row(draw(sampler, [*"aa"], [-1, 1]), 2) == [[0, 1, 2, 3], [0, 2, 3]]


@pytest.fixture
def both(build):
    header = "userid:int64\titemid:int64\tweight:float\n"
    return build(
        "hard_unseen_negative",
        num_hard_sample=2,
        positive_edges=header + "8\t100\t1\n7\t101\t0\n",
        hard_edges=header + "7\t100\t1\n7\t101\t1\n7\t102\t0\n9\t101\t1\n9\t102\t1\n9\t103\t1\n",
    )


def test_both_together_from_typed_headers(both):
    drawn = draw(both, [7, 8, 9], [5, 5, 3])
    assert hard_by_row(drawn, 3) == [[0], [], [1, 2]]
    assert [set(drawn.shared[row]) for row in drawn.excluded] == [{1}, {0}, set()]


def test_a_batch_may_be_empty(both):
    drawn = draw(both, [])
    assert (drawn.excluded.shape, len(drawn.hard)) == ((0, 1024), 0)


def test_every_hard_edge_may_be_a_positive(build):
    edges = {"user": ["a"], "item": [100]}
    sampler = build("hard_unseen_negative", num_hard_sample=1, positive_edges=edges, hard_edges=edges)
    assert hard_by_row(draw(sampler), 1) == [[]]


def test_the_generator_alone_decides_even_among_threads(both):
    def drawn(seed):
        return [part.tobytes() for part in astuple(draw(both, [9, 7] * 50, seed=seed))]

    alone = [drawn(seed) for seed in range(8)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(drawn, reversed(range(8)))) == alone[::-1]
    assert len({shared for shared, *_ in alone}) == len({hard for _, _, hard, _ in alone}) == 8


def test_unusable_edges_are_counted_in_one_warning(build, caplog, monkeypatch):
    monkeypatch.setattr(whole_tables, "_ROWS_AT_A_TIME", 1)
    edges = {"user": ["a", "a", None, "a"], "item": [999, 101, 100, None]}
    with caplog.at_level(logging.WARNING):
        sampler = build("hard_negative", num_hard_sample=2, hard_edges=edges)
    (warning,) = caplog.messages
    assert "3 of 4 edges" in warning
    assert hard_by_row(draw(sampler, ["a", None]), 2) == [[1], []]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hard_edges": "user\titem\n"}, "no edge joins a user to an item"),
        ({"hard_edges": "user\titem\n100\ta\n"}, "no edge joins a user to an item"),
        ({"hard_edges": "users\titem\tweight\na\t100\t1\n"}, "there is no column 'user'"),
        (
            {"hard_edges": "user\titem\tw\na\t100\t-2\n", "hard_weight_field": "w"},
            "column 'w': a weight is -2",
        ),
        ({"hard_edges": {"user": ["a"], "item": [[100]]}}, "column 'item': a cell must hold one id"),
        ({"user_id_field": None}, "needs a user_id_field"),
        ({"num_hard_sample": 0}, "num_hard_sample"),
        ({"num_sample": 0}, "num_sample"),
        ({"power": -1}, "power"),
    ],
)
def test_bad_input(build, options, message):
    with pytest.raises(RecError, match=message):
        build("hard_negative", **{"num_hard_sample": 1, "hard_edges": "user\titem\na\t100\n", **options})


def test_an_item_of_the_batch_stays_only_if_it_is_drawn_four_times_running(build):
    sampler = build("negative", num_sample=16_000, avoid_batch_items=True, log_q=False)
    shared = sampler.sample(np.array([0, 1, 2, -1]), None, np.random.default_rng(0)).shared
    assert np.bincount(shared) / 16_000 == pytest.approx([1 / 48] * 3 + [15 / 48] * 3, abs=0.01)
    with pytest.raises(RecError, match="log_q cannot correct"):
        build("negative", avoid_batch_items=True)

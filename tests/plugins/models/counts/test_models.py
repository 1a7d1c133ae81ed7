"""The counting models against dense references that are written from their formulas."""

import re
from itertools import combinations

import numpy as np
import pyarrow as pa
import pytest
from scipy import sparse

import rec
from rec_models.counts import ease, neighbours, ranking
from rec_models.counts.ease import EASE
from rec_models.counts.events import Events
from rec_models.counts.item_knn import ItemKNN
from rec_models.counts.popular import Popular

SIZE, NEW = 30, 29
_rng = np.random.default_rng(0)
SEQUENCES = [(NEW * _rng.random(_rng.integers(1, 30)) ** 1.5).astype(int).tolist() for _ in range(60)]
WORDS = ["red", "Red", "lip", "crème", "soap", "oil", "50ml", "dry", "hair", "口红"]
TITLES = ["The " + ", ".join(_rng.choice(WORDS, 3)) for _ in range(SIZE)]
TAGS = [_rng.choice(["red", "a b", "c", "d"], _rng.integers(3), replace=False).tolist() for _ in range(SIZE)]
TABLE = pa.table(
    {
        "item": [f"i{n}" for n in range(SIZE)],
        "title": TITLES,
        "tags": TAGS,
        "joined": list(map("|".join, TAGS)),
    }
)
HISTORIES = [[3], [7, 0, 12, 5], [NEW], [], list(range(15))]
COUNTS = np.bincount(np.concatenate(SEQUENCES), minlength=SIZE)
HAD = np.array([np.isin(np.arange(SIZE), items) for items in SEQUENCES], float)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(ranking, "_ENTRIES_AT_A_TIME", 500)


def ragged(cells):
    return rec.Ragged(
        np.array([n for cell in cells for n in cell], np.int64), np.array([*map(len, cells)], np.int32)
    )


def fitted(kind, sequences=SEQUENCES, table=TABLE, measure=None, **options):
    """The model is saved and loaded, as it is for every use."""
    config, catalogue, cells = kind.Config(**options), rec.Catalogue("item", table), ragged(sequences)
    users = np.arange(len(cells)).repeat(cells.lengths)
    model, loaded = kind(config, catalogue), kind(config, catalogue)
    model.fit_events(
        Events.of_log(len(table), users, cells.values, np.arange(len(users), dtype=float)), measure
    )
    state = model.state()
    for array in state.values():
        array.flags.writeable = False
    loaded.load(state)
    return loaded


def all_scores(model):
    items, scores = model.top_k(ragged(HISTORIES), SIZE, None)
    assert (np.sort(items) == np.arange(SIZE)).all()
    assert (np.diff(scores) <= 0).all()
    return np.take_along_axis(scores, items.argsort(), axis=1)


def queries(decay=np.inf):
    x = np.zeros((len(HISTORIES), SIZE))
    for row, items in enumerate(HISTORIES):
        x[row, items] = np.exp(-np.arange(len(items)) / decay)
    return x


def cosines(vectors):
    unit = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)
    return unit @ unit.T * (1 - np.eye(SIZE))


def dense_order(decay):
    pairs = np.zeros((SIZE, SIZE))
    for items in SEQUENCES:
        for (early, first), (late, second) in combinations(enumerate(items), 2):
            if late - early <= 20 and first != second:
                pairs[first, second] += np.exp(-(late - early - 1) / decay)
    return (pairs + pairs.T / 2) / (COUNTS[:, None] + 10) ** 0.5 / (COUNTS + 10) ** 0.25


def dense_content():
    sets = [
        {*re.findall(r"\w+", title.lower()), *(f"tag {tag}" for tag in tags)}
        for title, tags in zip(TITLES, TAGS, strict=True)
    ]
    has = np.array([[word in words for word in sorted(set().union(*sets))] for words in sets])
    return cosines(has * np.log(SIZE / has.sum(axis=0))) ** 1.5


def dense_ease(had, l2):
    """One ridge regression for each item, on all the others."""
    size = had.shape[1]
    weights = np.zeros((size, size))
    for item in range(size):
        others = had[:, np.arange(size) != item]
        solved = np.linalg.solve(others.T @ others + l2 * np.eye(size - 1), others.T @ had[:, item])
        weights[np.arange(size) != item, item] = solved
    return weights


def test_popular_scores_by_events_and_fades_old_ones():
    assert (all_scores(fitted(Popular)) == COUNTS).all()
    items = np.concatenate(SEQUENCES)
    faded = np.bincount(items, 0.5 ** (np.arange(len(items))[::-1] / 100), SIZE)
    np.testing.assert_allclose(all_scores(fitted(Popular, half_life=100))[0], faded, rtol=1e-6)


def test_ease_is_a_ridge_regression_that_counts_repeats_once():
    np.testing.assert_allclose(all_scores(fitted(EASE, l2=7)), queries() @ dense_ease(HAD, 7), atol=1e-6)


def test_ease_refuses_what_will_not_fit_or_keeps_the_commonest(monkeypatch):
    monkeypatch.setattr(ease, "usable_memory", lambda: 2 * 12 * 3**2)
    with pytest.raises(rec.RecError, match=r"(?s)29 items.*max_items to 3 or less"):
        fitted(EASE)
    users = HAD.sum(axis=0)
    kept = np.flatnonzero(users > np.sort(users)[-4])
    expected = np.zeros((len(HISTORIES), SIZE))
    expected[:, kept] = queries()[:, kept] @ dense_ease(HAD[:, kept], 7)
    np.testing.assert_allclose(all_scores(fitted(EASE, l2=7, max_items=len(kept))), expected, atol=1e-6)


@pytest.mark.parametrize("kind", [EASE, ItemKNN])
def test_a_log_without_any_pair_is_refused(kind):
    with pytest.raises(rec.RecError, match="users who have several items"):
        fitted(kind, [[1], [2, 2], [3]])


def test_item_knn_weighs_pairs_and_histories_by_position():
    model = fitted(ItemKNN, decay=5, history_decay=4)
    np.testing.assert_allclose(all_scores(model), queries(4) @ dense_order(5), rtol=1e-5)


def test_item_knn_keeps_only_the_nearest():
    full = dense_order(3)
    nearest = full * (full >= np.sort(full)[:, [-4]])
    np.testing.assert_allclose(all_scores(fitted(ItemKNN, neighbours=4)), queries(2) @ nearest, rtol=1e-5)


def test_item_knn_without_order_is_the_cosine_of_users():
    np.testing.assert_allclose(all_scores(fitted(ItemKNN, decay=None)), queries() @ cosines(HAD.T), rtol=1e-5)


@pytest.mark.parametrize(
    "tags", [{"attribute_fields": ["tags"]}, {"attribute_fields": ["joined"], "attribute_delimiter": "|"}]
)
def test_text_and_attributes_reach_an_item_that_nobody_had(tags):
    scores = all_scores(fitted(ItemKNN, text_fields=["title"], content_weight=0.5, bridge_weight=0.2, **tags))
    x, order, content = queries(2), dense_order(3), dense_content()
    np.testing.assert_allclose(scores, x @ order + 0.5 * x @ content + 0.2 * x @ content @ order, rtol=1e-5)
    assert scores[1, NEW] > 0


@pytest.mark.parametrize(
    ("liked", "given", "chosen"),
    [((0.3, 0), {}, (0.3, 0)), ((0, 0), {}, (0, 0)), ((1, 0.1), {"content_weight": 1}, (1, 0.1))],
)
def test_unset_weights_are_those_that_measure_best(liked, given, chosen):
    ideal = fitted(ItemKNN, text_fields=["title"], content_weight=liked[0], bridge_weight=liked[1])

    def measure(top_k):
        return -abs(top_k(ragged(HISTORIES), 5, None)[1] - ideal.top_k(ragged(HISTORIES), 5, None)[1]).sum()

    assert fitted(ItemKNN, measure=measure, text_fields=["title"], **given).weights == chosen


def test_empty_text_changes_nothing():
    table = TABLE.append_column("blank", pa.array([None, ""] * (SIZE // 2)))
    model = fitted(ItemKNN, table=table, text_fields=["blank"], attribute_fields=["blank"])
    assert (all_scores(model) == all_scores(fitted(ItemKNN))).all()


def test_a_common_word_costs_no_quadratic_time(monkeypatch):
    """Half of the items share one word, and each shares a rare one with its twin."""
    monkeypatch.setattr(neighbours, "_PRODUCTS", 0)
    monkeypatch.setattr(ranking, "_ENTRIES_AT_A_TIME", 10**6)
    sizes = []
    monkeypatch.setattr(
        neighbours, "largest", lambda m, *rest: sizes.append(m.nnz) or ranking.largest(m, *rest)
    )
    titles = pa.table({"title": [f"twin{n // 2} {'common' * (n < 1000)}" for n in range(2000)]})
    nearest = neighbours.by_words(neighbours.words_of(titles, ["title"], [], ";"), 5, np.arange(2000))
    assert (nearest.argmax(axis=1) == np.arange(2000) ^ 1).all()
    assert sum(sizes) < 20_000


@pytest.mark.parametrize("kind", [Popular, ItemKNN, EASE])
def test_exclusions_leave_the_rest_in_order_and_an_empty_history_gets_popular_items(kind):
    model = fitted(kind)
    whole, _ = model.top_k(ragged(HISTORIES), SIZE, None)
    excluded = [whole[0, :4].tolist(), [], list(range(SIZE)), [1], list(range(2, SIZE))]
    items, scores = model.top_k(ragged(HISTORIES), 3, ragged(excluded))
    for row, left_out in enumerate(excluded):
        assert items[row].tolist() == ([item for item in whole[row] if item not in left_out] + [-1] * 3)[:3]
    assert (np.isneginf(scores) == (items < 0)).all()
    assert (np.diff((HAD.sum(axis=0) if kind is EASE else COUNTS)[whole[3]]) <= 0).all()
    assert model.top_k(ragged([]), 3, ragged([]))[0].shape == (0, 3)


@pytest.mark.parametrize("kind", [Popular, ItemKNN, EASE])
def test_ties_follow_neither_the_ids_nor_the_order_of_the_catalogue(kind):
    def listed(ids):
        model = fitted(kind, [[ids.index(0), ids.index(1)]], pa.table({"item": ids}))
        return [ids[item] for item in model.top_k(ragged([[]]), 500, None)[0][0]]

    ids = list(range(500))
    assert listed(ids) == listed(ids[::-1])
    assert abs(np.corrcoef(listed(ids), ids)[0, 1]) < 0.15


def test_the_largest_entries_of_rows_may_be_negative_or_tied():
    rng = np.random.default_rng(1)
    dense, ranks = rng.integers(-3, 3, (40, 12)).astype(np.float32), rng.permutation(12)
    dense[5] = 0
    kept = ranking.largest(sparse.csr_array(dense), 6, ranks).toarray()
    for row, found in zip(dense, kept, strict=True):
        assert set(np.flatnonzero(found)) == set(
            sorted(np.flatnonzero(row), key=lambda n: (-row[n], ranks[n]))[:6]
        )

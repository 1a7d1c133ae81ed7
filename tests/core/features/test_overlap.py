"""The `overlap` feature, by hand and against plain Python with bounds checks on."""

from itertools import combinations
from statistics import mean

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rec import DataParser, RecError

QUERIES = ["b c", "a d e", "a a z", "a", "a b", None, "a"]
TITLES = ["a b c d", "a b a c e d b c d", "b a", "a", "b a", "a", ""]
BY_HAND = {
    "query_common_ratio": [1, 1, 2 / 3, 1, 1, 0, 0],
    "title_common_ratio": [1 / 2, 5 / 9, 1 / 2, 1, 1, 0, 0],
    "is_equal": [0, 0, 0, 1, 0, 0, 0],
    "is_contain": [1, 0, 0, 1, 0, 0, 0],
    "index_of": [1, -1, -1, 0, -1, 0, 0],
    "proximity_min_cover": [2, 4, 0, 1, 2, 0, 0],
    "proximity_min_dist": [1, 1, 3, 2, 1, 0, 0],
    "proximity_max_dist": [1, 3, 3, 2, 1, 0, 0],
    "proximity_avg_dist": [1, 2, 3, 2, 1, 0, 0],
}


def overlap(queries, titles, method, **options):
    feature = {"name": "f", "type": "overlap", "query": "user:q", "title": "item:t", "separator": " "}
    parser = DataParser.from_config(
        features=[feature | {"method": method} | options], fg_mode="dag", conventions="pyfg"
    )
    return parser.parse({"q": pa.array(queries), "t": pa.array(titles)})["f.values"].flatten().tolist()


def reference(query, title):
    if not query or not title:
        return dict.fromkeys(BY_HAND, 0)
    windows = list(combinations(range(len(title) + 1), 2))
    start = next((i for i, j in windows if title[i:j] == query), -1)
    places = [[i for i, word in enumerate(title) if word == term] for term in set(query) & set(title)]
    gaps = [min(abs(i - j) for i in a for j in b) for a, b in combinations(places, 2)] or [len(title) + 1]
    return {
        "query_common_ratio": mean(term in title for term in query),
        "title_common_ratio": mean(term in query for term in title),
        "is_equal": int(query == title),
        "is_contain": int(start >= 0),
        "index_of": start,
        "proximity_min_cover": min((j - i for i, j in windows if set(query) <= set(title[i:j])), default=0),
        "proximity_min_dist": min(gaps),
        "proximity_max_dist": max(gaps),
        "proximity_avg_dist": mean(gaps),
    }


@pytest.mark.parametrize("method", BY_HAND)
def test_each_method_by_hand(method):
    assert overlap(QUERIES, TITLES, method) == pytest.approx(BY_HAND[method])


words = st.sampled_from(["a", "b", "ab", "é", "€"])
pairs = st.tuples(st.lists(words, max_size=4), st.lists(words, max_size=9))


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(st.lists(pairs, min_size=1, max_size=8))
def test_each_method_agrees_with_plain_python(rows):
    queries, titles = map(list, zip(*rows, strict=True))
    for method in BY_HAND:
        assert overlap(queries, titles, method) == pytest.approx([reference(*row)[method] for row in rows])


def test_numbers_compare_as_text():
    assert overlap([[1, 2]], ["1.0 2"], "is_equal") == [1]


def test_a_sequence_compares_the_query_with_each_title():
    assert overlap(["a b"], ["a;;b a"], "query_common_ratio", sequence_length=5) == [0.5, 0, 1]


def test_the_score_is_normalized_then_bucketized():
    options = {"normalizer": "method=minmax,min=-1,max=1", "boundaries": [0.25, 0.75]}
    assert overlap(["a", "a", "a", None], ["b", "a", "b a", "a"], "index_of", **options) == [0, 1, 2, 1]


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        (None, {}, "needs method"),
        ("is_equals", {}, "is_equal'"),
        ("is_equal", {"default_value": 1}, "default_value has no effect"),
        ("is_equal", {"value_dim": 2}, "can only be 1"),
    ],
)
def test_mistakes_are_refused(method, options, message):
    with pytest.raises(RecError, match=message):
        overlap(["a"], ["a"], method, **options)

"""Under rec's conventions, what is missing or unknown is never taken for 0."""

import numpy as np
import pyarrow as pa
import pytest
import torch

import rec
from rec.features.types.raw import RawFeature

NAN = float("nan")
RAW = {"type": "raw"}
NUMBERS = {
    "raw": (RAW, {"x": [0.0, None]}),
    "expr": ({"type": "expr", "variables": ["x"], "expression": "2 * x"}, {"x": [0.0, None]}),
    "lookup": ({"type": "lookup"}, {"map": ["a:0", "a:0"], "key": ["a", "b"]}),
    "match": ({"type": "match"}, {"nested_map": ["a^b:0", "a^b:0"], "pkey": ["a", "a"], "skey": ["b", "c"]}),
    "kv_dot_product": ({"type": "kv_dot_product"}, {"query": ["a:1", None], "document": ["b:1", "b:1"]}),
    "overlap": (
        {"type": "overlap", "query": "q", "title": "t", "method": "is_equal"},
        {"q": ["a", None], "t": ["b", "b"]},
    ),
}
TABLES = [
    {"num_buckets": 9},
    {"hash_bucket_size": 999},
    {"vocab_list": ["0", "1"]},
    {"vocab_dict": {"0": 2, "1": 3}},
]


def parsed(features, columns, **options):
    parser = rec.DataParser.from_config(features, **options)
    tensors = parser.parse({name: pa.array(cells) for name, cells in columns.items()})
    return {name: tensor.flatten().tolist() for name, tensor in tensors.items()}


@pytest.mark.parametrize("kind", NUMBERS)
def test_a_missing_number_is_not_zero_unless_the_job_says_so(kind):
    options, columns = NUMBERS[kind]

    def values(**more):
        return parsed([{"name": "x", **options, **more}], columns)["x.values"]

    np.testing.assert_equal(values(), [0, NAN])
    assert values(boundaries=[5, 20]) == [0, 3]
    assert values(default_value=0) == [0, 0]
    assert values(boundaries=[5, 20], default_value=0) == [0, 0]
    assert parsed([{"name": "x", **options}], columns, conventions="pyfg")["x.values"] == [0, 0]


@pytest.mark.parametrize("is_stub", [False, True])
def test_a_number_stays_missing_for_the_features_that_read_it(is_stub):
    features = [
        {"name": "x", **RAW, "stub_type": is_stub},
        {"name": "y", "type": "expr", "variables": ["feature:x"], "expression": "x + 1"},
    ]
    np.testing.assert_equal(parsed(features, {"x": [0, None]})["y.values"], [1, NAN])


@pytest.mark.parametrize("fg_mode", ["dag", "bucketize", "none"])
def test_a_batch_holds_zeros_and_says_which_numbers_are_missing(fg_mode):
    features = [{"name": "x", **RAW, "value_dim": 2}, {"name": "xs", **RAW, "sequence_length": 3}]
    parser = rec.DataParser.from_config(features, fg_mode=fg_mode)
    batch = parser.to_batch(parser.parse(pa.table({"x": [[0.0, 1.0], None], "xs": ["0;;2", None]})))

    assert batch.group().dense.values().tolist() == [[0, 1], [0, 0]]
    assert batch.missing[rec.BASE_DATA_GROUP].tolist() == [[False, False], [True, True]]
    assert batch.sequence_dense_features["xs"].values().tolist() == [[0], [0], [2]]
    assert batch.sequence_dense_features["xs"].lengths().tolist() == [3, 0]
    assert batch.missing["xs"].tolist() == [[False], [True], [False]]


@pytest.mark.parametrize("table", TABLES, ids=lambda table: next(iter(table)))
def test_neither_an_empty_history_nor_an_empty_item_is_item_zero(table):
    feature = {"name": "x", "type": "id", "sequence_length": 5, **table}
    (zero,) = parsed([feature], {"x": ["0"]})["x.values"]

    for column in (["", "0", None], [[], [0], None]):
        assert parsed([feature], {"x": column}) == {"x.values": [zero], "x.lengths": [0, 1, 0]}
    first, gap, _ = parsed([feature], {"x": ["0;;1"]})["x.values"]
    assert first == zero != gap
    assert parsed([feature | {"default_value": 0}], {"x": [""]})["x.lengths"] == [1]


@pytest.mark.parametrize("table", TABLES, ids=lambda table: next(iter(table)))
def test_a_key_that_a_map_lacks_is_not_a_value_of_zero(table):
    options, columns = NUMBERS["lookup"]
    zero, missing = parsed([{"name": "x", **options, **table}], columns)["x.values"]
    assert zero != missing


@pytest.mark.parametrize(
    ("table", "row"), [({"num_buckets": 9}, 9), ({"vocab_list": ["a"]}, 1), (RAW | {"boundaries": [1]}, 2)]
)
def test_an_encoded_id_outside_its_table_takes_the_row_for_unknown_values(table, row):
    parser = rec.DataParser.from_config(
        [{"name": "x", "type": "id", **table}], fg_mode="none", training=False
    )
    batch = parser.to_batch(parser.parse({"x": pa.array([0, 50, -1])}))

    assert torch.equal(batch.group().sparse.values(), torch.tensor([0, row, row]))
    assert batch.out_of_range == {"x": 2}
    assert row < parser.specs[0].embedding.rows


def test_a_type_keeps_a_default_of_its_own(monkeypatch):
    monkeypatch.setattr(RawFeature, "default_cell", lambda self: np.array([7.0]))
    assert parsed([{"name": "x", **RAW}], {"x": [0, None]})["x.values"] == [0, 7]


def test_unknown_conventions_are_refused():
    with pytest.raises(rec.RecError, match=r"no conventions 'pyfq'.*\s+.*pyfg"):
        rec.DataParser([], conventions="pyfq")

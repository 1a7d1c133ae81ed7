import pickle
from concurrent.futures import ThreadPoolExecutor
from math import inf, nan

import pyarrow as pa
import pytest
import torch

from rec import BASE_DATA_GROUP, NEG_DATA_GROUP, DataParser, RecError

FEATURES = [
    {"name": "user", "type": "id", "expression": "user:uid", "num_buckets": 10, "pooling": "mean"},
    {"name": "price", "type": "raw"},
    {
        "name": "seen",
        "type": "id",
        "num_buckets": 10,
        "sequence_length": 3,
        "value_dim": 0,
        "embedding_name": "user",
    },
    {"name": "place", "type": "raw", "value_dim": 2},
    {"name": "dwell", "type": "raw", "sequence_length": 3},
]
ROWS = pa.table(
    {
        "uid": [4, None],
        "price": [1.5, 2.5],
        "seen": [[[1, 2], [3]], [[5]]],
        "place": [[1, 2], [3, 4]],
        "dwell": ["7;8", "9"],
        "y": [1, 0],
        "ys": [[0.5], [1.0, 0.0]],
        "w": [2, 3],
    }
)


@pytest.fixture(scope="module")
def parser():
    return DataParser.from_config(features=FEATURES, label_fields=["y", "ys"], sample_weight_fields=["w"])


def test_specs_and_columns(parser):
    user, price, seen, *_ = parser.specs
    assert (user.is_user, user.embedding.rows, user.embedding.pooling, user.value_dim) == (
        True,
        11,
        "mean",
        0,
    )
    assert (price.is_user, price.embedding, price.value_dim) == (False, None, 1)
    assert (seen.is_sequence, seen.embedding.table) == (True, "user")
    assert parser.columns == ROWS.column_names
    assert parser.text_columns == {"uid", "price", "seen", "place", "dwell"}


def test_a_batch_holds_every_part(parser):
    batch = parser.to_batch(parser.parse(ROWS))
    dense, sparse, sequence_dense, sequence_sparse = batch.group(BASE_DATA_GROUP)
    assert batch.size == 2
    assert dense.values().tolist() == [[1.5, 1, 2], [2.5, 3, 4]]
    assert dense["place"].tolist() == [[1, 2], [3, 4]]
    assert sparse.keys() == ["user", "seen"]
    assert (sparse.values().tolist(), sparse.lengths().tolist()) == ([4, 1, 2, 3, 5], [1, 0, 3, 1])
    assert (sparse.values().dtype, sparse.lengths().dtype) == (torch.int64, torch.int32)
    assert (sparse.length_per_key_or_none(), sparse.offset_per_key_or_none()) == ([1, 4], [0, 1, 5])
    assert [row.tolist() for row in sequence_sparse["seen"].to_dense()] == [[1, 2, 3], [5]]
    assert [row.tolist() for row in batch.sequence_key_lengths["seen"].to_torchrec().to_dense()] == [
        [2, 1],
        [1],
    ]
    assert [row.tolist() for row in sequence_dense["dwell"].to_dense()] == [[[7], [8]], [[9]]]
    assert [row.tolist() for row in batch.jagged_labels["ys"].to_torchrec().to_dense()] == [[0.5], [1, 0]]
    assert (batch.labels["y"].tolist(), batch.sample_weights["w"].tolist()) == ([1, 0], [2, 3])
    assert batch.sample_weights["w"].dtype == torch.float32
    assert batch.group(NEG_DATA_GROUP) == (None, None, {}, {})


def test_a_batch_moves_whole(parser):
    batch = parser.to_batch(parser.parse(ROWS))
    batch.checkpoint_meta = {"row": 2}
    moved = batch.to("meta")
    jagged = moved.sequence_dense_features | moved.sequence_key_lengths | moved.jagged_labels
    parts = [*moved.group()[:2], *jagged.values()]
    tensors = [*(part.values() for part in parts), moved.labels["y"], moved.sample_weights["w"]]
    assert [tensor.device.type for tensor in tensors] == ["meta"] * 7
    assert (moved.size, moved.checkpoint_meta, batch.labels["y"].device.type) == (2, {"row": 2}, "cpu")


def test_no_rows_make_an_empty_batch(parser):
    batch = parser.to_batch(parser.parse(ROWS.slice(0, 0)))
    assert (batch.size, batch.group().dense.values().shape) == (0, (0, 3))


def test_threads_and_copies_agree(parser):
    def listed(parser):
        return {key: tensor.tolist() for key, tensor in parser.parse(ROWS).items()}

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(listed, [parser, pickle.loads(pickle.dumps(parser))] * 20))
    assert results == [listed(parser)] * 40


def test_writing_to_a_tensor_leaves_the_column_alone():
    rows = pa.table({"x": [1], "f": pa.array([1], pa.float32()), "y": [1]})
    features = [{"name": "x", "type": "id", "num_buckets": 2}, {"name": "f", "type": "raw"}]
    for tensor in DataParser.from_config(features=features, label_fields=["y"]).parse(rows).values():
        tensor.zero_()
    assert rows.to_pylist() == [{"x": 1, "f": 1, "y": 1}]


@pytest.mark.parametrize("fg_mode", ["dag", "normal", "bucketize", "none"])
def test_an_id_outside_its_table_stops_training_and_is_counted_elsewhere(fg_mode):
    def batch(training, **options):
        features = [{"name": "x", "type": "id", "num_buckets": 5, **options}]
        parser = DataParser.from_config(features=features, fg_mode=fg_mode, training=training)
        batch = parser.to_batch(parser.parse({"x": pa.array([4, 5, -1])}))
        return batch.group().sparse.values().tolist(), batch.out_of_range

    with pytest.raises(RecError, match="feature 'x', column 'x': 5 is not an id from 0 to 4"):
        batch(training=True)
    assert batch(training=False) == ([4, 5, 5], {"x": 2})
    assert batch(training=True, out_of_range="default", default_bucketize_value=3) == ([4, 3, 3], {"x": 2})


def test_the_encoded_separator_can_be_set():
    features = [{"name": "x", "type": "id", "num_buckets": 5}]
    parser = DataParser.from_config(features=features, fg_mode="FG_NONE", fg_encoded_multival_sep=",")
    assert parser.parse({"x": pa.array(["1,2"])})["x.values"].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("column", "values", "dtype", "lengths"),
    [
        (pa.array([1, 0], pa.int8()), [1, 0], torch.int64, None),
        ([0.5, 1], [0.5, 1], torch.float32, None),
        ([True, False], [1, 0], torch.float32, None),
        (["1", "false"], [1, 0], torch.float32, None),
        ([[1, 0], []], [1, 0], torch.int64, [2, 0]),
        ([[True], [False]], [1, 0], torch.float32, [1, 1]),
        (["[1, 0.5]", "[]"], [1, 0.5], torch.float32, [2, 0]),
        (["1\x030", "1"], [1, 0, 1], torch.float32, [2, 1]),
    ],
)
def test_labels(column, values, dtype, lengths):
    tensors = DataParser([], label_fields=["y"]).parse(pa.table({"y": column}))
    labels = tensors["y.values" if lengths else "y"]
    assert (labels.tolist(), labels.dtype) == (values, dtype)
    assert lengths is None or tensors["y.lengths"].tolist() == lengths


@pytest.mark.parametrize("option", ["label_fields", "sample_weight_fields"])
@pytest.mark.parametrize(
    ("column", "message"),
    [
        ([1, None], "null"),
        ([1.0, nan], "NaN"),
        (["1", "nan"], "nan"),
        (["1", ""], "empty"),
        ([inf], "inf"),
        (["maybe"], "'maybe' is not a number"),
        ([[1], None], "list"),
        ([[1, None]], "null|lists"),
    ],
)
def test_a_bad_label_or_weight_is_named(option, column, message):
    with pytest.raises(RecError, match=f"column 'y': .*({message})"):
        DataParser([], **{option: ["y"]}).parse({"y": pa.array(column)})


def test_a_negative_weight_is_refused():
    with pytest.raises(RecError, match=r"sample weight column 'w': -2\.0 is negative"):
        DataParser([], sample_weight_fields=["w"]).parse({"w": pa.array([1, -2])})


def test_columns_must_be_there_and_of_one_length(parser):
    with pytest.raises(RecError, match=r"no column 'price'\s+Did you mean 'prices'"):
        parser.parse(ROWS.rename_columns({"price": "prices"}))
    with pytest.raises(RecError, match="'w' has 3 rows, but 'ys' has 2"):
        parser.parse({name: ROWS[name] for name in ROWS.column_names} | {"w": pa.array([1, 2, 3])})


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"name": "a"}, "2 features are named 'a'"),
        ({"name": "y"}, "both a feature and a label"),
        ({"name": "b", "embedding_name": "a", "num_buckets": 6}, "'b' has 7 rows"),
        ({"name": "b", "embedding_name": "a", "embedding_dim": 8}, "'b' has 6 rows and embedding_dim 8"),
        ({"name": "b", "colour": "red"}, "colour"),
    ],
)
def test_features_that_clash_are_refused(second, message):
    first = {"name": "a", "type": "id", "num_buckets": 5, "embedding_dim": 4}
    with pytest.raises(RecError, match=message):
        DataParser.from_config(features=[first, first | second], label_fields=["y"])

"""One user against many items."""

import numpy as np
import pyarrow as pa
import pytest
from toy import HISTORY, JOB, Project

import rec

FEATURES = [
    *JOB["features"],
    HISTORY,
    {"name": "age", "type": "raw", "expression": "user:user"},
    {"name": "ages", "type": "raw", "expression": "user:user", "sequence_length": 2},
    {
        "name": "cross",
        "type": "combo",
        "expression": ["user:user", "item:item"],
        "hash_bucket_size": 99,
        "embedding_dim": 4,
    },
]
USER = {"user": 7, "history": "i1;i2;i3"}
ITEMS = {"item": ["i1", "i5", "new"], "tags": ["a|b", None, "e"], "price": [0.1, 0.5, None]}


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("tiling"))
    project.define(features=FEATURES)
    return project.run().export_dir


@pytest.mark.parametrize("input_tile", [2, 3])
@pytest.mark.parametrize("user", [USER, {"user": None, "history": None}])
@pytest.mark.parametrize("count", [0, 1, 3])
def test_tiled_scores_equal_untiled_ones(export, input_tile, user, count):
    model, items = rec.load_model(export, input_tile=input_tile), pa.table(ITEMS).slice(0, count)
    whole = pa.table({**{name: [value] * 3 for name, value in user.items()}, **ITEMS})
    expected = model.predict(whole)["score"].to_numpy()
    assert len(set(expected)) == 3
    np.testing.assert_allclose(model.predict(items, user=user)["score"], expected[:count], atol=1e-6)


@pytest.mark.parametrize(
    ("input_tile", "tile_size", "sparse", "dense"),
    [
        (None, -1, {"__BASE__": 3}, {"__BASE__": 3}),
        (2, 3, {"__BASE__": 3}, {"__BASE__": 3, "__BASE___user": 1}),
        (3, 3, {"__BASE__": 3, "__BASE___user": 1}, {"__BASE__": 3, "__BASE___user": 1}),
    ],
)
def test_the_users_features_keep_one_row(input_tile, tile_size, sparse, dense):
    parser = rec.DataParser.from_config(FEATURES, input_tile=input_tile)
    columns = {name: pa.array(values) for name, values in ITEMS.items()}
    batch = parser.to_batch(parser.parse(columns | {name: pa.array([value]) for name, value in USER.items()}))
    assert (batch.size, batch.tile_size) == (3, tile_size)
    assert {group: ids.stride() for group, ids in batch.sparse_features.items()} == sparse
    assert {group: len(vectors.values()) for group, vectors in batch.dense_features.items()} == dense

    complete = parser.to_batch(
        parser.parse(columns | {name: pa.array([value] * 3) for name, value in USER.items()})
    )
    assert (complete.size, complete.tile_size) == (3, 1 if input_tile else -1)


def test_a_column_given_twice_is_refused(export):
    with pytest.raises(rec.RecError, match="'price' is given for both"):
        rec.load_model(export).predict(pa.table(ITEMS), user={**USER, "price": 1})


@pytest.mark.parametrize("likes", [{"i1": 2.0}, [("i1", 2.0)]])
def test_a_user_may_be_given_in_python_values(project, likes):
    for name in ("train", "eval"):
        project.replace(name, "likes", ["i1:2"] * len(getattr(project, f"{name}_rows")))
    features = [
        {"name": "user", "type": "id", "expression": "user:user", "hash_bucket_size": 20, "embedding_dim": 4},
        {"name": "liked", "type": "lookup", "map": "user:likes", "key": "item:item"},
    ]
    project.define(features=features)
    model = rec.load_model(project.run().export_dir)
    as_text = model.predict({"item": ["i1", "i2"], "user": [str(2**63 + 5)] * 2, "likes": ["i1:2"] * 2})
    tiled = model.predict({"item": ["i1", "i2"]}, user={"user": 2**63 + 5, "likes": likes})
    np.testing.assert_allclose(tiled["score"], as_text["score"], atol=1e-6)

"""Tables that are shared, weighted, pretrained, frozen or zero-collision."""

import numpy as np
import pyarrow as pa
import pytest
import torch
from safetensors.torch import save_file
from sklearn.metrics import log_loss
from toy import JOB, exported_weights

import rec
from rec.embedding.plain_lookups import PlainLookups
from rec.embedding.tables import Table
from rec.embedding.zero_collision import IdMap
from rec.features.spec import EmbeddingSpec, FeatureSpec, ZchConfig
from rec.model.embedded import Embedded

VECTORS = np.arange(80, dtype=np.float32).reshape(20, 4) / 100


def assert_export_gives_reported_loss(project, result):
    scores = rec.load_model(result.export_dir).predict(project.eval_rows)["score"].to_numpy()
    assert log_loss(project.eval_rows["label"], scores) == pytest.approx(result.metrics["log_loss"], rel=1e-5)


@pytest.mark.parametrize("with_sequence", [False, True])
def test_vectors_are_pooled_as_each_feature_says(project, with_sequence):
    table = {"type": "id", "num_buckets": 20, "embedding_dim": 4, "embedding_name": "t", "separator": ","}
    features = [
        {"name": "sum", "expression": "x", **table},
        {"name": "mean", "expression": "x", "pooling": "mean", **table},
        {"name": "weighted", "expression": "w", "weighted": True, **table},
        {
            "name": "items",
            "expression": "s",
            "sequence_length": 2,
            "value_dim": 0,
            "pooling": "mean",
            **table,
        },
    ]
    project.define(features=features[: 3 + with_sequence])
    job = project.job()
    parser = rec.create_task(job).parser("predict")
    columns = {"x": ["1,3", None], "w": ["2:0.5,4:2", None], "s": ["1,3;6;9", ""]}
    batch = parser.to_batch(parser.parse(pa.table(columns)))
    layout, v = rec.create_task(job).layout, VECTORS
    lookups = PlainLookups(layout.tables, {"t": torch.from_numpy(np.hstack([v, v]))})

    expected = [[v[1] + v[3], v[2], 0.5 * v[2] + 2 * v[4], (v[2] + v[6]) / 2], [v[0] * 0] * 4]
    deep = Embedded(layout, batch, lookups(batch))["deep"]
    np.testing.assert_allclose(deep, np.array(expected)[:, : 3 + with_sequence].reshape(2, -1), atol=1e-6)


def test_weighted_ids_and_sequences_train_as_they_are_served(project):
    for name in ("train", "eval"):
        users = getattr(project, f"{name}_rows")["user"].to_pylist()
        project.replace(name, "pairs", [f"a{user}:{user / 10},b:2" if user else None for user in users])
        project.replace(name, "visits", [[[user, 1.0]] * (user % 3) for user in users])
    ids = {"type": "id", "hash_bucket_size": 50, "embedding_dim": 4}
    more = [
        {"name": "pairs", "weighted": True, "separator": ",", **ids},
        {
            "name": "pairs_too",
            "expression": "pairs",
            "weighted": True,
            "separator": ",",
            "embedding_name": "history",
            **ids,
        },
        {"name": "history", "sequence_length": 3, "value_dim": 0, "separator": "1", **ids},
        {"name": "visits", "type": "raw", "sequence_length": 3, "value_dim": 2},
    ]
    project.define(features=JOB["features"] + more)
    assert_export_gives_reported_loss(project, project.run("train.num_epochs=2"))


@pytest.mark.parametrize("file", ["vectors.npy", "vectors.safetensors"])
def test_a_frozen_table_keeps_its_pretrained_vectors(project, file):
    path = project.folder / file
    np.save(path, VECTORS) if file.endswith("npy") else save_file({"v": torch.from_numpy(VECTORS)}, path)
    overrides = [f"features.user.pretrained={path}", "features.user.trainable=false"]
    project.run(*overrides)
    path.unlink()
    weights = exported_weights(project.run(*overrides, "train.num_epochs=2").export_dir)
    np.testing.assert_array_equal(weights["tables.user"][:-1, :4], VECTORS)
    assert weights["tables.user"][:, 4:].count_nonzero() == 0
    assert weights["tables.item"][:, 4].count_nonzero() > 0


def test_a_pretrained_table_learns_from_where_it_starts(project):
    np.save(path := project.folder / "vectors.npy", VECTORS)
    export = project.run(f"features.user.pretrained={path}", "train.num_steps=1").export_dir
    # Adagrad's first step is its learning rate.
    assert np.abs(exported_weights(export)["tables.user"][:-1, :4].numpy() - VECTORS).max() == pytest.approx(
        0.1, rel=1e-3
    )


@pytest.mark.parametrize(
    ("vectors", "message"),
    [
        (VECTORS[:19], r"shape \[19, 4\], and the table \[20, 4\]"),
        (VECTORS * np.nan, "row 0 is NaN"),
        (None, "cannot read"),
    ],
)
def test_unfit_vectors_are_refused(project, vectors, message):
    path = project.folder / "vectors.npy"
    if vectors is not None:
        np.save(path, vectors)
    with pytest.raises(rec.RecError, match=message):
        project.run(f"features.user.pretrained={path}")


def id_map(**options):
    config = ZchConfig(**{"zch_size": 3, "eviction_interval": 1} | options)
    spec = FeatureSpec("f", EmbeddingSpec("f", config.zch_size, 4, zch=config))
    return IdMap(Table("f", config.zch_size, 4, 0, (spec,)), config, torch.device("cpu"))


def with_own_row(mapping, ids):
    rows = mapping.rows_of(torch.tensor(ids)).tolist()
    return {each for each, row in zip(ids, rows, strict=True) if row != mapping.table.rows - 1}


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"policy": "lfu"}, {10, 20}),
        ({"policy": "lru"}, {30, 40}),
        ({"policy": "distance_lfu"}, {10, 30}),
        ({"policy": "distance_lfu", "decay_exponent": 8}, {30, 40}),
    ],
)
def test_each_policy_evicts_its_lowest_score(options, kept):
    mapping = id_map(**options)
    for ids in ([10] * 20 + [20] * 5, [], [], [30] * 4 + [40] * 3):
        mapping.observe(torch.tensor(ids, dtype=torch.int64))
    assert with_own_row(mapping, [10, 20, 30, 40]) == kept


@pytest.mark.parametrize(
    ("options", "admitted"),
    [
        ({}, {1, 2, 3}),
        ({"admission": "average"}, {3}),
        ({"admission": "dynamic", "admission_parameter": 0.2}, {2, 3}),
        ({"admission": "probabilistic", "admission_parameter": 1e-9}, set()),
    ],
)
def test_ids_are_admitted_when_an_interval_ends_however_its_steps_differ(options, admitted):
    mapping = id_map(zch_size=9, eviction_interval=2, **options)
    mapping.observe(torch.tensor([1]))
    assert with_own_row(mapping, [1]) == set()
    mapping.observe(torch.tensor([3] * 30 + [2] * 5))
    assert with_own_row(mapping, [1, 2, 3]) == admitted


ZCH = [
    "features.item.hash_bucket_size=null",
    "features.item.zch={zch_size: 12, eviction_interval: 3, policy: lru}",
]


@pytest.mark.parametrize("sparse", ["adagrad", "adam"])
def test_a_zero_collision_table_resumes_exactly_and_is_exported(project, sparse):
    same = [*ZCH, f"train.sparse_optimizer={sparse}"]
    unbroken = exported_weights(project.run_in("unbroken", "train.num_steps=14", *same).export_dir)
    for steps in (1, 6, 8, 14):
        result = project.run(f"train.num_steps={steps}", *same)
    torch.testing.assert_close(exported_weights(result.export_dir), unbroken, atol=0, rtol=0)
    assert_export_gives_reported_loss(project, result)


def test_a_row_that_changes_hands_starts_afresh(project):
    project.replace("train", "item", ["old"] * 576 + ["new"] * 64)
    zch = "features.item.zch={zch_size: 2, eviction_interval: 1, policy: lru}"
    project.replace("train", "label", np.ones(640, int))
    first_order = exported_weights(project.run(ZCH[0], zch, "data.shuffle=false").export_dir)["tables.item"][
        0, 4
    ]
    # From zero, with an empty accumulator, Adagrad moves by exactly its learning rate.
    assert first_order.item() == pytest.approx(0.1, rel=1e-2)

"""Rows that are measured on must not reach training, by way of histories, edges or the catalogue."""

import numpy as np
import pyarrow as pa
import pytest
from plugins.models.retrieval.shop import HISTORY, ITEM, ITEMS, USER, Shop

import rec

BY_ROW = "data.holdout={by: row, fraction: 0.3}"
UNNAMED_USER = "retrieval.user_id_field=null"


@pytest.fixture
def shop(tmp_path):
    """Each of 30 users has six items in turn, in two visits. A user's first item has no row."""
    shop, random, rows = Shop(tmp_path), np.random.default_rng(0), []
    for user in range(30):
        items = random.permutation(ITEMS)[:7].tolist()
        rows += [
            {"row": 10 * user + time, "user": user, "country": user % 9, "visit": 2 * user + (time > 3)}
            | {"time": time, "item": items[time], "history": ";".join(items[:time][::-1])}
            for time in range(1, 7)
        ]
    shop.write("train", pa.Table.from_pylist(rows))
    define(shop, features=[ITEM, HISTORY], model={"type": "markov", "history": ["history"]})
    return shop


def define(shop, **keys):
    shop.define(data={"train": "train.parquet", "batch_size": 200}, **keys)


def define_with_users(shop):
    define(shop, features=[USER | {"num_buckets": 30, "pretrained": None}, ITEM])


@pytest.mark.parametrize(
    "overrides",
    [
        ["data.holdout={by: [user, item], fraction: 0.3}"],
        ["data.holdout={by: item, fraction: 0.3}"],
        ["data.holdout={by: time, fraction: 0.5}"],
        ["data.holdout={by: visit, fraction: 0.3}"],
        ["data.holdout={by: row, test_fraction: 0.3}"],
        [BY_ROW, UNNAMED_USER],
    ],
)
def test_a_holdout_that_splits_users_is_refused_for_a_sequential_model(shop, overrides):
    with pytest.raises(rec.RecError, match=r"data\.holdout: .* can split one user's rows"):
        shop.run(*overrides)


@pytest.mark.parametrize(
    "overrides",
    [
        ["data.holdout={by: user, fraction: 0.3, test_fraction: 0.2}"],
        ["data.holdout={by: user, fraction: 0.3}", UNNAMED_USER],
        ["data.holdout={by: country, fraction: 0.5}"],
        ["data.holdout={by: time, since: 5, test_since: 6}"],
    ],
)
def test_whole_users_or_the_latest_rows_may_be_held_out(shop, overrides):
    job = shop.job(*overrides)
    sizes = [
        sum(batch.size for batch in rec.create_dataloader(job, rows))
        for rows in ("train", "eval", "test")
        if getattr(job.data, rows)
    ]
    assert sum(sizes) == 180
    assert min(sizes) > 0


def test_two_towers_may_split_users_since_they_learn_no_step_of_a_history(shop):
    define(shop, features=[ITEM, HISTORY])
    sizes = [
        batch.size for rows in ("train", "eval") for batch in rec.create_dataloader(shop.job(BY_ROW), rows)
    ]
    assert sum(sizes) == 180


@pytest.mark.parametrize("name", ["train.parquet", "link.parquet"])
def test_edges_from_the_training_source_leave_out_its_held_out_rows(shop, name):
    define_with_users(shop)
    (shop.folder / "link.parquet").symlink_to(shop.folder / "train.parquet")
    edges = f"positive_edges: {shop.folder / name}"
    sampler = f"retrieval.sampler={{type: unseen_negative, num_sample: 99, {edges}}}"
    (batch,) = rec.create_dataloader(shop.job(sampler, "data.holdout={by: time, since: 5}"))
    trained = {(row["user"], row["item"]) for row in shop.train_rows.to_pylist() if row["time"] < 5}
    drawn = [ITEMS[place] for place in batch.candidates.item_index[batch.size :]]
    users = batch.group().sparse["user"].values().tolist()
    assert batch.candidates.excluded.tolist() == [
        [(user, item) in trained for item in drawn] for user in users
    ]


def test_hard_edges_from_the_training_source_leave_out_its_held_out_rows(shop):
    define_with_users(shop)
    edges = f"hard_edges: {shop.folder}/train.parquet"
    sampler = f"retrieval.sampler={{type: hard_negative, num_sample: 1, num_hard_sample: 9, {edges}}}"
    (batch,) = rec.create_dataloader(shop.job(sampler, "data.holdout={by: time, since: 5}"))
    assert len(batch.hard_neg_indices) == 3 * batch.size  # Each user has four training rows.


def test_a_table_of_edges_that_holds_the_measured_pairs_is_refused(shop):
    define_with_users(shop)
    shop.write("edges", shop.train_rows.select(["user", "item"]))
    sampler = f"retrieval.sampler={{type: unseen_negative, positive_edges: {shop.folder}/edges.parquet}}"
    with pytest.raises(rec.RecError, match=r"hold 60 of the 60 pairs .* only data\.eval has"):
        shop.run(sampler, "data.holdout={by: time, since: 5}")
    # The edges of users who are held out whole are never used.
    rec.create_dataloader(shop.job(sampler, "data.holdout={by: user, fraction: 0.3}"))


def test_a_catalogue_from_the_log_knows_nothing_of_held_out_rows(shop):
    rows = {
        "user": [0, 1, 0, 1],
        "item": ["i1", "i2", "i1", "i3"],
        "price": [1, 2, 9, 9],
        "time": [1, 2, 3, 4],
    }
    shop.write("train", pa.table(rows))
    define(shop, features=[USER, ITEM, {"name": "price", "type": "raw"}], retrieval={"item_id_field": "item"})
    overrides = ["data.holdout={by: time, since: 3}", "features.0.expression=user:user"]
    (batch,) = rec.create_dataloader(shop.job(*overrides, "retrieval.softmax=full", "data.shuffle=false"))
    assert batch.group(rec.NEG_DATA_GROUP).dense["price"].flatten().tolist() == [1, 2, 1, 2]
    (batch,) = rec.create_dataloader(shop.job(*overrides))
    assert batch.candidates.log_q.exp().tolist() == [1, 1]


@pytest.mark.parametrize(
    ("key", "options"),
    [("positive_edges", "type: unseen_negative"), ("hard_edges", "type: hard_negative, num_hard_sample: 1")],
)
def test_edges_of_no_training_user_are_refused(shop, key, options):
    define_with_users(shop)
    sampler = f"retrieval.sampler={{{options}, num_sample: 4, {key}: {shop.folder}/edges.parquet}}"
    shop.write("edges", pa.table({"user": ["u28", "u29"], "item": ITEMS[:2]}))
    with pytest.raises(rec.RecError, match=rf"{key}: no user of data\.train"):
        rec.create_dataloader(shop.job(sampler), "train")
    shop.write("edges", pa.table({"user": ["u28", "29"], "item": ITEMS[:2]}))
    assert sum(batch.size for batch in rec.create_dataloader(shop.job(sampler), "train")) == 180

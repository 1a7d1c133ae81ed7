"""One step of training, against the loss written out term by term."""

import math

import numpy as np
import pyarrow as pa
import pytest
import torch
from cluster import run_on_ranks
from interruptions import assert_same_export
from retrieval.shop import HARD, HISTORY, ITEM, ITEMS, ROWS, SHARED, USER, Shop, tables
from toy import exported_weights

import rec

SAMPLER = "retrieval.sampler=fixed"
DRAWN = "retrieval.sampler={type: negative, num_sample: 6}"
WEIGHTED = ["data.sample_weight_fields=[weight]", "data.label_fields=[label]"]
OWN = [ITEMS.index(item) if item in ITEMS else None for item in ROWS["item"]]


@pytest.fixture
def shop(tmp_path):
    return Shop(tmp_path)


def negatives_of(row, softmax, has_sampler, log_q):
    """Each negative's place, and the log of its expected count."""
    if softmax == "full":
        return [(place, 0) for place in range(len(ITEMS))]
    known = [place for place in OWN if place is not None]
    places = [place for index, place in enumerate(SHARED) if has_sampler and (row, index) != (1, 3)]

    def expected(place):
        in_batch = len(OWN) * max(1, known.count(place)) / len(known)
        return has_sampler * (place + 1) / 10 + (softmax == "in_batch") * in_batch

    return [(place, log_q * math.log(expected(place))) for place in places + known * (softmax == "in_batch")]


def tables_after_a_step(job):
    weights, options, is_sequential = tables(), job.retrieval, job.model.type == "markov"
    # An empty history is one item, the table's default row, which is put last.
    users, items = weights["user"], weights["item"][[*range(2, 14), 0]]
    if job.model.similarity == "cosine":
        users, items = (each / each.norm(dim=1, keepdim=True) for each in (users, items))
    total, count = 0, 0
    for row, own in enumerate(OWN):
        if own is None:
            continue
        weight = ROWS["weight"][row] * ROWS["label"][row] if job.data.label_fields else 1
        history = [ITEMS.index(item) for item in ROWS["history"][row].split(";") if item][:3] or [-1]
        queries = [items[place] for place in history] if is_sequential else [users[ROWS["user"][row]]]
        for position, (query, target) in enumerate(zip(queries, [own, *history], strict=False)):
            scores = items @ query / job.model.temperature
            negatives = negatives_of(row, options.softmax, bool(options.sampler), options.log_q)
            logits = [scores[place] - log_q for place, log_q in negatives if place != target]
            logits += [scores[place] for place in HARD.get(row, []) if options.sampler and not position]
            total += weight * (torch.stack([scores[target], *logits]).logsumexp(0) - scores[target])
            count += weight
    (total / count).backward()
    return {f"tables.{name}": (x - x.grad).detach() for name, x in weights.items() if x.grad is not None}


@pytest.mark.parametrize("is_sequential", [False, True])
@pytest.mark.parametrize(
    "overrides",
    [
        [],
        ["retrieval.log_q=false", *WEIGHTED],
        ["retrieval.softmax=full", "model.similarity=cosine", "model.temperature=0.2"],
        [SAMPLER, *WEIGHTED],
        [SAMPLER, "retrieval.softmax=in_batch"],
    ],
    ids=["in_batch", "uncorrected", "full", "sampled", "mixed"],
)
def test_a_step_follows_the_softmax_with_accidental_hits_masked(shop, overrides, is_sequential):
    if is_sequential:
        shop.make_sequential()
    job = shop.job(*overrides)
    found = exported_weights(rec.run(job).export_dir)
    for name, expected in tables_after_a_step(job).items():
        torch.testing.assert_close(found[name], expected, atol=1e-5, rtol=1e-4)


def test_blocks_of_queries_give_the_loss_of_the_whole():
    from rec.model.softmax import Masks, log_partition

    torch.manual_seed(0)
    inputs = [torch.randn(shape, requires_grad=True) for shape in [(150, 3), (40_000, 3), (150,)]]
    (queries, negatives, own), log_q, weights = inputs, torch.randn(40_000), torch.rand(150)
    masks = Masks(torch.arange(150), torch.arange(40_000) % 200, None, torch.arange(150))
    logits = (queries @ negatives.T - log_q).masked_fill(
        masks.targets[:, None] == masks.negatives, -torch.inf
    )
    expected = weights @ torch.cat([own[:, None], logits], 1).logsumexp(1)
    found = log_partition(queries, negatives, log_q, own, weights, masks)
    torch.testing.assert_close(found, expected)
    gradients = (torch.autograd.grad(loss, inputs) for loss in (found, expected))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)  # Sums of 40,000 terms, in two orders.


def test_negatives_are_encoded_like_positives_and_crosses_pair_each_row_with_each(shop):
    tags = {"name": "tags", "type": "id", "vocab_list": ["b", "a"], "embedding_dim": 4, "use_mask": True}
    cross = {"name": "gap", "type": "expr", "expression": "user * 100 + price"}
    cross["variables"] = ["user:user", "item:price"]
    shop.define(features=[USER, ITEM, tags, {"name": "price", "type": "raw"}, cross])
    (batch,) = rec.create_dataloader(shop.job(SAMPLER))
    places = [-1 if place is None else place for place in OWN] + SHARED + [2, 3, 11]
    assert batch.candidates.places.tolist() == places
    assert batch.hard_neg_indices.tolist() == [[0, 0], [0, 1], [3, 0]]
    items = batch.group(rec.NEG_DATA_GROUP)
    assert items.sparse["item"].values().tolist() == [place + 2 for place in places if place >= 0]
    assert [ids.tolist() for ids in items.sparse["tags"].to_dense()] == [
        [] if p % 2 else [3, 2] for p in places
    ]
    assert items.dense["price"].flatten().tolist() == [max(place, 0) for place in places]
    own = [
        user * 100 + place if place is not None else 0 for user, place in zip(ROWS["user"], OWN, strict=True)
    ]
    shared = [user * 100 + place for user in ROWS["user"] for place in SHARED]
    crosses = batch.group(rec.CROSS_NEG_DATA_GROUP).dense["gap"].flatten().tolist()
    assert crosses[:4] + crosses[5:] == own[:4] + own[5:] + shared + [2, 3, 311]
    assert batch.group().sparse.keys() == ["user"]

    (masked,) = rec.create_dataloader(shop.job(SAMPLER, "retrieval.negative_sample_mask_prob=1"))
    lengths = masked.group(rec.NEG_DATA_GROUP).sparse["tags"].lengths().tolist()
    assert lengths == [2, 2, 2, 0, 0, 0, 0, 0] + [0] * 8


def test_draws_follow_the_seed_and_not_the_workers_or_a_resume(shop):
    def draws(*overrides):
        loader = rec.create_dataloader(shop.job(DRAWN, "data.batch_size=3", *overrides))
        return [batch.candidates.places[-6:].tolist() for batch in loader]

    assert draws() == draws("data.num_workers=2") != draws("seed=1")
    assert len({tuple(each) for each in draws()}) == 3
    settings = [DRAWN, "data.batch_size=3", "data.shuffle=true"]
    shop.run(*settings, "train.num_steps=4")
    resumed = shop.run(*settings, "train.num_steps=7")
    assert_same_export(resumed.export_dir, shop.run_in("whole", *settings, "train.num_steps=7").export_dir)


def test_an_item_feature_is_fitted_on_the_catalogue_rows_of_training_items(shop):
    shop.write(
        "items", pa.table({"item": ITEMS, "kind": [f"k{number // 4}" for number in range(11)] + ["cold"]})
    )
    shop.define(features=[USER, {"name": "kind", "type": "id", "vocab": {}, "embedding_dim": 4}])
    assert len(exported_weights(shop.run().export_dir)["tables.kind"]) == 2 + 3


def run_each(job_file, settings):
    return [rec.run(rec.load_job(job_file, each)).metrics for each in settings]


@pytest.mark.parametrize("is_sequential", [False, True])
def test_two_ranks_learn_and_measure_what_one_does(shop, is_sequential):
    if is_sequential:
        shop.make_sequential()
    # With one row, the second rank has only a blank batch.
    shop.write("one", pa.table(ROWS).slice(0, 1))
    common = ["retrieval.softmax=full", "retrieval.exclude_seen=true", "metrics=[ndcg@3, coverage@2]"]
    cases = {"all": ["train.sharding={'*': table_wise}"], "blank": [f"data.train={shop.folder}/one.parquet"]}
    cases["pipelined"] = [*cases["all"], "train.pipeline=true"]
    settings = [[*common, *own, f"model_dir={shop.folder}/{name}"] for name, own in cases.items()]
    for name, metrics in zip(cases, run_on_ranks(2, run_each, shop.job_file, settings)[0], strict=True):
        alone = shop.run_in(f"{name}-alone", *common, *cases[name], "data.eval_batch_size=3")
        assert metrics == pytest.approx(alone.metrics)
        torch.testing.assert_close(*map(exported_weights, (shop.folder / name / "export", alone.export_dir)))


MARKOV = {"model": {"type": "markov", "history": ["history"]}}
CROSS = {"name": "pair", "type": "combo", "expression": ["user:user", "item:item"], "hash_bucket_size": 9}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"retrieval": None}, "plain is a retrieval model"),
        ({"model": "deepfm"}, "deepfm is not a retrieval model"),
        ({"loss": "l2"}, "always learns by softmax"),
        ({"data": {"train": "train.parquet", "batch_size": 1}}, "holds no negative"),
        ({"metrics": ["auc"]}, "'auc' needs"),
        ({"features": [ITEM]}, "group 'user' has no features"),
        ({"features": [USER, ITEM, ITEM | {"name": "x", "expression": "user:item"}]}, "what it must predict"),
        ({"feature_groups": {"user": ["user"], "item": ["user"]}}, "both the user and the item"),
        (
            {"features": [USER, ITEM, CROSS | {"embedding_dim": 4}], "feature_groups": {"item": ["pair"]}},
            "both the user and the item",
        ),
        (MARKOV | {"features": [ITEM, HISTORY | {"embedding_name": "own"}]}, "does not match the item's"),
        (MARKOV | {"features": [ITEM, HISTORY | {"value_dim": 0}]}, "must hold one item for each"),
        ({"features": [USER, ITEM, {"name": "price", "type": "raw"}]}, "has 4 numbers, and an item's has 5"),
    ],
)
def test_a_job_that_cannot_work_is_refused_with_the_cause(shop, keys, message):
    shop.define(**keys)
    with pytest.raises(rec.RecError, match=message):
        shop.run()


def test_rows_of_unknown_items_alone_teach_nothing_and_say_so(shop, cli):
    shop.replace("train", "item", np.array(["gone"] * 8))
    status, printed = cli("run", shop.job_file)
    assert status == 2
    assert "not in the catalogue, such as 'gone'" in printed
    assert "nothing to learn from" in printed

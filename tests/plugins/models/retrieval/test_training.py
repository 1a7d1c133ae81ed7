"""One step of training, against the loss written out term by term."""

import math

import numpy as np
import pyarrow as pa
import pytest
import torch
from cluster import run_on_ranks
from interruptions import assert_same_export
from plugins.models.retrieval.shop import HARD, HISTORY, ITEM, ITEMS, ROWS, SHARED, USER, Shop, tables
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
    # An empty history is one fixed vector, which is put last.
    users, items = weights["user"], torch.cat([weights["item"][2:], torch.tensor([[-0.02, -0.01, 0, 0.01]])])
    if job.model.similarity == "cosine":
        users, items = (each / each.norm(dim=1, keepdim=True) for each in (users, items))
    total, count = 0, 0
    for row, own in enumerate(OWN):
        if own is None:
            continue
        weight = ROWS["weight"][row] * ROWS["label"][row] if job.data.label_fields else 1
        history = [ITEMS.index(item) for item in ROWS["history"][row].split(";") if item][:3] or [-1]
        queries = [items[place] for place in history] if is_sequential else [users[ROWS["user"][row]]]
        if job.data.label_fields and not options.positive_histories:
            queries = queries[:1]
        for position, (query, target) in enumerate(zip(queries, [own, *history], strict=False)):
            scores = items @ query / job.model.temperature
            negatives = negatives_of(row, options.softmax, bool(options.sampler), options.log_q)
            logits = [scores[place] - log_q for place, log_q in negatives if place != target]
            if not options.mask_own_item:
                repeats = [scores[place] - log_q for place, log_q in negatives if place == target]
                logits += repeats[options.softmax == "in_batch" :]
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
        [SAMPLER, *WEIGHTED, "retrieval.positive_histories=true"],
        [SAMPLER, "retrieval.softmax=in_batch"],
    ],
    ids=["in_batch", "uncorrected", "full", "sampled", "positive_histories", "mixed"],
)
def test_a_step_follows_the_softmax_with_accidental_hits_masked(shop, overrides, is_sequential):
    if is_sequential:
        shop.make_sequential()
    job = shop.job(*overrides)
    found = exported_weights(rec.run(job).export_dir)
    for name, expected in tables_after_a_step(job).items():
        torch.testing.assert_close(found[name][: len(expected)], expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("overrides", [[], [SAMPLER], [SAMPLER, "retrieval.softmax=in_batch"]])
def test_the_own_item_can_count_as_a_negative_too(shop, overrides):
    job = shop.job("retrieval.mask_own_item=false", *overrides)
    found = exported_weights(rec.run(job).export_dir)
    for name, expected in tables_after_a_step(job).items():
        torch.testing.assert_close(found[name][: len(expected)], expected, atol=1e-5, rtol=1e-4)
    shop.make_sequential()
    with pytest.raises(rec.RecError, match="always masks"):
        shop.job("retrieval.mask_own_item=false")


def test_a_row_can_describe_its_own_item_even_if_the_catalogue_lacks_it(shop):
    shop.write("train", pa.table(ROWS | {"price": [str(50 + row) for row in range(8)]}))
    shop.define(features=[USER, {"name": "price", "type": "raw", "default_value": 0}])
    task = rec.create_task(shop.job("retrieval.own_item_features=row", SAMPLER))
    (batch,) = task.loader()
    prices = batch.dense_features[rec.NEG_DATA_GROUP].values()[:, 0]
    assert prices.tolist() == [*range(50, 58), *SHARED, *HARD[0], *HARD[3]]
    assert task.create_targets()[0].total_weight(batch) == 8


OWN_LOSS = """
import rec

class Doubled(rec.BaseLoss):
    kind = "ranking"

    def predictions(self, outputs):
        return outputs

    def per_row(self, outputs, labels):
        return 2 * (outputs.logsumexp(1) - outputs[:, 0])

@rec.hookimpl
def rec_components():
    return {"rec.losses": {"doubled": Doubled}}
"""


def test_a_loss_of_ones_own_gets_the_logits_of_the_own_item_and_the_negatives(shop):
    shop.make_sequential()
    (shop.folder / "loss.py").write_text(OWN_LOSS)
    usual = [
        SAMPLER,
        *WEIGHTED,
        "retrieval.positive_histories=true",
        f"plugins=[{shop.folder}/plain.py, {shop.folder}/loss.py]",
    ]
    job = shop.job(*usual, "loss=doubled", "train.sparse_optimizer.lr=0.5")
    result = rec.run(job)
    found, expected = (
        exported_weights(result.export_dir)["tables.item"],
        tables_after_a_step(job)["tables.item"],
    )
    torch.testing.assert_close(found[: len(expected)], expected, atol=1e-5, rtol=1e-4)
    assert list(result.metrics) == ["recall@10", "ndcg@10"]
    with pytest.raises(rec.RecError, match=r"loss was .* and is now absent"):
        shop.run(*usual, "train.num_epochs=2")


def test_unknown_items_in_histories_teach_what_leaving_them_out_does(shop):
    shop.make_sequential()
    # Gradients are a mean over the steps as written, so this compares their direction.
    steps = []
    for name, histories in [("clean", ["i1;i2", ""]), ("unknown", ["i1;new;i2", "new"])]:
        shop.replace("train", "history", histories * 4)
        step = exported_weights(shop.run_in(name).export_dir)["tables.item"] - tables()["item"].detach()
        steps.append(step / step.norm())
    torch.testing.assert_close(*steps, atol=1e-5, rtol=1e-4)


def test_blocks_of_queries_give_the_loss_of_the_whole():
    from rec_models.retrieval.softmax import Masks, log_partition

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
    assert batch.candidates.item_index.tolist() == places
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
        return [batch.candidates.item_index[-6:].tolist() for batch in loader]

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
        ({"loss": "l2"}, "plain cannot learn with l2"),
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
        ({"features": [USER, ITEM, {"name": "price", "type": "raw"}]}, "has 4 numbers, and an item's has 6"),
    ],
)
def test_a_job_that_cannot_work_is_refused_with_the_cause(shop, keys, message):
    shop.define(**keys)
    with pytest.raises(rec.RecError, match=message):
        shop.run()


@pytest.mark.parametrize("known", [0, 3])
def test_a_catalogue_that_lacks_the_items_of_most_rows_is_refused(shop, cli, known):
    shop.replace("train", "item", np.array(["i1"] * known + ["gone"] * (8 - known)))
    status, printed = cli("run", shop.job_file)
    assert status == 2
    assert f"{8 - known} of 8 training rows are not in the catalogue, such as 'gone'" in printed


def test_fewer_rows_of_unknown_items_are_counted_and_only_positives_count(shop, caplog):
    shop.replace("train", "item", ["i1", "i2", "lost", *["gone"] * 5])
    shop.replace("train", "label", [1, 1, 1, 0, 0, 0, 0, 0])
    list(rec.create_dataloader(shop.job("data.label_fields=[label]")))
    (warning,) = [each.getMessage() for each in caplog.records if each.levelname == "WARNING"]
    assert "1 of 3 training rows are not in the catalogue, such as 'lost'" in warning


@pytest.mark.parametrize(("last", "learns_history"), [("yes", True), ("no", False)])
def test_one_label_of_zero_anywhere_decides_for_every_batch(shop, last, learns_history):
    shop.make_sequential()
    shop.replace("train", "label", ["yes"] * 7 + [last])
    batches = rec.create_dataloader(shop.job("data.label_fields=[label]", "data.batch_size=2"))
    assert [batch.candidates.learns_history for batch in batches] == [learns_history] * 4


@pytest.mark.parametrize("model", ["sasrec", "hstu", "mind", "dssm"])
def test_a_model_learns_how_users_without_a_history_start(shop, model):
    rows = {"item": ["i7", "i3", "i4"] * 16, "history": ["", "i7", "i3;i7"] * 16}
    shop.write("train", pa.table(rows))
    shop.define(
        data={"train": "train.parquet", "batch_size": 6},
        features=[each | {"pretrained": None, "embedding_dim": 8} for each in (ITEM, HISTORY)],
        model={"type": model} | ({} if model == "dssm" else {"history": ["history"]}),
    )
    rates = ["train.sparse_optimizer={type: adam, lr: 0.1}", "train.dense_optimizer={type: adam, lr: 0.005}"]
    result = shop.run(*rates, "retrieval.softmax=full", "train.num_epochs=4")
    users = pa.table({"history": ["", None, "unheard-of", "i7"]})
    assert rec.load_model(result.export_dir).recommend(users, k=1)["item"].to_pylist() == ["i7"] * 3 + ["i3"]

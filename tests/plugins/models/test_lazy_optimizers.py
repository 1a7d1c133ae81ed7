"""Optimizers that change only the rows of a batch, against their rules written out row by row."""

import shutil

import numpy as np
import pytest
import torch
from cluster import run_on_ranks
from plain_model import initial_weights, plain_deepfm
from torch.nn import functional
from toy import HISTORY, JOB, Project, exported_weights, rows

import rec
from rec.train.placement import Cluster, Placement
from rec.train.row_updates import needs_row_updates

RATE, EPS, DECAY = 0.1, 0.01, 0.3
GPUS = Cluster("cuda", 2, 2, 2**34, 2**34)
TORCHREC = "train.sharding={'*': table_wise}"


def lazy_adam(weight, gradient, state, time):
    state["m"] = 0.5 * state.get("m", 0) + 0.5 * gradient
    state["v"] = 0.6 * state.get("v", 0) + 0.4 * gradient**2
    return state["m"] / (1 - 0.5**time) / ((state["v"] / (1 - 0.6**time)) ** 0.5 + EPS) + DECAY * weight


def adagrad(weight, gradient, state, time, pool=lambda squares: squares):
    gradient = gradient + DECAY * weight
    state["sum"] = state.get("sum", 0) + pool(gradient**2)
    return gradient / (state["sum"] ** 0.5 + EPS)


def rowwise_adagrad(*arguments):
    return adagrad(*arguments, pool=torch.mean)


def sparse(name):
    options = {"type": name, "lr": RATE, "eps": EPS, "lookup_decay": DECAY}
    return f"train.sparse_optimizer={options | ({'beta1': 0.5, 'beta2': 0.6} if name == 'lazy_adam' else {})}"


@pytest.fixture
def project(project):
    """Four batches, whose ids repeat, come and go, and share a table. Some rows weigh nothing."""
    project.write("train", rows(32))
    data = {"train": "train.parquet", "eval": "eval.parquet", "batch_size": 8, "shuffle": False}
    project.define(
        data=data | {"label_fields": ["label"], "sample_weight_fields": ["weight"]},
        features=[*JOB["features"], HISTORY],
        train=JOB["train"] | {"dense_optimizer": {"type": "sgd", "lr": RATE}, "eval_every_steps": 1},
    )
    return project


@torch.no_grad()
def update(weights, batch, rule, states, time):
    ids = batch.sparse_features[rec.BASE_DATA_GROUP]
    for table, features in {"user": ["user"], "item": ["item", "history"], "tags": ["tags"]}.items():
        weight = weights[f"tables.{table}"]
        for row in {row for feature in features for row in ids[feature].values().tolist()}:
            weight[row] -= RATE * rule(
                weight[row], weight.grad[row], states.setdefault((table, row), {}), time
            )
    for name, weight in weights.items():
        if name.startswith("model."):
            weight -= RATE * weight.grad
        weight.grad = None


def by_hand(project, job, rule):
    weights = {name: value.requires_grad_() for name, value in initial_weights(job).items()}
    shares, states = torch.tensor(project.train_rows["weight"].to_pylist()).split(8), {}
    for time, batch in enumerate(rec.create_dataloader(job, "train"), 1):
        share = shares[time - 1] / shares[time - 1].mean()
        labels = batch.labels["label"].float()
        functional.binary_cross_entropy_with_logits(plain_deepfm(weights, batch), labels, share).backward()
        update(weights, batch, rule, states, time)
    return weights


@pytest.mark.parametrize("rule", [lazy_adam, adagrad, rowwise_adagrad], ids=lambda rule: rule.__name__)
@pytest.mark.parametrize(("first", "then"), [([], [TORCHREC]), ([TORCHREC], [])], ids=["into", "out of"])
def test_a_run_follows_the_rule_as_it_moves_into_or_out_of_torchrec(project, rule, first, then):
    project.run(sparse(rule.__name__), *first, "train.num_steps=2")
    job = project.job(sparse(rule.__name__), *then)
    trained = exported_weights(rec.run(job).export_dir)
    torch.testing.assert_close(trained, by_hand(project, job, rule), atol=1e-5, rtol=1e-4)


def test_lazy_adam_is_adamw_where_every_batch_looks_up_a_row(project):
    project.replace("train", "tags", ["a|b"] * 32)
    project.replace("train", "user", [3] * 32)
    project.replace("train", "item", ["i1"] * 32)
    project.replace("train", "history", ["i1;i2"] * 32)
    lazy = exported_weights(project.run_in("lazy", sparse("lazy_adam")).export_dir)
    adamw = sparse("lazy_adam").replace("lazy_adam", "adamw").replace("lookup_decay", "weight_decay")
    dense = exported_weights(project.run_in("dense", adamw).export_dir)
    torch.testing.assert_close(lazy["tables.user"][3], dense["tables.user"][3], atol=1e-5, rtol=1e-4)
    assert lazy["tables.user"][4].equal(initial_weights(project.job())["tables.user"][4])


def resume_each(project, names, overrides):
    return [project.run_in(name, *overrides).export_dir for name in names]


def test_lazy_adam_moves_between_one_rank_and_two_and_resumes_to_the_bit(tmp_path):
    project = Project(tmp_path)
    project.write("train", rows(8))  # Each step learns all the rows, however the ranks divide them.
    same = [sparse("lazy_adam"), "train.dense_optimizer=sgd", "data.eval=null"]
    half, whole = [*same, "train.num_steps=2"], [*same, "train.num_steps=4"]
    expected = exported_weights(project.run_in("one", *whole).export_dir)
    project.run_in("one-two", *half)
    run_on_ranks(2, resume_each, project, ["two-one"], half)
    shutil.copytree(tmp_path / "two-one", tmp_path / "two-two")
    exports, _ = run_on_ranks(2, resume_each, project, ["one-two", "two-two", "two"], whole)
    moved, resumed, unbroken = map(exported_weights, exports)
    torch.testing.assert_close(resumed, unbroken, atol=0, rtol=0)
    for weights in (moved, unbroken, exported_weights(project.run_in("two-one", *whole).export_dir)):
        torch.testing.assert_close(weights, expected, atol=1e-5, rtol=1e-4)


def on_gpus(project, *overrides):
    job = project.job(*overrides)
    return Placement(job, rec.create_task(job).layout.tables, GPUS)


def test_gpus_use_fbgemms_own_decay(project):
    adam = dict(on_gpus(project, sparse("lazy_adam")).sharders[0].fused_params)
    assert adam.pop("optimizer").name == "ADAM"
    assert adam == {"beta1": 0.5, "beta2": 0.6, "eps": EPS, "weight_decay": DECAY}
    rowwise = on_gpus(project, sparse("rowwise_adagrad")).sharders[0].fused_params
    assert (rowwise["weight_decay"], rowwise["weight_decay_mode"].name) == (DECAY, "L2")


def test_a_plugins_kernel_with_options_that_rec_lacks_is_left_to_fbgemm():
    plain = rec.FusedKernel("exact_row_wise_adagrad", {"weight_decay": DECAY})
    clipped = rec.FusedKernel(plain.name, {**plain.options, "max_norm": 1.0})
    assert [needs_row_updates(kernel, "cpu") for kernel in (plain, clipped)] == [True, False]


@pytest.mark.parametrize("name", ["lamb", "partial_rowwise_lamb", "lars"])
def test_a_zero_gradient_leaves_lamb_and_lars_a_norm_to_divide_by(project, name):
    decay = on_gpus(project, f"train.sparse_optimizer={name}").sharders[0].fused_params["weight_decay"]
    assert decay < 1e-9
    assert (decay * torch.full((4,), 1e-6)).square().sum() > 0


def test_lamb_is_refused_for_a_pretrained_row_of_zeros(project):
    vectors, path = np.ones((200, 4), np.float32), project.folder / "items.npy"
    pretrained = f"features.item.pretrained={path}"
    np.save(path, vectors)
    assert on_gpus(project, pretrained, "train.sparse_optimizer=lamb").kernel
    vectors[7] = 0
    np.save(path, vectors)
    assert on_gpus(project, pretrained, "train.sparse_optimizer=partial_rowwise_adam").kernel
    with pytest.raises(rec.RecError, match="'item' starts with a row of zeros"):
        on_gpus(project, pretrained, "train.sparse_optimizer=lamb")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (["dense_optimizer=lazy_adam"], "lazy_adam trains only tables"),
        (["dense_optimizer={type: adagrad, lookup_decay: 1}"], "trains only tables with these options"),
        (["sparse_optimizer=lazy_adam", "sharding.user=data_parallel"], "lazy_adam has no unfused form"),
        (["sparse_optimizer.lookup_decay=1", "sharding.user=data_parallel"], "no unfused form with these"),
        (["sparse_optimizer.lookup_decay=1", "sparse_optimizer.weight_decay=1"], "exclude each other"),
    ],
)
def test_mistakes_are_refused(project, changes, message):
    with pytest.raises(rec.RecError, match=message):
        project.run(*(f"train.{change}" for change in changes))

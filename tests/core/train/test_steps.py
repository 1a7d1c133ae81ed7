"""What a training step does to the weights."""

import numpy as np
import pytest
import torch
from plain_model import initial_weights, plain_deepfm
from torch.nn import functional
from toy import HISTORY, JOB, exported_weights, rows

import rec
from rec.embedding.tables import Table

OPTIMIZERS = {
    "{type: sgd, lr: 0.5}": lambda weights: torch.optim.SGD(weights, 0.5),
    "{type: sgd, lr: 0.5, momentum: 0.8}": lambda weights: torch.optim.SGD(weights, 0.5, momentum=0.8),
    "{type: adagrad, lr: 0.1, eps: 0.01}": lambda weights: torch.optim.Adagrad(weights, 0.1, eps=0.01),
    "{type: adagrad, lr: 0.1, initial_accumulator_value: 0.3}": lambda weights: torch.optim.Adagrad(
        weights, 0.1, initial_accumulator_value=0.3
    ),
    "{type: adam, lr: 0.1, beta1: 0.5, beta2: 0.9, eps: 0.001}": lambda weights: torch.optim.Adam(
        weights, 0.1, (0.5, 0.9), eps=0.001
    ),
}


@pytest.mark.parametrize("extra", [[], [HISTORY]], ids=["pooled", "shared_with_sequence"])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_training_equals_a_plain_torch_model(project, optimizer, extra):
    project.write("train", rows(33))  # The last batch has one row.
    project.replace("train", "weight", [*project.train_rows["weight"].to_pylist()[:-1], 2.0])
    project.define(features=JOB["features"] + extra)
    job = project.job(
        "data.batch_size=16",
        "data.sample_weight_fields=[weight, price]",
        f"train.sparse_optimizer={optimizer}",
        f"train.dense_optimizer={optimizer}",
    )
    expected = {name: value.requires_grad_() for name, value in initial_weights(job).items()}
    reference = OPTIMIZERS[optimizer](list(expected.values()))
    for batch in rec.create_dataloader(job, "train"):
        logits, weight = plain_deepfm(expected, batch), batch.sample_weights["weight"]
        losses = functional.binary_cross_entropy_with_logits(
            logits, batch.labels["label"].float(), reduction="none"
        )
        reference.zero_grad()
        ((losses * weight).sum() / weight.sum()).backward()
        reference.step()

    torch.testing.assert_close(exported_weights(rec.run(job).export_dir), expected, atol=1e-5, rtol=1e-4)


def test_one_step_with_defaults_moves_every_weight(project):
    project.define(train={"num_steps": 1})
    before, after = initial_weights(project.job()), exported_weights(project.run().export_dir)
    assert [name for name in before if torch.equal(before[name], after[name])] == []
    assert after["tables.user"][:, 4].count_nonzero() == len(set(project.train_rows["user"].to_pylist()[:64]))


def test_it_overfits_a_tiny_set(project):
    tiny = rows(12).drop_columns("label").append_column("label", [[0, 1] * 6])
    project.write("train", tiny)
    project.write("eval", tiny)
    metrics = project.run(
        "train.num_steps=60", "train.eval_every_steps=60", "train.checkpoint.every_epochs=null"
    ).metrics
    assert metrics["auc"] == 1
    assert metrics["log_loss"] < 0.05


def test_a_batch_whose_weights_are_all_zero_changes_nothing(project):
    project.replace("train", "weight", np.zeros(640))
    job = project.job("data.sample_weight_fields=[weight]", "train.num_steps=1")
    torch.testing.assert_close(
        exported_weights(rec.run(job).export_dir), initial_weights(job), atol=0, rtol=0
    )


def test_tables_start_as_declared_however_they_are_cut(project):
    start = initial_weights(project.job("features.item.hash_bucket_size=100000"))["tables.item"]
    assert start[:, :4].std().item() == pytest.approx(0.01, rel=0.02)
    assert start[:, 4:].count_nonzero() == 0

    shard = torch.empty(20000, 4)
    Table("item", 100000, 4, 1, ()).initialize(shard, 60000, 2, seed=0)
    assert torch.equal(shard, start[60000:80000, 2:6])


def test_the_seed_decides_the_result(project):
    def weights(name, *overrides):
        return exported_weights(
            project.run_in(name, "data.shuffle=true", "model.dropout=0.3", *overrides).export_dir
        )

    first = weights("a")
    torch.testing.assert_close(weights("b"), first, atol=0, rtol=0)
    for name, change in enumerate(
        ["seed=1", "model.dropout=0", "data.shuffle=false", "data.shuffle_buffer_size=2"]
    ):
        assert not torch.equal(
            weights(str(name), change)["model.output.weight"], first["model.output.weight"]
        )

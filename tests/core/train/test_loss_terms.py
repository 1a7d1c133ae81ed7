"""A model's extra loss terms, and what it may read of its batch."""

import json

import numpy as np
import pyarrow as pa
import pytest
import torch
from cluster import run_on_ranks
from torch.nn import functional
from toy import Project, exported_weights

import rec

PLUGIN = """
import json
from pathlib import Path

import torch

import rec


class Probed(rec.RankModel):
    '''Only its extra terms use the probe, and the table of `hint`, which is looked up apart.'''

    @classmethod
    def groups(cls, config):
        return {"deep": rec.GroupKind.FLAT, "all": rec.GroupKind.FLAT}

    def __init__(self, config, inputs, outputs):
        super().__init__(config, inputs, outputs)
        self.weight = torch.nn.Parameter(torch.linspace(-1, 1, 4))
        self.probe = torch.nn.Parameter(torch.linspace(1, 2, 4))

    def predict(self, features):
        return features["deep"] @ self.weight

    def loss_terms(self, features, outputs):
        is_odd = features.ids("user").values[:, 0] % 2
        error = features.flat(["hint"]) @ self.probe - features.labels["label"] - is_odd
        return {"probe": error.square(), "small": 0.1 * outputs.square().mean()}


class Peeking(Probed):
    def predict(self, features):
        return super().predict(features) + features.labels["label"]


class Misshapen(Probed):
    def loss_terms(self, features, outputs):
        return {"wide": features["deep"]}


class Unnamed(Probed):
    def loss_terms(self, features, outputs):
        return outputs.mean()


class Infinite(Probed):
    def loss_terms(self, features, outputs):
        return {"ratio": outputs.square().mean() / 0}


class Lost(Probed):
    def loss_terms(self, features, outputs):
        return {"ids": features.ids("nobody")}


class Counting(Probed):
    def predict(self, features):
        counts = 1000 * features.ids("user").sum() + features.ids("hint").lengths.unsqueeze(1)
        return 0 * super().predict(features).unsqueeze(1) + counts / 1e4


class Tasks(rec.MultiTaskRank):
    def __init__(self, config, inputs, outputs):
        super().__init__(config, inputs, outputs)
        self.weights = torch.nn.Parameter(torch.eye(4)[:2])

    def predict(self, features):
        return list(self.weights @ features["deep"].T)

    def loss_terms(self, features, outputs):
        return {"gap": (outputs[0] - outputs[1]).square() * features.sample_weights["weight"]}


class Aligned:
    def item_vectors(self, items):
        return items

    def loss_terms(self, features, outputs):
        users, items = outputs
        assert torch.equal(features["item"], items)
        return {"aligned": (users - items).square().sum(1), "item": features.ids("item").sum()[:, 0]}


class Towers(Aligned, rec.MatchModel):
    def user_vectors(self, features):
        return features["user"]


class Markov(Aligned, rec.SequentialModel):
    def states(self, history):
        return history.values


@rec.hookimpl
def rec_components():
    models = [Probed, Peeking, Misshapen, Unnamed, Infinite, Lost, Counting, Tasks, Towers, Markov]
    return {"rec.models": {model.__name__.lower(): model for model in models}}


@rec.hookimpl
def rec_step(job, step):
    Path(job.model_dir, "step.json").write_text(json.dumps({"loss": step.loss} | step.loss_terms))
"""
VECTORS = np.random.default_rng(0).normal(size=(2, 6, 4)).astype(np.float32)
USER = {"name": "user", "type": "id", "num_buckets": 6, "embedding_dim": 4, "pretrained": "0.npy"}
HINT = USER | {"name": "hint", "sequence_length": 3, "pretrained": "1.npy"}
ROWS = {
    "user": [0, 1, 2, 3, 4, 5, 1],
    "item": [1, 0, 5, 5, 2, 3, 4],
    "hint": ["0", "1;2", "3", "4;5;0", "1", "2", "5;3"],
    "label": [1, 0, 0, 1, 1, 0, 1],
    "weight": [1.0, 2.0, 0.5, 1.0, 3.0, 1.0, 1.0],
}
SGD = {"type": "sgd", "lr": 0.5}
TRAIN = {"sparse_optimizer": SGD, "dense_optimizer": SGD, "tensorboard": False, "report": False}
DATA = {"train": "train.parquet", "label_fields": ["label"], "shuffle": False}


class Probe(Project):
    def __init__(self, folder):
        super().__init__(folder)
        (self.folder / "probed.py").write_text(PLUGIN)
        for index, vectors in enumerate(VECTORS):
            np.save(self.folder / f"{index}.npy", vectors)
        self.write("train", pa.table(ROWS))

    def define(self, **keys):
        usual = {
            "plugins": ["probed.py"],
            "data": DATA,
            "features": [USER, HINT],
            "feature_groups": {"deep": ["user"]},
            "model": "probed",
            "train": TRAIN,
        }
        super().define(**usual | keys)

    def last_step(self):
        return json.loads((self.model_dir / "step.json").read_text())


@pytest.fixture
def probe(tmp_path):
    return Probe(tmp_path)


def assert_one_plain_step(probe):
    users, hints = (torch.tensor(vectors, requires_grad=True) for vectors in VECTORS)
    weight, layer = torch.linspace(-1, 1, 4).requires_grad_(), torch.linspace(1, 2, 4).requires_grad_()
    ids, labels = torch.tensor(ROWS["user"]), torch.tensor(ROWS["label"]).float()
    hint = torch.stack([hints[[int(each) for each in row.split(";")]].mean(0) for row in ROWS["hint"]])
    logits = users[ids] @ weight
    terms = {
        "probe": (hint @ layer - labels - ids % 2).square().mean(),
        "small": 0.1 * logits.square().mean(),
    }
    loss = functional.binary_cross_entropy_with_logits(logits, labels) + sum(terms.values())
    loss.backward()

    logged = {name: value.item() for name, value in ({"loss": loss} | terms).items()}
    assert probe.last_step() == pytest.approx(logged, rel=1e-5)
    before = {"tables.user": users, "tables.hint": hints, "model.weight": weight, "model.probe": layer}
    expected = {name: value - 0.5 * value.grad for name, value in before.items()}
    # A table has a seventh row, for ids outside it.
    found = {name: value[:6] for name, value in exported_weights(probe.export).items()}
    torch.testing.assert_close(found, expected)


def test_terms_are_added_to_the_loss_and_shown(probe, capsys):
    probe.run("train.log_every_steps=1", "train.tensorboard=true")
    assert_one_plain_step(probe)
    terms = probe.last_step()
    assert f"(with probe {terms['probe']:.4g}, small {terms['small']:.4g})" in capsys.readouterr().err
    assert b"train/loss/probe" in next(probe.model_dir.glob("events.*")).read_bytes()


def test_unequal_batches_that_accumulate_make_the_same_step(probe):
    # A fused table would learn from each batch as it comes. In a first step, momentum changes nothing else.
    probe.run(
        "data.batch_size=3", "train.gradient_accumulation_steps=3", "train.sparse_optimizer.momentum=0.5"
    )
    assert_one_plain_step(probe)


def run_job(file, *overrides):
    rec.run(rec.load_job(file, overrides))


def test_a_rank_without_rows_changes_nothing(probe):
    run_on_ranks(2, run_job, probe.job_file, "data.batch_size=8", timeout=120)
    assert_one_plain_step(probe)


def test_ranks_with_unequal_rows_make_the_same_step(probe):
    probe.write("train", pa.table(ROWS), row_group_size=5)
    run_on_ranks(2, run_job, probe.job_file, "data.batch_size=8", timeout=120)
    assert_one_plain_step(probe)


def test_a_multi_task_model_has_terms_too(probe):
    data = DATA | {"label_fields": ["label", "again"], "sample_weight_fields": ["weight"]}
    probe.replace("train", "again", ROWS["label"])
    model = {"type": "tasks", "tasks": ["label", {"name": "again", "sample_weight": "weight"}]}
    probe.define(data=data, features=[USER], feature_groups={}, model=model)
    probe.run()
    users = VECTORS[0][ROWS["user"]]
    gap = np.mean((users[:, 0] - users[:, 1]) ** 2 * ROWS["weight"])
    assert probe.last_step()["gap"] == pytest.approx(gap, rel=1e-5)


@pytest.mark.parametrize("is_sequential", [False, True], ids=["towers", "sequential"])
def test_a_retrieval_model_is_given_each_rows_two_vectors(probe, is_sequential):
    user, item = USER | {"expression": "user:user"}, USER | {"name": "item", "pretrained": "1.npy"}
    probe.define(
        data={"train": "train.parquet"},
        retrieval={"item_id_field": "item", "sampler": {"type": "negative", "num_sample": 3}},
        features=[item, HINT | {"embedding_name": "item"} if is_sequential else user],
        feature_groups={},
        model={"type": "markov", "history": ["hint"]} if is_sequential else "towers",
    )
    probe.run()
    users = VECTORS[1][[int(row[0]) for row in ROWS["hint"]]] if is_sequential else VECTORS[0][ROWS["user"]]
    aligned = ((users - VECTORS[1][ROWS["item"]]) ** 2).sum(1).mean()
    assert probe.last_step()["aligned"] == pytest.approx(aligned, rel=1e-5)
    assert probe.last_step()["item"] == pytest.approx(np.mean(ROWS["item"]))


def test_ids_are_at_hand_in_prediction_even_for_a_tiled_user(probe):
    several = HINT | {"expression": "user:hint", "value_dim": 0, "separator": "|"}
    probe.define(model="counting", features=[USER, several])
    model = rec.load_model(probe.run().export_dir, trust_plugins=True)
    expected = torch.tensor([0.2003, 0.5003]).sigmoid().numpy()
    whole = model.predict(pa.table({"user": [2, 5], "hint": ["1|2;3"] * 2}))
    tiled = model.predict(pa.table({"user": [2, 5]}), user={"hint": "1|2;3"})
    np.testing.assert_allclose([whole["score"], tiled["score"]], [expected] * 2, atol=1e-6)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("peeking", "reads its batch's labels or weights while it predicts"),
        ("misshapen", r"the loss term 'wide' has shape \[7, 4\]"),
        ("unnamed", "loss_terms gave a Tensor"),
        ("infinite", "its term 'ratio' is inf"),
        ("lost", "the ids of 'nobody'"),
    ],
)
def test_a_mistake_is_named(probe, model, message):
    with pytest.raises(rec.RecError, match=message):
        probe.run(f"model={model}")

"""Vectors for numbers, variational dropout, and how tables start."""

import json

import numpy as np
import pyarrow as pa
import pytest
import torch
import yaml
from toy import JOB, exported_weights

import rec
from rec.embedding.tables import plan_tables

IDS = JOB["features"][:2]


def number(vector, **more):
    return {"name": "price", "type": "raw", "embedding_dim": 4, "number_vector": vector, **more}


def scores(project, export=None):
    return rec.load_model(export or project.export).predict(project.eval_rows)["score"].to_numpy()


def test_autodis_learns_a_curve_that_a_linear_vector_cannot(project):
    for name in ("train", "eval"):
        price = getattr(project, f"{name}_rows")["price"].to_numpy() * 4 - 2
        project.replace(name, "price", price)
        project.replace(name, "label", (abs(price) < 1).astype(int))
    model, aucs = {"type": "wide_and_deep", "hidden_units": []}, {}
    for vector in ("autodis", "linear"):
        project.define(features=[IDS[0], number(vector)], model=model)
        aucs[vector] = project.run_in(vector, "train.num_epochs=4").eval.metrics["auc"]
    assert aucs["autodis"] > 0.9
    assert aucs["linear"] < 0.65


def test_a_number_is_a_field_and_a_missing_one_has_a_vector_of_its_own(project):
    project.replace("train", "price", [None if row % 3 else row / 640 for row in range(640)])
    project.define(features=[*IDS, number("linear", name="keys.x", expression="price")])
    project.run()
    model = rec.load_model(project.export)
    assert model.network.head.layout.groups["fm"] == ["user", "item", "keys.x"]
    assert exported_weights(project.export)["model.number_vectors.of_keys%2Ex.weight"].shape == (4, 2)
    rows = pa.table({"user": [1, 1], "item": ["i1", "i1"], "price": [None, 0.0]})
    missing, zero = model.predict(rows)["score"].to_pylist()
    assert missing != pytest.approx(zero, abs=1e-4)


def test_they_resume_exactly_and_survive_a_warm_start_with_a_new_feature(project):
    model = {"type": "dcn_v2", "hidden_units": [8], "variational_dropout": {}}
    project.define(features=[*IDS, number("autodis")], model=model)
    project.run("train.num_steps=4")
    project.run("train.num_steps=8")
    project.run_in("whole", "train.num_steps=8")
    np.testing.assert_array_equal(scores(project), scores(project, project.folder / "whole/export"))

    project.define(features=[*JOB["features"][:3], number("autodis")], model=model)
    project.run_in(
        "warm", f"train.warm_start={project.export}", "train.num_steps=1", "train.dense_optimizer.lr=1e-9"
    )
    before, after = exported_weights(project.export), exported_weights(project.folder / "warm/export")
    for layer in ("hidden", "logits", "vectors"):
        name = f"model.number_vectors.of_price.{layer}.weight"
        torch.testing.assert_close(after[name], before[name])


def test_dropout_ranks_the_feature_that_decides_the_label_first(project, cli):
    project.replace("train", "label", project.train_rows["user"].to_numpy() % 2)
    project.define(model=JOB["model"] | {"variational_dropout": {"penalty": 0.02, "groups": ["deep", "fm"]}})
    project.run("train.num_epochs=6", "train.dense_optimizer.lr=0.05")
    rates = json.loads(cli("rank-features", project.export)[1])
    assert list(rates) == [each for each in rates if each in ("deep", "fm")]
    best, *others = rates["deep"].items()
    assert best[0] == "user"
    assert best[1] < 0.5 < min(rate for _, rate in others)
    chosen = yaml.safe_load(cli("rank-features", project.export, "--top", 1)[1])
    assert chosen["feature_groups"]["deep"] == ["user"]


def test_an_export_without_dropout_has_no_ranking(finished, cli):
    status, printed = cli("rank-features", finished.export)
    assert (status, "model.variational_dropout" in printed) == (2, True)


@pytest.mark.parametrize(
    ("init", "mean", "std", "largest"),
    [
        ({"type": "uniform", "low": 1, "high": 3}, 2, 3**-0.5, 3),
        ({"mean": -1, "std": 2}, -1, 2, None),
        ({"std": 1, "low": -1, "high": 1}, 0, 0.5396, 1),
        ({"std": 1, "scale_by": "dim"}, 0, 0.5, None),
        ({"std": 1, "scale_by": "rows"}, 0, 70001**-0.5, None),
        ({"type": "constant", "value": 0.25}, 0.25, 0, 0.25),
    ],
)
def test_a_table_starts_as_its_init_says_however_it_is_sharded(init, mean, std, largest):
    feature = {"name": "a", "type": "id", "num_buckets": 70000, "embedding_dim": 4, "init": init}
    (table,) = plan_tables(rec.DataParser.from_config([feature]).specs, {"a": 1})
    whole, shard = torch.empty(table.rows, table.width), torch.empty(9000, 4)
    table.initialize(whole, 0, 0, seed=0)
    table.initialize(shard, 60000, 2, seed=0)
    assert torch.equal(shard, whole[60000:69000, 2:6])
    assert float(whole[:, :4].mean()) == pytest.approx(mean, abs=0.01 * std + 1e-6)
    assert float(whole[:, :4].std()) == pytest.approx(std, rel=0.01)
    assert largest is None or whole.max() <= largest
    assert not whole[:, 4:].any()


@pytest.mark.parametrize(
    ("feature", "dropout", "message"),
    [
        (number("linear", embedding_dim=None), None, "needs an embedding_dim"),
        (number("linear", boundaries=[1]), None, "is for a dense feature"),
        (number("linear", sequence_length=3), None, "a sequence cannot have"),
        (number({"type": "linear", "buckets": 3}), None, "buckets has no effect"),
        (number("linear", init="constant"), None, "init has no effect"),
        (IDS[0] | {"name": "b", "init": "uniform"}, None, "both low and high"),
        (number("linear"), {"groups": ["dep"]}, "no group 'dep'"),
    ],
)
def test_mistakes_are_refused(project, cli, feature, dropout, message):
    project.define(features=[*IDS, feature], model=JOB["model"] | {"variational_dropout": dropout})
    status, printed = cli("check", project.job_file)
    assert status == 2
    assert message in printed

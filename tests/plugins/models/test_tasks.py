"""What the core does for each of several tasks, and for a model's histories."""

import json

import numpy as np
import pytest
import torch
from sklearn.metrics import mean_squared_error, roc_auc_score
from toy import HISTORY, JOB, exported_weights

import rec

CONSTANT = """
import torch, rec

class Constant(rec.MultiTaskRank):
    "Each task's output is one parameter, so a step shows the gradient of its loss."

    def __init__(self, config, inputs, outputs):
        super().__init__(config, inputs, outputs)
        self.values = torch.nn.Parameter(torch.full((len(outputs),), 0.5))

    def predict(self, features):
        return [value + 0 * features["deep"][:, :1] for value in self.values]

@rec.hookimpl
def rec_components():
    return {"rec.models": {"constant": Constant}}
"""
DATA = JOB["data"] | {"label_fields": ["label", "spend"], "sample_weight_fields": ["weight"]}
TASKS = [
    {"name": "click", "label": "label", "weight": 3, "sample_weight": "weight"},
    {"name": "spend", "loss": "l2", "metrics": ["mse"], "space": "label"},
]


@pytest.fixture
def project(project):
    for name in ("train", "eval"):
        rows = getattr(project, f"{name}_rows")
        project.replace(name, "spend", rows["price"].to_numpy() * rows["label"].to_numpy() + 0.1)
    (project.folder / "constant.py").write_text(CONSTANT)
    project.define(plugins=["constant.py"], data=DATA, model={"type": "constant", "tasks": TASKS})
    return project


def gradients(project, *overrides):
    plain = ["data.shuffle=false", "model.tasks.spend.loss={type: l2, scale_labels: false}"]
    result = project.run("train.num_steps=1", "train.dense_optimizer={type: sgd, lr: 1}", *plain, *overrides)
    return 0.5 - exported_weights(result.export_dir)["model.values"].numpy()


@pytest.mark.parametrize("outside", [0, 0.25])
def test_task_weights_sample_weights_and_spaces_meet_as_computed_by_hand(project, outside):
    label, weight, spend = (project.train_rows[name].to_numpy()[:64] for name in ("label", "weight", "spend"))
    click = 3 * np.average(1 / (1 + np.exp(-0.5)) - label, weights=weight)
    amount = np.average(2 * (0.5 - spend), weights=np.where(label, 1, outside))
    found = gradients(project, f"model.tasks.spend.out_of_space_weight={outside}")
    np.testing.assert_allclose(found, [click, amount], rtol=1e-5)


def test_a_task_with_no_weight_in_a_batch_leaves_the_others_alone(project):
    project.replace("train", "label", np.zeros(640, int))
    np.testing.assert_allclose(gradients(project), [3 / (1 + np.exp(-0.5)), 0], rtol=1e-5)


def test_each_task_has_its_own_scores_and_metrics_within_its_space(project):
    project.define(data=DATA, model={"type": "mmoe", "tasks": TASKS})
    result = project.run("train.early_stopping.metric=mse_spend", "data.eval_batch_size=3")
    rows, scores = project.eval_rows, rec.load_model(result.export_dir).predict(project.eval_rows)
    clicked = rows["label"].to_numpy() > 0
    assert scores.column_names == ["score_click", "score_spend"]
    assert list(result.metrics) == ["auc_click", "log_loss_click", "mse_spend"]
    assert result.metrics["auc_click"] == pytest.approx(
        roc_auc_score(clicked, scores["score_click"], sample_weight=rows["weight"]), abs=1e-3
    )
    expected = mean_squared_error(rows["spend"].filter(clicked), scores["score_spend"].filter(clicked))
    assert result.metrics["mse_spend"] == pytest.approx(expected, rel=1e-4)


def test_without_tasks_each_label_is_one(project):
    project.define(data=JOB["data"] | {"label_fields": ["label", "spend"]}, model="shared_bottom", loss="l2")
    project.run("metrics=[{type: mae, slice_by: label}]")
    names = json.loads((project.model_dir / "metrics.json").read_text())["metrics"]
    assert {"mae_label", "mae_spend", "mae_spend/label=1"} <= set(names)
    assert [task.name for task in rec.load_job(project.model_dir / "job.yaml").model.tasks] == [
        "label",
        "spend",
    ]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.tasks.click.label=lable", "'lable' is not in data.label_fields"),
        ("model.tasks.spend.space=seen", "'seen' is not in data.label_fields"),
        ("model.tasks.click.sample_weight=w", "'w' is not in data.sample_weight_fields"),
        ("model.tasks.click.sample_weight=null", "no task uses these weights"),
        ("model.tasks.click.out_of_space_weight=1", "has no effect without a space"),
        ("model.tasks.click.name=spend", "2 tasks are named 'spend'"),
        ("model={type: mmoe, gate: {norm: batch}}", "norm has no effect without hidden_units"),
        ("model.type=esmm", "esmm cannot learn with l2"),
        ("model.tasks.spend.metrics=[auc]", "'auc' needs one probability"),
    ],
)
def test_tasks_that_cannot_work_are_refused(project, override, message):
    with pytest.raises(rec.RecError, match=message):
        project.job(override)


def test_a_metric_without_a_direction_cannot_be_watched(project):
    with pytest.raises(rec.RecError, match="'calibration_ratio_click' is better neither higher nor lower"):
        project.job("metrics=[calibration_ratio]", "train.early_stopping.metric=calibration_ratio_click")


def test_rows_outside_a_space_do_not_sway_a_loss_over_groups(project):
    project.replace("train", "bought", project.train_rows["user"].to_numpy() % 3 == 0)
    project.replace("train", "session", np.arange(640) // 8)
    task = {"name": "bought", "space": "label", "loss": {"type": "jrc", "grouping_key": "session"}}
    data = JOB["data"] | {"label_fields": ["label", "bought"], "eval": None}
    project.define(data=data, model={"type": "shared_bottom", "tasks": [task]})
    job = project.job()
    (task,), batch = rec.create_task(job).create_targets(), next(iter(rec.create_dataloader(job, "train")))
    outputs = torch.randn(64, 2, generator=torch.Generator().manual_seed(0), requires_grad=True)
    task.total_loss(outputs, batch).backward()
    assert torch.equal(outputs.grad.any(dim=1), batch.labels["label"] > 0)


def with_history(project, **sequence):
    sequence = {"history": ["history"], "query": ["item"]} | sequence
    others = HISTORY | {"name": "shorter", "sequence_length": 2}
    features = [*JOB["features"], HISTORY, *([others] if "shorter" in sequence["history"] else [])]
    project.define(features=features, model=JOB["model"] | {"sequences": [sequence]})


@pytest.mark.parametrize(
    ("sequence", "message"),
    [
        ({"history": ["item"]}, "'item' is not a sequence"),
        ({"query": ["history"]}, "'history' is a sequence"),
        ({"query": ["itme"]}, "Did you mean 'item'"),
        ({"query": []}, "the encoder din needs a query"),
        ({"encoder": "pooling"}, "the encoder pooling takes no query"),
        ({"group": "fm"}, "no such group of the model can take an encoded history"),
        ({"history": ["history", "shorter"]}, "items of 'history' and 2 of 'shorter'"),
    ],
)
def test_histories_that_do_not_fit_are_refused(project, sequence, message):
    with_history(project, **sequence)
    with pytest.raises(rec.RecError, match=message):
        project.run()


def test_max_length_keeps_the_start_of_a_history(project):
    with_history(project, max_length=2)
    rows = project.eval_rows.take([0, 0, 0]).drop_columns("history")
    rows = rows.append_column("history", [["i1;i2", "i1;i2;i3", "i2;i3"]])
    same, longer, other = rec.load_model(project.run().export_dir).predict(rows)["score"].to_pylist()
    assert longer == pytest.approx(same, abs=1e-7)
    assert abs(other - same) > 1e-4


@pytest.mark.parametrize("added", [[], [{"name": "row", "type": "raw"}]], ids=["same", "feature_added"])
def test_a_warm_start_keeps_tasks_and_encoders(project, added):
    model = {"type": "mmoe", "tasks": TASKS, "sequences": [{"history": ["history"], "query": ["item"]}]}
    project.define(data=DATA, features=[*JOB["features"], HISTORY], model=model)
    source = project.run_in("source").export_dir
    project.define(data=DATA, features=[*added, *JOB["features"], HISTORY], model=model)
    still = ["train.num_steps=1", "train.dense_optimizer.lr=1e-12", "train.sparse_optimizer.lr=1e-12"]
    warm = project.run(f"train.warm_start={source}", *still).export_dir
    found, expected = (rec.load_model(each).predict(project.eval_rows).to_pydict() for each in (warm, source))
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)

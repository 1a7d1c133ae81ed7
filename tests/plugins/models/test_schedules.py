"""Learning-rate schedules: their values, and that they reach every weight."""

import json

import pytest
import torch
from plain_model import initial_weights, plain_deepfm
from torch.nn import functional
from toy import exported_weights, rows

import rec
from rec.checkpoint.state import Reading, RunState
from rec.train.optimizers import learning_rate

LISTENER = """
import json, pathlib, rec

@rec.hookimpl
def rec_step(job, step):
    with pathlib.Path(job.model_dir, "rates").open("a") as file:
        print(json.dumps(step.learning_rates), file=file)
"""


@pytest.fixture
def project(project):
    project.write("train", rows(128))
    (project.folder / "listener.py").write_text(LISTENER)
    project.define(plugins=["listener.py"])
    return project


def rates_used(model_dir, name):
    return [json.loads(line)[name] for line in (model_dir / "rates").read_text().splitlines()]


def scheduled(project, schedule):
    return project.job(f"train.dense_optimizer={{lr: 1, schedule: {schedule}}}").train.dense_optimizer


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("constant", [1, 1]),
        ("{type: constant, warmup: 3}", [0.25, 0.5, 0.75, 1, 1]),
        ("{type: exponential, period: 2, factor: 0.5, min_lr: 0.2}", [1, 1, 0.5, 0.5, 0.25, 0.25, 0.2]),
        ("{type: exponential, period: 2, factor: 0.25, staircase: false}", [1, 0.5, 0.25, 0.125]),
        ("{type: manual, milestones: [1, 3], rates: [2, 0.1]}", [1, 2, 2, 0.1, 0.1]),
        ("{type: cosine, period: 3, min_lr: 0.2}", [1, 0.8, 0.4, 0.2, 0.2]),
        ("{type: cosine, period: 2, warmup: 2, warmup_lr: 0.2}", [0.2, 0.6, 1, 0.5, 0, 0]),
        ("{type: cosine_restarts, period: 2}", [1, 0.5, 1, 0.5, 1]),
        ("{type: cosine_restarts, period: 1, period_factor: 3}", [1, 1, 0.75, 0.25, 1]),
    ],
)
def test_rates_by_hand(project, schedule, expected):
    optimizer = scheduled(project, schedule)
    rates = [learning_rate(optimizer, RunState(step), {}) for step in range(len(expected))]
    assert rates == pytest.approx(expected)


@pytest.mark.parametrize(
    ("options", "higher_is_better", "expected"),
    [
        ("patience: 1", True, [1, 1, 1, 0.5, 0.25, 0.25]),
        ("patience: 1", False, [1, 1, 0.5, 0.25, 0.25, 0.125]),
        ("patience: 2", True, [1, 1, 1, 1, 0.5, 0.5]),
        ("min_delta: 1.5, min_lr: 0.2", True, [1, 1, 0.5, 0.25, 0.2, 0.2]),
        ("warmup: 3", True, [0.25, 0.5, 0.75, 1, 1, 1]),
    ],
)
def test_a_plateau_shrinks_the_rate(project, options, higher_is_better, expected):
    optimizer = scheduled(project, f"{{type: plateau, metric: auc, factor: 0.5, {options}}}")
    readings = [Reading(step, 1, value) for step, value in enumerate([2, 3, 3, 1, 4], 1)]
    states = [RunState(step, readings={"auc": readings[:step]}) for step in range(6)]
    assert [learning_rate(optimizer, state, {"auc": higher_is_better}) for state in states] == expected


@pytest.mark.parametrize("sharding", ["table_wise", "data_parallel"])
def test_schedules_reach_layers_groups_and_tables(project, sharding):
    job = project.job(
        "data.shuffle=false",
        "train.num_epochs=2",
        f"train.sharding={{'*': {sharding}}}",
        "train.dense_optimizer={type: sgd, lr: 0.4, schedule: {type: cosine, period: 2, by_epoch: true}}",
        "train.sparse_optimizer={type: sgd, lr: 0.8, schedule: {type: cosine, period: 2, warmup: 1}}",
        "train.parameter_groups=[{pattern: bias,"
        " optimizer: {type: sgd, lr: 0.4, schedule: {type: constant, warmup: 3}}}]",
    )
    rates = {"dense": [0.4, 0.4, 0.2, 0.2], "sparse": [0.4, 0.8, 0.4, 0], "group_0": [0.1, 0.2, 0.3, 0.4]}
    weights = {name: value.requires_grad_() for name, value in initial_weights(job).items()}
    for step, batch in enumerate(2 * list(rec.create_dataloader(job, "train"))):
        labels = batch.labels["label"].float()
        functional.binary_cross_entropy_with_logits(plain_deepfm(weights, batch), labels).backward()
        for name, weight in weights.items():
            kind = "sparse" if "tables" in name else "group_0" if "bias" in name else "dense"
            weight.data -= rates[kind][step] * weight.grad
            weight.grad = None

    torch.testing.assert_close(exported_weights(rec.run(job).export_dir), weights, atol=1e-5, rtol=1e-4)
    for name, expected in rates.items():
        assert rates_used(project.model_dir, name) == pytest.approx(expected)


def test_a_resumed_run_keeps_its_schedules(project):
    same = [
        "train.dense_optimizer.schedule={type: cosine_restarts, period: 3, warmup: 2}",
        "train.sparse_optimizer.schedule={type: plateau, metric: log_loss, factor: 0.5, min_delta: 9}",
    ]
    unbroken = project.run_in("unbroken", *same, "train.num_steps=8")
    for steps in (3, 4, 8):  # Within an epoch, and on its last step.
        resumed = project.run(*same, f"train.num_steps={steps}")
    assert rates_used(project.model_dir, "sparse") == [0.1] * 4 + [0.05] * 2 + [0.025] * 2
    torch.testing.assert_close(
        exported_weights(resumed.export_dir), exported_weights(unbroken.export_dir), atol=0, rtol=0
    )
    with pytest.raises(rec.RecError, match="begun by another job"):
        project.run(*same, "train.num_steps=9", f"data.eval={project.folder / 'train.parquet'}")


@pytest.mark.parametrize(
    ("schedule", "others", "message"),
    [
        ("{type: cosine, period: 5, min_lr: 1}", [], "schedule.min_lr.*above the optimizer's lr"),
        ("{type: constant, warmup_lr: 0.1}", [], "no warm-up"),
        ("{type: manual, milestones: [2, 2], rates: [1, 1]}", [], "later than the one before"),
        ("{type: manual, milestones: [2], rates: [1, 1]}", [], "2 for 1 milestone"),
        ("{type: plateau, metric: auk}", [], "no metric 'auk'"),
        ("{type: plateau, metric: auc}", ["data.eval=null"], "needs rows to evaluate on"),
    ],
)
def test_mistakes_are_refused(project, schedule, others, message):
    with pytest.raises(rec.RecError, match=message):
        project.run(f"train.dense_optimizer.schedule={schedule}", *others)

"""Metrics of the training rows."""

import re

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score
from toy import JOB

import rec

STILL = ["train.dense_optimizer.lr=1e-12", "train.sparse_optimizer.lr=1e-12", "data.shuffle=false"]


def test_each_window_is_measured_and_smoothed(project, cli):
    grouped = {"type": "grouped_auc", "grouping_key": "weight"}
    watched = {"names": ["auc", "grouped_auc"], "decay": 0.75}
    project.define(
        metrics=["auc", "mse", grouped], train=JOB["train"] | {"metrics": watched, "log_every_steps": 5}
    )
    status, printed = cli("run", project.job_file, *STILL)
    assert status == 0

    rows = project.train_rows
    labels, scores = (
        rows["label"].to_numpy(),
        rec.load_model(project.export).predict(rows)["score"].to_numpy(),
    )
    first, second = (roc_auc_score(labels[part], scores[part]) for part in (slice(320), slice(320, None)))
    groups = [np.flatnonzero(rows["weight"].to_numpy()[:320] == weight) for weight in range(4)]
    lines = re.findall(r"epoch 1/1  loss \S+  auc (\S+)  grouped_auc (\S+)  [\d,]+ rows/s", printed)
    assert [float(line[0]) for line in lines] == pytest.approx(
        [first, 0.75 * first + 0.25 * second], abs=2e-4
    )
    within = np.mean([roc_auc_score(labels[each], scores[each]) for each in groups])
    assert float(lines[0][1]) == pytest.approx(within, abs=2e-4)


def test_a_metric_that_the_job_lacks_is_refused(project, cli):
    status, printed = cli("check", project.job_file, "train.metrics=[mae]")
    assert status == 2
    assert "no metric 'mae'" in printed

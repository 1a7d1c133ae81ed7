"""Losses and metrics in whole runs."""

import json

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from sklearn import metrics as sk

import rec


def relabel(project, rule):
    for name in ("train", "eval"):
        project.replace(name, "label", rule(getattr(project, f"{name}_rows").to_pandas()))
    return project.eval_rows["label"].to_numpy()


def scores_of(project):
    return np.array(rec.load_model(project.export).predict(project.eval_rows)["score"].to_pylist())


def test_classes_are_learnt_and_scored_as_lists_that_sum_to_one(project, cli):
    labels = relabel(project, lambda rows: rows.user % 3)
    project.define(loss={"type": "softmax_cross_entropy", "num_classes": 3})
    metrics, scores = project.run("train.num_epochs=4").metrics, scores_of(project)
    np.testing.assert_allclose(scores.sum(axis=1), np.ones(200), atol=1e-6)
    assert metrics["accuracy"] == sk.accuracy_score(labels, scores.argmax(axis=1)) > 0.9
    assert metrics["log_loss"] == pytest.approx(-np.log(scores[np.arange(200), labels]).mean(), abs=1e-5)

    source, parquet, csv = (project.folder / name for name in ("eval.parquet", "out.parquet", "out.csv"))
    for sink in (parquet, csv):
        assert cli("predict", project.export, "--input", source, "--output", sink)[0] == 0
    np.testing.assert_allclose(pq.read_table(parquet)["score"].to_pylist(), scores, atol=1e-6)
    cells = pd.read_csv(csv).score.str.split("\x03", expand=True)
    np.testing.assert_allclose(cells.astype(float), scores, atol=1e-6)


def test_a_label_beyond_the_classes_stops_the_run(project):
    relabel(project, lambda rows: rows.user % 4)
    project.define(loss={"type": "softmax_cross_entropy", "num_classes": 3})
    with pytest.raises(rec.RecError, match="the label 3 is out of range"):
        project.run()


def test_regression_learns_values_beyond_zero_and_one(project):
    labels = relabel(project, lambda rows: 4.0 * (rows.user % 2) - 2 + rows.price)
    project.define(loss="l2")
    metrics, scores = project.run("train.num_epochs=4").metrics, scores_of(project)
    assert metrics == pytest.approx(
        {"mse": sk.mean_squared_error(labels, scores), "mae": sk.mean_absolute_error(labels, scores)},
        abs=1e-5,
    )
    assert metrics["mse"] < labels.var() / 4


def test_jrc_groups_by_a_column_that_is_no_feature_and_that_scoring_does_not_need(project):
    project.replace("train", "session", [f"s{row % 9}" if row % 10 else None for row in range(640)])
    project.define(loss={"type": "jrc", "grouping_key": "session"})
    auc = project.run("train.num_epochs=3").metrics["auc"]
    assert auc == pytest.approx(sk.roc_auc_score(project.eval_rows["label"], scores_of(project)), abs=1e-3)
    assert auc > 0.7


def test_slices_reach_metrics_json(project):
    segments = np.array(["new", "old", "null"])[np.arange(200) % 3]
    project.replace("eval", "segment", [None if each == "null" else str(each) for each in segments])
    project.define(metrics=[{"type": "auc", "slice_by": "segment"}])
    project.run()
    labels, scores = project.eval_rows["label"].to_numpy(), scores_of(project)
    parts = {"auc": slice(None)} | {f"auc/segment={each}": segments == each for each in set(segments)}
    assert json.loads((project.model_dir / "metrics.json").read_text())["metrics"] == pytest.approx(
        {name: sk.roc_auc_score(labels[rows], scores[rows]) for name, rows in parts.items()}, abs=1e-3
    )

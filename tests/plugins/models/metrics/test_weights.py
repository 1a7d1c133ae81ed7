"""Metrics follow sample weights."""

import json

import numpy as np
import pyarrow as pa
import pytest
from plugins.models.metrics.measuring import metric_set
from plugins.models.retrieval.shop import Shop
from sklearn import metrics as sk
from toy import JOB

import rec
from rec.metrics.ranking import as_ranking, as_truth
from rec.runtime.world import World

RANDOM = np.random.default_rng(0)
ROWS = 600
SCORES, LABELS = RANDOM.integers(1, 40, ROWS) / 40, RANDOM.integers(0, 2, ROWS)
CHANCES, CLASSES = RANDOM.dirichlet(np.ones(4), ROWS), RANDOM.integers(0, 4, ROWS)
USERS, WEIGHTS = RANDOM.integers(0, 12, ROWS), RANDOM.random(ROWS) * RANDOM.integers(0, 4, ROWS)
WEIGHTED = "data.sample_weight_fields=[weight]"

WORST = """
import rec

class Worst(rec.BaseMetric):
    higher_is_better = False
    kinds = ("probability",)

    def measure(self, predictions, labels, columns):
        return float(abs(predictions - labels).max())

    def merge(self, states):
        return max(states)

    def finish(self, state):
        return rec.MetricValue(state)

@rec.hookimpl
def rec_components():
    return {"rec.metrics": {"worst": Worst}}
"""


def values(metric, scores=SCORES, labels=LABELS, weights=WEIGHTS, users=USERS):
    metrics, columns = metric_set(metric), pa.record_batch({"user": users})
    for rows in np.array_split(np.arange(len(labels)), 7):
        metrics.update(
            scores[rows], labels[rows], columns.take(rows), weights if weights is None else weights[rows]
        )
    return list(metrics.compute(World())[0].values())


def normalized_entropy(labels, scores, sample_weight):
    guess = np.full(ROWS, np.average(labels, weights=sample_weight))
    return np.divide(*(sk.log_loss(labels, each, sample_weight=sample_weight) for each in (scores, guess)))


@pytest.mark.parametrize(
    ("metric", "reference"),
    [
        ("auc", sk.roc_auc_score),
        ("pr_auc", sk.average_precision_score),
        ("log_loss", sk.log_loss),
        ("normalized_entropy", normalized_entropy),
        ("mse", sk.mean_squared_error),
        ("mae", sk.mean_absolute_error),
        ("accuracy", lambda labels, scores, **weights: sk.accuracy_score(labels, scores > 0.5, **weights)),
        (
            "calibration_ratio",
            lambda labels, scores, sample_weight: scores @ sample_weight / (labels @ sample_weight),
        ),
    ],
)
def test_a_metric_and_its_slices_agree_with_scikit_learn(metric, reference):
    overall, first_slice, *_ = values({"type": metric, "slice_by": "user"})
    assert overall == pytest.approx(reference(LABELS, SCORES, sample_weight=WEIGHTS))
    assert first_slice == pytest.approx(reference(LABELS, SCORES, sample_weight=WEIGHTS * (USERS == 0)))
    assert values({"type": metric, "weighted": False}) == pytest.approx(
        [reference(LABELS, SCORES, sample_weight=np.ones(ROWS))]
    )


@pytest.mark.parametrize(
    ("metric", "reference", "options"),
    [
        ("log_loss", sk.log_loss, {}),
        ({"type": "accuracy", "top_k": 2}, sk.top_k_accuracy_score, {"k": 2}),
        ("multiclass_auc", sk.roc_auc_score, {"multi_class": "ovr"}),
        (
            {"type": "multiclass_auc", "average": "weighted"},
            sk.roc_auc_score,
            {"multi_class": "ovr", "average": "weighted"},
        ),
    ],
)
def test_metrics_of_classes_agree_with_scikit_learn(metric, reference, options):
    expected = reference(CLASSES, CHANCES, sample_weight=WEIGHTS, **options)
    assert values(metric, CHANCES, CLASSES) == pytest.approx([expected])


@pytest.mark.parametrize("weighting", ["equal", "rows"])
def test_grouped_auc_weighs_the_pairs_within_each_group(weighting):
    aucs = [sk.roc_auc_score(LABELS, SCORES, sample_weight=WEIGHTS * (user == USERS)) for user in range(12)]
    expected = np.average(aucs, weights=np.bincount(USERS, WEIGHTS) if weighting == "rows" else None)
    assert values({"type": "grouped_auc", "grouping_key": "user", "weighting": weighting}) == pytest.approx(
        [expected]
    )


@pytest.mark.parametrize("k", [None, 5])
def test_ndcg_restores_sampled_negatives_and_weighs_whole_groups(k):
    def of_groups(rows):
        groups = [rows[USERS[rows] == user] for user in range(12)]
        return [sk.ndcg_score([LABELS[each]], [SCORES[each]], k=k) for each in groups]

    metric, copies = {"type": "ndcg", "grouping_key": "user", "k": k}, np.where(LABELS, 1, 3)
    restored = np.mean(of_groups(np.repeat(np.arange(ROWS), copies)))
    assert values(metric, weights=copies / 1000) == pytest.approx([restored])
    by_user = np.average(of_groups(np.arange(ROWS)), weights=np.arange(12))
    assert values(metric, weights=USERS.astype(float)) == pytest.approx([by_user])


def test_ndcg_takes_a_row_that_stands_for_millions():
    found = values(
        {"type": "ndcg", "grouping_key": "user"},
        np.array([0.9, 0.1]),
        np.array([0, 1]),
        np.array([1e8, 1]),
        [0, 0],
    )
    assert found == pytest.approx([1 / np.log2(1e8 + 2)], rel=1e-4)


@pytest.mark.parametrize("metric", ["recall", "hit_rate", "ndcg", "mrr", "coverage"])
def test_a_ranking_row_counts_as_often_as_its_weight(metric):
    random = np.random.default_rng(1)
    ranking = as_ranking(random.integers(0, 5000, (ROWS, 10)), random.random((ROWS, 10)) < 0.1)
    truth, copies = as_truth(ranking["hit"].sum(axis=1) + 1, 5000), random.integers(0, 4, ROWS)
    rows = np.repeat(np.arange(ROWS), copies)
    repeated = values(f"{metric}_at_k", ranking[rows], truth[rows], None, USERS[rows])
    assert values(f"{metric}_at_k", ranking, truth, copies.astype(float)) == pytest.approx(repeated)


def test_a_run_follows_the_weights_of_rows_that_have_them_and_says_where_it_cannot(project, cli):
    (project.folder / "worst.py").write_text(WORST)
    project.write("test", project.eval_rows.drop_columns("weight"))
    project.define(
        plugins=["worst.py"],
        metrics=["calibration_ratio", "worst"],
        data=JOB["data"] | {"test": "test.parquet"},
    )
    _, printed = cli("run", project.job_file, WEIGHTED)
    scores = rec.load_model(project.export).predict(project.eval_rows)["score"].to_numpy()
    labels, weights = (project.eval_rows[name].to_numpy() for name in ("label", "weight"))
    worst, saved = abs(scores - labels).max(), json.loads((project.model_dir / "metrics.json").read_text())
    assert saved["eval"]["metrics"] == pytest.approx(
        {"calibration_ratio": scores @ weights / (labels @ weights), "worst": worst}, rel=1e-5
    )
    assert saved["metrics"] == pytest.approx(
        {"calibration_ratio": scores.sum() / labels.sum(), "worst": worst}, rel=1e-5
    )
    assert "worst: not weighted by 'weight'" in printed
    assert "data.test has no weight column 'weight'" in printed


def test_each_task_follows_its_own_weights_within_its_space(project):
    for name in ("train", "eval"):
        project.replace(name, "cheap", getattr(project, f"{name}_rows")["price"].to_numpy() < 0.6)
    tasks = [
        {"name": "a", "label": "label", "sample_weight": "weight", "space": "cheap"},
        {"name": "b", "label": "label", "sample_weight": "row"},
        {"name": "c", "label": "label"},
    ]
    data = JOB["data"] | {"label_fields": ["label", "cheap"], "sample_weight_fields": ["weight", "row"]}
    project.define(
        data=data, model={"type": "shared_bottom", "hidden_units": [8], "tasks": tasks}, metrics=["mse"]
    )
    result, rows = project.run(), project.eval_rows.to_pandas()
    scores = rec.load_model(result.export_dir).predict(project.eval_rows)
    expected = {
        f"mse_{name}": sk.mean_squared_error(rows.label, scores[f"score_{name}"], sample_weight=weights)
        for name, weights in {"a": rows.weight * rows.cheap, "b": rows.row, "c": None}.items()
    }
    assert result.metrics == pytest.approx(expected, rel=1e-5)


def test_a_retrieval_run_follows_the_weights(tmp_path):
    shop, copies = Shop(tmp_path), [3, 0, 1, 2, 1, 5, 1, 4]
    shop.define(metrics=["mrr@12"])
    shop.replace("eval", "weight", copies)
    shop.write("test", shop.eval_rows.take(np.repeat(np.arange(8), copies)).drop_columns("weight"))
    shop.run(WEIGHTED, "data.label_fields=[label]", f"data.test={tmp_path}/test.parquet")
    saved = json.loads((shop.model_dir / "metrics.json").read_text())
    assert saved["eval"]["metrics"] == pytest.approx(saved["metrics"])


def test_the_report_follows_the_weights(project):
    result, rows = project.run(WEIGHTED, "train.report=true"), project.eval_rows.to_pandas()
    scores = rec.load_model(result.export_dir).predict(project.eval_rows)["score"].to_numpy()
    page = (project.model_dir / "report.html").read_text()
    assert f"AUC {sk.roc_auc_score(rows.label, scores, sample_weight=rows.weight):.4f}" in page
    assert f"the rows show {np.average(rows.label, weights=rows.weight):.4g}." in page
    assert "Rows count by their weight in weight." in page

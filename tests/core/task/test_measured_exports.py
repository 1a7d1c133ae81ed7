"""An export is measured as its job is, and as scikit-learn measures the scores that it serves."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest
from sklearn.metrics import log_loss, mean_squared_error, roc_auc_score
from toy import JOB, Project

import rec
from rec.cli.main import main

ODD = """
import rec
from rec_models.metrics.summed import LogLoss

@rec.hookimpl
def rec_components():
    return {"rec.metrics": {"odd": type("Odd", (LogLoss,), {})}}
"""


@pytest.fixture
def printed(capsys):
    def run(*arguments):
        capsys.readouterr()
        assert main(["eval", *map(str, arguments)]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def test_an_export_prints_what_its_job_does(finished, printed, bucket):
    of_job, rows = printed(finished.job_file), finished.folder / "eval.parquet"
    expected = of_job | {"metrics": pytest.approx(of_job["metrics"])}
    assert printed(finished.export, "--input", rows) == expected
    assert main(["publish", str(finished.export), str(bucket)]) == 0
    assert printed(bucket, "--input", rows) == expected
    assert rec.evaluate(finished.job()).metrics == of_job["metrics"]


def test_narrow_tables_are_measured_as_they_are_served(finished):
    rows, job = finished.eval_rows, finished.job("export.tables=int8")
    model = rec.load_model(rec.task.export(job))
    scores = np.asarray(model.predict(rows)["score"], np.float64)
    for given in (rows, rows.to_pandas()):
        found = rec.evaluate(model, given).metrics
        assert found["log_loss"] == pytest.approx(log_loss(rows["label"], scores), abs=1e-8)
        assert found["auc"] == pytest.approx(roc_auc_score(rows["label"], scores), abs=1e-3)
    assert found["log_loss"] != pytest.approx(rec.evaluate(job).metrics["log_loss"], abs=1e-7)


def test_outcomes_count_rows_over_batches_and_keep_columns(finished):
    model, rows = rec.load_model(finished.export), pa.concat_tables([finished.eval_rows] * 25)
    measuring = model.measuring(["mse"])
    assert measuring.user_id_field == "user"
    assert measuring.targets == model.measuring().targets == [rec.MeasuredTarget("", "probability", "label")]
    outcomes = [outcome for (outcome,) in measuring.outcomes(rows, keep=["row"])]
    assert len(outcomes) > 1
    assert np.concatenate([each.rows for each in outcomes]).tolist() == list(range(5000))
    assert np.concatenate([each.columns["row"] for each in outcomes]).tolist() == rows["row"].to_pylist()
    scores = np.concatenate([each.predictions for each in outcomes])
    assert scores == pytest.approx(model.predict(rows)["score"].to_pylist(), abs=1e-6)


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    """Three tasks, with a space, weights, named labels, a label in large units, classes and slices."""
    project = Project(tmp_path_factory.mktemp("tasks"))
    for name in ("train", "eval"):
        rows = getattr(project, f"{name}_rows")
        project.replace(name, "seen", np.where(np.asarray(rows["row"]) % 3, "shown", "hidden"))
        project.replace(name, "spent", 1000 * np.asarray(rows["price"]) + 5000)
        project.replace(name, "kind", np.asarray(rows["user"]) % 3)
    data = {
        "label_fields": ["label", "seen", "spent", "kind"],
        "label_values": {"seen": {"shown": 1, "hidden": 0}},
        "sample_weight_fields": ["weight"],
    }
    tasks = [
        {"name": "click", "label": "label", "space": "seen", "sample_weight": "weight"},
        {"name": "spent", "loss": "l2", "metrics": ["mse"]},
        {
            "name": "kind",
            "loss": {"type": "softmax_cross_entropy", "num_classes": 3},
            "metrics": ["accuracy"],
        },
    ]
    metrics = [{"type": "log_loss", "slice_by": "kind"}, {"type": "grouped_auc", "grouping_key": "item"}]
    project.define(data=JOB["data"] | data, model={"type": "shared_bottom", "tasks": tasks}, metrics=metrics)
    project.result = project.run()
    return project


def test_several_tasks_are_measured_as_in_their_run(tasks):
    model, rows = rec.load_model(tasks.export), tasks.eval_rows.to_pandas()
    found, scores = rec.evaluate(model, tasks.folder / "eval.parquet"), model.predict(rows).to_pandas()
    assert found.metrics == pytest.approx(tasks.result.eval.metrics, rel=1e-5)
    assert (found.rows, found.notes) == (200, tasks.result.eval.notes)
    own = (rows["seen"] == "shown") & (rows["kind"] == 1)
    expected = log_loss(rows["label"][own], scores["score_click"][own], sample_weight=rows["weight"][own])
    assert found.metrics["log_loss_click/kind=1"] == pytest.approx(expected, rel=1e-5)
    assert found.metrics["mse_spent"] == pytest.approx(
        mean_squared_error(rows["spent"], scores["score_spent"])
    )
    assert model.measuring().user_id_field == "user"
    ((click, spent, _),) = model.measuring().outcomes(rows)
    assert (click.rows.tolist(), len(spent.rows)) == (np.flatnonzero(rows["seen"] == "shown").tolist(), 200)


def test_other_metrics_go_to_the_tasks_that_they_fit(tasks):
    found = rec.evaluate(
        rec.load_model(tasks.export), tasks.eval_rows.drop_columns("weight"), metrics=["auc"]
    )
    assert "auc_click" in found.metrics
    assert not {"auc_spent", "mse_spent"} & found.metrics.keys()
    assert "click: the input has no weight column 'weight', so each of its rows counts once" in found.notes


def test_a_file_without_a_header_is_read_as_the_jobs_was(finished, printed):
    rows, folder = finished.eval_rows, finished.folder
    pyarrow.csv.write_csv(
        rows, folder / "bare.csv", pyarrow.csv.WriteOptions(include_header=False, delimiter="\t")
    )
    pyarrow.csv.write_csv(rows.select(rows.column_names[::-1]), folder / "named.csv")
    source = {"uri": "bare.csv", "delimiter": "\t", "with_header": False, "input_fields": rows.column_names}
    job = finished.job(f"data.eval={json.dumps(source | {'uri': str(folder / 'bare.csv')})}")
    export, expected = rec.task.export(job), pytest.approx(rec.evaluate(job).metrics)
    for name in ("bare.csv", "named.csv"):
        assert printed(export, "--input", folder / name)["metrics"] == expected


def test_a_metric_whose_code_is_absent_does_not_stop_serving(finished, put, cli, printed):
    rec.task.export(finished.job(f"plugins=[{put('odd.py', ODD)}]", "metrics=[odd]"))
    arguments = finished.export, "--input", finished.folder / "eval.parquet"
    status, said = cli("eval", *arguments)
    assert (status, "'odd'" in said, "--metric" in said) == (2, True, True)
    assert list(printed(*arguments, "--metric", "auc", "--metric", "{type: mse, name: m}")["metrics"]) == [
        "auc",
        "m",
    ]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("run/export", "Add --input"),
        ("run --input eval.parquet", "Did you mean"),
        ("job.yaml --input eval.parquet", "are for an export"),
        ("run/export seed=1 --input eval.parquet", "takes no overrides"),
        ("run/export --input eval.parquet --metric ndcg@5", "needs a ranking"),
        ("run/export --input unlabelled.parquet", "no column 'label'"),
        ("run/export --input empty.parquet", "no rows"),
    ],
)
def test_bad_input_is_refused(finished, cli, monkeypatch, arguments, cause):
    monkeypatch.chdir(finished.folder)
    finished.write("unlabelled", finished.eval_rows.drop_columns("label"))
    finished.write("empty", finished.eval_rows.slice(0, 0))
    status, said = cli("eval", *arguments.split())
    assert status == 2
    assert cause in said

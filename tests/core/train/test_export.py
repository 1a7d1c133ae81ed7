"""Exports, and scoring with them."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
import torch
from sklearn.metrics import roc_auc_score
from toy import HISTORY, JOB, Project, exported_weights

import rec

LINEAR = """
import torch, rec

class Linear(rec.RankModel):
    class Config(rec.RankModel.Config):
        scale: float = 1.0
        "Multiplies the output."

    def __init__(self, config, inputs, outputs):
        super().__init__(config, inputs, outputs)
        self.scale, self.layer = config.scale, torch.nn.Linear(inputs.width("deep"), outputs)
        self.norm = torch.nn.BatchNorm1d(inputs.width("deep"))

    def predict(self, features):
        return self.scale * self.layer(self.norm(features["deep"]))[:, 0]

@rec.hookimpl
def rec_components():
    return {"rec.models": {"linear": Linear}}
"""


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("trained"))
    project.define(features=[*JOB["features"], HISTORY])
    project.result = project.run("data.sample_weight_fields=[weight]", "model.dropout=0.2")
    project.scores = rec.load_model(project.export).predict(project.eval_rows)["score"].to_numpy()
    return project


def test_a_moved_export_scores_unlabelled_rows_in_a_fresh_process(trained, tmp_path):
    shutil.copytree(trained.export, tmp_path / "model")
    shuffled = trained.eval_rows.take(np.random.default_rng(0).permutation(200)).drop_columns(
        ["label", "weight"]
    )
    pyarrow.csv.write_csv(shuffled.select(shuffled.column_names[::-1]), tmp_path / "rows.csv")
    command = ["predict", "model", "--input", "rows.csv", "--output", "scores.parquet", "--keep", "row,item"]
    subprocess.run([sys.executable, "-m", "rec", *command], cwd=tmp_path, check=True)

    scored = pq.read_table(tmp_path / "scores.parquet")
    assert scored.column_names == ["row", "item", "score"]
    rows = trained.eval_rows.take([int(row) for row in scored["row"].to_pylist()])
    auc = roc_auc_score(rows["label"], scored["score"], sample_weight=rows["weight"])
    assert auc == pytest.approx(trained.result.metrics["auc"], abs=1e-9)


def test_an_export_names_no_source_and_holds_no_pickle(trained):
    files = [path for path in trained.export.rglob("*") if path.is_file()]
    assert {path.suffix for path in files} == {".json", ".yaml", ".safetensors", ".arrow"}
    assert len({path.stat().st_mode for path in files}) == 1
    assert [path for path in files if str(trained.folder).encode() in path.read_bytes()] == []


def test_scores_do_not_depend_on_how_rows_arrive(trained):
    model, table = rec.load_model(trained.export), trained.eval_rows
    alone = [model.predict(table.slice(row, 1))["score"][0].as_py() for row in range(20)]
    np.testing.assert_allclose(alone, trained.scores[:20], atol=1e-6)
    frame = table.to_pandas().assign(unusable=[object()] * 200)
    np.testing.assert_allclose(model.predict(frame)["score"], trained.scores, atol=1e-6)
    many = model.predict(table.take(np.arange(9000) % 200))["score"]
    np.testing.assert_allclose(many, np.tile(trained.scores, 45), atol=1e-6)
    assert model.predict(table.slice(0, 0)).to_pydict() == {"score": []}


def test_a_missing_column_is_named(trained):
    with pytest.raises(rec.RecError, match=r"no column 'price'\n.*'Price'"):
        rec.load_model(trained.export).predict(trained.eval_rows.rename_columns({"price": "Price"}))


def test_predict_takes_options_and_all_columns(trained, tmp_path, cli):
    pyarrow.csv.write_csv(trained.eval_rows, tmp_path / "rows.txt", pyarrow.csv.WriteOptions(delimiter="\t"))
    source = json.dumps({"uri": str(tmp_path / "rows.txt"), "type": "csv", "delimiter": "\t"})
    output = tmp_path / "out.parquet"
    status, _ = cli(
        "predict",
        trained.export,
        "--input",
        source,
        "--output",
        output,
        "--keep",
        "ALL_COLUMNS",
        "--batch-size",
        7,
    )
    assert status == 0
    assert pq.read_table(output).column_names == [*trained.eval_rows.column_names, "score"]
    np.testing.assert_allclose(pq.read_table(output)["score"], trained.scores, atol=1e-6)


def test_predict_leaves_nothing_behind_when_it_fails(trained, tmp_path, cli):
    prices = [*map(str, range(199)), "free"]
    table = (
        trained.eval_rows.drop_columns("price")
        .append_column("price", [prices])
        .append_column("score", [prices])
    )
    pq.write_table(table, rows := tmp_path / "rows.parquet")
    for extra, message in [
        (["--output", tmp_path / "out.csv", "--batch-size", 10], "'free'"),
        (["--output", tmp_path / "out.csv", "--keep", "score"], "has the name of a score"),
        (["--output", rows], "would replace the input"),
        (["--output", rows, "--input", tmp_path / "r*.parquet"], "would replace the input"),
        (["--output", tmp_path / "more.parquet", "--input", tmp_path], "become part of it"),
    ]:
        status, printed = cli("predict", trained.export, "--input", rows, *extra)
        assert (status, message in printed) == (2, True)
        assert list(tmp_path.iterdir()) == [rows]


def test_a_damaged_or_newer_export_is_refused(trained, tmp_path):
    export = shutil.copytree(trained.export, tmp_path / "export")
    with pytest.raises(rec.RecError, match=f"Did you mean {export}"):
        rec.load_model(tmp_path)
    table = export / "tables/0.safetensors"
    table.write_bytes(table.read_bytes()[:-1] + b"\x7f")
    with pytest.raises(rec.RecError, match=r"0\.safetensors: .* damaged"):
        rec.load_model(export)
    (export / "export.json").write_text('{"format_version": 99}')
    with pytest.raises(rec.RecError, match="has format 99"):
        rec.load_model(export)


def test_export_rebuilds_the_folder_without_the_data(project, cli):
    assert "there is no checkpoint" in cli("export", project.job_file)[1]
    before = {name: value.clone() for name, value in exported_weights(project.run().export_dir).items()}
    shutil.rmtree(project.export)
    (project.folder / "train.parquet").unlink()
    assert cli("export", project.job_file)[0] == 0
    torch.testing.assert_close(exported_weights(project.export), before, atol=0, rtol=0)


def test_a_local_model_resumes_and_exports_but_runs_only_when_trusted(project, monkeypatch):
    (project.folder / "mine.py").write_text(LINEAR)
    one_row_left_over = JOB["data"] | {"batch_size": 71}
    project.define(plugins=["mine.py"], model={"type": "linear", "scale": 2}, data=one_row_left_over)
    unbroken = project.run_in("unbroken", "train.num_epochs=2")
    project.run()
    assert project.run("train.num_epochs=2").metrics == unbroken.metrics

    # Code that a model imports may change with no edit to its own file.
    longer = project.job("train.num_epochs=3")
    model, build = longer.model.component, longer.model.component.__init__

    def build_more(self, *arguments):
        build(self, *arguments)
        self.added = torch.nn.Linear(1, 1)

    monkeypatch.setattr(model, "__init__", build_more)
    with pytest.raises(rec.RecError, match=r"needs model\.added\.weight .* is absent"):
        rec.run(longer)

    (project.folder / "mine.py").unlink()
    with pytest.raises(rec.RecError, match="--trust-plugins"):
        rec.load_model(project.export)
    scores = rec.load_model(project.export, trust_plugins=True).predict(project.eval_rows)["score"]
    assert roc_auc_score(project.eval_rows["label"], scores) == pytest.approx(unbroken.metrics["auc"])

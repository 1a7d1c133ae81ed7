"""Outputs stay away from inputs, and evaluation files from training files, however they are spelt."""

import shutil

import fsspec
import pyarrow.parquet as pq
import pytest
from toy import JOB, rows

import rec
from rec.io.overlap import check_overlaps, require_unseen


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("log", "linked", "other"):
        (tmp_path / name).mkdir()
    (tmp_path / "log/a.csv").write_text("n\n1\n")
    (tmp_path / "soft.csv").symlink_to("log/a.csv")
    (tmp_path / "hard.csv").hardlink_to("log/a.csv")
    (tmp_path / "alias").symlink_to("log")
    (tmp_path / "linked/b.csv").symlink_to("../log/a.csv")
    return tmp_path


def test_every_spelling_of_a_file_overlaps_with_every_other(folder):
    files = ["log/a.csv", f"file://{folder}/log/a.csv", "~/log/a.csv", "other/../log/a.csv", "alias/a.csv"]
    files += ["soft.csv", "hard.csv"]
    sources = [*files, "log", "alias/", "linked", "l*/*.csv", f"file://{folder}/**/a.csv"]
    sources.append(f"simplecache::file://{folder}/log/a.csv")
    assert [(a, b) for a in files for b in sources if not rec.overlaps(a, [b])] == []


@pytest.mark.parametrize(
    ("output", "source", "expected"),
    [
        ("alias/new.csv", "log", True),
        ("log/new.csv", "alias/*.csv", True),
        ("log", "soft.csv", True),
        ("log/new.parquet", "log/*.csv", False),
        ("log/a.csv.csv", "log/a.csv", False),
        ("log2/a.csv", "log", False),
        ("memory://overlap/b/../a.csv", "memory:///overlap/a.csv", True),
        ("memory://overlap/a.csv", "memory://overlap/*.csv", True),
        ("memory://overlap/b.csv", "memory://overlap/a.csv", False),
    ],
)
def test_an_output_may_not_join_or_hold_its_input(folder, output, source, expected):
    fsspec.filesystem("memory").pipe_file("/overlap/a.csv", b"n\n1\n")
    assert rec.overlaps(output, [source]) == expected


@pytest.mark.parametrize(("source", "sink"), [("{}", "file://{}"), ("file://{}", "{}")])
def test_predict_replaces_neither_its_input_nor_its_export(project, cli, source, sink):
    path, export = project.folder / "eval.parquet", project.run("train.num_steps=1").export_dir
    before = path.read_bytes()
    status, printed = cli("predict", export, "--input", source.format(path), "--output", sink.format(path))
    assert (status, "would replace the input" in printed, path.read_bytes()) == (2, True, before)
    onto_export = f"{{uri: '{sink.format(export / 'job.yaml')}', type: csv}}"
    assert "would replace the input" in cli("predict", export, "--input", path, "--output", onto_export)[1]
    assert cli("predict", export, "--input", path, "--output", export / "scores.csv")[0] == 0


@pytest.mark.parametrize("name", ["train.parquet", "eval.parquet", "words.csv", "items.csv", "job.yaml"])
def test_encode_replaces_nothing_that_its_job_names(project, cli, name):
    project.write("new", rows(10))
    for text in ("words.csv", "items.csv"):
        (project.folder / text).write_text("a\n")
    words = {"name": "item", "type": "id", "vocab_file": "words.csv", "default_bucketize_value": 0}
    project.define(features=[words], retrieval={"item_id_field": "item", "items": "items.csv"})
    target = project.folder / name
    before, sink = target.read_bytes(), f"{{uri: 'file://{target}', type: csv}}"
    status, printed = cli(
        "encode", project.job_file, "--input", project.folder / "new.parquet", "--output", sink
    )
    assert (status, f"would replace the input {target}" in printed, target.read_bytes()) == (2, True, before)


def test_a_job_that_encodes_does_not_replace_its_own_file(project):
    project.job_file.write_text("features: [{name: a, type: raw}]\noutput: {uri: job.yaml, type: csv}")
    with pytest.raises(rec.RecError, match="would replace the input"):
        project.job()


@pytest.fixture
def log(project):
    """Training data in a folder of two files."""
    (folder := project.folder / "log").mkdir()
    for seed, name in enumerate("ab", 2):
        pq.write_table(rows(64, seed), folder / f"{name}.parquet")
    project.define(data=JOB["data"] | {"train": "log"})
    return folder


@pytest.mark.parametrize("key", ["eval", "test"])
@pytest.mark.parametrize("spelling", ["{log}/b.parquet", "file://{log}/b.*", "soft", "hard", "copy"])
def test_a_measured_file_among_the_training_files_is_refused(project, log, key, spelling):
    (project.folder / "soft.parquet").symlink_to(log / "b.parquet")
    (project.folder / "hard.parquet").hardlink_to(log / "b.parquet")
    shutil.copy(log / "b.parquet", project.folder / "copy.parquet")
    source = spelling.format(log=log) if "/" in spelling else project.folder / f"{spelling}.parquet"
    with pytest.raises(rec.RecError, match=rf"data.{key}: .*\.parquet is (among the files|a copy) of"):
        project.run(f"data.{key}={source}")
    assert not project.checkpoint_steps()


def test_the_very_same_source_a_holdout_and_parts_without_rows_are_allowed(project, log):
    (valid := project.folder / "valid").mkdir()
    shutil.copy(project.folder / "eval.parquet", valid)
    for folder in (log, valid):
        pq.write_table(rows(1).slice(0, 0), folder / "empty.parquet")
    for overrides in (
        [f"data.eval=file://{log}/"],
        ["data.eval=null", "data.holdout={by: user, fraction: 0.2}"],
        [f"data.eval={valid}"],
    ):
        require_unseen(project.job(*overrides).data)


@pytest.mark.parametrize(
    ("train", "model_dir"),
    [("log", "log/run"), ("log", "log"), ("log/*", "log/a/run"), ("log/**", "alias/run")],
)
def test_a_model_dir_among_the_data_is_refused_before_anything_is_written(project, log, train, model_dir):
    (project.folder / "alias").symlink_to(log)
    before = sorted(log.rglob("*"))
    with pytest.raises(rec.RecError, match=r"model_dir: .* lies within data\.train"):
        project.run(f"data.train={project.folder}/{train}", f"model_dir={project.folder}/{model_dir}")
    assert sorted(log.rglob("*")) == before


@pytest.mark.parametrize(
    ("train", "model_dir"),
    [("log/*.parquet", "log/run"), ("log", "log/_runs/a"), ("log", "log2"), ("log", ".")],
)
def test_a_model_dir_that_no_source_lists_is_allowed(project, log, train, model_dir):
    data = project.job(f"data.train={project.folder}/{train}").data
    check_overlaps(data, f"{project.folder}/{model_dir}", eval_steers=False)


@pytest.mark.parametrize("test", ["eval.parquet", "copy.parquet", "ev*.parquet"])
def test_the_rows_that_early_stopping_watches_are_no_test(project, test):
    shutil.copy(project.folder / "eval.parquet", project.folder / "copy.parquet")
    override = f"data.test={project.folder}/{test}"
    check_overlaps(project.job(override).data, str(project.folder / "run"), eval_steers=False)
    with pytest.raises(rec.RecError, match=r"data\.test: .* data\.eval, whose metrics steer"):
        project.run(override, "train.early_stopping={metric: auc, patience: 1}")
    assert not project.checkpoint_steps()

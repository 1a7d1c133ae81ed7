"""A plugin owns a top-level key of a job."""

import pickle
import re
import sys
from pathlib import Path

import pytest
from dist_info import write_dist_info

import rec
from rec.cli.main import main
from rec.config.blocks import keys_not_exported, read_blocks
from rec.job.dump import dump_job
from rec.job.load import load_as, load_for_encoding
from rec.job.schema import ModelJob

PLUGIN = '''
import rec

class Columns(rec.JobBlock):
    column: str = "score"

class Teacher(Columns):
    """A model to learn from."""

    rows: rec.Source
    more: list[rec.Source] = []
    weight: float = 1.0

    @classmethod
    def exported(cls):
        return Columns

class Tracker(rec.JobBlock):
    shapes_result = False
    label: str = ""

@rec.hookimpl
def rec_components():
    return {"rec.blocks": {"teacher": Teacher, "tracker": Tracker, "wrong": dict, "schema": Tracker}}
'''
JOB = """\
plugins: [own.py]
model_dir: run
data: {train: rows.csv, label_fields: [label]}
features: [{type: id, name: user, num_buckets: 4, embedding_dim: 4}]
model: deepfm
"""


@pytest.fixture
def job_with(tmp_path: Path, monkeypatch: pytest.MonkeyPatch):
    monkeypatch.chdir(tmp_path)
    Path("own.py").write_text(PLUGIN)
    Path("scores").mkdir()
    for name in ("rows.csv", "scores/a.csv"):
        Path(name).write_text("user,label\n1,0\n")

    def write(lines: str) -> Path:
        Path("job.yaml").write_text(JOB + lines)
        return Path("job.yaml")

    return write


def test_a_block_is_an_attribute_that_is_none_when_absent(job_with):
    job = rec.load_job(job_with("teacher: {rows: rows.csv, weight: 2}"))
    assert (job.teacher.weight, job.teacher.column, job.tracker) == (2, "score", None)
    assert job.block(type(job.teacher)) is job.teacher
    assert pickle.loads(pickle.dumps(job)).teacher == job.teacher
    assert not hasattr(job, "pupil")
    assert rec.load_job(job_with("teacher: null")).blocks == {}


def test_mistakes_in_a_block_are_located_and_listed_with_the_others(job_with):
    with pytest.raises(rec.RecError) as refusal:
        rec.load_job(job_with("teacher:\n  rows: rows.csv\n  wieght: 2\ntraker: {}\nseed: x\nwrong: {}"))
    for said in [
        "4 mistakes",
        "job.yaml:8, teacher.wieght: unknown key",
        "Did you mean 'weight'?",
        "job.yaml:9, traker: unknown key",
        "Did you mean 'tracker'?",
        "job.yaml:10, seed",
        "is not a rec.JobBlock",
    ]:
        assert said in str(refusal.value)


def test_a_source_in_a_block_takes_overrides_of_its_path_and_options(job_with, tmp_path):
    overrides = ["teacher.rows=scores", "teacher.rows.delimiter=|", "teacher.more.0.delimiter=;"]
    teacher = rec.load_job(job_with("teacher: {rows: rows.csv, more: [scores]}"), overrides).teacher
    assert (teacher.rows.uri, teacher.rows.delimiter) == ([str(tmp_path / "scores")], "|")
    assert (teacher.more[0].uri, teacher.more[0].delimiter) == ([str(tmp_path / "scores")], ";")


def test_a_saved_job_reads_back_with_its_blocks(job_with):
    job = rec.load_job(job_with("teacher: {rows: rows.csv}\ntracker: {label: a}"))
    Path("saved.yaml").write_text(dump_job(job))
    assert rec.load_job("saved.yaml").blocks == job.blocks


def test_an_export_keeps_only_the_keys_that_a_block_names(job_with):
    job = rec.load_job(job_with("teacher: {rows: rows.csv, column: p}\ntracker: {label: a}"))
    assert keys_not_exported(job.blocks) == {"teacher.rows", "teacher.more", "teacher.weight", "tracker"}
    Path("export.yaml").write_text(
        JOB.replace("model_dir: run", "teacher: {column: p}").replace("train: rows.csv,", "")
    )
    assert load_as(ModelJob, "export.yaml").teacher.model_dump() == {"column": "p"}


def test_encoding_leaves_blocks_out_but_knows_their_inputs(job_with, tmp_path):
    _, inputs = load_for_encoding(job_with("teacher: {rows: scores, column: p}"))
    assert inputs == [str(tmp_path / "job.yaml"), str(tmp_path / "scores")]


def test_an_installed_block_is_listed_and_imported_only_by_a_job_that_has_it(
    job_with, tmp_path, monkeypatch, capsys
):
    Path("pacer_block.py").write_text("import rec\nclass Pacer(rec.JobBlock):\n    beats: int = 60\n")
    write_dist_info(tmp_path, "rec_pacer", "[rec.blocks]\npacer = pacer_block:Pacer\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert rec.load_job(job_with("")).pacer is None
    assert "pacer_block" not in sys.modules
    assert rec.load_job(job_with(""), ["pacer.beats=90"]).pacer.beats == 90
    assert main(["plugins", "pacer"]) == 0
    assert re.search(r"pacer \(block, rec-pacer\).*beats +int +60", capsys.readouterr().out, re.DOTALL)


def test_a_block_may_not_hide_behind_an_attribute_of_the_job(job_with):
    with pytest.raises(rec.RecError, match="the block 'schema' has the name of something that every job has"):
        rec.load_job(job_with("schema: {}"))


def test_the_block_of_an_absent_package_names_the_package(monkeypatch):
    monkeypatch.setattr(rec.Plugins, "offers", lambda *_: [])
    _, [mistake] = read_blocks({"retrieval": {}}, rec.Plugins(), own_keys=(), in_export=False)
    assert mistake.remedy == "Run `pip install rec-models`."
    assert read_blocks({"retrieval": None}, rec.Plugins(), own_keys=(), in_export=True) == ({}, [])


def test_a_source_is_known_inside_a_component_of_a_block(job_with, tmp_path):
    sampler = "{type: hard_negative, num_sample: 2, num_hard_sample: 1, hard_edges: rows.csv}"
    file = job_with(f"retrieval: {{item_id_field: item, sampler: {sampler}}}")
    assert load_for_encoding(file)[1] == [str(tmp_path / "job.yaml"), str(tmp_path / "rows.csv")]
    _, inputs = load_for_encoding(file, ["retrieval.sampler.hard_edges.separator=';'"])
    assert inputs[1:] == [str(tmp_path / "rows.csv")]

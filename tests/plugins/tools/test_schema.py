import contextlib
import io
import json
import tomllib
from pathlib import Path

import pytest
import yaml
from dist_info import write_dist_info
from jsonschema import Draft7Validator

import rec
from rec.cli.main import main
from rec.job.dump import dump_job
from rec_tools.schema.job import job_schema

PLUGIN = Path(__file__).parents[3] / "examples/plugin"
EXAMPLES = sorted(path for path in PLUGIN.parent.glob("*/job.yaml") if path.parent != PLUGIN)
JOB = {
    "model_dir": "run",
    "data": {"train": "train.csv", "label_fields": ["label"]},
    "features": [{"name": "user", "type": "id", "num_buckets": 10, "embedding_dim": 4}],
    "model": "deepfm",
}
LOCAL = """
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, PositiveInt

import rec

class Head(rec.Config):
    units: PositiveInt

class Toy(rec.RankModel):
    class Config(rec.RankModel.Config):
        head: Head | None = None

    def predict(self, features): ...

class Tracker(rec.JobBlock):
    code: Annotated[str, AfterValidator(str.upper), Field(max_length=2)] = ""
    key: str = Field("", pattern="^[a-z]*$")
    mark: Annotated[str, Field(json_schema_extra={"enum": ["a"]})] | None = None
    level: Literal[1, "all"] = 1

@rec.hookimpl
def rec_components():
    return {"rec.models": {"toy": Toy}, "rec.blocks": {"tracker": Tracker}}
"""
DATA = "data: {label_fields: [label], %s}"
FEATURE = "features: [{name: user, embedding_dim: 4, %s}]"


@pytest.fixture(scope="module")
def schema():
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main(["schema"]) == 0
    return Draft7Validator(json.loads(printed.getvalue()))


def written(folder, job):
    (folder / "job.yaml").write_text(yaml.safe_dump(job))
    return folder / "job.yaml"


def install(folder, monkeypatch, package, entry_points):
    write_dist_info(folder, package, entry_points)
    monkeypatch.syspath_prepend(folder)


def test_it_is_a_schema_that_describes_options(schema):
    Draft7Validator.check_schema(schema.schema)
    keep = schema.schema["$defs"]["CheckpointConfig"]["properties"]["keep"]
    assert keep["default"] == 2
    assert keep["description"].startswith("How many of the newest")


def test_it_takes_the_shorthands_that_a_job_takes(schema, tmp_path):
    price = {"name": "price", "type": "raw", "embedding_dim": 4, "number_vector": "autodis"}
    user = JOB["features"][0] | {"init": "normal"}
    job = JOB | {"features": [user, price], "metrics": ["auc"], "train": {"metrics": ["auc"]}}
    schema.validate(job)
    assert rec.load_job(written(tmp_path, job)).features[1].number_vector.type == "autodis"


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.parent.name)
def test_an_example_validates_as_written_and_as_saved(schema, path, tmp_path, monkeypatch):
    monkeypatch.setenv("DATA", str(tmp_path))
    schema.validate(yaml.safe_load(path.read_text()))
    schema.validate(yaml.safe_load(dump_job(rec.load_job(path))))


def test_the_example_plugins_job_validates_once_it_is_installed(tmp_path, monkeypatch):
    groups = tomllib.loads((PLUGIN / "pyproject.toml").read_text())["project"]["entry-points"]
    lines = [f"[{group}]\n{name} = {target}\n" for group in groups for name, target in groups[group].items()]
    install(tmp_path, monkeypatch, "rec_acme", "".join(lines))
    monkeypatch.syspath_prepend(PLUGIN / "src")
    schema = Draft7Validator(job_schema(rec.Plugins()))
    schema.validate(yaml.safe_load((PLUGIN / "job.yaml").read_text()))
    schema.validate(yaml.safe_load(dump_job(rec.load_job(PLUGIN / "job.yaml"))))


def test_the_reference_jobs_validate(schema, shared):
    jobs = [yaml.safe_load(path.read_text()) for path in (shared / "jobs").glob("*.yaml")]
    assert jobs
    for job in jobs:
        schema.validate(job)


@pytest.mark.parametrize(
    "keys",
    [
        "metrics: [auc, {type: grouped_auc, grouping_key: user}]",
        "{model: dssm, retrieval: {item_id_field: user}, metrics: [ndcg@10, {type: recall@5, name: r}],"
        " features: [{name: user, type: id, num_buckets: 9, embedding_dim: 4},"
        " {name: u, type: id, expression: 'user:u', num_buckets: 9, embedding_dim: 4}]}",
        "train: {dense_optimizer: {lr: 1e-3}, sparse_optimizer: {type: sgd, schedule: constant}}",
        "train: {num_epochs: '${N}', tensorboard: 'no', mixed_precision: '${PRECISION}', num_steps: '1_000'}",
        "model: {type: '${MODEL}', hidden_units: ['${N}']}",
        "model: {type: mmoe, tasks: [label, {name: again, label: label, loss: focal}]}",
        "model_dir: 2024",
        DATA % "train: [a.csv, b.csv], fg_mode: FG_DAG, holdout: {by: user, fraction: 0.1}",
        DATA % "train: {uri: a.csv, delimiter: ';', input_fields: [label, {name: user, type: int64}]}",
        DATA % "train: {uri: [a.txt], type: CsvDataset}, eval: null",
        FEATURE % "type: id, vocab_list: [1, 2.5, a], separator: '${N}'",
        FEATURE % "type: id, zch: {zch_size: 9, lru: {decay_exponent: 2}}",
    ],
)
def test_what_rec_accepts_validates(schema, keys, tmp_path, monkeypatch):
    for name, value in {"N": "3", "PRECISION": "bf16", "MODEL": "deepfm"}.items():
        monkeypatch.setenv(name, value)
    job = JOB | yaml.safe_load(keys)
    rec.load_job(written(tmp_path, job))
    schema.validate(job)


@pytest.mark.parametrize(
    "keys",
    [
        "modle: deepfm",
        "model: deepfn",
        "model: {hidden_units: [8]}",
        "model: {type: deepfm, hidden_unit: [8]}",
        "model: {type: deepfm, hidden_units: 8}",
        "model: {type: deepfm, cross_layers: 2}",
        "model: {type: mmoe, tasks: [{label: label}]}",
        "features: []",
        "metrics: [auc@10]",
        "metrics: [ndcg@0]",
        "metrics: [{type: ndcg@10, k: 5}]",
        "metrics: [{type: grouped_auc}]",
        "train: {num_epochs: 0}",
        "train: {num_epochs: three}",
        "train: {num_epochs: true}",
        "train: {dense_optimizer: {learning_rate: 0.1}}",
        "output: out.csv",
        DATA % "eval: a.csv",
        DATA % "train: a.csv, shuffle: maybe",
        DATA % "train: a.csv, fg_mode: raw",
        DATA % "train: {uri: a.csv, delimeter: ';'}",
        DATA % "train: {uri: a.parquet, type: parquet, delimiter: ';'}",
        DATA % "train: {type: csv}",
        FEATURE % "num_buckets: 9",
        FEATURE % "type: id, boundaries: [1]",
        FEATURE % "type: id, num_buckets: 9, separator: '||'",
        "features: [{name: s, type: sequence, features: [{name: a, type: id, num_bucket: 9}]}]",
    ],
)
def test_what_rec_refuses_does_not(schema, keys, tmp_path):
    job = JOB | yaml.safe_load(keys)
    with pytest.raises(rec.RecError):
        rec.load_job(written(tmp_path, job))
    assert not schema.is_valid(job)


def test_a_job_may_only_encode(schema, tmp_path):
    job = {key: JOB[key] for key in ("data", "features")} | {"encode": {"to": "bucketize"}}
    job["output"] = {"uri": "out.csv", "delimiter": ";"}
    schema.validate(job)
    schema.validate(yaml.safe_load(dump_job(rec.load_job(written(tmp_path, job)))))
    assert not schema.is_valid(job | {"output": {"uri": "out.csv", "type": "cvs"}})
    assert not schema.is_valid(job | {"train": {"num_epochs": 2}})


def test_a_merge_may_be_left_unresolved(schema):
    user = JOB["features"][0]
    schema.validate(JOB | {"features": [user, {"<<": user, "name": "item"}, {"<<": user, "type": "id"}]})
    assert not schema.is_valid(JOB | {"features": [{"<<": user, "type": "id", "nam": "item"}]})


def test_local_plugins_are_included_and_broken_ones_left_out(tmp_path, monkeypatch, capsys):
    (tmp_path / "toy.py").write_text(LOCAL)
    (tmp_path / "lame_model.py").write_text("print('loading')\nraise OSError('no library')")
    install(tmp_path, monkeypatch, "broken", "[rec.models]\nlame = lame_model:Model\n")

    assert main(["schema", str(tmp_path / "toy.py")]) == 0
    printed = capsys.readouterr()
    assert "warning: 'lame' of rec.models is left out" in printed.err
    schema = Draft7Validator(json.loads(printed.out))
    models = [{"type": "toy", "head": {"units": 2}}, "deepfm", {"type": "toy", "head": {"units": 0}}, "lame"]
    assert [schema.is_valid(JOB | {"model": model}) for model in models] == [True, True, False, False]


def test_a_plugins_block_is_described_and_any_restricted_value_may_be_a_variable(tmp_path):
    (tmp_path / "toy.py").write_text(LOCAL)
    schema = Draft7Validator(job_schema(rec.Plugins([str(tmp_path / "toy.py")])))
    for key, good in {"code": "ab", "key": "abc", "mark": "a", "level": "all"}.items():
        verdicts = [schema.is_valid(JOB | {"tracker": {key: value}}) for value in (good, "${NAME}", "A B C")]
        assert verdicts == [True, True, False], key
    assert not schema.is_valid(JOB | {"tracker": {"cod": "ab"}})

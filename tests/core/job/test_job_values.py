from pathlib import Path

import pydantic
import pytest
import yaml

import rec
from rec.job.dump import dump_job
from rec.job.load import load_as
from rec.plugins.registry import Plugins

WORDS = ["no", "on", "007", "12:30", "2024-01-02", "1.10", "1e3", "1_000", "0x1F", "+5", "7", "none", "-0"]


def test_text_stays_as_written(write_job):
    assert rec.load_job(write_job(model=f"words: [{', '.join(WORDS)}]")).model.words == WORDS


def test_a_vocabulary_keeps_its_spelling(write_job):
    job = rec.load_job(write_job({"num_buckets: 10": "vocab_list: [1.10, 1.1, no, 007, 7]"}))
    assert job.features[0].vocab_list == ["1.10", "1.1", "no", "007", "7"]


def test_numbers_and_truth_values_are_read_as_people_mean_them(write_job):
    model = rec.load_job(
        write_job(model="rate: 1e-3\nunits: [010, 1_000, 1e6]\nbias: no\nextra: {a: 1e-3}")
    ).model
    assert (model.rate, model.units, model.bias, model.extra) == (
        0.001,
        [10, 1000, 10**6],
        False,
        {"a": 0.001},
    )


def test_anchors_and_merges_share_values_that_overrides_change_singly(write_job):
    path = write_job(
        {"- {name: user": "- &id {name: user", "type: raw, boundaries: [18], embedding_dim: 4": "<<: *id"},
        model="units: &units [3]\nextra: {copy: *units}",
    )
    job = rec.load_job(path, ["features.user.num_buckets=20", "model.units.0=5"])
    assert [(feature.name, feature.num_buckets) for feature in job.features] == [("user", 20), ("age", 10)]
    assert (job.model.units, job.model.extra) == ([5], {"copy": [3]})


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_job_saved_on_windows_is_the_same_job(write_job, encoding):
    path = Path(write_job(model="note: café"))
    clean = rec.load_job(path)
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert rec.load_job(path) == clean


def test_paths_start_at_the_job_file_and_in_overrides_at_the_working_directory(write_job, tmp_path):
    job = rec.load_job(write_job(model="weights: ../w.bin"), ["data.eval=[a.csv]"])
    assert job.model_dir == f"{tmp_path}/jobs/runs/a"
    assert job.model.weights == f"{tmp_path}/w.bin"
    assert list(job.data.train.uri) == [f"{tmp_path}/jobs/train.csv"]
    assert list(job.data.eval.uri) == [f"{tmp_path}/a.csv"]
    assert rec.load_job(write_job({"runs/a": "2024"})).model_dir == f"{tmp_path}/jobs/2024"


def test_variables_are_values_and_never_yaml(write_job, monkeypatch):
    monkeypatch.setenv("WORD", "a: [b] # ${WORD}")
    monkeypatch.setenv("UNITS", "12")
    model = rec.load_job(write_job(model="words: [${WORD}, '$${WORD}', $5]\nunits: [${UNITS}]")).model
    assert (model.words, model.units) == (["a: [b] # ${WORD}", "${WORD}", "$5"], [12])


def test_overrides_reach_every_kind_of_key(write_job, tmp_path):
    overrides = [
        "seed=3",
        "features.age.embedding_dim=8",
        "features[0].num_buckets=7",
        "model.units=[8, 2]",
        "model.units.-1=6",
        "model.note=a=b #c",
        "data.train.delimiter=|",
        "train.dense_optimizer.lr=1e-2",
        "data.eval=null",
    ]
    job = rec.load_job(write_job(), overrides)
    assert (job.seed, job.features[1].embedding_dim, job.features[0].num_buckets) == (3, 8, 7)
    assert (job.model.type, job.model.units, job.model.note) == ("toy", [8, 6], "a=b #c")
    assert (list(job.data.train.uri), job.data.train.delimiter) == ([f"{tmp_path}/jobs/train.csv"], "|")
    assert (job.train.dense_optimizer.type, job.train.dense_optimizer.lr) == ("adam", 0.01)
    assert job.data.eval is None


@pytest.mark.parametrize(
    ("override", "start"),
    [
        ("seed", "override: the override 'seed' is not key=value"),
        ("model.unit=[1]", "override, model.unit: unknown key\n  Did you mean 'units'?"),
        (
            "features.agee.embedding_dim=8",
            "override, features: there is no item 'agee'\n  Did you mean 'age'?",
        ),
        ("features.2.name=a", "override, features: there is no item '2'\n  The list holds 2"),
        (
            "features.user.num_buckets.x=1",
            "override, features.user.num_buckets: this is 10, which has no keys",
        ),
        ("model.units=[1", "override, model.units: not valid YAML"),
        ("model.extra={a: 1, a: 2}", "override, model.extra.a: repeated key"),
        ("data.eval=None", "override, data.eval: YAML has no None"),
    ],
)
def test_a_bad_override_is_named(write_job, refusal, override, start):
    assert refusal(write_job(), override).startswith(start)


def test_a_job_cannot_be_changed(write_job):
    job = rec.load_job(write_job())
    with pytest.raises(pydantic.ValidationError, match="frozen"):
        job.model.rate = 0.1


def test_a_saved_job_reads_back_equal_from_another_folder(write_job, tmp_path):
    words = [*WORDS, "None", "null", "true", "", " a", "$${A}", "$$${A}", "\x03", "é\n", "<<", "0.5"]
    words += ["\u201cHeroes\u201d", "\u00abA\u00bb", "\u22125", "\u2013 b", "c\u00a0d"]
    options = f"words: {yaml.safe_dump(words, default_style=chr(34), default_flow_style=True, width=999)}"
    job = rec.load_job(write_job(model=f"{options}rate: 1e-7\nextra: {{a: [1.50, 2, x, null], 3: {{}}}}"))
    (tmp_path / "saved.yaml").write_text(dump_job(job))
    assert rec.load_job("saved.yaml") == job


def test_a_saved_job_outlives_a_change_of_defaults(write_job, tmp_path):
    path = write_job()
    (tmp_path / "saved.yaml").write_text(dump_job(rec.load_job(path)))
    plugin = tmp_path / "jobs/toy.py"
    plugin.write_text(plugin.read_text().replace("= 0.5", "= 0.7"))
    assert (rec.load_job("saved.yaml").model.rate, rec.load_job(path).model.rate) == (0.5, 0.7)


def test_a_saved_job_holds_no_credentials_and_no_keys_left_out(write_job):
    weights = "https://me:hunter2@example.com/w?v=2&X-Amz-Signature=hunter2&sig=hunter2"
    job = rec.load_job(write_job(model=f"password: hunter2\nweights: {weights}"))
    text = dump_job(job, without=["model_dir", "data.train"])
    saved = yaml.safe_load(text)
    assert "hunter2" not in text
    assert saved["model"]["weights"] == "https://example.com/w?v=2"
    assert ("model_dir" in saved, "train" in saved["data"], "train" in saved) == (False, False, True)
    assert job.model.password.get_secret_value() == "hunter2"


def test_a_saved_vocabulary_keeps_words_that_look_like_credentials(write_job):
    words = ["https://shop/?token=1", "ftp://me@host"]
    job = rec.load_job(write_job({"num_buckets: 10": f"vocab_list: {words}"}))
    assert yaml.safe_load(dump_job(job))["features"][0]["vocab_list"] == words


@pytest.mark.parametrize(
    ("uri", "saved"),
    [
        ("s3://id:se/cret@bucket/a.csv", "s3://bucket/a.csv"),
        ("cache::ftp://me:p@ss@host/a", "cache::ftp://host/a"),
        ("https://host/a?api_key=1", "https://host/a"),
        ("hdfs://host:9000/a@b/part-?.csv", "hdfs://host:9000/a@b/part-?.csv"),
        ("abfss://container@account/a", "abfss://container@account/a"),
    ],
)
def test_a_saved_uri_loses_only_its_credentials(write_job, uri, saved):
    job = rec.load_job(write_job(model=f"weights: {uri}\nnote: {uri}"))
    model = yaml.safe_load(dump_job(job))["model"]
    assert (model["weights"], model["note"], job.model.weights) == (saved, saved, uri)


def test_given_plugins_a_jobs_own_files_are_not_run(write_job, tmp_path):
    (tmp_path / "jobs/toy.py").write_text("open('ran', 'w')")
    with pytest.raises(rec.RecError, match="no model named 'toy'"):
        load_as(rec.Job, write_job(), plugins=Plugins())
    assert not (tmp_path / "ran").exists()


def test_the_reference_job_loads_and_reads_back_equal(shared, tmp_path):
    job = rec.load_job(shared / "jobs/movielens.yaml")
    assert list(job.data.train.uri) == [f"{shared.resolve()}/data/movielens-100k/train.csv"]
    assert list(job.model.hidden_units) == [256, 128, 64]
    (tmp_path / "saved.yaml").write_text(dump_job(job))
    assert rec.load_job(tmp_path / "saved.yaml") == job


def test_an_engine_implies_its_conventions_and_refuses_others(write_job, refusal, tmp_path):
    job = write_job({"[toy.py]": "[toy.py, engine.py]"})
    (tmp_path / "jobs/engine.py").write_text(
        "import rec\n"
        "class Strict(rec.Plugins().load('rec.fg_engines', 'builtin')):\n"
        "    implied_conventions = 'pyfg'\n"
        "@rec.hookimpl\n"
        "def rec_components():\n"
        "    return {'rec.fg_engines': {'strict': Strict}}\n"
    )
    assert rec.load_job(job).data.conventions == "rec"
    assert rec.load_job(job, ["data.fg_engine=strict"]).data.conventions == "pyfg"
    message = refusal(job, "data.fg_engine=strict", "data.conventions=rec")
    assert message.startswith(
        "override, data.conventions: the engine strict follows only the conventions pyfg"
    )

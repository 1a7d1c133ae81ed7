"""`rec tune`. The search is tested on a model whose errors are known, and its jobs on real models."""

import json
import signal
import time
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import optuna
import pytest
import yaml
from commands import REC, Command, wait_until
from plugins.models import test_blend
from plugins.recommender import test_chain
from toy import JOB, rows

import rec
from rec.job import fitting
from rec.task import JobFile
from rec_tools.tune.search import Search
from rec_tools.tune.space import choose_metric, distributions_of, space_of
from rec_tools.tune.workers import Workers

ONCE = ("--seeds", 1)


class Bowl:
    def __init__(self, folder):
        self.folder, self.job, self.out = folder, folder / "job.yaml", folder / "run" / "tune"
        (folder / "test.csv").write_text("a\n1\n")
        self.define()

    def define(self, **keys):
        job = {
            "model_dir": "run",
            "plugins": [str(Path(__file__).with_name("bowl.py"))],
            "data": {"test": "test.csv"},
            "model": {"type": "bowl", "diary": "diary"},
            "train": {"report": False, "tensorboard": False},
        }
        self.job.write_text(yaml.safe_dump(job | keys, sort_keys=False))

    def diary(self, what):
        lines = (self.folder / "diary").read_text().splitlines() if (self.folder / "diary").exists() else []
        return [entry for entry in map(json.loads, lines) if entry["what"] == what]

    def trials(self, storage=None):
        return optuna.load_study(
            study_name="tune", storage=storage or f"sqlite:///{self.out}/study.db"
        ).trials

    def best(self):
        return yaml.safe_load((self.out / "best.yaml").read_text())


@pytest.fixture
def bowl(tmp_path):
    return Bowl(tmp_path)


def states(trials):
    return Counter("STOPPED" if each.user_attrs.get("stopped") else each.state.name for each in trials)


def test_a_models_own_space_is_searched_with_pruning_and_the_test_rows_are_measured_once(bowl, cli):
    status, printed = cli("tune", bowl.job, "--trials", 16, *ONCE)
    trials, x = bowl.trials(), bowl.best()["model"]["x"]
    assert status == 0
    assert (len(trials), trials[0].params, trials[0].value) == (16, {}, 4)
    assert states(trials)["PRUNED"] > 0
    assert len(bowl.diary("eval")) == states(trials)["COMPLETE"] + 1
    assert x == min((fit["x"] for fit in bowl.diary("fit")), key=lambda x: abs(x - 2))
    assert abs(x - 2) < 0.6
    assert f"test error: {(x - 2) ** 2 + 1:.6f}" in printed
    assert len({fit["pid"] for fit in bowl.diary("fit")}) == 1
    assert not list((bowl.out / ".scratch").iterdir())

    assert cli("tune", bowl.job, "--trials", 16, *ONCE)[0] == 0
    assert [each["x"] for each in bowl.diary("test")] == [each["x"] for each in bowl.diary("export")] == [x]
    assert len(bowl.diary("fit")) == 17
    status, printed = cli("tune", bowl.job, "model.name=other")
    assert (status, "begun with other values for model" in printed) == (2, True)


def test_without_pruning_every_combination_is_tried_once(bowl, cli):
    bowl.define(tune={"model": {"x": {"low": -3, "high": 4}}})
    assert cli("tune", bowl.job, "--no-prune", "--direction", "max", "--jobs", 2, *ONCE)[0] == 0
    assert sorted(trial.params["model.x"] for trial in bowl.trials()[1:]) == list(range(-3, 5))
    assert states(bowl.trials()) == {"COMPLETE": 9}
    assert len({fit["pid"] for fit in bowl.diary("fit")}) == 2
    assert bowl.best()["model"]["x"] == -3


def test_a_leader_that_was_lucky_loses_over_seeds_and_failures_are_recorded(bowl, cli):
    bowl.define(tune={"model.name": ["lucky", "dies", "<script>"]})
    status, printed = cli("tune", bowl.job, "--leaders", 1)
    assert status == 0
    assert states(bowl.trials()) == {"COMPLETE": 2, "FAIL": 2}
    assert f"error {(1 + 11 + 11) / 3:.6f} over 3 seeds" in printed
    assert "winner: trial 0" in printed
    page = (bowl.out / "trials.html").read_text()
    assert "no &lt;script&gt; at s3://bucket/x" in page
    assert "its process ended with status -9" in page
    assert "<script" not in page
    assert "hunter2" not in page + printed


def test_a_search_in_which_all_fails_says_why_and_leaves_no_study(bowl, cli):
    status, printed = cli("tune", bowl.job, "model.name=<b>", "--minutes", 5)
    assert (status, "every trial failed" in printed, len(bowl.diary("fit"))) == (2, True, 10)
    assert cli("tune", bowl.job, "--trials", 1)[0] == 0


def test_the_minutes_cover_the_whole_command(bowl, cli):
    bowl.define(tune={"model.seconds": [600]})
    since = time.monotonic()
    status, printed = cli("tune", bowl.job, "--minutes", 0.15, "--jobs", 2)
    assert time.monotonic() - since < 60
    assert states(bowl.trials()) == {"COMPLETE": 1, "STOPPED": 1}
    # On a crowded machine the final run may find the time used up.
    assert (status == 0 and "test error: 5" in printed) or "the time ran out" in printed
    assert bowl.best()["model_dir"] == "trial-0"


def test_no_time_is_set_aside_for_a_slow_runner_up():
    """Of 900 seconds, the final run gets 1.5 x 100 + 30, and the repeats 1.2 x 3 rounds x 60."""
    ranked = [
        SimpleNamespace(params=params, user_attrs={"seconds": seconds, "as_written": not params})
        for params, seconds in [({"x": 1}, 100), ({"x": 2}, 300), ({"x": 3}, 40), ({}, 40)]
    ]
    study = SimpleNamespace(ranked=ranked, beat=lambda: None, seconds_spent=lambda: 0)
    search = Search(None, SimpleNamespace(minutes=15, leaders=2, seeds=3), study, Workers(2), Path())
    assert search._reserved_seconds() == pytest.approx(180 + 1.2 * 3 * 60)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
@pytest.mark.long
def test_a_killed_search_resumes_and_repeats_only_the_trial_that_was_cut_short(bowl, cli, number):
    bowl.define(tune={"model.x": [1, 2, 3]})
    (bowl.folder / "hold").touch()
    with Command(bowl.folder, REC, "tune", bowl.job, *ONCE) as command:
        command.wait_for(bowl.folder / "held")
        command.process.send_signal(number)
        command.finish()  # This also waits for its workers to end.
    (bowl.folder / "hold").unlink()
    assert cli("tune", bowl.job, *ONCE)[0] == 0
    assert states(bowl.trials()) == {"COMPLETE": 4, "STOPPED": 1}
    assert Counter(fit["x"] for fit in bowl.diary("fit")) == {0: 1, 1: 1, 2: 2, 3: 2}
    assert not list((bowl.out / ".scratch").iterdir())


@pytest.mark.long
def test_two_machines_share_a_study_and_one_of_them_tests_the_winner(bowl):
    bowl.define(tune={"model.x": [3, 1, 2]})
    (bowl.folder / "hold").touch()
    storage = f"sqlite:///{bowl.folder}/shared.db"
    arguments = (bowl.folder, REC, "tune", bowl.job, *ONCE)
    with Command(*arguments, "model_dir=one", "--storage", storage) as one:
        one.wait_for(bowl.folder / "held")
        with Command(*arguments, "model_dir=other", REC_TUNE_STORAGE=storage) as other:
            wait_until(lambda: "Every combination" in other.stderr() or other.process.poll() is not None)
            (bowl.folder / "hold").unlink()
            assert (one.finish()[0], other.finish()[0]) == (0, 0)
    assert states(bowl.trials(storage)) == {"COMPLETE": 4}
    assert [each["x"] for each in bowl.diary("test")] == [2]


@pytest.mark.parametrize(
    "url",
    [
        "nosuchdb://me:hunter2@localhost/db",
        "me:hunter2@localhost",
        "sqlite://me:hunter2{x}@localhost/db",
        "sqlite://me:a@b:hunter2/db",
        "sqlite://localhost/db?password=hunter2",
    ],
)
def test_a_storage_that_cannot_be_used_is_refused_without_its_password(bowl, cli, url):
    status, printed = cli("tune", bowl.job, "--storage", url)
    assert (status, "--storage" in printed, "hunter2" in printed) == (2, True, False)


@pytest.mark.parametrize(
    ("tune", "arguments", "said"),
    [
        ({"model.dropuot": [0.1]}, [], "Did you mean 'dropout'"),
        ({"model.dropout": {"low": 0.5, "high": 1.5}}, [], "does not take 1.5"),
        ({"features.nobody.embedding_dim": [8]}, [], "there is no item 'nobody'"),
        ({"features.*.dim": [8]}, [], "the job sets no such key"),
        ({"data.batch_size": {"low": 8, "high": 4}}, [], "low must be less than high"),
        ({"data.batch_size": {"low": 4, "high": 8, "step": 2}}, [], "is not a range: step: unknown key\n"),
        ({"data.batch_size": {"low": 4}}, [], "is not a range: high: this key is required\n"),
        ({"data.eval": ["train.parquet"]}, [], "data.eval cannot be tuned"),
        ({"trials": 5}, [], "--trials"),
        (None, ["--metric", "acu"], "Did you mean 'auc'"),
        ({"model.dropout": [0.1]}, ["data.eval=null"], "no rows to choose on"),
        ({"model.dropout": [0.1]}, ["data.eval=train.parquet"], "cannot choose on the training rows"),
        ({"model.dropout": [0.1]}, ["data.test=eval.parquet"], "too optimistic"),
        ({"model.dropout": [0.1]}, ["data.test=absent.parquet"], "absent.parquet"),
        (None, ["--minutes", "0"], "above 0"),
        (None, ["--study", "../x"], "cannot name a folder"),
    ],
)
def test_bad_input_is_refused_before_any_work(project, cli, monkeypatch, tune, arguments, said):
    monkeypatch.chdir(project.folder)
    project.define(tune=tune)
    status, printed = cli("tune", project.job_file, *arguments)
    assert (status, said in printed) == (2, True), printed
    assert not project.model_dir.exists()


def test_the_winner_of_a_real_search_runs_as_it_is_written(project, cli, monkeypatch):
    item = {"name": "item", "type": "id", "vocab": {}, "embedding_dim": 4}
    project.write("test", rows(100, seed=2))
    project.define(
        model_dir="my runs?{1}",
        data=JOB["data"] | {"train": "${ROWS}/train.parquet", "holdout": {"by": "row", "test_fraction": 0.2}},
        features=[JOB["features"][0], item, JOB["features"][3]],
        export={"uri": "published"},
        tune={"features.*.embedding_dim": [8], "train.sparse_optimizer.lr": [0.1]},
    )
    monkeypatch.setenv("ROWS", "private/..")
    fit, fits = fitting.fit, project.folder / "fits"

    def counting_fit(*arguments, **options):
        with fits.open("a") as file:
            file.write("x")
        return fit(*arguments, **options)

    monkeypatch.setattr(fitting, "fit", counting_fit)
    status, printed = cli("tune", project.job_file, "train.sparse_optimizer.lr=1e-6", "--seeds", 2)
    out = project.folder / "my runs?{1}" / "tune"
    assert (status, "winner: trial 1" in printed) == (0, True), printed
    assert fits.read_text() == "xx"  # Once for four trials, and once in the final run.
    assert {path.name for path in out.iterdir()} == {
        ".scratch",
        "best.yaml",
        "study.db",
        "trial-1",
        "trials.html",
    }
    assert not (project.folder / "published").exists()
    assert "private" not in (out / "best.yaml").read_text()

    best = rec.load_job(out / "best.yaml")
    assert [feature.embedding_dim for feature in best.features] == [8, 8, None]
    result = rec.run(best)
    assert result.export_dir == out / "trial-1" / "export"
    assert f"test auc: {result.test.metrics['auc']:.6f}" in printed
    assert (
        f"embedding_dim=8 train.sparse_optimizer.lr=0.1): auc {result.eval.metrics['auc']:.6f}"
        in printed.replace("features.*.", "")
    )
    assert (project.folder / "published").exists()


def test_the_block_affects_neither_a_resume_nor_the_export(finished):
    block = "tune={model.dropout: {low: 0, high: 0.5}}"
    assert finished.run(block).step == 10
    assert finished.run(block, "train.num_epochs=2").step == 20
    assert "tune" not in yaml.safe_load((finished.export / "job.yaml").read_text())
    assert finished.run("train.num_epochs=2").step == 20


def test_a_job_is_written_out_without_its_secrets(project, monkeypatch):
    monkeypatch.setenv("WORD", "hunter2")
    overrides = [
        "data.eval=memory://me:hunter2@bucket/eval.parquet",
        "data.test=memory://me:${WORD}@bucket/test.parquet",
        "features.tags.vocab_list=[1.10, '007', 1e3, 'http://a:b@c/', '$${X}']",
    ]
    text = JobFile.read(project.job_file, overrides).text()
    assert "hunter2" not in text
    assert yaml.safe_load(text)["data"]["test"] == "memory://me:${WORD}@bucket/test.parquet"
    monkeypatch.setenv("DATA_EVAL", "memory://me:hunter2@bucket/eval.parquet")
    (project.folder / "elsewhere").mkdir()
    (project.folder / "elsewhere" / "job.yaml").write_text(text)
    copy = rec.load_job(project.folder / "elsewhere" / "job.yaml")
    assert copy.model_dump() == project.job(*overrides).model_dump()


def test_a_secret_option_is_written_out_as_a_variable(bowl, monkeypatch):
    monkeypatch.setenv("MINE", "hunter2")
    for typed, written in {"hunter2": "${MODEL_TOKEN}", "${MINE}": "${MINE}"}.items():
        text = JobFile.read(bowl.job, [f"model.token={typed}"]).text()
        assert yaml.safe_load(text)["model"]["token"] == written


def default_space(path, *overrides):
    file = JobFile.read(path, overrides)
    return space_of(file, file.load()), choose_metric(file.load(), None, None)


def test_the_default_space_suits_a_network_and_trees(project):
    space, metric = default_space(project.job_file)
    assert (space["features.*.embedding_dim"], metric) == ([2, 4, 8], ("auc", True))
    assert {"train.sparse_optimizer.weight_decay", "model.dropout", "train.num_epochs"} < space.keys()
    space, _ = default_space(
        project.job_file, "features.item.hash_bucket_size=2000000", "model.hidden_units=[]"
    )
    assert not {"train.sparse_optimizer.weight_decay", "model.dropout"} & space.keys()
    assert "train.sparse_optimizer.lookup_decay" in space
    for change in ("train.sparse_optimizer=lazy_adam", "train.sparse_optimizer.lookup_decay=0.1"):
        decays = [
            key for key in default_space(project.job_file, change)[0] if "optimizer" in key and "decay" in key
        ]
        assert decays == ["train.sparse_optimizer.lookup_decay"]
    space, metric = default_space(project.job_file, "model=lightgbm", "train={}", "loss=l2")
    assert ("model.num_leaves" in space, metric) == (True, ("mse", False))


def test_a_range_holds_fractions_only_for_a_key_that_takes_them(project):
    ends = {"low": 10.0, "high": 1e4}
    project.define(tune={"features.item.hash_bucket_size": ends, "train.dense_optimizer.lr": ends})
    kinds = [type(each).__name__ for each in distributions_of(default_space(project.job_file)[0]).values()]
    assert kinds == ["IntDistribution", "FloatDistribution"]


def test_a_blend_is_tuned_in_its_models_settings(tmp_path, cli):
    overrides = [*test_blend.COUNTING, "model.models=[ease, item_knn]", "retrieval.item_id_delim=|"]
    test_blend.job_in(tmp_path, *overrides)
    status, printed = cli("tune", tmp_path / "job.yaml", *overrides, "--trials", 2, *ONCE)
    assert (status, "failed" in printed, "test hit_rate@3" in printed) == (0, False, True), printed
    assert "model.models.0.l2=" in printed


def test_a_recommender_is_tuned_in_its_parts_settings(tmp_path):
    path = test_chain.write_job(tmp_path, test_chain.shop_events(4))
    space, metric = default_space(path)
    assert {"model.sources.ease.l2", "model.ranker.num_leaves"} < space.keys()
    assert metric == ("ndcg@10", True)

"""Runs against MLflow's own SQLite store, and its own server on loopback."""

import json
import os
import shutil
import signal
import socket
import threading
from pathlib import Path
from types import SimpleNamespace

import pyarrow as pa
import pytest
from commands import run_python, run_rec, wait_until
from toy import JOB
from werkzeug.serving import make_server

import rec
from rec_mlflow.config import MlflowConfig
from rec_mlflow.delivery import Delivery, sender_environment
from rec_mlflow.journal import Journal
from rec_mlflow.names import safe_name

# The sender imports this first. It notes and refuses every address but loopback.
GUARD = """
import sys
def guard(event, arguments):
    if event == "socket.getaddrinfo" and arguments[0] != "127.0.0.1":
        open({log!r}, "a").write(arguments[0])
        raise OSError("only loopback")
    if event == "socket.connect" and arguments[1][0] != "127.0.0.1":
        open({log!r}, "a").write(str(arguments[1]))
        raise OSError("only loopback")
sys.addaudithook(guard)
"""


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    path = tmp_path_factory.mktemp("store") / "mlflow.db"
    with pytest.MonkeyPatch.context() as patch:
        for name, value in sender_environment(MlflowConfig(uri=str(path))).items() - os.environ.items():
            patch.setenv(name, value)
        from mlflow import MlflowClient
        from mlflow.telemetry import get_telemetry_client

        assert get_telemetry_client() is None
        yield SimpleNamespace(path=path, uri=f"sqlite:///{path}", client=MlflowClient(f"sqlite:///{path}"))


@pytest.fixture
def tracked(project, store):
    """The project with an experiment of its own."""
    name = project.folder.name
    block = {"uri": str(store.path), "experiment": name}
    project.define(mlflow=block, train=JOB["train"] | {"log_every_steps": 5})

    def runs():
        experiment = store.client.get_experiment_by_name(name)
        return store.client.search_runs([experiment.experiment_id]) if experiment else []

    def steps(run):
        return sorted(point.step for point in store.client.get_metric_history(run.info.run_id, "train/loss"))

    project.block, project.runs, project.steps = block, runs, steps
    return project


@pytest.fixture
def send_here(store, monkeypatch):
    """Send from this process when a run ends, which saves importing MLflow for each run."""
    from rec_mlflow.sender import Sender

    monkeypatch.setattr("rec_mlflow.sender.signal", SimpleNamespace(setitimer=lambda *_: None, ITIMER_REAL=0))
    monkeypatch.setattr(Delivery, "start", lambda self: None)
    monkeypatch.setattr(
        Delivery, "finish", lambda self: Sender(self._journal, store.uri, self._config.experiment, 9).send()
    )
    return Sender


def artifacts(run):
    return Path(run.info.artifact_uri.removeprefix("file://"))


def warnings(caplog):
    return [each.message for each in caplog.records if each.name == "rec.mlflow" and each.levelno > 20]


def test_a_run_is_recorded_without_secrets_and_its_export_opens(tracked, store, send_here, monkeypatch):
    monkeypatch.setattr("rec.config.scalars._expanded", {})
    monkeypatch.setenv("PART", "hush-hush")
    shutil.copy(tracked.folder / "train.parquet", tracked.folder / "hush-hush.parquet")
    words = {"name": "words", "type": "id", "expression": "item:item", "embedding_dim": 4}
    tracked.define(
        mlflow=tracked.block | {"tags": {"team": "search"}, "run_name": "first"},
        features=[*JOB["features"], words | {"vocab_list": [f"i{number}" for number in range(2000)]}],
    )
    result = tracked.run(f"data.train={tracked.folder}/${{PART}}.parquet", "train.report=true")
    [run] = tracked.runs()
    assert (run.info.status, run.info.run_name, run.data.tags["team"]) == ("FINISHED", "first", "search")
    assert run.data.metrics["final/eval/auc"] == run.data.metrics["eval/auc"] == result.metrics["auc"]
    assert (run.data.params["model.type"], len(run.data.params["features.words"])) == ("deepfm", 5000)
    folder = artifacts(run)
    assert folder.is_relative_to(store.path.parent)
    for text in [str(run.data.params), *((folder / x).read_text() for x in ("job.yaml", "report.html"))]:
        assert "${PART}.parquet" in text
        assert "hush-hush" not in text
    export = folder / run.data.tags["rec.export"]
    assert "mlflow:" not in (export / "job.yaml").read_text()
    scores = [rec.load_model(each).predict(tracked.eval_rows) for each in (export, tracked.export)]
    assert scores[0] == scores[1]


def test_a_task_without_steps_is_recorded_with_its_baseline(tracked, send_here):
    from pyarrow.parquet import write_table

    for name, shift in (("train", 0), ("eval", 5)):
        items = [[f"i{(user + step + shift) % 30}" for step in range(4)] for user in range(60)]
        table = pa.table({"history": [";".join(x[:3]) for x in items], "item": [x[3] for x in items]})
        write_table(table, tracked.folder / f"{name}.parquet")
    job = {
        "model_dir": "run",
        "data": {"train": "train.parquet", "eval": "eval.parquet"},
        "model": "item_knn",
        "retrieval": {"item_id_field": "item", "seen_field": "history"},
        "metrics": ["ndcg@10"],
        "train": {"report": False, "tensorboard": False},
        "mlflow": tracked.block | {"export": False},
    }
    tracked.job_file.write_text(json.dumps(job))
    result = tracked.run()
    [run] = tracked.runs()
    assert run.data.metrics["final/eval/ndcg_at_10"] == result.metrics["ndcg@10"]
    popular = result.eval.baselines["popular"]["ndcg@10"]
    assert run.data.metrics["baseline/popular/final/eval/ndcg_at_10"] == popular
    assert [path.name for path in artifacts(run).iterdir()] == ["job.yaml"]


def test_mlflow_accepts_any_name(store):
    from mlflow.utils.validation import _validate_metric_name

    for name in ["", ".", "..", "../a", "a//b", "auc/城市=北京", "a\n", "a:b", "é" * 999, "auc/x=[1, 2)"]:
        _validate_metric_name(f"baseline/popular/final/eval/{safe_name(name)}")
        _validate_metric_name(safe_name(name))


def test_resumes_continue_the_run_even_if_it_was_deleted(tracked, store, send_here):
    tracked.run()
    [first] = tracked.runs()
    store.client.delete_run(first.info.run_id)
    result = tracked.run("train.num_epochs=2", "mlflow.tags.note=longer")
    [run] = tracked.runs()
    assert (run.info.run_id, tracked.steps(run)) == (first.info.run_id, [5, 10, 15, 20])
    assert run.data.tags["rec.changed.train.num_epochs"] == "2"
    assert run.data.metrics["final/eval/auc"] == result.metrics["auc"]

    store.client.delete_run(run.info.run_id)
    store.client._tracking_client.store._hard_delete_run(run.info.run_id)
    tracked.run("train.num_epochs=3")
    [run] = tracked.runs()
    assert tracked.steps(run) == [5, 10, 15, 20, 25, 30]


def test_a_copy_and_a_new_training_get_runs_of_their_own(tracked, send_here):
    tracked.run()
    shutil.copytree(tracked.model_dir, tracked.folder / "copy")
    tracked.run_in("copy", "train.num_epochs=2")
    shutil.rmtree(tracked.model_dir / "checkpoints")
    tracked.run()
    assert sorted(map(tracked.steps, tracked.runs())) == [[5, 10], [5, 10], [5, 10, 15, 20]]


def test_a_run_that_keeps_only_its_checkpoints_is_continued(tracked, send_here):
    elsewhere = f"train.checkpoint.uri={tracked.folder}/kept"
    tracked.run(elsewhere)
    shutil.rmtree(tracked.model_dir)
    tracked.run(elsewhere, "train.num_epochs=2")
    assert list(map(tracked.steps, tracked.runs())) == [[5, 10, 15, 20]]


def test_a_finished_run_is_recorded_once_when_it_is_run_again(tracked, send_here):
    """This is also what follows a kill between the last checkpoint and the end."""
    result = tracked.run("mlflow=null", "train.report=true")
    tracked.run()
    events = Journal(tracked.model_dir).events.read_bytes()
    tracked.run()
    [run] = tracked.runs()
    assert (run.info.status, run.data.metrics["final/eval/auc"]) == ("FINISHED", result.metrics["auc"])
    assert sorted(path.name for path in artifacts(run).iterdir()) == ["export", "job.yaml", "report.html"]
    assert Journal(tracked.model_dir).events.read_bytes() == events


def hook_at(project, step, action):
    code = f"import os, rec\n@rec.hookimpl\ndef rec_step(step):\n    if step.step == {step}: {action}\n"
    (project.folder / "at_step.py").write_text(code)
    return f"plugins=[{project.folder}/at_step.py]"


@pytest.mark.parametrize(("action", "status"), [("1 / 0", "FAILED"), ("os.kill(os.getpid(), 15)", "KILLED")])
def test_the_status_says_how_a_run_ended(tracked, send_here, action, status):
    with pytest.raises((ZeroDivisionError, rec.Stopped)):
        tracked.run(hook_at(tracked, 3, action))
    assert [run.info.status for run in tracked.runs()] == [status]


def test_a_killed_run_leaves_no_process_and_is_continued(tracked, store, send_here):
    kill = hook_at(tracked, 16, "os.kill(os.getpid(), 9)")
    status, _, _ = run_rec(tracked.folder, "run", "job.yaml", "train.num_epochs=2", kill)
    assert status == -signal.SIGKILL
    journal = Journal(tracked.model_dir)
    sender = send_here(journal, store.uri, tracked.block["experiment"], 9)
    sender.send()
    with journal.events.open("a") as file:
        file.write('{"kind": "metr')
    tracked.run("train.num_epochs=2")
    [run] = tracked.runs()
    assert (run.info.run_id, run.info.status) == (sender.run_id, "FINISHED")
    assert set(tracked.steps(run)) == {5, 10, 15, 20}


@pytest.fixture
def server(store, monkeypatch):
    """MLflow's server, which answers 503 while `is_down` is set."""
    from mlflow.server import app, handlers

    monkeypatch.setattr(handlers, "_tracking_store", store.client._tracking_client.store)
    monkeypatch.setattr(handlers._tracking_store, "artifact_root_uri", str(store.path.parent / "served"))
    state = SimpleNamespace(is_down=True, refused=0)

    def gate(request, respond):
        if not state.is_down:
            return app(request, respond)
        # Werkzeug would wait forever on a body that is left unread.
        request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0))
        state.refused += 1
        respond("503 Service Unavailable", [("Content-Length", "0")])
        return []

    listening = make_server("127.0.0.1", 0, gate)
    threading.Thread(target=listening.serve_forever, args=(0.02,), daemon=True).start()
    state.uri = f"http://me:hunter2@127.0.0.1:{listening.port}"
    yield state
    listening.shutdown()


def test_outages_are_said_once_and_nothing_is_lost_or_sent_elsewhere(tracked, server, monkeypatch, caplog):
    elsewhere = tracked.folder / "elsewhere.txt"
    (tracked.folder / "sitecustomize.py").write_text(GUARD.format(log=str(elsewhere)))
    monkeypatch.setenv("PYTHONPATH", str(tracked.folder), prepend=os.pathsep)
    # This would turn telemetry on, which MLflow otherwise turns off under pytest.
    monkeypatch.setenv("_MLFLOW_TESTING_TELEMETRY", "true")
    from rec_mlflow.recorder import Recorder

    def add_step(recorder, step, record=Recorder.add_step):
        record(recorder, step)
        if step.step == 5:
            wait_until(lambda: warnings(caplog))
            server.is_down = False
            wait_until(lambda: list(map(tracked.steps, tracked.runs())) == [[5]])
            server.is_down, server.refused = True, 0
        elif step.step == 10:
            wait_until(lambda: server.refused)
            server.is_down = False

    monkeypatch.setattr(Recorder, "add_step", add_step)
    # On a busy machine a slow answer must not count as a third outage, which would pause the sender.
    tracked.run(f"mlflow.uri={server.uri}", "mlflow.timeout_seconds=600")
    [run], [warning] = tracked.runs(), warnings(caplog)
    assert (run.info.status, tracked.steps(run)) == ("FINISHED", [5, 10])
    assert "503" in warning
    assert "hunter2" not in caplog.text
    assert not elsewhere.exists()


@pytest.mark.long
def test_a_tracker_that_hangs_holds_nothing_up_and_gets_all_later(tracked, cli, caplog):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        uri = f"http://127.0.0.1:{silent.getsockname()[1]}"
        result = tracked.run(f"mlflow.uri={uri}", "mlflow.timeout_seconds=0.2")
    assert "did not answer in time" in warnings(caplog)[0]
    assert "rec mlflow-send" in warnings(caplog)[-1]
    assert cli("mlflow-send", tracked.job_file)[0] == 0
    [run] = tracked.runs()
    assert (run.data.metrics["final/eval/auc"], tracked.steps(run)) == (result.metrics["auc"], [5, 10])


def test_sending_needs_a_tracked_run(tracked, cli):
    for overrides, message in [((), "no run in this folder"), (["mlflow=null"], "names no tracker")]:
        status, printed = cli("mlflow-send", tracked.job_file, *overrides)
        assert (status, message in printed) == (2, True)


def test_a_journal_that_cannot_be_written_does_not_end_the_run(tracked, caplog):
    tracked.model_dir.mkdir()
    (tracked.model_dir / ".mlflow").touch()
    assert tracked.run().step == 10
    assert len(warnings(caplog)) == 1


def test_a_job_without_the_block_loads_only_the_hooks_and_can_be_tracked_later(tracked, send_here):
    code = (
        "import sys, rec; rec.run(rec.load_job('job.yaml', ['mlflow=null']));"
        "print(sorted(name for name in sys.modules if 'mlflow' in name))"
    )
    assert run_python(tracked.folder, "-c", code)[1] == "['rec_mlflow', 'rec_mlflow.listener']\n"
    assert not list(tracked.model_dir.glob(".mlflow*"))
    tracked.run("train.num_epochs=2")
    assert list(map(tracked.steps, tracked.runs())) == [[15, 20]]

"""Replacing the export under a running server, and the command itself."""

import json
import logging
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest
from commands import INSTALLED_REC, Command, wait_until
from plugins.serve.served import ITEMS, ROWS, USERS, Client, serving

import rec

BODY = {"user": USERS[0], "items": [item["item"] for item in ITEMS]}
PLUGIN = """
import rec, torch

class Mine(rec.RankModel):
    def __init__(self, config, inputs, outputs):
        super().__init__(config, inputs, outputs)
        self.layer = torch.nn.Linear(inputs.width("deep"), outputs)

    def predict(self, features):
        return self.layer(features["deep"])

@rec.hookimpl
def rec_components():
    return {"rec.models": {"mine": Mine}}
"""


@pytest.fixture
def steps(exports):
    """Two exports, whose features of an item differ too."""
    return {
        2: exports("ranking"),
        4: exports("ranking", "train.num_epochs=2", "features.1.hash_bucket_size=97"),
    }


@pytest.fixture
def expected(steps):
    rows = pa.Table.from_pylist(ROWS[: len(ITEMS)])
    scores = {step: rec.load_model(path).predict(rows)["score"].to_pylist() for step, path in steps.items()}
    assert scores[2] != pytest.approx(scores[4], abs=1e-3)
    return {step: pytest.approx(each, abs=1e-6) for step, each in scores.items()}


@pytest.fixture
def live(steps, tmp_path):
    return shutil.copytree(steps[2], tmp_path / "export")


def swap(live, export):
    """As training does it."""
    partial = shutil.copytree(export, live.with_name("partial"))
    previous = live.rename(live.with_name("previous"))
    partial.rename(live)
    shutil.rmtree(previous)


def check(client, times=2):
    for _ in range(times):
        client.watcher.check()


def test_the_command_loses_no_request_to_a_swap(live, steps, expected, items_file, tmp_path):
    (tmp_path / "copies").mkdir()
    options = ["--port", 0, "--items", items_file, "--poll", 0.05, "--max-rows", 4, "--max-body", 999]
    settings = {"REC_SERVE_TOKEN": "sesame", "TMPDIR": str(tmp_path / "copies")}
    answers, stop = [], threading.Event()

    def load(client):
        while not stop.is_set():
            answers.append(client.post(BODY, Authorization="Bearer sesame"))

    def answered(step):
        return sum(answer.headers["Rec-Step"] == str(step) for answer in list(answers))

    with (
        Command(tmp_path, INSTALLED_REC, "serve", live, *options, **settings) as command,
        ThreadPoolExecutor(4) as pool,
    ):
        (log,) = tmp_path.glob("*.err")
        wait_until(lambda: "/docs" in log.read_text() or command.process.poll() is not None)
        client = Client(int(re.search(r"http://127.0.0.1:(\d+)", log.read_text())[1]))
        loads = [pool.submit(load, client) for _ in range(4)]
        try:
            wait_until(lambda: answered(2) >= 20, 60)
            swap(live, steps[4])
            wait_until(lambda: answered(4) >= 20, 60)
        finally:
            stop.set()
        for each in loads:
            each.result()
        assert client.post(BODY).status == 401
        for body in ({"items": [1] * 5}, " " * 1000):
            assert client.post(body, Authorization="Bearer sesame").status == 413
        command.process.send_signal(signal.SIGTERM)
        status, *printed = command.finish()
    assert {answer.status for answer in answers} == {200}
    assert all(answer.json["score"] == expected[int(answer.headers["Rec-Step"])] for answer in answers)
    assert status == 143
    assert not re.search("sesame|Traceback", "".join(printed))
    assert not list(tmp_path.glob("copies/rec-export-copy-*"))


def test_a_damaged_export_is_reported_once_and_the_old_one_stays(live, steps, expected, items_file, caplog):
    with serving(live, items=items_file) as client:
        caplog.clear()
        (live / "tables/0.safetensors").write_bytes(b"")  # In place, where a mapping of it would crash.
        check(client, 5)
        assert client.scores(BODY)["score"] == expected[2]
        health = client.get("/healthz").json
        assert (health["status"], health["step"]) == ("stale", 2)
        assert (
            f"{live}/tables/0.safetensors: this file of the export is missing or damaged" in health["problem"]
        )
        assert [record.levelno for record in caplog.records] == [logging.WARNING]
        assert client.figure("rec_model_loads_total", result="failed") == 1
        assert client.figure("rec_export_rejected") == 1

        shutil.rmtree(live)
        check(client)
        assert "this is not an export" in client.get("/healthz").json["problem"]

        shutil.copytree(steps[4], live)
        check(client, 5)
        assert client.scores(BODY)["score"] == expected[4]
        health = client.get("/healthz").json
        assert (health["status"], health["step"], "problem" in health) == ("ok", 4, False)
        assert (client.figure("rec_export_rejected"), client.figure("rec_model_step")) == (0, 4)
        assert client.figure("rec_model_loads_total", result="ok") == 2


@pytest.mark.parametrize(
    "damage",
    [
        lambda manifest: manifest["tables"].popitem(),
        lambda manifest: manifest["checksums"].pop("tables/0.safetensors"),
        lambda manifest: next(iter(manifest["tables"].values())).update(file="tables/1.safetensors"),
    ],
)
def test_a_manifest_that_is_still_json_may_be_damaged(live, damage):
    manifest = json.loads((live / "export.json").read_text())
    damage(manifest)
    (live / "export.json").write_text(json.dumps(manifest))
    with pytest.raises(rec.RecError, match=r"export\.json: this file of the export is missing or damaged"):
        rec.load_model(live)


def test_links_are_followed_and_other_files_ignored(steps, expected, items_file, tmp_path, monkeypatch):
    """As Kubernetes mounts a volume: each entry is a link through one other, which is then replaced."""
    live, copies = tmp_path / "export", tmp_path / "copies"
    live.mkdir()
    copies.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(copies))
    (live / "..data").symlink_to(steps[2])
    for entry in steps[2].iterdir():
        (live / entry.name).symlink_to(f"..data/{entry.name}")
    with serving(live, items=items_file) as client:
        (live / "server.log").write_text("Serving")
        check(client)
        assert client.figure("rec_model_loads_total", result="ok") == 1
        (live / "..data").unlink()
        (live / "..data").symlink_to(steps[4])
        check(client)
        assert client.scores(BODY)["score"] == expected[4]
        copied = {path.name for path in copies.glob("rec-export-copy-*/run/export/*.*")}
        assert copied == {"export.json", "job.yaml", "fitted.arrow", "measures.json", "statistics.json"}


def test_a_swap_during_a_load_mixes_nothing(live, steps, exports, expected, items_file, monkeypatch):
    copy, copied = shutil.copyfile, []

    def copy_and_swap(source, target):
        copy(source, target)
        copied.append(source)
        if len(copied) == 3:
            monkeypatch.undo()
            swap(live, steps[4])

    with serving(live, items=items_file) as client:
        swap(live, exports("ranking", "seed=5"))
        monkeypatch.setattr(shutil, "copyfile", copy_and_swap)
        check(client)
        assert len(copied) == 3
        assert client.scores(BODY)["score"] == expected[4]
        assert client.figure("rec_model_loads_total", result="failed") == 0


@pytest.fixture
def started(monkeypatch):
    """Runs the command up to where it would wait for requests, and notes torch's threads there."""
    import gc

    import torch
    import uvicorn

    threads, seen, handler = torch.get_num_threads(), [], signal.getsignal(signal.SIGTERM)
    monkeypatch.setattr(uvicorn.Server, "run", lambda *_: seen.append(torch.get_num_threads()))
    yield seen
    torch.set_num_threads(threads)
    signal.signal(signal.SIGTERM, handler)
    gc.unfreeze()


def test_mistakes_in_the_command(cli, live, items_file, tmp_path, started):
    (tmp_path / "token").write_text("\n")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for arguments, cause in [
            ([tmp_path], f"Did you mean {live}"),
            ([live, "--port", taken.getsockname()[1]], "(Address already in use)"),
            ([live, "--poll", "inf"], "Invalid value for '--poll'"),
            ([live, "--item-id", "item"], "no effect without --items"),
            ([live, "--items", items_file, "--item-id", "iten"], "Did you mean 'item'"),
            ([live, "--token-file", tmp_path / "token"], "the token is empty"),
            ([live, "--token-file", "sesame"], "cannot be read"),
        ]:
            status, printed = cli("serve", *arguments)
            assert (status, cause in printed, "sesame" in printed) == (2, True, False), printed
    assert not started


def test_an_exports_own_code_runs_only_when_trusted(cli, project, started):
    (project.folder / "mine.py").write_text(PLUGIN)
    project.define(plugins=["mine.py"], model={"type": "mine"})
    project.run("train.num_steps=1")
    status, printed = cli("serve", project.export, "--port", 0)
    assert (status, "--trust-plugins" in printed) == (2, True)
    assert cli("serve", project.export, "--port", 0, "--trust-plugins", "--threads", 2)[0] == 0
    assert started == [2]


def test_help_loads_nothing_heavy():
    code = "import sys; from rec.cli.main import main; main(['serve', '--help']); print(*sys.modules)"
    words = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "--max-queue" in words
    assert not {"torch", "fastapi", "uvicorn"} & set(words)

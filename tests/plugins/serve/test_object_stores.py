"""Serving an export that is published to an object store."""

# ruff: noqa: F811 (the store is an imported fixture)

import json
import re
import shutil
import signal

import pytest
from commands import REC, Command, run_rec, wait_until
from interruptions import assert_same_export
from object_stores import s3  # noqa: F401
from plugins.serve.served import ROWS, Client, serving
from toy import rows

import rec
from rec.export.publish import publish

DIE = """
import os, signal, rec

@rec.hookimpl
def rec_checkpoint():
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_server_follows_cheaply_and_outlasts_an_outage(exports, s3, caplog, monkeypatch):
    monkeypatch.setenv("REC_MAX_OUTAGE_SECONDS", "0")
    uri, newer = f"{s3.uri}/model", exports("ranking", "train.num_epochs=2", "features.1.hash_bucket_size=97")
    publish(exports("ranking"), uri)
    with serving(uri) as client:

        def after(checks):
            for _ in range(checks):
                client.watcher.check()
            assert client.post({"rows": ROWS}).status == 200
            return tuple(map(client.get("/healthz").json.get, ("status", "step")))

        s3.requests.clear()
        assert after(3) == ("ok", 2)
        assert [(each.method, each.key) for each in s3.requests] == [("GET", "model/export.json")] * 3
        with s3.outage(503):
            assert after(3) == ("stale", 2)
        assert caplog.text.count("stays in service") == 1
        assert after(1) == ("ok", 2)

        publish(newer, uri)
        with s3.outage(503, when=lambda request: request.key.endswith("layers.safetensors")):
            assert after(8) == ("stale", 2)
        assert client.figure("rec_model_loads_total", result="failed") == 4
        assert after(8) == ("ok", 4)


def test_a_killed_job_resumes_on_s3_and_its_export_is_served(project, s3, tmp_path):
    for name in ("train", "eval"):
        s3.put(f"data/{name}.parquet", (tmp_path / f"{name}.parquet").read_bytes())
    uri, steps = f"{s3.uri}/model", ["train.checkpoint.every_steps=4"]
    unbroken = project.run_in("unbroken", *steps).export_dir
    project.run_in("earlier", "train.num_steps=1", f"export.uri={uri}")
    (tmp_path / "die.py").write_text(DIE)
    command = [
        "run",
        project.job_file,
        *steps,
        f"export.uri={uri}",
        f"train.checkpoint.uri={s3.uri}/checkpoints",
    ]
    command += [f"data.{name}={s3.uri}/data/{name}.parquet" for name in ("train", "eval")]
    fresh = rows(20, seed=2).select(["user", "item", "tags", "price"])

    with Command(tmp_path, REC, "serve", uri, "--port", 0, "--poll", 0.2) as server:
        assert run_rec(tmp_path, *command, f"plugins=[{tmp_path / 'die.py'}]")[0] == -signal.SIGKILL
        assert json.loads(s3.get("model/export.json"))["step"] == 1
        wait_until(lambda: "/docs" in server.stderr() or server.process.poll() is not None)
        client = Client(int(re.search(r"Serving step 1 .*? at http://127.0.0.1:(\d+)", server.stderr())[1]))

        shutil.rmtree(project.model_dir)
        status, _, log = run_rec(tmp_path, *command)
        assert (status, "Resuming after step 4" in log) == (0, True), log
        assert_same_export(project.export, unbroken)

        wait_until(lambda: client.get("/healthz").json["step"] == 10, 60)
        expected = rec.load_model(unbroken).predict(fresh)["score"].to_pylist()
        assert client.scores({"rows": fresh.to_pylist()})["score"] == pytest.approx(expected, abs=1e-6)

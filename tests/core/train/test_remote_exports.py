"""Exports on an object store: opening them, and publishing them."""

# ruff: noqa: F811 (the stores are imported fixtures)

import gc
import json
import os
import signal
import tempfile
from pathlib import Path

import fsspec
import pyarrow.parquet as pq
import pytest
from commands import run_rec
from core.online import test_online as online
from interruptions import Child, assert_same_export, on_call
from object_stores import oss, s3, store  # noqa: F401
from toy import JOB, Project, rows

import rec
from rec.export.publish import publish
from rec.export.versions import Versions
from rec.io.file_systems import locate
from rec.task import commands

ROWS = rows(20, seed=2)


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    """The exports of two runs, by their step. One feature has a file of its own."""
    project = Project(tmp_path_factory.mktemp("runs"))
    (project.folder / "tags.txt").write_text("a\nb\nc\nd\n")
    tags = {"name": "tags", "type": "id", "separator": "|", "vocab_file": "tags.txt"}
    tags |= {"default_bucketize_value": 0, "embedding_dim": 4}
    project.define(features=[*JOB["features"][:2], tags])
    return {step: project.run_in(f"run{step}", f"train.num_steps={step}").export_dir for step in (1, 2)}


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    """Gives what the temporary folder holds of exports."""
    (folder := tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setenv("TMPDIR", str(folder))
    return lambda: list(folder.glob("rec-*"))


def scores(export):
    return rec.load_model(export).predict(ROWS)["score"].to_pylist()


def upload(export, uri):
    """As `aws s3 sync` does."""
    fs, path = locate(uri)
    for file in filter(Path.is_file, export.rglob("*")):
        fs.pipe_file(f"{path}/{file.relative_to(export)}", file.read_bytes())
    return uri


def versions(uri):
    fs, path = locate(uri)
    fs.invalidate_cache()
    return sorted({int(file.split("/versions/")[1][:6]) for file in fs.find(f"{path}/versions")})


def test_a_plain_copy_opens_and_leaves_nothing_behind(exports, store, temporary):
    model = rec.load_model(upload(exports[1], f"{store.uri}/model") + "/")
    assert model.predict(ROWS)["score"].to_pylist() == scores(exports[1])
    assert not list(temporary()[0].rglob("*.safetensors"))
    parser = model.parser
    del model
    gc.collect()
    assert not temporary()
    assert parser.parse({"user": ROWS["user"], "item": ROWS["item"], "tags": ROWS["tags"]})


def test_the_copy_of_a_killed_process_is_removed_by_the_next(exports, bucket, temporary):
    in_use = rec.load_model(upload(exports[1], bucket))
    Path(tempfile.gettempdir(), "rec-export-copy-killed/run").mkdir(parents=True)
    other = rec.load_model(bucket)
    assert in_use.step == other.step
    assert [path.name.endswith("killed") for path in temporary()] == [False, False]


def test_a_remote_export_is_not_said_to_be_no_export(bucket):
    fsspec.filesystem("memory").pipe_file(f"{bucket}/export.json", b"{}")
    with pytest.raises(rec.RecError, match=f"^{bucket}/export.json: this file .* is missing or damaged"):
        rec.load_model(bucket)


def test_what_is_wrong_with_a_remote_export_is_named(exports, store, temporary):
    uri = upload(exports[1], f"{store.uri}/run/export")
    with pytest.raises(rec.RecError, match=f"has no export.json\n.*Did you mean {uri}"):
        rec.load_model(f"{store.uri}/run")
    with store.outage(403), pytest.raises(rec.RecError, match=f"^{uri}: the export cannot be read"):
        rec.load_model(uri)
    store.put("run/export/layers.safetensors", store.get("run/export/layers.safetensors")[:-1] + b"?")
    with pytest.raises(rec.RecError, match=f"^{uri}/layers.safetensors: .* missing or damaged"):
        rec.load_model(uri)
    locate(uri)[0].rm_file(f"{store.name}/run/export/job.yaml")
    with pytest.raises(rec.RecError, match=f"^{uri}/job.yaml: .* missing or damaged"):
        rec.load_model(uri)
    assert not temporary()


def test_credentials_reach_no_message(exports, bucket):
    uri = upload(exports[1], bucket.replace("://", "://me:hunter2@"))
    fsspec.filesystem("memory").rm_file(f"{uri}/job.yaml")
    for wrong in (uri, f"{uri}/absent"):
        with pytest.raises(rec.RecError) as refusal:
            rec.load_model(wrong)
        assert bucket in str(refusal.value)
        assert "hunter2" not in str(refusal.value)
    fsspec.filesystem("memory").rm(uri, recursive=True)


@pytest.mark.parametrize("change", [{"folder": "../other"}, {"checksums": {"../../escaped": "0:00000000"}}])
def test_a_remote_manifest_leads_nowhere_else(exports, bucket, temporary, change):
    manifest = json.loads((exports[1] / "export.json").read_text())
    changed = manifest | change | {"checksums": manifest["checksums"] | change.get("checksums", {})}
    fsspec.filesystem("memory").pipe_file(
        f"{upload(exports[1], bucket)}/export.json", json.dumps(changed).encode()
    )
    with pytest.raises(rec.RecError, match=r"export\.json: (this file|the manifest lists)"):
        rec.load_model(bucket)
    assert not temporary()


def test_commands_take_a_remote_export(exports, bucket, cli, tmp_path, temporary):
    publish(exports[1], bucket)
    pq.write_table(ROWS, source := tmp_path / "rows.parquet")
    assert cli("predict", bucket, "--input", source, "--output", tmp_path / "out.parquet")[0] == 0
    assert pq.read_table(tmp_path / "out.parquet")["score"].to_pylist() == scores(exports[1])
    assert not temporary()
    assert cli("fg-json", bucket, "--output", tmp_path / "fg")[0] == 0
    assert len(json.loads((tmp_path / "fg/fg.json").read_text())["features"]) == 3


def test_a_model_without_a_network_is_published_and_recommends(project, bucket, cli):
    retrieval = {"user_id_field": "user", "item_id_field": "item"}
    job = {"model_dir": "run", "data": {"train": "train.parquet"}, "model": "popular", "retrieval": retrieval}
    project.job_file.write_text(json.dumps(job | {"export": {"uri": bucket}, "train": {"report": False}}))
    project.run()
    source, sink = project.folder / "eval.parquet", project.folder / "out.parquet"
    assert cli("recommend", bucket, "--input", source, "--output", sink, "-k", 1, "--include-seen")[0] == 0
    expected = rec.load_model(project.export).recommend(project.eval_rows, 1, exclude_seen=False)
    assert pq.read_table(sink)["item"].to_pylist() == expected["item"].to_pylist()
    status, printed = cli(
        "recommend", bucket, "--input", source, "--output", f"{{uri: {bucket}/export.json, type: csv}}"
    )
    assert (status, "would replace the input" in printed) == (2, True), printed


def test_ranks_share_one_download(exports, s3, tmp_path, temporary):
    uri = upload(exports[1], f"{s3.uri}/model")
    pq.write_table(ROWS, tmp_path / "rows.parquet")
    status, _, errors = run_rec(
        tmp_path, "predict", uri, "--input=rows.parquet", "--output=out.parquet", "--nproc=2"
    )
    assert status == 0, errors
    assert pq.read_table(tmp_path / "out.parquet")["score"].to_pylist() == pytest.approx(scores(exports[1]))
    layers = "model/layers.safetensors"
    assert sum(each.fetched for each in s3.requests if each.key == layers) == len(s3.get(layers))
    assert not temporary()


def test_a_warm_start_takes_a_published_export(exports, bucket, project, temporary):
    publish(exports[2], bucket)
    project.job_file = exports[2].parents[1] / "job.yaml"
    starts = {"here": exports[2], "there": bucket}
    runs = [
        project.run_in(name, f"train.warm_start={uri}", "train.num_steps=1") for name, uri in starts.items()
    ]
    assert_same_export(runs[1].export_dir, runs[0].export_dir)
    assert f"the export of step 2 in {bucket}." in (project.folder / "there/warm_start.txt").read_text()
    assert not temporary()


@pytest.mark.parametrize("where", ["s3", "oss", "disk"])
def test_old_versions_are_pruned_and_other_files_stay(exports, where, request, tmp_path):
    uri = str(tmp_path / "model") if where == "disk" else f"{request.getfixturevalue(where).uri}/model"
    fs, path = locate(uri)
    publish(exports[1], uri)
    first = json.loads(fs.cat_file(f"{path}/export.json"))["folder"]
    others = [f"{path}/{name}" for name in ("notes.txt", "versions/000000-notes.txt", f"{first}/notes.txt")]
    for other in others:
        fs.pipe_file(other, b"mine")
    for step in (2, 1, 1, 2):
        publish(exports[step], uri)
    assert scores(uri) == scores(exports[2])
    assert versions(uri) == [0, 1, 3, 4, 5]
    assert fs.find(f"{path}/{first}") == others[-1:]
    assert [fs.cat_file(other) for other in others] == [b"mine"] * 3
    assert where != "disk" or not list(tmp_path.glob("model/versions/000002*"))


def test_a_reader_finds_a_whole_version_at_every_moment(exports, bucket, monkeypatch):
    upload(exports[1], bucket)
    kind, found = type(fsspec.filesystem("memory")), []
    for change in (kind.pipe_file, kind._open, kind.cp_file, kind.rm_file):

        def then_read(*arguments, change=change, **options):
            result = change(*arguments, **options)
            if change.__name__ != "_open" or "wb" in (*arguments, options.get("mode")):
                found.append(rec.load_model(bucket).step)
            return result

        monkeypatch.setattr(kind, change.__name__, then_read)
    publish(exports[2], bucket)
    assert found == sorted(found)
    assert (found[0], found[-1]) == (1, 2)
    kept = fsspec.filesystem("memory").cat_file(f"{bucket}/export.copied.json")
    assert kept == (exports[1] / "export.json").read_bytes()


@pytest.mark.parametrize(("meanwhile", "step"), [(1, 1), (2, 2)])
def test_a_slow_reader_gets_its_version_or_the_newest(exports, bucket, monkeypatch, meanwhile, step):
    monkeypatch.setattr("rec.export.versions._KEPT", 1)
    publish(exports[1], bucket)
    kind = type(locate(bucket)[0])
    on_call(monkeypatch, kind, "get_file", 3, lambda: [publish(exports[2], bucket) for _ in range(meanwhile)])
    assert scores(bucket) == scores(exports[step])


def test_a_killed_publication_leaves_the_earlier_one_and_is_pruned(exports, project, monkeypatch):
    uri = str(project.folder / "published")
    publish(exports[1], uri)

    def die_halfway():
        on_call(monkeypatch, Versions, "_upload_file", 4, lambda: os.kill(os.getpid(), signal.SIGKILL))

    with Child(die_halfway, "export", exports[2].parent / "job.yaml", f"export.uri={uri}") as child:
        assert child.wait()[0] == -signal.SIGKILL
    assert (versions(uri), scores(uri)) == ([1, 2], scores(exports[1]))
    for _ in range(3):
        publish(exports[2], uri)
    assert versions(uri) == [1, 3, 4, 5]  # The first is what a rollback would return to.


def test_a_failed_publication_is_made_good_by_the_same_command(project, s3, cli):
    command = ["run", project.job_file, "train.num_steps=2", f"export.uri={s3.uri}/model"]
    with s3.outage(403, when=lambda request: request.key.endswith("layers.safetensors")):
        status, printed = cli(*command)
    assert (status, "Run the same command again to publish it" in printed) == (2, True)
    assert (project.model_dir / "metrics.json").exists()
    assert "model/export.json" not in s3.keys()  # noqa: SIM118
    assert "already finished" in cli(*command)[1]
    assert scores(f"{s3.uri}/model") == scores(project.export)
    published = s3.keys()
    assert cli(*command)[0] == 0
    assert s3.keys() == published
    assert cli("export", project.job_file, f"export.uri={s3.uri}/other", "export.tables=int8")[0] == 0
    assert scores(f"{s3.uri}/other") == scores(project.export) != scores(f"{s3.uri}/model")


def test_a_uri_that_cannot_take_the_export_is_refused_before_training(project, store):
    def refused(uri, cause):
        with pytest.raises(rec.RecError, match=f"^export.uri(?s:.*){cause}"):
            project.run(f"export.uri={uri}", *overrides)
        assert not project.checkpoint_steps()

    overrides = []
    with store.outage(403, when=lambda request: request.method != "GET"):
        refused(f"{store.uri}/model", "cannot be published here")
    refused(f"{store.uri}-mistyped/model", "mistyped")
    assert f"{store.name}-mistyped" not in store.server.names()
    store.put("mine/export.json", b"[]")
    refused(f"{store.uri}/mine", "would replace its export.json")
    refused(project.export / "inner", "the run's own export")
    (project.folder / "data").mkdir()
    overrides.append(
        f"data.train={(project.folder / 'train.parquet').rename(project.folder / 'data/a.parquet').parent}"
    )
    refused(project.folder / "data/model", "would be read as data")


def test_an_online_run_publishes_each_export(tmp_path, bucket):
    online.send(tmp_path / "topic", 0, 1, 16)
    job = online.load(tmp_path, 32, f"train.export_every_minutes={online.AT_ONCE}", f"export.uri={bucket}")
    memory, manifest = fsspec.filesystem("memory"), f"{bucket}/export.json"

    def script():
        online.wait_until(lambda: memory.exists(manifest))
        online.send(tmp_path / "topic", 0, 17, 32)
        online.wait_until(lambda: json.loads(memory.cat_file(manifest))["step"] == 2)

    online.run_while(job, script)
    assert rec.load_model(bucket, trust_plugins=True).step == 2
    assert versions(bucket) == [1, 2]


def test_an_online_run_outlives_an_outage_of_its_destination(tmp_path, oss, monkeypatch, caplog):
    monkeypatch.setenv("REC_MAX_OUTAGE_SECONDS", "0")
    online.send(tmp_path / "topic", 0, 1, 16)
    job = online.load(tmp_path, 32, f"train.export_every_minutes={online.AT_ONCE}", f"export.uri={oss.uri}/m")
    oss.fail(times=1, when=lambda request: request.key.endswith("layers.safetensors"))

    def script():
        online.wait_until(lambda: "m/export.json" in oss.keys())  # noqa: SIM118
        online.send(tmp_path / "topic", 0, 17, 32)
        online.wait_until(lambda: json.loads(oss.get("m/export.json"))["step"] == 2)

    online.run_while(job, script)
    assert "will be tried again" in caplog.text


def test_a_run_does_not_replace_what_another_has_published_since(exports, project, bucket, cli, monkeypatch):
    publish(exports[1], bucket)
    job = [project.job_file, "train.num_steps=3", f"export.uri={bucket}"]
    on_call(monkeypatch, commands, "_conclude", 1, lambda: publish(exports[2], bucket))
    status, printed = cli("run", *job)
    assert (status, "another run has published here" in printed, rec.load_model(bucket).step) == (2, True, 2)
    assert (cli("export", *job)[0], rec.load_model(bucket).step) == (0, 3)
    publish(exports[1], bucket)
    assert (cli("run", *job)[0], rec.load_model(bucket).step) == (2, 1)
    assert (cli("run", *job, "train.num_steps=4")[0], rec.load_model(bucket).step) == (0, 4)

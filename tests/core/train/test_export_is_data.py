"""An export reaches neither the environment nor a file outside its folder, whoever has edited it."""

import json
import shutil
import zlib

import pytest
from toy import JOB, Project

import rec
from rec_serve.version import Source, load_export

ASSET = "assets/0/words.txt"
FEATURES = [
    {
        "name": "item",
        "type": "id",
        "vocab_file": "words.txt",
        "default_bucketize_value": 0,
        "embedding_dim": 4,
    },
    {"name": "tags", "type": "id", "vocab_list": ["a", "$${HOME}"], "embedding_dim": 4},
    JOB["features"][0],
]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("trained"))
    (project.folder / "words.txt").write_text("i0\ni1\n")
    project.define(features=FEATURES)
    project.run("train.num_steps=2")
    return project


@pytest.fixture
def export(trained, tmp_path):
    shutil.copy(trained.export / ASSET, tmp_path / "outside.txt")
    return shutil.copytree(trained.export, tmp_path / "export")


def vouch_for(export, name):
    content, manifest = (export / name).read_bytes(), json.loads((export / "export.json").read_text())
    manifest["checksums"][name] = f"{len(content)}:{zlib.crc32(content):08x}"
    (export / "export.json").write_text(json.dumps(manifest))


def edit_job(export, old, new):
    text = (export / "job.yaml").read_text()
    assert old in text
    (export / "job.yaml").write_text(text.replace(old, new, 1))
    vouch_for(export, "job.yaml")


def test_a_variable_is_plain_text(export, monkeypatch):
    monkeypatch.setenv("SOME_VALUE", "private-words")
    assert rec.load_model(export).job.features[1].vocab_list == ["a", "${HOME}"]
    edit_job(export, "$${HOME}", "${SOME_VALUE}")
    assert rec.load_model(export).job.features[1].vocab_list == ["a", "${SOME_VALUE}"]
    edit_job(export, "num_buckets: 20", "num_buckets: ${SOME_VALUE}")
    with pytest.raises(rec.RecError, match="num_buckets") as refusal:
        rec.load_model(export)
    assert "private-words" not in str(refusal.value)


@pytest.mark.parametrize(
    "location", ["../outside.txt", "{}/outside.txt", "file://{}/outside.txt", "~/outside.txt"]
)
def test_an_asset_outside_is_refused(export, tmp_path, monkeypatch, location):
    monkeypatch.setenv("HOME", str(tmp_path))
    edit_job(export, ASSET, location.format(tmp_path))
    with pytest.raises(rec.RecError, match="vocab_file: this is not one of the export's own files"):
        rec.load_model(export)


def test_another_location_leads_nowhere(export, tmp_path):
    edit_job(export, "pretrained: null", f"pretrained: {tmp_path}/outside.txt")
    assert rec.load_model(export).job.features[0].pretrained.startswith(str(export))


def test_plugins_in_the_job_are_not_run(export, tmp_path):
    (tmp_path / "code.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    edit_job(export, "features:", f"plugins: [{tmp_path}/code.py]\nfeatures:")
    with pytest.raises(rec.RecError, match="may not name plugins"):
        rec.load_model(export, trust_plugins=True)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_no_way_of_opening_follows_a_manifest_outside(project, export, tmp_path, way):
    if way == "link":
        (export / ASSET).unlink()
        (export / ASSET).symlink_to(tmp_path / "outside.txt")
    else:
        vouch_for(export, "../outside.txt" if way == "relative" else str(tmp_path / "outside.txt"))
    for opening in (
        lambda: rec.load_model(export),
        lambda: load_export(Source(export)),
        lambda: project.run(f"train.warm_start={export}"),
    ):
        with pytest.raises(rec.RecError, match=r"leads out of the export|not a file within the export"):
            opening()


def test_an_export_of_links_as_kubernetes_mounts_it_scores_the_same(trained, export, tmp_path):
    (mount := tmp_path / "mount").mkdir()
    (mount / "..data").symlink_to(export.rename(mount / "..2026_01_02").name)
    for entry in (mount / "..data").iterdir():
        (mount / entry.name).symlink_to(f"..data/{entry.name}")
    scores = [rec.load_model(folder).predict(trained.eval_rows) for folder in (mount, trained.export)]
    assert scores[0] == scores[1]

"""`rec new-plugin`."""

import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pyarrow as pa
import pytest
import yaml
from commands import run_python
from hatchling.builders.wheel import WheelBuilder
from toy import HISTORY, JOB

import rec
from rec.cli.main import main
from rec.plugins.registry import GROUPS
from rec_tools.scaffold.kinds import KINDS


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    """One of each kind, built into a wheel and unpacked where this process finds it."""
    root = tmp_path_factory.mktemp("packages")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        for kind in KINDS:
            assert main(["new-plugin", kind, f"my_{kind}"]) == 0
            (wheel,) = WheelBuilder(str(root / f"rec-my-{kind}")).build(
                directory="wheels", versions=["standard"]
            )
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall("site")
        patch.syspath_prepend(root / "site")
        yield root
    for kind in KINDS:
        sys.modules.pop(f"rec_my_{kind}", None)


def usage(packages, kind):
    readme = (packages / f"rec-my-{kind}/README.md").read_text()
    return yaml.safe_load(re.search(r"```yaml\n(.*?)```", readme, re.DOTALL)[1])


def test_every_package_passes_its_test(packages, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(packages / "site"), prepend=":")
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    _, printed, _ = run_python(packages, "-m", "pytest", "-q", *packages.glob("rec-*"))
    assert re.match(rf"{len(KINDS)} passed", printed.splitlines()[-1]), printed


def test_the_code_is_tidy(packages):
    for command in (["check", "--select", "E,F,B,UP"], ["format", "--check"]):
        options = ["--isolated", "--no-cache", "--line-length", "110", *packages.glob("rec-*")]
        done = subprocess.run(
            [sys.executable, "-m", "ruff", *command, *options], capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout


def test_they_work_in_a_job_as_their_readmes_say(packages, project, cli):
    with pa.ipc.new_file(project.folder / "train.my_reader", project.train_rows.schema) as file:
        file.write_table(project.train_rows)
    (feature,) = usage(packages, "feature")["features"]
    optimizer = usage(packages, "optimizer")["train"]["dense_optimizer"]
    schedule = usage(packages, "scheduler")["train"]["dense_optimizer"]
    project.define(
        data=JOB["data"] | usage(packages, "reader")["data"],
        features=[*JOB["features"], HISTORY, feature | {"expression": "tags"}],
        model=usage(packages, "encoder")["model"] | usage(packages, "model")["model"],
        train=JOB["train"] | {"num_epochs": 6, "dense_optimizer": optimizer | schedule},
        **usage(packages, "loss"),
        **usage(packages, "metric"),
    )
    metrics = project.run().metrics
    assert metrics["auc"] > 0.7
    assert yaml.safe_load((project.model_dir / "my_hook.jsonl").read_text().splitlines()[-1]) == {
        "step": 60,
        **metrics,
    }

    output = project.folder / "scores.my_writer"
    assert (
        cli("predict", project.export, "--input", project.folder / "eval.parquet", "--output", output)[0] == 0
    )
    errors = pa.ipc.open_file(output).read_all()["score"].to_numpy() - project.eval_rows["label"].to_numpy()
    assert metrics["my_metric"] == pytest.approx((abs(errors) <= 0.25).mean())


def test_the_sampler_works_in_a_job_as_its_readme_says(packages, project):
    project.define(
        data={"train": "train.parquet", "batch_size": 64},
        features=JOB["features"][:2],
        model="dssm",
        **usage(packages, "sampler"),
    )
    batches = list(rec.create_dataloader(project.job()))
    assert sorted(batches[0].candidates.item_index[-30:].tolist()) == list(range(30))


def test_the_task_works_in_a_job_as_its_readme_says(packages, project):
    project.define(train={"report": False}, **usage(packages, "task"))
    assert project.run().metrics["auc"] > 0.6


def test_only_datasets_engines_and_blocks_have_no_kind():
    without_kind = set(GROUPS) - {kind.group for kind in KINDS.values()}
    assert without_kind == {"rec.datasets", "rec.fg_engines", "rec.blocks"}


@pytest.mark.parametrize(
    ("kind", "name", "message"),
    [
        ("modle", "idea", "no kind of plugin 'modle'\n  Choose from: reader"),
        *(
            ("model", name, "cannot name a plugin")
            for name in ("My", "a-b", "1a", "a_", "../a", "", "a\n", "a" * 31)
        ),
        ("model", "deepfm", "rec-models already has a model named 'deepfm'"),
        ("task", "deepfm", "rec-models already has a model named 'deepfm'"),
        ("hook", "progress", "rec-core already has a hook named 'progress'"),
        ("model", "core", "rec-core, is taken"),
        ("loss", "my_model", "rec-my-model, is taken"),
    ],
)
def test_a_bad_or_taken_name_is_refused(packages, cli, tmp_path, monkeypatch, kind, name, message):
    monkeypatch.chdir(tmp_path)
    status, printed = cli("new-plugin", kind, name)
    assert (status, list(tmp_path.iterdir())) == (2, [])
    assert message in printed


def test_nothing_is_overwritten(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "pip install -e './rec-idea[test]'" in cli("new-plugin", "model", "idea")[1]
    source = Path("rec-idea/src/rec_idea/__init__.py")
    source.write_text("mine")
    status, printed = cli("new-plugin", "loss", "idea")
    assert (status, source.read_text()) == (2, "mine")
    assert "rec-idea already exists" in printed


def test_a_failure_leaves_nothing(cli, tmp_path, monkeypatch):
    def fill_disk(*arguments, **options):
        raise OSError(28, "No space left on device")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Path, "write_text", fill_disk)
    status, printed = cli("new-plugin", "model", "idea")
    assert (status, list(tmp_path.iterdir())) == (2, [])
    assert "No space left" in printed

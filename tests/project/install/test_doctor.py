"""Broken installations are stand-in packages ahead of the real ones, with a pip that only edits those."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from rec.cli.main import main

MATCHING = "install torch==2.13.* torchrec==1.8.* fbgemm-gpu==1.8.*"
LAY_CPU = "install --force-reinstall --no-deps fbgemm-gpu-cpu==1.8.0"
REQUIRE = """
import sys
from rec.cli import jobs, main
from rec.runtime.installation import require_torchrec
jobs.run = require_torchrec.__wrapped__
sys.exit(main.main(["run"]))
"""


class Site:
    def __init__(self, folder):
        self.folder = folder
        shutil.copy(Path(__file__).with_name("stand_in_pip.py"), folder / "pip.py")

    def holds(self, *packages, gpus=0):
        (self.folder / "gpus").write_text(str(gpus))
        assert self.python("-m", "pip", "install", *packages).returncode == 0
        (self.folder / "pip.log").write_text("")

    def python(self, *arguments):
        environment = {**os.environ, "PYTHONPATH": str(self.folder), "PYTHONDONTWRITEBYTECODE": "1"}
        return subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)

    def rec(self, *arguments):
        return self.python("-c", "from rec.cli.main import main; raise SystemExit(main())", *arguments)

    @property
    def pip_commands(self):
        return (self.folder / "pip.log").read_text().splitlines()

    @property
    def variant(self):
        return json.loads((self.folder / "fbgemm_gpu/docs/target.default.json.py").read_text())["variant"]


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)


def test_the_real_installation_is_well(capsys):
    assert main(["doctor"]) == 0
    report = capsys.readouterr().out
    assert "torchrec  1.8." in report
    assert report.endswith("All is well.\n")


def test_the_real_torchrec_loads_in_silence_and_leaves_logging_alone():
    program = (
        "import logging, rec.runtime.installation as i; i.require_torchrec(); print(logging.root.handlers)"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("[]\n", "")


@pytest.mark.parametrize(
    ("packages", "gpus", "problem", "repair", "variant"),
    [
        (["fbgemm-gpu==1.8.0"], 0, "fbgemm_gpu does not load: libcuda.so.1: missing", [LAY_CPU], "cpu"),
        (["fbgemm-gpu==1.9.0"], 0, "fbgemm-gpu is 1.9.0, but rec needs 1.8", [LAY_CPU], "cpu"),
        (["fbgemm-gpu==1.8.0", "torch==2.14.1"], 0, "torch is 2.14.1, but rec needs 2.13", [LAY_CPU], "cpu"),
        (
            ["fbgemm-gpu==1.8.0", "fbgemm-gpu-cpu==1.8.0"],
            1,
            "there is a GPU, but fbgemm is the CPU build",
            ["uninstall --yes fbgemm-gpu-cpu", "install --force-reinstall --no-deps fbgemm-gpu==1.8.0"],
            "cuda",
        ),
    ],
)
def test_a_bad_set_is_one_message_and_can_be_repaired(site, packages, gpus, problem, repair, variant):
    site.holds("torch==2.13.0", "torchrec==1.8.0", *packages, gpus=gpus)
    command = site.python("-c", REQUIRE)
    assert command.returncode == 2
    what, remedy = command.stderr.splitlines()
    assert what == f"error: {problem}"
    assert "rec doctor --fix" in remedy

    fix = site.rec("doctor", "--fix")
    assert fix.returncode == 0, fix.stderr
    assert f"Repairing: {problem}" in fix.stdout
    assert site.pip_commands == [MATCHING, *repair]
    assert site.variant == variant


def test_without_fix_nothing_changes(site):
    site.holds("torch==2.13.0", "torchrec==1.8.0", "fbgemm-gpu==1.9.0", "fbgemm-gpu-cpu==1.8.0")
    report = site.rec("doctor")
    assert report.returncode == 2
    assert "fbgemm    1.8.0 (cpu build)" in report.stdout
    assert "fbgemm-gpu is registered as 1.9.0" in report.stderr
    assert site.pip_commands == []


def test_a_healthy_set_is_left_alone(site):
    site.holds("torch==2.13.0", "torchrec==1.8.0", "fbgemm-gpu==1.8.0", gpus=1)
    assert site.rec("doctor", "--fix").returncode == 0
    assert site.pip_commands == []


def test_a_crash_that_the_repair_cannot_mend_is_reported(site):
    site.holds("torch==2.13.0", "torchrec==1.8.0", "fbgemm-gpu==1.8.0", "fbgemm-gpu-cpu==1.8.0")
    (site.folder / "torchrec/__init__.py").write_text("import os; os._exit(7)")
    fix = site.rec("doctor", "--fix")
    assert fix.returncode == 2
    assert "after the repair, loading torchrec crashes Python with status 7" in fix.stderr


def test_a_failed_pip_stops_the_repair(site):
    site.holds("torch==2.13.0", "torchrec==1.8.0", "fbgemm-gpu==1.9.0")
    (site.folder / "pip.py").write_text("raise SystemExit(1)")
    fix = site.rec("doctor", "--fix")
    assert fix.returncode == 2
    assert fix.stdout.count("$ pip") == 1
    assert "failed" in fix.stderr


def test_a_command_that_imports_a_bad_set_unchecked_gets_the_same_remedy(site):
    site.holds("torch==2.13.0", "torchrec==1.8.0", "fbgemm-gpu==1.8.0")
    command = site.python(
        "-c", REQUIRE.replace("require_torchrec.__wrapped__", "lambda: __import__('torchrec')")
    )
    assert command.returncode == 2
    assert command.stderr.endswith("does not load: libcuda.so.1: missing\n  Run `rec doctor --fix`.\n")
    assert "Traceback" not in command.stderr

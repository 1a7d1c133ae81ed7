"""What the comparisons need, each made on first use: data, the peer's environment, and runs of rec."""

import json
import shutil
import sys
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from pathlib import Path

import pyarrow.parquet as pq
from commands import Finished, run

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
REC = Path(sys.executable).with_name("rec")
RECHUB = "torch-rechub==0.9.0"
RATE = r" rows in [\d.]+ s, ([\d,]+) rows/s"


@dataclass(frozen=True)
class Training:
    rows_per_second: float
    command_seconds: float
    auc: float
    extra_bytes: int
    """Peak RSS less the checkpoint's size: weights and optimizer state, without the tables' padding."""


@dataclass
class Bench:
    scratch: Path
    rows: int
    kept_workloads: Path | None
    movielens: Path | None

    @cached_property
    def workloads(self) -> Path:
        folder = (self.kept_workloads or self.scratch / "workloads").resolve()
        if files := list(folder.glob("histories/encoded/train/*.parquet")):
            if sum(pq.read_metadata(file).num_rows for file in files) == self.rows // 8 * 8:
                return folder
            print(f"{folder} has another number of rows, and is not used", file=sys.stderr)
            folder = self.scratch / "workloads"
        run(sys.executable, HERE / "workloads.py", folder, self.rows)
        return folder

    @cached_property
    def rechub_python(self) -> Path:
        """It has the same release of torch as rec, which goes first so that the peer brings no other."""
        folder = ROOT / "build" / "rechub"
        python, torch = folder / "bin" / "python", f"torch=={version('torch').partition('+')[0]}"
        if not python.exists():
            run(sys.executable, "-m", "venv", folder)
        for requirements in ([torch], [RECHUB, "pyarrow"]):
            run(python, "-m", "pip", "install", "--quiet", *requirements)
        return python

    @cached_property
    def first_step(self) -> list[object]:
        """A command that takes one step, on MovieLens or else the demo. It has run once, to fill caches."""
        if self.movielens:
            job, train, valid = HERE / "jobs/movielens.yaml", "train.csv", "valid.csv"
        else:
            job, train, valid = ROOT / "examples/demo/job.yaml", "train.parquet", "eval.parquet"
            run(sys.executable, job.with_name("generate.py"), self.scratch / "demo")
        data = self.movielens or self.scratch / "demo"
        command = [REC, "run", job, f"data.train={data / train}", f"data.eval={data / valid}"]
        command += ["train.num_steps=1", "train.log_every_steps=1"]
        run(*command, f"model_dir={self.empty_model_dir()}")
        return command

    @property
    def model_dir(self) -> Path:
        """That of the latest run."""
        return self.scratch / "run"

    def empty_model_dir(self) -> Path:
        shutil.rmtree(self.model_dir, ignore_errors=True)
        return self.model_dir

    def files(self, workload: str, form: str = "raw") -> list[Path]:
        return sorted((self.workloads / workload / form / "train").glob("*.parquet"))

    def encoded(self, workload: str) -> list[str]:
        """The overrides that make a job read the encoded form."""
        folder = self.workloads / workload / "encoded"
        return ["data.fg_mode=none", f"data.train={folder / 'train'}", f"data.eval={folder / 'eval'}"]

    def train(self, workload: str, *overrides: str) -> Training:
        job, folder = HERE / "jobs" / f"{workload}.yaml", self.empty_model_dir()
        done = run(REC, "run", job, f"model_dir={folder}", *overrides, WORKLOADS=self.workloads)
        checkpoint = max(folder.glob("checkpoints/step-*"))
        state_bytes = sum(file.stat().st_size for file in checkpoint.rglob("*"))
        rate, auc = done.number(f"^trained on .*{RATE}"), done.number(r"^auc: (\S+)")
        return Training(rate, done.seconds, auc, done.peak_bytes - state_bytes)

    def predict(self, files: list[Path]) -> Finished:
        """With the export of the latest run."""
        source, scores = f"{{uri: {listed(files)}}}", self.model_dir / "scores.parquet"
        return run(REC, "predict", self.model_dir / "export", "--input", source, "--output", scores)


def listed(files: list[Path]) -> str:
    return json.dumps([str(file) for file in files])

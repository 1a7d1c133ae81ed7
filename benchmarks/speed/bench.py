"""What the comparisons need, each made on first use: data, other environments, and runs of rec."""

import json
import random
import re
import shutil
import sys
from dataclasses import dataclass, field
from functools import cached_property
from importlib.metadata import version
from itertools import pairwise
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from commands import Finished, run
from versions import CURRENT, ROOT, Version, install_release

HERE = Path(__file__).resolve().parent
RECHUB = "torch-rechub==0.9.0"
RATE = r" rows in [\d.]+ s, ([\d,]+) rows/s"


@dataclass(frozen=True)
class Training:
    command: Finished
    model_dir: Path

    @property
    def rows_per_second(self) -> float:
        return self.command.number(f"^trained on .*{RATE}")

    @property
    def step_ends(self) -> list[float]:
        """The seconds from the command's start to each step that it logged."""
        return [seconds for seconds, line in self.command.lines if re.match(r"step \S+ .* loss ", line)]

    @property
    def step_seconds(self) -> list[float]:
        return [end - start for start, end in pairwise(self.step_ends)]

    @property
    def extra_gigabytes(self) -> float:
        """Peak memory less the checkpoint's size: weights and optimizer state, without tables' padding."""
        files = max(self.model_dir.glob("checkpoints/step-*")).rglob("*")
        return (self.command.peak_bytes - sum(file.stat().st_size for file in files)) / 1e9

    def metric(self, name: str) -> float:
        return float(json.loads((self.model_dir / "metrics.json").read_text())["metrics"][name])


@dataclass
class Bench:
    scratch: Path
    rows: int
    kept_workloads: Path | None
    beauty_file: Path | None
    _warmed: set[tuple[Version, str]] = field(default_factory=set)

    @cached_property
    def release(self) -> Version:
        return install_release()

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
    def demo(self) -> Path:
        """A copy of the demo's job, beside its data. It has run once, which left an export in `runs/demo`."""
        folder = self.scratch / "demo"
        run(sys.executable, ROOT / "examples/demo/generate.py", folder / "data")
        job = Path(shutil.copy(ROOT / "examples/demo/job.yaml", folder))
        CURRENT.rec("run", job)
        return job

    @cached_property
    def beauty(self) -> Path:
        run(sys.executable, ROOT / "examples/beauty/prepare.py", self.beauty_file, self.scratch / "beauty")
        return self.scratch / "beauty"

    @cached_property
    def few_clicks(self) -> Path:
        rows = next(pq.ParquetFile(self.files("clicks")[0]).iter_batches(1000))
        pq.write_table(pa.table(rows), file := self.scratch / "few.parquet")
        return file

    def random_ids(self, table_rows: int, rows: int) -> Path:
        """Rows for jobs/tables.yaml, whose ids are spread evenly over the tables."""
        draw, file = random.Random(0), self.scratch / "ids.parquet"
        counts = {"user_id": table_rows, "item_id": table_rows, "label": 2}
        pq.write_table(pa.table({name: draw.choices(range(n), k=rows) for name, n in counts.items()}), file)
        return file

    def files(self, workload: str, form: str = "raw") -> list[Path]:
        return sorted((self.workloads / workload / form / "train").glob("*.parquet"))

    def encoded(self, workload: str) -> list[str]:
        """The overrides that make a job read the encoded form."""
        folder = self.workloads / workload / "encoded"
        return ["data.fg_mode=none", f"data.train={folder / 'train'}", f"data.eval={folder / 'eval'}"]

    def train(self, workload: str, *overrides: str, by: Version = CURRENT) -> Training:
        """A version's first run of a workload comes after a single step, which compiles its kernels."""
        job = HERE / "jobs" / f"{workload}.yaml"
        if (by, workload) not in self._warmed:
            self._warmed.add((by, workload))
            self.run_job(job, "train.num_steps=1", "data.eval=null", by=by, WORKLOADS=self.workloads)
        return self.run_job(job, *overrides, by=by, WORKLOADS=self.workloads)

    def run_job(
        self, job: Path, *overrides: str, by: Version = CURRENT, name: str = "run", **variables: object
    ) -> Training:
        """It replaces the files of the last run of this name, since a checkpoint may take a gigabyte."""
        shutil.rmtree(folder := self.scratch / name, ignore_errors=True)
        return Training(by.rec("run", job, f"model_dir={folder}", *overrides, **variables), folder)

    def predict(self, model_dir: Path, files: list[Path], *, by: Version = CURRENT) -> Finished:
        (scores := self.scratch / "scores.parquet").unlink(missing_ok=True)
        source = f"{{uri: {listed(files)}}}"
        return by.rec("predict", model_dir / "export", "--input", source, "--output", scores)


def listed(files: list[Path]) -> str:
    return json.dumps([str(file) for file in files])

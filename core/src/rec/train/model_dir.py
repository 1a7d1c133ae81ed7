"""The files that a run keeps in its folder, checkpoints apart."""

import fcntl
import json
import math
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rec.errors import RecError
from rec.export.format import MANIFEST
from rec.job.dump import dump_job
from rec.job.schema import Job
from rec.plugins.events import Evaluation
from rec.storage import write_whole

_JOB_HEADER = "# The resolved job, written by rec.\n"


class ModelDir:
    def __init__(self, job: Job) -> None:
        self._job = job
        self.path = Path(job.model_dir)
        self.export = self.path / "export"
        self._metrics = self.path / "metrics.json"
        self.export_due = self.path / ".export.due"
        """Exists from when training starts until its result is exported."""

    def check(self) -> None:
        """Refuse a place that cannot be written, or where a run would replace somebody's own files."""
        existing = next(folder for folder in (self.path, *self.path.parents) if folder.exists())
        if not existing.is_dir() or not os.access(existing, os.W_OK):
            raise RecError(
                f"{existing} is not a writable folder", where="model_dir", remedy="Choose another."
            )
        job_file, foreign = self.path / "job.yaml", []
        if job_file.exists() and not job_file.read_bytes().startswith(_JOB_HEADER.encode()):
            foreign.append(job_file)
        if self.export.exists() and not (self.export / MANIFEST).exists() and any(self.export.glob("*")):
            foreign.append(self.export)
        for path in foreign:
            raise RecError(
                f"a run would replace {path}, which rec did not write",
                where="model_dir",
                remedy="Give the run a folder of its own, or move that away.",
            )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the folder against other runs. The system lets go of the lock however this process ends."""
        self.check()
        self.path.mkdir(parents=True, exist_ok=True)
        with (self.path / ".lock").open("a+") as lock:
            try:
                # Unlike flock, this is not inherited by loader workers, and works over NFS.
                fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                lock.seek(0)
                raise RecError(
                    f"another run is using this folder ({lock.read()})",
                    where=str(self.path),
                    remedy="Wait for it, stop it, or give this run another model_dir.",
                ) from None
            lock.truncate(0)
            print(f"process {os.getpid()} on {socket.gethostname()}", end="", file=lock, flush=True)
            yield

    @contextmanager
    def exporting(self, *, wait: bool = True) -> Iterator[bool]:
        """Whoever holds this may write the export or remove checkpoints. Gives whether it is held."""
        self.path.mkdir(parents=True, exist_ok=True)
        with (self.path / ".export.lock").open("a") as lock:
            try:
                fcntl.lockf(lock, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
                is_held = True
            except (BlockingIOError, PermissionError):
                is_held = False
            yield is_held

    def save_job(self, plan: str) -> None:
        write_whole(self.path / "sharding.txt", plan)
        write_whole(self.path / "job.yaml", _JOB_HEADER + dump_job(self._job))

    def save_metrics(self, evaluation: Evaluation | None, test: Evaluation | None = None) -> None:
        if test:
            write_whole(self._metrics, evaluation_json(test, eval=evaluation and _plain(evaluation)))
        elif evaluation:
            write_whole(self._metrics, evaluation_json(evaluation))
        else:
            self._metrics.unlink(missing_ok=True)

    def holds_test_of(self, step: int) -> bool:
        """Whether a finished run has measured these weights on `data.test`."""
        saved = json.loads(self._metrics.read_bytes()) if self._metrics.exists() else {}
        return "eval" in saved and saved["step"] == step and not self.export_due.exists()


def evaluation_json(evaluation: Evaluation, **beside: Any) -> str:
    return json.dumps(_plain(evaluation) | beside, indent=2) + "\n"


def _plain(evaluation: Evaluation) -> dict[str, Any]:
    """JSON has no NaN, so an undefined metric is null."""
    metrics = {name: value if math.isfinite(value) else None for name, value in evaluation.metrics.items()}
    return {"step": evaluation.step, "rows": evaluation.rows, "metrics": metrics}

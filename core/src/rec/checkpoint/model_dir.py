"""The files that a run keeps in its folder, checkpoints apart."""

import fcntl
import json
import logging
import math
import os
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rec.errors import RecError
from rec.export.format import JOB, LAYERS, MANIFEST
from rec.job.dump import dump_job
from rec.job.saved import SAVED_HEADER
from rec.job.schema import Job
from rec.plugins.hooks import Evaluation
from rec.runtime.files import write_whole

logger = logging.getLogger(__name__)

JOB_FILE, METRICS_FILE, EXPORT, EXPORT_DUE = "job.yaml", "metrics.json", "export", ".export.due"
_PLAN, _PROFILE = "sharding.txt", "profile.json"
_BEGINNINGS = {
    JOB_FILE: re.escape(SAVED_HEADER.encode()),
    METRICS_FILE: rb'\{\n  "step": \d+,\n  "rows": \d+,\n  "metrics": ',
    _PLAN: rb"table +rows +width ",
    _PROFILE: rb'\s*\{\s*"schemaVersion"',
    "warm_start.txt": rb"Warm start from ",
}
"""How each file begins when rec writes it."""


def holds_run(folder: Path) -> bool:
    return (folder / JOB_FILE).is_file() and not _is_foreign(folder / JOB_FILE)


def _is_foreign(path: Path) -> bool:
    """Whether replacing this would lose something that rec did not write. An empty file holds nothing."""
    if not path.is_file():
        return path.exists()
    with path.open("rb") as file:
        beginning = file.read(1024)
    return bool(beginning) and not re.match(_BEGINNINGS[path.name], beginning)


class ModelDir:
    def __init__(self, job: Job) -> None:
        self._job = job
        self.path = Path(job.model_dir)
        self.export = self.path / EXPORT
        self._metrics = self.path / METRICS_FILE
        self.export_due = self.path / EXPORT_DUE
        """Exists from when training starts until its result is exported."""

    def check(self, *, profile: bool = False) -> None:
        """Refuse a folder that cannot be written, or where a run would replace somebody's own files."""
        self.check_export()
        names = [JOB_FILE, METRICS_FILE, _PLAN, *(["warm_start.txt"] if self._job.train.warm_start else [])]
        for path in filter(_is_foreign, (self.path / name for name in names)):
            raise _would_replace(path)
        # Every trace of torch's begins alike, so one counts as rec's only beside a run.
        trace = self.path / _PROFILE
        if profile and (_is_foreign(trace) or (trace.exists() and not holds_run(self.path))):
            raise _would_replace(trace)

    def check_export(self) -> None:
        existing = next(folder for folder in (self.path, *self.path.parents) if folder.exists())
        if not existing.is_dir() or not os.access(existing, os.W_OK):
            raise RecError(
                f"{existing} is not a writable folder", where="model_dir", remedy="Choose another."
            )
        is_export = (self.export / MANIFEST).exists() and any(
            (self.export / name).exists() for name in (LAYERS, "tables", JOB)
        )
        if self.export.is_file() or (not is_export and any(self.export.glob("*"))):
            raise _would_replace(self.export)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the folder against other runs. The system lets go of the lock however this process ends."""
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

    def save_job(self, plan: str | None) -> None:
        """`plan` says where the tables are, if the model has any."""
        if plan is not None:
            self._write(_PLAN, plan)
        self._write(JOB_FILE, SAVED_HEADER + dump_job(self._job))

    def save_metrics(self, evaluation: Evaluation | None, test: Evaluation | None = None) -> None:
        if test:
            self._write(METRICS_FILE, evaluation_json(test, eval=evaluation and _plain(evaluation)))
        elif evaluation:
            self._write(METRICS_FILE, evaluation_json(evaluation))
        elif not _is_foreign(self._metrics):
            self._metrics.resolve().unlink(missing_ok=True)

    def holds_test_of(self, step: int) -> bool:
        """Whether a finished run has measured these weights on `data.test`."""
        try:
            saved = json.loads(self._metrics.read_bytes())
            return "eval" in saved and saved["step"] == step and not self.export_due.exists()
        except (OSError, ValueError, KeyError, TypeError):
            return False

    def _write(self, name: str, text: str) -> None:
        if _is_foreign(path := self.path / name):
            logger.warning("%s is left as it is, since rec did not write it.", path)
        else:
            write_whole(path.resolve(), text)


def _would_replace(path: Path) -> RecError:
    return RecError(
        f"a run would replace {path}, which rec did not write",
        where="model_dir",
        remedy="Give the run a folder of its own, or move that away.",
    )


def evaluation_json(evaluation: Evaluation, **beside: Any) -> str:
    return json.dumps(_plain(evaluation) | beside, indent=2) + "\n"


def _plain(evaluation: Evaluation) -> dict[str, Any]:
    plain = {"step": evaluation.step, "rows": evaluation.rows, "metrics": _defined(evaluation.metrics)}
    baselines = {rule: _defined(metrics) for rule, metrics in evaluation.baselines.items()}
    return plain | ({"baselines": baselines} if baselines else {})


def _defined(metrics: dict[str, float]) -> dict[str, float | None]:
    """JSON has no NaN, so an undefined metric is null."""
    return {name: value if math.isfinite(value) else None for name, value in metrics.items()}

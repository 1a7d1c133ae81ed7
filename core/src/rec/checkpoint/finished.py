"""What a finished run has left in its folder. Reading it runs none of the job's plugins and opens no data."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rec.checkpoint.checkpoint import Checkpoint
from rec.checkpoint.model_dir import EXPORT, EXPORT_DUE, JOB_FILE, METRICS_FILE, holds_run
from rec.errors import RecError
from rec.job.load import load_job, saved_options


@dataclass(frozen=True)
class FinishedRun:
    """The options, metrics and data fingerprints of a run that has finished."""

    options: dict[str, Any]
    """Every key of its job as plain values, without credentials."""
    evaluations: dict[str, dict[str, Any]]
    """The `step`, `rows` and `metrics` of `eval` and of `test`, if the run measured them."""
    fingerprints: dict[str, list[str]]
    """The fingerprints of each source's files, by the source's key.

    They are available only from a checkpoint on a mounted disk.
    """


def finished_run(path: Path) -> FinishedRun | None:
    """The run that a `model_dir`, its export or its job file stands for, or None if it has not finished."""
    folder = _model_dir(path)
    if (folder / EXPORT_DUE).exists():
        return None
    options, evaluations = saved_options(folder / JOB_FILE), {}
    if (file := folder / METRICS_FILE).exists():
        try:
            saved = json.loads(file.read_bytes())
            parts = {"eval": saved["eval"], "test": saved} if "eval" in saved else {"eval": saved}
            keys = ("step", "rows", "metrics")
            evaluations = {part: {key: each[key] for key in keys} for part, each in parts.items() if each}
        except (ValueError, KeyError, TypeError) as error:
            remedy = "Remove it, and run the job again to write it anew."
            raise RecError("this file is damaged", where=str(file), remedy=remedy) from error
    return FinishedRun(options, evaluations, _fingerprints(folder, options))


def _model_dir(path: Path) -> Path:
    if holds_run(path):
        return path
    if path.name in (EXPORT, JOB_FILE) and holds_run(path.parent):
        return path.parent
    if not path.is_file():
        what = "this folder holds no run" if path.exists() else "there is no such folder or file"
        raise RecError(what, where=str(path), remedy="Give a run's model_dir, its export or its job file.")
    folder = load_job(path).model_dir
    if not (folder and holds_run(Path(folder))):
        raise RecError("this job has not been run", where=str(path), remedy="Train it with rec run.")
    return Path(folder)


def _fingerprints(folder: Path, options: dict[str, Any]) -> dict[str, list[str]]:
    checkpoints = Path(options["train"]["checkpoint"].get("uri") or folder / "checkpoints")
    for step in sorted(checkpoints.glob("step-*"), reverse=True):
        with suppress(RecError):  # A save was cut short.
            files = Checkpoint.open(str(step)).state.files
            return {key: sorted(source.fingerprints.values()) for key, source in files.items()}
    return {}

"""The copy of its job that a run keeps in its folder."""

import glob
import json
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from rec.config.scalars import escape_variables

logger = logging.getLogger(__name__)

SAVED_HEADER = "# The resolved job, written by rec.\n"


def relocating_overrides(path: Path) -> list[str]:
    """The `key=value` changes that make the saved job of a moved or copied run mean that run.

    Any other job needs none, and nor does a saved one that was copied out of its run.
    """
    now = path.resolve().parent
    try:
        is_in_run = (now / "sharding.txt").exists() or any(now.glob("checkpoints/step-*/saved-part"))
        if path.resolve().name != "job.yaml" or not is_in_run:
            return []
        content = path.read_bytes()
        job = yaml.safe_load(content) if content.startswith(SAVED_HEADER.encode()) else {}
        then = Path(job["model_dir"].replace("$${", "${"))
    except (OSError, yaml.YAMLError, AttributeError, KeyError, TypeError):
        return []  # Loading the job says what is wrong with it, if anything is.
    if not then.is_absolute() or then.resolve() == now:
        return []
    logger.info("This job was saved by the run in %s, so that is its model_dir, not %s.", now, then)
    moved = {"model_dir": now}
    for key, written in _paths_in(job, ""):
        # Data and plugins that moved along with the run lie where they did, as seen from its folder.
        beside = Path(os.path.normpath(now / os.path.relpath(written, then)))
        if key not in ("model_dir", "train.warm_start") and not _exists(written) and _exists(str(beside)):
            moved[key] = beside
    checkpoints = Path(str(_checkpoint_uri(job)).removeprefix("file://"))
    if checkpoints.is_relative_to(then):
        moved["train.checkpoint.uri"] = now / checkpoints.relative_to(then)
    return [f"{key}={json.dumps(escape_variables(str(to)), ensure_ascii=False)}" for key, to in moved.items()]


def _paths_in(options: Any, key: str) -> Iterator[tuple[str, str]]:
    """Each absolute path in a saved job, with its key."""
    if isinstance(options, str) and options.startswith("/"):
        yield key, options.replace("$${", "${")
    elif isinstance(options, dict | list) and not key.endswith(("vocab_list", "vocab_dict")):
        for name, inner in options.items() if isinstance(options, dict) else enumerate(options):
            yield from _paths_in(inner, f"{key}.{name}" if key else str(name))


def _exists(pattern: str) -> bool:
    return os.path.lexists(pattern) or any(glob.iglob(pattern, recursive=True))  # noqa: PTH207


def _checkpoint_uri(job: dict[str, Any]) -> Any:
    return ((job.get("train") or {}).get("checkpoint") or {}).get("uri")

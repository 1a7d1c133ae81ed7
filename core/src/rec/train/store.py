"""A run's checkpoints: finding the newest good one, adding one, and pruning."""

import copy
import json
import logging
import re
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

from rec.data.storage import locate
from rec.errors import RecError
from rec.job.compare import job_record
from rec.job.schema import Job
from rec.plugins.secrets import without_credentials
from rec.train.checkpoint import MANIFEST, SHARE_STORAGE, Checkpoint, DamagedCheckpointError, accessing
from rec.train.model_dir import ModelDir
from rec.train.state import RunState
from rec.world import World

logger = logging.getLogger(__name__)


class CheckpointStore:
    def __init__(self, job: Job, world: World) -> None:
        self._uri = (job.train.checkpoint.uri or f"{job.model_dir}/checkpoints").rstrip("/")
        self.place = without_credentials(self._uri)
        self._fs, self._path = locate(self._uri)
        self._job, self._keep, self._world = job_record(job), job.train.checkpoint.keep, world
        self._folder_of_run, self._is_endless = ModelDir(job), job.data.train.is_endless
        self._newest: Checkpoint | None = None
        self._damaged: set[int] = set()

    def has_any(self) -> bool:
        with accessing(self._uri):
            return any(map(self._is_complete, self._steps()))

    def newest(self) -> Checkpoint | None:
        """The newest one that is whole. A save that was cut short is no checkpoint at all."""
        with accessing(self._uri):
            steps = self._world.from_leader(lambda: list(filter(self._is_complete, self._steps())))
        for step in reversed(steps):
            try:
                self._newest = self.at(step)
                return self._newest
            except DamagedCheckpointError as error:
                self._damaged.add(step)
                logger.warning("A checkpoint is damaged, so the one before it is used: %s", error)
        if steps:
            raise RecError(
                "every checkpoint is damaged",
                where=self.place,
                remedy="Restore them from a copy, or start again in another model_dir.",
            )
        return None

    def at(self, step: int) -> Checkpoint:
        if self._newest and self._newest.state.step == step:
            return self._newest
        with accessing(self._uri):
            checkpoint = self._world.from_leader(lambda: Checkpoint.open(self._folder(self._uri, step)))
            checkpoint.verify(self._world)
        return checkpoint

    def require_shared(self) -> None:
        """Ranks that each saved to their own disk would find out only when they need a checkpoint."""
        if self._world.size == 1:
            return

        def leave_token() -> str:
            self._fs.makedirs(self._path, exist_ok=True)
            self._fs.pipe_file(token := f"{self._path}/.seen-{uuid.uuid4().hex}", b"")
            return token.rpartition("/")[2]

        with accessing(self._uri):
            token = f"{self._path}/{self._world.from_leader(leave_token)}"
            seen = self._world.gather(self._fs.exists(token))
            self._world.from_leader(lambda: self._fs.rm(token))
        if not all(seen):
            what = f"rank {seen.index(False)} does not see the files that rank 0 writes here"
            raise RecError(what, where=self.place, remedy=SHARE_STORAGE)

    def first_plan(self, plan: dict[str, Any], *, replace: bool) -> dict[str, Any]:
        """The plan that this run began with. That is `plan`, if nothing yet depends on an earlier one."""
        path = f"{self._path}/first-plan.json"
        source = {"uri": self._job["data"]["train"]["uri"], "endless": self._is_endless}

        def find_or_save() -> dict[str, Any]:
            if not replace and self._fs.exists(path):
                saved = json.loads(self._fs.cat_file(path))
                # Other options may change, as when a bad message has stopped the first attempt.
                if self._newest or saved["source"] == source:
                    return dict(saved["plan"])
                logger.warning("data.train has changed, so reading starts afresh, not where it first began.")
            self._fs.makedirs(self._path, exist_ok=True)
            self._fs.pipe_file(f"{path}.new", json.dumps({"source": source, "plan": plan}).encode())
            self._fs.mv(f"{path}.new", path)
            return plan

        with accessing(self._uri):
            return self._world.from_leader(find_or_save)

    def state_to_resume(self, start: Checkpoint) -> RunState:
        """Its state. A best that is lost must not first show at the export, days later."""
        try:
            self.at(start.state.kept_step)
        except DamagedCheckpointError as error:
            self._damaged.add(start.state.kept_step)
            logger.warning("The best checkpoint is damaged, so early stopping starts afresh: %s", error)
            return replace(start.state, best=None, evaluations_since_best=0)
        return replace(start.state)

    def save(
        self, state: RunState, tensors: Callable[[], dict[str, Any]], files: dict[str, bytes]
    ) -> Checkpoint:
        state = copy.copy(state)
        with accessing(self._uri):
            if self._newest and self._newest.state.step == state.step:
                self._newest = self._newest.with_state(state, self._job, self._world)
            else:
                self._newest = self._write(state, tensors(), files)
            self._world.from_leader(lambda: self._prune(state))
        return self._newest

    def _write(self, state: RunState, tensors: dict[str, Any], files: dict[str, bytes]) -> Checkpoint:
        self._world.from_leader(lambda: self._remove(state.step))
        self._damaged.discard(state.step)
        uri = self._folder(self._uri, state.step)
        try:
            return Checkpoint.write(uri, tensors, state, self._job, files, self._world)
        except OSError:
            if self._world.is_leader:
                with suppress(OSError):  # Give a full disk its room back.
                    self._remove(state.step)
            raise

    def _prune(self, state: RunState) -> None:
        with self._folder_of_run.exporting(wait=False) as is_free:
            if not is_free:  # `rec export` is reading one, so this waits for the next save.
                return
            earlier = [step for step in self._steps() if step <= state.step]
            kept = list(islice(self._good(earlier), self._keep))
            for step in set(earlier).difference((state.step, state.kept_step), *kept):
                self._remove(step)

    def _good(self, steps: list[int]) -> Iterator[tuple[int, int]]:
        """Newest first, each step with that of its best, without which a run cannot fall back on it."""
        for step in reversed(steps):
            if step not in self._damaged:
                with suppress(DamagedCheckpointError):
                    yield step, Checkpoint.open(self._folder(self._uri, step)).state.kept_step

    def _remove(self, step: int) -> None:
        folder = self._folder(self._path, step)
        # The manifest goes first, so that a half-removed checkpoint does not look damaged.
        for path in (f"{folder}/{MANIFEST}", folder):
            if self._fs.exists(path):
                self._fs.rm(path, recursive=True)

    def _steps(self) -> list[int]:
        self._fs.invalidate_cache()
        names = self._fs.ls(self._path, detail=False) if self._fs.exists(self._path) else []
        return sorted(int(match[1]) for name in names if (match := re.search(r"/step-(\d{9,})/?$", name)))

    def _is_complete(self, step: int) -> bool:
        return bool(self._fs.exists(f"{self._folder(self._path, step)}/{MANIFEST}"))

    @staticmethod
    def _folder(root: str, step: int) -> str:
        return f"{root}/step-{step:09d}"

"""A run's checkpoints: finding the newest good one, adding one, and pruning."""

import copy
import logging
import re
from collections.abc import Callable
from typing import Any

from rec.data.storage import locate
from rec.errors import RecError
from rec.job.compare import job_record
from rec.job.schema import Job
from rec.plugins.secrets import without_credentials
from rec.train.checkpoint import MANIFEST, Checkpoint, DamagedCheckpointError
from rec.train.state import RunState
from rec.world import World

logger = logging.getLogger(__name__)


class CheckpointStore:
    def __init__(self, job: Job, world: World) -> None:
        self._uri = (job.train.checkpoint.uri or f"{job.model_dir}/checkpoints").rstrip("/")
        self.place = without_credentials(self._uri)
        self._fs, self._path = locate(self._uri)
        self._job, self._keep, self._world = job_record(job), job.train.checkpoint.keep, world
        self._newest: Checkpoint | None = None
        self._damaged: set[int] = set()

    def newest(self) -> Checkpoint | None:
        """The newest one that is whole. A save that was cut short is no checkpoint at all."""
        steps = self._world.from_leader(lambda: [step for step in self._steps() if self._is_complete(step)])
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
        checkpoint = Checkpoint.open(self._folder(self._uri, step))
        checkpoint.verify(self._world)
        return checkpoint

    def save(
        self, state: RunState, tensors: Callable[[], dict[str, Any]], files: dict[str, bytes]
    ) -> Checkpoint:
        state = copy.copy(state)
        if self._newest and self._newest.state.step == state.step:
            self._newest = self._newest.with_state(state, self._job, self._world)
        else:
            self._world.from_leader(lambda: self._remove(state.step))
            uri = self._folder(self._uri, state.step)
            self._newest = Checkpoint.write(uri, tensors(), state, self._job, files, self._world)
            self._damaged.discard(state.step)
        self._world.from_leader(lambda: self._prune(state))
        return self._newest

    def _prune(self, state: RunState) -> None:
        earlier = [step for step in self._steps() if step <= state.step]
        good = [step for step in earlier if step not in self._damaged and self._is_complete(step)]
        for step in set(earlier) - {*good[-self._keep :], state.kept_step}:
            self._remove(step)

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

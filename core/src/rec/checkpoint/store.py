"""A run's checkpoints: finding the newest good one, adding one, and pruning."""

import copy
import json
import logging
import re
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rec.checkpoint.checkpoint import (
    MANIFEST,
    PART,
    SHARE_STORAGE,
    Checkpoint,
    DamagedCheckpointError,
    accessing,
)
from rec.checkpoint.model_dir import ModelDir, holds_run
from rec.checkpoint.state import RunState
from rec.errors import RecError
from rec.io.file_systems import locate, reporting
from rec.job.compare import SAVED_FROM, job_record
from rec.job.schema import Job
from rec.migrations import with_defaults
from rec.runtime.files import write_whole
from rec.runtime.secrets import without_credentials
from rec.runtime.world import World

if TYPE_CHECKING:
    from rec.checkpoint.staging import StagedTensors

logger = logging.getLogger(__name__)

_WRITTEN_BY_TORCH = r"__\d+_\d+\.distcp|\.metadata(\.tmp)?"


class CheckpointStore:
    def __init__(self, job: Job, world: World) -> None:
        self._uri = (job.train.checkpoint.uri or f"{job.model_dir}/checkpoints").rstrip("/")
        self.where = without_credentials(self._uri)
        self._fs, self._path = locate(self._uri)
        self.job = job
        """Once `newest` has found a run, the job has the defaults that this run began with."""
        self._record, self._keep, self._world = _record_of(job), job.train.checkpoint.keep, world
        self._folder_of_run = ModelDir(job)
        names = "|".join(map(re.escape, [MANIFEST, PART, *job.task_class.saved_names]))
        self._written_by_a_save = re.compile(rf"{_WRITTEN_BY_TORCH}|\.?({names})(\.partial)?")
        self._newest: Checkpoint | None = None
        self._damaged: set[int] = set()
        self._passed_over: set[int] = set()

    def has_any(self) -> bool:
        with accessing(self._uri):
            return any(map(self._is_complete, self._steps()))

    def newest(self) -> Checkpoint | None:
        """The newest one that is whole. A save that was cut short is no checkpoint at all."""
        with accessing(self._uri):
            steps = self._world.from_leader(lambda: list(filter(self._is_complete, self._steps())))
        steps = [step for step in steps if step not in self._passed_over]
        for step in reversed(steps):
            try:
                self._newest = self.at(step)
                if defaults := self._newest.state.defaults:
                    self.job = with_defaults(self.job, defaults)
                    self._record = _record_of(self.job)
                return self._newest
            except DamagedCheckpointError as error:
                self._damaged.add(step)
                logger.warning("A checkpoint is damaged, so the one before it is used: %s", error)
        if steps:
            raise RecError(
                "every checkpoint is damaged",
                where=self.where,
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

    def pass_over(self, checkpoint: Checkpoint) -> None:
        """Act as if this checkpoint were absent. Its files stay until another has been saved."""
        self._passed_over.add(checkpoint.state.step)
        self._newest = None

    def require_own(self, checkpoint: Checkpoint) -> None:
        """Refuse the checkpoint of a run that still lives in another `model_dir`."""
        here, there = self._folder_of_run.path, Path(checkpoint.job.get(SAVED_FROM, self.job.model_dir))
        if "file" in self._fs.protocol and Path(self._path).resolve().is_relative_to(here.resolve()):
            return  # The checkpoints were copied or moved with the folder.
        if self._world.from_leader(lambda: there.resolve() != here.resolve() and holds_run(there)):
            raise RecError(
                f"{self.where} holds the checkpoints of the run in {there}",
                where="train.checkpoint.uri",
                remedy="Give each run a URI of its own. To start from those weights, set train.warm_start.",
            )

    def require_room(self, after: int) -> None:
        """Refuse somebody's own files where a later checkpoint may go."""

        def check() -> None:
            for step in (step for step in self._steps() if step > after):
                for path in self._split(step)[1]:
                    raise RecError(
                        f"a checkpoint may go where {without_credentials(path)} is, which rec did not write",
                        where=self.where,
                        remedy="Give the run a folder of its own, or move that away.",
                    )

        with accessing(self._uri):
            self._world.from_leader(check)

    def require_shared(self) -> None:
        """Find out before training that the place cannot be written, or that ranks do not share it."""
        if self._world.size == 1 and not self.job.train.checkpoint.uri:
            return

        def leave_token() -> str:
            self._fs.makedirs(self._path, exist_ok=True)
            self._fs.pipe_file(token := f"{self._path}/.seen-{uuid.uuid4().hex}", b"")
            return token.rpartition("/")[2]

        with reporting("checkpoints cannot be written here", self._uri):
            token = f"{self._path}/{self._world.from_leader(leave_token)}"
            seen = self._world.gather(self._fs.exists(token))
            self._world.from_leader(lambda: self._fs.rm_file(token))
        if not all(seen):
            what = f"rank {seen.index(False)} does not see the files that rank 0 writes here"
            raise RecError(what, where=self.where, remedy=SHARE_STORAGE)

    def first_plan(self, plan: dict[str, Any], *, replace: bool) -> dict[str, Any]:
        """The plan that this run began with. That is `plan`, if nothing yet depends on an earlier one."""
        path = f"{self._path}/first-plan.json"
        source = {"uri": self._record["data"]["train"]["uri"], "endless": self.job.data.train.is_endless}

        def find_or_save() -> dict[str, Any]:
            if not replace and self._fs.exists(path):
                saved = json.loads(self._fs.cat_file(path))
                # Other options may change, as when a bad message has stopped the first attempt.
                if self._newest or saved["source"] == source:
                    return dict(saved["plan"])
                logger.warning("data.train has changed, so reading starts afresh, not where it first began.")
            self._fs.makedirs(self._path, exist_ok=True)
            write_whole(path, json.dumps({"source": source, "plan": plan}), self._fs)
            return plan

        with accessing(self._uri):
            return self._world.from_leader(find_or_save)

    def state_to_resume(self, start: Checkpoint) -> RunState:
        """The state to go on from. The best checkpoint is checked now, and not only at the export."""
        try:
            self.at(start.state.kept_step)
        except DamagedCheckpointError as error:
            self._damaged.add(start.state.kept_step)
            logger.warning("The best checkpoint is damaged, so early stopping starts afresh: %s", error)
            return replace(start.state, best=None, evaluations_since_best=0)
        return replace(start.state)

    @contextmanager
    def among(self, world: World) -> Iterator[None]:
        """Within the block, the ranks reach each other through this world."""
        usual, self._world = self._world, world
        try:
            yield
        finally:
            self._world = usual

    def is_newest(self, step: int) -> bool:
        return self._newest is not None and self._newest.step == step

    def save(
        self, state: RunState, tensors: "dict[str, Any] | StagedTensors", files: dict[str, bytes]
    ) -> Checkpoint:
        """Add a checkpoint. If the newest is of this step, it only gains the new state."""
        state = copy.copy(state)
        with accessing(self._uri):
            if self._newest and self._newest.state.step == state.step:
                self._newest = self._newest.with_state(state, self._record, self._world)
            else:
                # Two runs may have started on one empty folder.
                if saved_since := self._world.from_leader(self._last_saved):
                    self.require_own(saved_since)
                self._newest = self._write(state, tensors, files)
            for step in sorted(self._passed_over - {state.step}):
                self._world.from_leader(partial(self._remove, step))
            self._passed_over.clear()
        return self._newest

    def save_part(
        self, state: RunState, write: Callable[[Path], None], files: Callable[[], dict[str, bytes]]
    ) -> Checkpoint:
        """Add a checkpoint of the files that `write` makes. It is never pruned, since later parts need it."""
        uri = self._folder(self._path, state.step)
        self._remove(state.step)
        try:
            with accessing(self._uri):
                self._newest = Checkpoint.write_part(uri, write, copy.copy(state), self._record, files)
        except Exception:
            with suppress(OSError):
                self._remove(state.step)
            raise
        return self._newest

    def amend(self, state: RunState) -> None:
        """Record what has been measured of the newest checkpoint since it was saved."""
        assert self._newest is not None
        with accessing(self._uri):
            self._newest = self._newest.with_state(copy.copy(state), self._newest.job, self._world)

    def prune(self, state: RunState) -> None:
        with accessing(self._uri):
            self._world.from_leader(lambda: self._prune(state))

    def _last_saved(self) -> Checkpoint | None:
        for step in reversed(self._steps()):
            with suppress(DamagedCheckpointError):
                return Checkpoint.open(self._folder(self._uri, step))
        return None

    def _write(
        self, state: RunState, tensors: "dict[str, Any] | StagedTensors", files: dict[str, bytes]
    ) -> Checkpoint:
        self._world.from_leader(lambda: self._remove(state.step))
        self._damaged.discard(state.step)
        uri = self._folder(self._uri, state.step)
        try:
            return Checkpoint.write(uri, tensors, state, self._record, files, self._world)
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
        """Each undamaged step, newest first, with the step of the best checkpoint that it needs."""
        for step in reversed(steps):
            if step not in self._damaged:
                with suppress(DamagedCheckpointError):
                    yield step, Checkpoint.open(self._folder(self._uri, step)).state.kept_step

    def _remove(self, step: int) -> None:
        """Remove what a save wrote, and the folder unless it holds anything else."""
        folder, (own, others) = self._folder(self._path, step), self._split(step)
        # The manifest goes first, so that a half-removed checkpoint does not look damaged.
        for path in sorted(own, key=lambda path: not path.endswith(MANIFEST)):
            if path.endswith(f"/{PART}"):
                self._fs.rm(path, recursive=True)
            else:
                self._fs.rm_file(path)
        self._fs.invalidate_cache()
        if not others and self._fs.exists(folder):
            self._fs.rm(folder, recursive=True)

    def _split(self, step: int) -> tuple[list[str], list[str]]:
        """The paths in a step's folder that a save wrote, and the others."""
        folder = self._folder(self._path, step)
        if not self._fs.exists(folder):
            return [], []
        if (entry := self._fs.info(folder)).get("islink") or entry["type"] != "directory":
            return [], [folder]
        paths = [path for path in self._fs.ls(folder, detail=False) if path.rstrip("/") != folder]
        own = {path for path in paths if self._written_by_a_save.fullmatch(path.rpartition("/")[2])}
        return sorted(own), sorted(set(paths) - own)

    def _steps(self) -> list[int]:
        self._fs.invalidate_cache()
        names = self._fs.ls(self._path, detail=False) if self._fs.exists(self._path) else []
        return sorted(int(match[1]) for name in names if (match := re.search(r"/step-(\d{9,})/?$", name)))

    def _is_complete(self, step: int) -> bool:
        return bool(self._fs.exists(f"{self._folder(self._path, step)}/{MANIFEST}"))

    @staticmethod
    def _folder(root: str, step: int) -> str:
        return f"{root}/step-{step:09d}"


def _record_of(job: Job) -> dict[str, Any]:
    return job_record(job) | {SAVED_FROM: job.model_dir}

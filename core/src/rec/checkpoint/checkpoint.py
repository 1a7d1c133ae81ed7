"""One checkpoint: tensors by `torch.distributed.checkpoint`, then a manifest that makes it count."""

import json
import os
import zlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from pydantic import TypeAdapter

from rec.checkpoint.state import RunState
from rec.errors import RecError, portable
from rec.io.file_systems import locate, reporting
from rec.migrations import CHECKPOINT_FORMAT, upgraded_checkpoint
from rec.model.network import require_shapes
from rec.runtime.files import checksum, naming, write_whole
from rec.runtime.secrets import without_credentials
from rec.runtime.watchdog import saving
from rec.runtime.world import World

if TYPE_CHECKING:
    from rec.checkpoint.staging import StagedTensors

MANIFEST = "checkpoint.json"
PART = "saved-part"
SHARE_STORAGE = "Put model_dir on a disk that all machines share, or set train.checkpoint.uri."


class DamagedCheckpointError(RecError):
    """A checkpoint's files are not as they were written."""


@dataclass(frozen=True)
class Checkpoint:
    """The weights and state that a run saved at one step."""

    uri: str
    state: RunState
    job: dict[str, Any]
    """The job that trained these weights."""
    checksums: dict[str, str]

    @classmethod
    @saving()
    def write(
        cls,
        uri: str,
        tensors: "dict[str, Any] | StagedTensors",
        state: RunState,
        job: dict[str, Any],
        files: dict[str, bytes],
        world: World,
    ) -> "Checkpoint":
        from rec.checkpoint.tensor_files import write_tensors

        fs, path = locate(uri)
        write_tensors(uri, tensors, world)
        for name, content in files.items():
            world.from_leader(partial(write_whole, f"{path}/{name}", content, fs))
        names = world.from_leader(lambda: sorted(name.rpartition("/")[2] for name in fs.find(path)))
        checkpoint = cls(uri, state, job, _checksums(uri, names, world))
        if "missing" in checkpoint.checksums.values():
            raise RecError(
                "a rank cannot see a file that was just saved", where=checkpoint.where, remedy=SHARE_STORAGE
            )
        world.from_leader(checkpoint._write_manifest)
        return checkpoint

    @classmethod
    def write_part(
        cls,
        uri: str,
        write: Callable[[Path], None],
        state: RunState,
        job: dict[str, Any],
        files: Callable[[], dict[str, bytes]],
    ) -> "Checkpoint":
        """Save a folder of a task's own files, from one process and on a mounted disk."""
        folder = Path(uri)
        (folder / PART).mkdir(parents=True)
        write(folder / PART)
        for name, content in files().items():  # The task may have prepared them in `write`.
            write_whole(folder / name, content)
        paths = sorted(path for path in folder.rglob("*") if path.is_file())
        for path in paths:
            with path.open("rb") as file:
                os.fsync(file.fileno())
        names = [path.relative_to(folder).as_posix() for path in paths]
        checkpoint = cls(uri, state, job, _checksums(uri, names, World()))
        checkpoint._write_manifest()
        return checkpoint

    @classmethod
    def open(cls, uri: str) -> "Checkpoint":
        fs, path = locate(uri)
        try:
            manifest = json.loads(fs.cat_file(f"{path}/{MANIFEST}"))
            if (version := manifest["format_version"]) not in range(1, CHECKPOINT_FORMAT + 1):
                raise RecError(
                    f"the checkpoint has format {version}, and this release reads up to {CHECKPOINT_FORMAT}",
                    where=without_credentials(uri),
                    remedy="Upgrade rec: pip install --upgrade rec-core.",
                )
            if manifest.pop("seal") != _seal(manifest):
                raise ValueError("its text has changed")
            manifest = upgraded_checkpoint(manifest)
            state = TypeAdapter(RunState).validate_python(manifest["state"])
            return cls(uri, state, manifest["job"], manifest["checksums"])
        except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
            raise DamagedCheckpointError(
                f"{MANIFEST} is missing or unreadable", where=without_credentials(uri)
            ) from error

    @property
    def where(self) -> str:
        """The checkpoint's URI in a form that is safe to show in messages."""
        return without_credentials(self.uri)

    def verify(self, world: World) -> None:
        found = _checksums(self.uri, list(self.checksums), world)
        for name, expected in self.checksums.items():
            if found[name] != expected:
                raise DamagedCheckpointError(
                    f"{name} is missing or differs from what was saved", where=self.where
                )

    def with_state(self, state: RunState, job: dict[str, Any], world: World) -> "Checkpoint":
        """Record more of the same step, such as its evaluation, without writing its tensors again."""
        checkpoint = replace(self, state=state, job=job)
        world.from_leader(checkpoint._write_manifest)
        return checkpoint

    @property
    def step(self) -> int:
        """The training step, or the number of parts that are saved."""
        return self.state.step

    def part(self, name: str) -> Path:
        """The folder of a part that `Run.part` has saved. Its files are checked, and must not be changed."""
        if name not in self.state.parts:
            remedy = "Finish it with rec run."
            raise RecError(f"the run has not yet saved its part {name!r}", where=self.where, remedy=remedy)
        step = self.state.parts.index(name) + 1
        folder = Path(self.uri).with_name(f"step-{step:09d}")
        if step != self.step:  # The store has checked this one's own files.
            Checkpoint.open(str(folder)).verify(World())
        return folder / PART

    def content(self, name: str) -> bytes | None:
        """One of the task's `prepared_files`, if this checkpoint has it."""
        if name not in self.checksums:
            return None
        fs, path = locate(self.uri)
        with accessing(self.uri):
            return bytes(fs.cat_file(f"{path}/{name}"))

    def read(self, wanted: Callable[[str], bool]) -> dict[str, Any]:
        """Read in full each saved tensor whose name `wanted` accepts."""
        empty = {
            name: torch.empty(entry.size, dtype=entry.properties.dtype) if hasattr(entry, "size") else None
            for name, entry in self.entries.items()
            if wanted(name)
        }
        return self.load(empty) if empty else {}

    def load(self, tensors: dict[str, Any]) -> dict[str, Any]:
        """Fill tensors in place. Each rank reads the parts that it holds, however they were sharded."""
        from rec.checkpoint.tensor_files import fill_tensors

        with accessing(self.uri):
            saved = {name: getattr(entry, "size", None) for name, entry in self.entries.items()}
            require_shapes(tensors, saved, self.where)
            fill_tensors(self.uri, tensors)
        return tensors

    @cached_property
    def entries(self) -> dict[str, Any]:
        """What is saved, by name."""
        from rec.checkpoint.tensor_files import tensor_reader

        with accessing(self.uri):
            return dict(tensor_reader(self.uri).read_metadata().state_dict_metadata)

    def _write_manifest(self) -> None:
        fs, path = locate(self.uri)
        manifest = {"format_version": CHECKPOINT_FORMAT, "state": asdict(self.state), "job": self.job}
        manifest["checksums"] = self.checksums
        write_whole(f"{path}/{MANIFEST}", json.dumps(manifest | {"seal": _seal(manifest)}, indent=1), fs)


def accessing(uri: str) -> AbstractContextManager[None]:
    """A context manager for access to a URI. Errors raised in it name the URI and show no credentials."""
    return reporting("the storage failed", uri) if "://" in uri else naming(uri)


def _seal(manifest: dict[str, Any]) -> str:
    """The manifest's own checksum. A changed digit would leave valid JSON, and resume on another row."""
    return f"{zlib.crc32(json.dumps(manifest).encode()):08x}"


def _checksums(uri: str, names: list[str], world: World) -> dict[str, str]:
    fs, path = locate(uri)
    own, failure = {}, None
    for name in names[world.rank :: world.size]:
        try:
            with fs.open(f"{path}/{name}", "rb") as file:
                own[name] = checksum(file)
        except FileNotFoundError:
            own[name] = "missing"
        except Exception as error:  # The other ranks must hear of it, or they would wait for this one.
            if world.size == 1:
                raise
            failure = portable(error, f"On rank {world.rank}")
            break
    parts, failures = zip(*world.gather((own, failure)), strict=True)
    for failure in filter(None, failures):
        raise failure
    return {name: value for part in parts for name, value in part.items()}

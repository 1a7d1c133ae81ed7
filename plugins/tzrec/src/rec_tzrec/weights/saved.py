"""Reading a checkpoint of TorchEasyRec as data, with none of its code and none that the files name."""

import io
import logging
import math
import pickle
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rec import RecError

logger = logging.getLogger("rec.tzrec")

_PREFIX = "model."
_MOST_SHOWN = 20
_METADATA = "torch.distributed.checkpoint.metadata"
_RECORDS = {
    *(f"{_METADATA}.{name}" for name in ("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties")),
    *(f"{_METADATA}.{name}StorageMetadata" for name in ("Tensor", "Chunk", "Bytes")),
    f"{_METADATA}._MEM_FORMAT_ENCODING",
    "torch.distributed.checkpoint.filesystem._StorageInfo",
    "torch.serialization._get_layout",
    "torch.Size",
    "pathlib.PosixPath",
    "pathlib._local.PosixPath",
}


class _Record:
    """Stands in for each class of the metadata, and only holds what it is given."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.__dict__.update(state if isinstance(state, dict) else {"dtype": state[0]})


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        if f"{module}.{name}" not in _RECORDS:
            raise pickle.UnpicklingError(f"it names {module}.{name}, which is no part of torch's metadata")
        # A class of its own each time, since a pickle can also set the attributes of a class.
        return tuple if name == "Size" else type(name, (_Record,), {})


class _Folder:
    """One of torch's distributed checkpoints: `.metadata`, and the files of the ranks."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with _reading(path / ".metadata"):
            metadata = _MetadataUnpickler(io.BytesIO((path / ".metadata").read_bytes())).load()
            self._entries = {k: x for k, x in metadata.state_dict_metadata.items() if hasattr(x, "size")}
            self.shapes = {key: tuple(map(int, entry.size)) for key, entry in self._entries.items()}
            self._places = {
                (index.fqn, getattr(index, "offset", None)): place
                for index, place in metadata.storage_data.items()
            }

    def shards(self, key: str) -> list[tuple[slice, ...]]:
        """The part of a tensor that each of its shards holds. Together they must be all of it."""
        with _reading(self._path / ".metadata"):
            shape = self.shapes[key]
            boxes = [
                tuple(slice(at, at + size) for at, size in zip(chunk.offsets, chunk.sizes, strict=True))
                for chunk in self._entries[key].chunks
                if math.prod(chunk.sizes)
            ]
            is_inside = all(
                0 <= x.start < x.stop <= n for box in boxes for x, n in zip(box, shape, strict=True)
            )
            size = sum(math.prod(side.stop - side.start for side in box) for box in boxes)
            if not is_inside or size != math.prod(shape) or _any_overlap(boxes):
                raise ValueError(f"the shards of {key} do not make up the whole tensor")
        return boxes

    def read(self, key: str) -> Tensor:
        """The whole of a tensor, however it was sharded. Besides it, only one shard is in memory."""
        boxes = self.shards(key)
        if len(boxes) == 1:
            return self._shard(key, boxes[0])
        with _reading(self._path / ".metadata"):
            whole = torch.empty(self.shapes[key], dtype=self._entries[key].properties.dtype)
        for box in boxes:
            whole[box] = self._shard(key, box)
        return whole

    def _shard(self, key: str, box: tuple[slice, ...]) -> Tensor:
        with _reading(self._path / ".metadata"):
            place = self._places[key, tuple(side.start for side in box)]
            if Path(place.relative_path).name != place.relative_path:
                raise ValueError(f"it names {place.relative_path!r}, which is not a file of its folder")
        path = self._path / place.relative_path
        with _reading(path), path.open("rb") as file:
            if place.offset + place.length > path.stat().st_size:
                raise ValueError(f"it ends before the weight {key} does")
            shard = torch.load(_Window(file, place.offset, place.length), "cpu", weights_only=True)  # type: ignore[arg-type]
            if not isinstance(shard, Tensor) or shard.shape != tuple(x.stop - x.start for x in box):
                raise ValueError(f"its part of {key} is not what .metadata describes")
        return shard.detach()


class _Window(io.RawIOBase):
    """A stretch of a file as a file, so that a large shard is not held once as bytes and once as a tensor."""

    def __init__(self, file: io.BufferedReader, start: int, length: int) -> None:
        self._file, self._start, self._length = file, start, length
        file.seek(start)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._file.seek(self._start + offset + (0, self.tell(), self._length)[whence]) - self._start

    def tell(self) -> int:
        return self._file.tell() - self._start

    def readinto(self, buffer: Any) -> int:
        return self._file.readinto(memoryview(buffer)[: max(self._length - self.tell(), 0)])


class SavedWeights:
    """The tensors of one `model.ckpt-N`, by their keys without the leading `model.`."""

    def __init__(self, path: Path, *, averaged: bool = False) -> None:
        """`path` may also be a `model_dir`, which stands for its newest checkpoint.

        With `averaged`, the layers are those of `dense_ema`, if the checkpoint has it.
        """
        self.folder = find_checkpoint(path)
        self.step = _step_of(self.folder) or 0
        self.is_averaged = averaged and (self.folder / "dense_ema").is_dir()
        if averaged and not self.is_averaged:
            logger.warning("%s has no dense_ema, so the layers are taken as they were trained.", self.folder)
        folders = [_Folder(self.folder / name) for name in ("model", "dense_ema")[: 1 + self.is_averaged]]
        self._homes = {key.removeprefix(_PREFIX): (each, key) for each in folders for key in each.shapes}
        self._homes.pop("__n_averaged__", None)

    @property
    def keys(self) -> list[str]:
        return list(self._homes)

    def rename(self, sources: dict[str, str]) -> None:
        """Give each of these keys the tensor that is saved under its source."""
        sources = {key.removeprefix(_PREFIX): old.removeprefix(_PREFIX) for key, old in sources.items()}
        kept = {key: home for key, home in self._homes.items() if key not in {*sources, *sources.values()}}
        self._homes = kept | {key: self._homes[old] for key, old in sources.items() if old in self._homes}

    def shape(self, key: str) -> tuple[int, ...]:
        folder, saved = self._homes[key]
        return folder.shapes[saved]

    def shards(self, key: str) -> list[tuple[slice, ...]]:
        folder, saved = self._homes[key]
        return folder.shards(saved)

    def read(self, key: str) -> Tensor:
        folder, saved = self._homes[key]
        return folder.read(saved)

    def misfit(self, problems: list[str]) -> RecError:
        """The error for weights that are missing, left over or of another shape."""
        problems = list(dict.fromkeys(problems))
        shown = problems[:_MOST_SHOWN] + [f"and {len(problems) - _MOST_SHOWN} more"] * (
            len(problems) > _MOST_SHOWN
        )
        return RecError(
            f"the checkpoint does not fit the config: {'; '.join(shown)}",
            where=str(self.folder),
            remedy="Convert the pipeline.config that lies beside the checkpoint.",
        )


def find_checkpoint(path: Path) -> Path:
    """The folder that holds `model/.metadata`."""
    if path.name == "model" and (path / ".metadata").is_file():
        return path.parent
    steps = {step: each for each in path.glob("model.ckpt-*") if (step := _step_of(each)) is not None}
    if not steps and (path / "model").is_dir():
        return path
    if not steps:
        raise RecError(
            "there is no checkpoint of TorchEasyRec here" if path.exists() else "there is no such folder",
            where=str(path),
            remedy="Name a folder model.ckpt-N on a mounted disk, or the model_dir that holds such folders.",
        )
    return steps[max(steps)]


def _step_of(folder: Path) -> int | None:
    found = re.fullmatch(r"model\.ckpt-([0-9]+)", folder.name)
    return int(found[1]) if found and folder.is_dir() else None


def _any_overlap(boxes: list[tuple[slice, ...]]) -> bool:
    reaching: list[tuple[slice, ...]] = []
    for box in sorted(boxes, key=lambda box: [side.start for side in box]):
        reaching = [other for other in reaching if not box or other[0].stop > box[0].start]
        for other in reaching:
            if all(a.start < b.stop and b.start < a.stop for a, b in zip(box, other, strict=True)):
                return True
        reaching.append(box)
    return False


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Damaged pickles and archives fail in many ways, and each of them means the same to a user."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        cause = error.strerror if isinstance(error, OSError) else str(error).partition("\n")[0]
        if "weights_only" in str(error):  # torch's own text advises to switch the check off.
            cause = "it holds something else than tensors"
        raise RecError(
            f"this file of the checkpoint cannot be read: {cause or type(error).__name__}",
            where=str(path),
            remedy="Copy the whole checkpoint again, with its hidden files, or name an earlier one.",
        ) from None

"""The weights that a warm start reads: a checkpoint or an export, taken as data and never as code."""

import io
import pickle
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch import Tensor
from torch.distributed.checkpoint import metadata
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from rec.checkpoint.checkpoint import MANIFEST, Checkpoint, DamagedCheckpointError, accessing
from rec.checkpoint.tensor_files import tensor_reader
from rec.errors import RecError
from rec.export import format as export
from rec.export.fetch import fetch, needs_copy
from rec.export.network import open_tables
from rec.features.fitting.fit import load_fitted
from rec.io.file_systems import locate
from rec.job.compare import content_of
from rec.job.fitting import FITTED
from rec.runtime.secrets import without_credentials
from rec.runtime.world import World
from rec.train.warm_start.base import WarmSource

_ROWS_AT_A_TIME = 65536


def open_source(location: str, world: World) -> WarmSource:
    uri, is_export = world.from_leader(lambda: _find(location.rstrip("/")))
    return _Export(uri, world) if is_export else _Checkpoint(uri, world)


def _find(uri: str) -> tuple[str, bool]:
    """Checkpoints come before a run's export: they may be newer, and hold the optimizer's state."""
    fs, path = locate(uri)
    fs.invalidate_cache()
    if fs.exists(f"{path}/{MANIFEST}"):
        return uri, False
    for inner in ("", "/checkpoints"):
        if manifests := fs.glob(f"{path}{inner}/step-*/{MANIFEST}"):
            newest = Checkpoint.open(f"{uri}{inner}/{max(manifests).split('/')[-2]}")
            return f"{uri}{inner}/step-{newest.state.kept_step:09d}", False
    for inner in ("", "/export"):
        if fs.exists(f"{path}{inner}/{export.MANIFEST}"):
            return uri + inner, True
    raise RecError(
        "there is no whole checkpoint or export here" if fs.exists(path) else "there is no such folder",
        where=without_credentials(uri),
        remedy="Name an earlier run's model_dir, checkpoint or export, outside this run's own model_dir.",
    )


def _no_network(where: str) -> RecError:
    return RecError("this model has no tables or layers", where=where, remedy="Start from a network's run.")


class _Export(WarmSource):
    def __init__(self, uri: str, world: World) -> None:
        where = without_credentials(uri)
        if world.from_leader(lambda: needs_copy(uri)):
            self._copy = fetch(uri, world)
            manifest = self._copy.manifest
            with self._copy.filling():
                self._read(self._copy.folder, manifest)
        else:
            folder = Path(locate(uri)[1])
            manifest = world.from_leader(lambda: export.read_manifest(folder))
            self._read(folder, manifest)
        self.description = f"the export of step {manifest.step} in {where}"
        with suppress(RecError), accessing(uri):
            beside = f"{uri.rpartition('/')[0]}/checkpoints/step-{manifest.step:09d}"
            self.checkpoint = world.from_leader(lambda: Checkpoint.open(beside))

    def _read(self, folder: Path, manifest: export.Manifest) -> None:
        if export.LAYERS not in manifest.checksums:
            raise _no_network(str(folder))
        self.uri = str(folder)
        if FITTED in manifest.checksums:
            self.fitted = load_fitted((folder / FITTED).read_bytes())

        def recorded(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: recorded(item) for key, item in value.items()}
            if isinstance(value, list):
                return [recorded(item) for item in value]
            is_asset = isinstance(value, str) and value.startswith("assets/") and value in manifest.checksums
            return content_of(str(folder / value)) if is_asset else value

        self.job = recorded(export.read_options(folder, manifest))
        self.job["features"] = {feature["name"]: feature for feature in self.job["features"]}
        self._layers = load_file(folder / export.LAYERS)
        tables = open_tables(folder, manifest.tables, torch.device("cpu"))
        self._tables = {f"tables.{name}": table for name, table in tables.items()}
        self.shapes = {name: tuple(saved.shape) for name, saved in self._layers.items()}
        self.shapes |= {name: table.shape for name, table in self._tables.items()}

    def fill(self, target: Tensor, name: str, offsets: Sequence[int]) -> None:
        saved, (row, column) = self._tables[name], offsets
        for block in target.split(_ROWS_AT_A_TIME):
            block.copy_(saved(torch.arange(row, row + len(block)))[:, column : column + block.shape[1]])
            row += len(block)

    def read(self, name: str) -> Tensor:
        if name in self._tables:
            return self._tables[name].forward(torch.arange(self.shapes[name][0]))
        return self._layers[name]


class _Checkpoint(WarmSource):
    def __init__(self, uri: str, world: World) -> None:
        checkpoint = world.from_leader(lambda: Checkpoint.open(uri))
        if checkpoint.state.parts:
            raise _no_network(checkpoint.where)
        checkpoint.verify(world)
        self.uri, self.checkpoint = uri, checkpoint
        self.description = f"the checkpoint of step {checkpoint.state.step} in {checkpoint.where}"
        self.job = checkpoint.job
        fs, path = locate(uri)
        if FITTED in checkpoint.checksums:
            self.fitted = load_fitted(fs.cat_file(f"{path}/{FITTED}"))
        try:
            index = _IndexUnpickler(io.BytesIO(fs.cat_file(f"{path}/.metadata"))).load()
        except (pickle.UnpicklingError, EOFError, FileNotFoundError) as error:
            what = f"its .metadata cannot be read ({error})"
            raise DamagedCheckpointError(what, where=checkpoint.where) from None
        self._entries = {
            name: entry for name, entry in index.state_dict_metadata.items() if hasattr(entry, "size")
        }
        self.shapes = {name: tuple(entry.size) for name, entry in self._entries.items()}
        self._reader = tensor_reader(uri)
        self._reader.set_up_storage_reader(index, is_coordinator=True)

    def fill(self, target: Tensor, name: str, offsets: Sequence[int]) -> None:
        """Only the saved shards that overlap the part are read, one at a time."""
        part = metadata.ChunkStorageMetadata(torch.Size(offsets), target.size())
        items = create_read_items_for_chunk_list(name, self._entries[name], [part])
        self._reader.read_data(dcp.LoadPlan(items), _IntoTensor(target)).wait()

    def read(self, name: str) -> Tensor:
        tensor = torch.empty(self.shapes[name], dtype=self._entries[name].properties.dtype)
        self.fill(tensor, name, [0] * tensor.ndim)
        return tensor


class _IntoTensor(dcp.DefaultLoadPlanner):
    def __init__(self, target: Tensor) -> None:
        super().__init__()
        self._target = target

    def lookup_tensor(self, index: metadata.MetadataIndex) -> Tensor:
        return self._target


class _IndexUnpickler(pickle.Unpickler):
    """torch keeps a checkpoint's index as a pickle, which could otherwise call anything."""

    _ALLOWED = {
        "torch.Size",
        "torch.serialization._get_layout",
        "torch.distributed.checkpoint.filesystem._StorageInfo",
        "pathlib.PosixPath",
        "pathlib._local.PosixPath",
    }

    def find_class(self, module: str, name: str) -> Any:
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        is_record = (
            module == metadata.__name__ and getattr(vars(metadata).get(name), "__module__", None) == module
        )
        if not (is_dtype or is_record or f"{module}.{name}" in self._ALLOWED):
            raise pickle.UnpicklingError(f"it names {module}.{name}, which is no part of a checkpoint")
        return super().find_class(module, name)

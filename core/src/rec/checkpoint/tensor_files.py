"""A checkpoint's tensors, as `torch.distributed.checkpoint` writes and reads them.

That library takes a second to import, so this module is imported only where tensors are saved or loaded.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed.checkpoint as dcp
from fsspec.implementations.local import LocalFileSystem
from torch.distributed.checkpoint._fsspec_filesystem import FileSystem
from torch.distributed.checkpoint.state_dict_saver import _save_state_dict

from rec.checkpoint.staging import StagedTensors
from rec.errors import RecError
from rec.io.file_systems import locate
from rec.runtime.world import World


def write_tensors(uri: str, tensors: dict[str, Any] | StagedTensors, world: World) -> None:
    fs, path = locate(uri)
    writer = _Writer(path) if isinstance(fs, LocalFileSystem) else _RemoteWriter(uri)
    live, staged = (tensors, None) if isinstance(tensors, dict) else ({}, tensors)
    with _first_cause():
        # `dcp.save` adds only a warning about a single process, which a thread cannot safely filter.
        _save_state_dict(live, writer, world.group, no_dist=world.size == 1, planner=staged)


def fill_tensors(uri: str, tensors: dict[str, Any]) -> None:
    with _first_cause(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*single process")
        dcp.load(tensors, storage_reader=tensor_reader(uri), no_dist=True)


class _Writer(dcp.FileSystemWriter):
    def __init__(self, path: str, *, sync_files: bool = True) -> None:
        # With a file per rank, the writer would hold a copy of every table until the file is closed.
        # Copying ahead would make a new thread open the first GPU, whichever one is its rank's.
        super().__init__(path, single_file_per_rank=False, sync_files=sync_files, per_thread_copy_ahead=0)

    def storage_meta(self) -> None:
        """The library would record the URI in the checkpoint, credentials and all."""


class _RemoteFiles(FileSystem):
    """Gives the library rec's store, where it would take the bare driver."""

    def init_path(self, path: Any, **options: Any) -> str:
        self.fs, located = locate(path)
        return located


class _RemoteWriter(_Writer):
    def __init__(self, uri: str) -> None:
        super().__init__(uri, sync_files=False)
        self.fs: Any = _RemoteFiles()
        self.path = self.fs.init_path(uri)


def tensor_reader(uri: str) -> dcp.FileSystemReader:
    """The library's reader of a checkpoint's tensors."""
    reader: Any = dcp.FileSystemReader(uri)
    if "://" in uri:
        reader.fs = _RemoteFiles()
        reader.path = reader.fs.init_path(uri)
    return reader  # type: ignore[no-any-return]


@contextmanager
def _first_cause() -> Iterator[None]:
    """The library wraps every rank's traceback in one BaseException."""
    try:
        yield
    except dcp.CheckpointException as error:
        cause: BaseException = next(iter(error.failures.values()))[0]
        # torch.save answers a failed write with a RuntimeError of its own.
        first = cause.__context__
        while isinstance(first, ValueError) and first.__context__:  # It wrote on to a closed file.
            first = first.__context__
        raise (first if isinstance(first, OSError | RecError) else cause) from None

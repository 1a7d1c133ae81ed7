"""Writing files and folders so that they appear whole or not at all, and checking them later."""

import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from fsspec import AbstractFileSystem
from fsspec.implementations.local import LocalFileSystem

LOCAL = LocalFileSystem()


def checksum(file: IO[bytes]) -> str:
    """The size and CRC-32 of a file."""
    size = crc = 0
    while block := file.read(1 << 20):
        size, crc = size + len(block), zlib.crc32(block, crc)
    return f"{size}:{crc:08x}"


def write_whole(path: str | os.PathLike[str], content: str | bytes, fs: AbstractFileSystem = LOCAL) -> None:
    """Write a file so that a reader finds the old content or the new, even after a crash. Text is UTF-8."""
    folder, slash, name = os.fspath(path).rpartition("/")
    partial = f"{folder}{slash}.{name}.partial"
    file: Any
    with naming(path), fs.open(partial, "wb") as file:
        file.write(content.encode() if isinstance(content, str) else content)
        if isinstance(fs, LocalFileSystem):
            file.flush()
            os.fsync(file.fileno())
    fs.mv(partial, str(path))


def move_into_place(ready: str, target: str, *, aside: str, fs: AbstractFileSystem = LOCAL) -> None:
    """Make a finished folder or file the `target`, once it is safely on disk.

    No file system swaps a folder in one step. So, unless a file replaces a file, what was at `target` is
    first moved to `aside`, where the caller finds it. It is moved back if the second step fails.
    """
    if isinstance(fs, LocalFileSystem):
        for path in filter(Path.is_file, [Path(ready), *Path(ready).rglob("*")]):
            with naming(target), path.open("rb") as file:
                os.fsync(file.fileno())
    if not fs.exists(target) or (fs.isfile(ready) and fs.isfile(target)):
        _move(ready, target, fs)
        return
    _move(target, aside, fs)
    try:
        _move(ready, target, fs)
    except BaseException:
        if fs.exists(ready):  # Otherwise an interrupt came just after the move, which has succeeded.
            remove(target, fs)
            _move(aside, target, fs)
        raise


def remove(path: str, fs: AbstractFileSystem = LOCAL) -> None:
    """Delete a file or a folder, if it exists."""
    if not isinstance(fs, LocalFileSystem):
        for file in fs.find(path):
            fs.rm_file(file)
        with suppress(OSError):  # An object store has no folder left to remove.
            fs.rmdir(path)
    elif fs.exists(path):
        fs.rm(path, recursive=True)


def _move(source: str, target: str, fs: AbstractFileSystem) -> None:
    if isinstance(fs, LocalFileSystem):
        Path(source).rename(target)
        return
    # Files are copied one at a time, because `mv` takes `[` in a name for a pattern.
    for path in fs.find(source):
        fs.cp_file(path, target + path[len(source) :])
    remove(source, fs)


@contextmanager
def naming(path: str | os.PathLike[str]) -> Iterator[None]:
    """Add `path` to an OSError that names no file, as that of a full disk does not."""
    try:
        yield
    except OSError as error:
        if error.errno and not error.filename:
            error.filename = os.fspath(path)
        raise

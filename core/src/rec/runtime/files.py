"""Writing files whole, and noticing when they no longer are."""

import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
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
    """A reader finds the old content or the new, even if this process dies."""
    folder, slash, name = os.fspath(path).rpartition("/")
    partial = f"{folder}{slash}.{name}.partial"
    file: Any
    with naming(path), fs.open(partial, "wb") as file:
        file.write(content.encode() if isinstance(content, str) else content)
        if isinstance(fs, LocalFileSystem):
            file.flush()
            os.fsync(file.fileno())
    fs.mv(partial, str(path))


@contextmanager
def naming(path: str | os.PathLike[str]) -> Iterator[None]:
    """The system reports a full disk without saying which."""
    try:
        yield
    except OSError as error:
        if error.errno and not error.filename:
            error.filename = os.fspath(path)
        raise

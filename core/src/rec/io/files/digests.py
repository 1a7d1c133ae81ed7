"""Telling whether a file has changed anywhere, without reading it more often than that takes."""

import hashlib
import time
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from fsspec.implementations.local import LocalFileSystem

_TAGS = ("md5Hash", "crc32c", "ETag", "etag", "Content-MD5", "Digest")
"""What stores call the tag of a file's contents. Those that a copy keeps come first."""
_CLOCK_TICK_SECONDS = 2.0
"""The coarsest that file systems keep times in. A file this young may change again and keep its time."""


class Stamp(NamedTuple):
    """What a store says of a file without reading it."""

    size: int
    tag: str | None = None
    changed_at: float | None = None
    inode: int | None = None


_hashed: dict[str, tuple[Stamp, str]] = {}


def stamp(filesystem: Any, path: str) -> Stamp:
    if isinstance(filesystem, LocalFileSystem):
        found = Path(path).stat()
        # A program can set a file's mtime back, but not its ctime.
        return Stamp(found.st_size, None, max(found.st_mtime, found.st_ctime), found.st_ino)
    filesystem.invalidate_cache(path)
    info = filesystem.info(path)
    tag = next((str(info[name]).strip('"') for name in _TAGS if info.get(name)), None)
    changed_at = info.get("mtime")
    return Stamp(
        info["size"], tag, changed_at.timestamp() if isinstance(changed_at, datetime) else changed_at
    )


def digest(filesystem: Any, path: str) -> str:
    """The file's size, with the store's own tag or else a hash of all its bytes."""
    name, now, before = filesystem.unstrip_protocol(path), time.time(), stamp(filesystem, path)
    if before.tag:
        return f"{before.size}-tag-{before.tag}"
    if (known := _hashed.get(name)) and known[0] == before:
        return known[1]
    hashed = hashlib.sha256()
    with filesystem.open(path, "rb") as stream:
        while block := stream.read(1 << 20):
            hashed.update(block)
    found = f"{before.size}-sha256-{hashed.hexdigest()[:32]}"
    if before.changed_at and now - before.changed_at > _CLOCK_TICK_SECONDS:
        _hashed[name] = before, found
    return found

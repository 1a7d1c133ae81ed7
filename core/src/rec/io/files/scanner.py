"""Finding the files that paths, folders and patterns name, and telling whether one has changed."""

import hashlib
import os
import re
import time
import zlib
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple
from urllib.parse import unquote

from fsspec.implementations.local import LocalFileSystem

from rec.errors import RecError
from rec.io.file_systems import locate, reporting
from rec.io.files.fetching import Fetch, PlannedDownload, cached
from rec.runtime.secrets import without_credentials
from rec.runtime.stores.buckets import Entry
from rec.runtime.stores.store import Download, Store

_WILDCARD = re.compile(r"[*?\[]")
_PARTITION = re.compile(r"([^=]+)=(.*)")
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_FINGERPRINT_BYTES = 1 << 16
_TAGS = ("md5Hash", "crc32c", "ETag", "etag", "Content-MD5", "Digest")
"""What stores call the tag of a file's contents. Those that a copy keeps come first."""
_CLOCK_TICK_SECONDS = 2.0
"""Some file systems keep times this coarsely, so a younger file may change again and keep its time."""


@dataclass(frozen=True)
class DataFile:
    """One file of a source."""

    uri: str
    """Its name for messages, which holds no credential."""
    size: int
    """Its stored size in bytes."""
    partitions: dict[str, str | None]
    """The columns that its `key=value` folders give it."""
    _path: str = field(repr=False)
    _found_by: str = field(repr=False)
    _seen: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)
    """What the store has last said of a remote file, at first in its listing."""

    @property
    def revision(self) -> Hashable | None:
        """A key to the present content of a remote file, for keeping what is costly to find out again."""
        stamp = self._seen.get("stamp")
        return (self._found_by, self._path, stamp) if stamp and (stamp.tag or stamp.changed_at) else None

    @contextmanager
    def open(self, ranges: Sequence[Sequence[range]] | None = None) -> Iterator[BinaryIO]:
        """The stored bytes, seekable.

        A reader that knows which `ranges` of bytes it needs names them, in groups that it reads side by side.
        A remote file is then fetched in merged ranges, and never beyond them.
        """
        with reporting("cannot be opened", self._found_by if "://" in self.uri else self.uri):
            stream = self._stream(ranges)
        with stream:
            yield stream

    def _stream(self, ranges: Sequence[Sequence[range]] | None) -> Any:
        if "://" not in self._found_by:  # Planning opens files often, and this is quicker than fsspec.
            return Path(self._path).open("rb")
        filesystem, _ = locate(self._found_by)
        if not isinstance(filesystem, Store):
            return filesystem.open(self._path, "rb")
        if not self._seen:
            self._seen["stamp"] = _stamp(filesystem, self._path)
        stamp = self._seen["stamp"]
        fetch: Fetch = partial(filesystem.read_range, self._path, tag=stamp.tag)
        if self.revision is not None:
            fetch = cached(fetch, self.revision, stamp.size)
        return Download(fetch, stamp.size) if ranges is None else PlannedDownload(fetch, stamp.size, ranges)

    def fingerprint(self) -> str:
        """The present size and a checksum of both ends, which a copy of the file shares."""
        if self._seen:
            self._seen["stamp"] = _stamp(locate(self._found_by)[0], self._path)
        return self._known_fingerprint()

    def _known_fingerprint(self) -> str:
        """The fingerprint, without asking a store again whether the file has changed."""
        if (key := self.revision) is None:
            return self._read_fingerprint()
        if key not in _fingerprints:
            _fingerprints[key] = self._read_fingerprint()
        return _fingerprints[key]

    def _read_fingerprint(self) -> str:
        with self.open() as stream:
            checksum = zlib.crc32(stream.read(_FINGERPRINT_BYTES))
            stream.seek(0, os.SEEK_END)
            size = stream.tell()
            stream.seek(max(0, size - _FINGERPRINT_BYTES))
            return f"{size}-{zlib.crc32(stream.read(), checksum):08x}"

    def digest(self) -> str:
        """A fingerprint that notices a change anywhere in the file. It may have to read all of it."""
        if (stamp := self._seen.get("stamp")) and stamp.tag:
            return f"{stamp.size}-tag-{stamp.tag}"
        return _digest(locate(self._found_by)[0], self._path)

    def _version(self) -> tuple[object, ...]:
        """A cheap mark that changes whenever the file is written again, even with the same bytes."""
        stamp = self._seen.get("stamp") or _stamp(locate(self._found_by)[0], self._path)
        return self.uri, stamp, stamp.tag or self._known_fingerprint()


class DatasetScanner:
    """Finds the files behind paths, folders and glob patterns, on any file system of fsspec."""

    def __init__(self, uris: str | os.PathLike[str] | Sequence[str | os.PathLike[str]]) -> None:
        self.uris = [os.fspath(uri) for uri in ([uris] if isinstance(uris, str | os.PathLike) else uris)]

    def scan(self) -> list[DataFile]:
        """The files of each URI in turn, sorted by path. A file that is named or linked twice comes once."""
        if not self.uris:
            raise RecError("the list of files is empty", remedy="Name a file, a folder or a pattern.")
        files: dict[str, DataFile] = {}
        for uri in self.uris:
            with reporting("cannot be listed", uri):
                for file in _scan(uri):
                    files.setdefault(file.uri, file)
        distinct: dict[tuple[object, ...], DataFile] = {}
        for name, file in files.items():
            real = name if "://" in name else os.path.realpath(name)
            distinct.setdefault((real, *file.partitions.items()), file)
        return list(distinct.values())


def _scan(uri: str) -> Iterator[DataFile]:
    filesystem, path = locate(uri)
    filesystem.invalidate_cache()
    path = path.rstrip("/") or "/"
    if filesystem.isfile(path):
        root, entries = path.rpartition("/")[0], {path: filesystem.info(path)}
    else:
        root = _fixed_folder(filesystem, path)
        entries = dict(_matches(filesystem, root, path[len(root) :].strip("/")))
    if not entries:
        raise _nothing_found(filesystem, path, uri)
    for name, entry in sorted(entries.items()):
        shown = without_credentials(filesystem.unstrip_protocol(name)) if "://" in uri else name
        seen = {"stamp": _stamp_of(entry)} if isinstance(filesystem, Store) else {}
        yield DataFile(shown, entry["size"], _partitions(root, name), name, uri, seen)


def _fixed_folder(filesystem: Any, path: str) -> str:
    """The start of `path` that is no pattern. A folder that exists is taken as written, `[` and all."""
    while _WILDCARD.search(path) and not filesystem.isdir(path):
        path = path.rpartition("/")[0]
    return path


def _matches(filesystem: Any, root: str, pattern: str) -> Iterator[tuple[str, Entry]]:
    if not pattern:
        if filesystem.isdir(root):
            yield from _files_under(filesystem, root)
        return
    literal_root = _WILDCARD.sub(r"[\g<0>]", root)
    for name, entry in filesystem.glob(f"{literal_root}/{pattern}", detail=True).items():
        if not any(map(is_hidden, name[len(root) :].split("/"))):
            yield from _files_at(filesystem, name, entry)


def _files_under(filesystem: Any, folder: str) -> Iterator[tuple[str, Entry]]:
    # fsspec's `find` would pass over linked and unreadable folders in silence.
    for entry in filesystem.ls(folder, detail=True):
        name = entry["name"].rstrip("/")
        if name != folder and not is_hidden(name.rpartition("/")[2]):
            yield from _files_at(filesystem, name, entry)


def _files_at(filesystem: Any, name: str, entry: Entry) -> Iterator[tuple[str, Entry]]:
    if entry.get("islink"):
        with reporting("the link cannot be followed", name):
            entry = filesystem.info(os.path.realpath(name))
    if entry["type"] == "directory":
        yield from _files_under(filesystem, name)
    else:
        yield name, entry


def is_hidden(name: str) -> bool:
    """Hadoop's rule, which covers `_SUCCESS`, `_temporary` and `_metadata`, and its markers of folders."""
    is_marker = name.endswith((".crc", "_$folder$"))
    return is_marker or name.startswith(".") or (name.startswith("_") and "=" not in name)


def _partitions(root: str, path: str) -> dict[str, str | None]:
    """Every `key=value` folder below `root`, and those in which `root` itself ends."""
    above = list(takewhile(_PARTITION.fullmatch, reversed(root.split("/"))))[::-1]
    below = path[len(root) :].split("/")[:-1]
    pairs = filter(None, map(_PARTITION.fullmatch, above + below))
    return {unquote(pair[1]): None if pair[2] == _NULL_PARTITION else unquote(pair[2]) for pair in pairs}


def _nothing_found(filesystem: Any, path: str, uri: str) -> RecError:
    where = without_credentials(uri)
    if filesystem.isdir(path):
        remedy = "Names that start with '.' or '_' are skipped."
        return RecError("the folder holds no data file", where=where, remedy=remedy)
    remedy = "Check the path. In a job file, a relative one starts at that file's folder."
    if _WILDCARD.search(path):
        return RecError("no file matches this pattern", where=where, remedy=remedy)
    if filesystem.exists(path):
        return RecError("not a regular file", where=where, remedy="Save the rows to a file first.")
    return RecError("no such file or folder", where=where, remedy=remedy)


class _Stamp(NamedTuple):
    """What a store says of a file without reading it."""

    size: int
    tag: str | None = None
    changed_at: float | None = None
    inode: int | None = None


_hashed: dict[str, tuple[_Stamp, str]] = {}
_fingerprints: dict[Hashable, str] = {}


def _stamp(filesystem: Any, path: str) -> _Stamp:
    if isinstance(filesystem, LocalFileSystem):
        found = Path(path).stat()
        # A program can set a file's mtime back, but not its ctime.
        return _Stamp(found.st_size, None, max(found.st_mtime, found.st_ctime), found.st_ino)
    filesystem.invalidate_cache(path)
    return _stamp_of(filesystem.info(path))


def _stamp_of(info: Entry) -> _Stamp:
    tag = next((str(info[name]).strip('"') for name in _TAGS if info.get(name)), None)
    changed_at = None if tag else info.get("mtime") or info.get("created")
    return _Stamp(
        info["size"], tag, changed_at.timestamp() if isinstance(changed_at, datetime) else changed_at
    )


def _digest(filesystem: Any, path: str) -> str:
    """The file's size, with the store's own tag or else a hash of all its bytes."""
    name, now, before = filesystem.unstrip_protocol(path), time.time(), _stamp(filesystem, path)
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

"""A file system of fsspec that stands in front of any remote driver."""

import io
import os
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import fsspec
from fsspec import AbstractFileSystem

from rec.runtime.stores.outage import patiently

T = TypeVar("T")

_LEAST_FETCH_BYTES = 1 << 16
_MOST_AHEAD_BYTES = 8 << 20
_MOST_FETCH_BYTES = 64 << 20


class Store(AbstractFileSystem):  # type: ignore[misc]
    """Repeats the requests that an outage fails, and never takes a failure for a missing file."""

    cachable = False

    def __init__(self, uri: str) -> None:
        super().__init__()
        self._uri = uri
        driver = self.driver
        self.protocol, self.root_marker = driver.protocol, driver.root_marker
        self._strip_protocol, self._parent = driver._strip_protocol, driver._parent

    @property
    def driver(self) -> Any:
        """It is looked up for each request, so that a forked process gets a client of its own."""
        return fsspec.url_to_fs(self._uri)[0]

    def ask(self, path: str, request: Callable[[], T]) -> T:
        return patiently(self._uri.partition("://")[0] + "://", request)

    def read_range(self, path: str, start: int, stop: int, tag: str | None = None) -> bytes:
        """These bytes and no others. A store that knows tags refuses if the file no longer has `tag`."""

        def read() -> bytes:
            with self.driver.open(path, "rb", cache_type="none") as file:
                file.seek(start)
                return bytes(file.read(stop - start))

        return self.ask(path, read)

    def _open(self, path: str, mode: str = "rb", **options: Any) -> Any:
        if mode != "rb":
            return self._create(path)
        info = self.info(path)
        return Download(partial(self.read_range, path, tag=info.get("ETag")), info["size"])

    def _create(self, path: str) -> Any:
        return self._call("open", path, "wb")

    def exists(self, path: str, **options: Any) -> bool:
        return self._type(path) is not None

    def isfile(self, path: str) -> bool:
        return self._type(path) == "file"

    def isdir(self, path: str) -> bool:
        return self._type(path) == "directory"

    def _type(self, path: str) -> str | None:
        try:
            return str(self.info(path)["type"])
        except FileNotFoundError:
            return None

    def walk(self, path: str, *arguments: Any, **options: Any) -> Any:
        """`find` and `glob` rest on this, and would pass over a folder that is denied."""
        return super().walk(path, *arguments, **options | {"on_error": _raise_unless_missing})

    def info(self, path: str, **options: Any) -> Any:
        return self._call("info", path)

    def ls(self, path: str, detail: bool = True, **options: Any) -> Any:
        return self._call("ls", path, detail=detail)

    def cat_file(self, path: str, start: int | None = None, end: int | None = None, **options: Any) -> Any:
        return self._call("cat_file", path, start=start, end=end)

    def pipe_file(self, path: str, value: bytes, **options: Any) -> None:
        self._call("pipe_file", path, value)

    def cp_file(self, path1: str, path2: str, **options: Any) -> None:
        self._call("cp_file", path1, path2)

    def mv(self, path1: str, path2: str, **options: Any) -> None:
        self._call("mv", path1, path2, **options)

    def rm_file(self, path: str) -> None:
        self._call("rm_file", path)

    def rm(self, path: str, recursive: bool = False, **options: Any) -> None:
        self._call("rm", path, recursive=recursive)

    def rmdir(self, path: str) -> None:
        self._call("rmdir", path)

    def makedirs(self, path: str, exist_ok: bool = False) -> None:
        self._call("makedirs", path, exist_ok=exist_ok)

    def invalidate_cache(self, path: str | None = None) -> None:
        self.driver.invalidate_cache(path)

    def _call(self, method: str, path: str, *arguments: Any, **options: Any) -> Any:
        return self.ask(path, lambda: getattr(self.driver, method)(path, *arguments, **options))


def _raise_unless_missing(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError | NotADirectoryError):
        raise error


class Download(io.RawIOBase):
    """A remote file, open for reading. It reads ahead by at most a quarter of what it has read in a row."""

    def __init__(self, fetch: Callable[[int, int], bytes], size: int) -> None:
        self._fetch, self.size = fetch, size
        self._position = self._run_start = self._held_start = 0
        self._held = b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self.size)[whence]
        if position < 0:
            raise OSError("cannot seek before the start of the file")
        if position != self._position:
            self._position = self._run_start = position
        return position

    def read(self, size: int | None = -1) -> bytes:
        stop = self.size if size is None or size < 0 else min(self._position + size, self.size)
        parts = []
        while self._position < stop:
            start, content = self._around(self._position, stop)
            parts.append(part := content[self._position - start : stop - start])
            if not part:
                raise OSError("the file has become shorter since it was opened")
            self._position += len(part)
        return b"".join(parts)

    def readall(self) -> bytes:
        return self.read()

    def readinto(self, buffer: Any) -> int:
        view, filled = memoryview(buffer).cast("B"), 0
        while content := self.read(min(len(view) - filled, _MOST_FETCH_BYTES)):
            view[filled : filled + len(content)] = content
            filled += len(content)
        return filled

    def _around(self, start: int, stop: int) -> tuple[int, bytes]:
        """Bytes that include the one at `start`, and their offset."""
        if not 0 <= start - self._held_start < len(self._held):
            ahead = min((start - self._run_start) // 4, _MOST_AHEAD_BYTES)
            wanted = min(max(stop - start, ahead, _LEAST_FETCH_BYTES), _MOST_FETCH_BYTES)
            self._held_start, self._held = start, self._fetch(start, min(start + wanted, self.size))
        return self._held_start, self._held

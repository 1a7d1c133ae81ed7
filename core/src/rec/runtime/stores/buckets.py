"""What S3 and OSS share: folders that are only prefixes of keys, and uploads in parts."""

import errno
import io
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, ClassVar, NamedTuple, TypeVar

from rec.errors import RecError
from rec.runtime.stores.outage import http_status, patiently
from rec.runtime.stores.store import Store

T = TypeVar("T")

Entry = dict[str, Any]


class Page(NamedTuple):
    """One answer to a listing. Its names are keys."""

    files: list[Entry]
    folders: list[str]
    following: str | None


class BucketStore(Store):
    """A subclass makes the single requests, each of which may be repeated. No listing is cached."""

    scheme: ClassVar[str]
    part_bytes: ClassVar[int]
    access_remedy: ClassVar[str]

    @abstractmethod
    def head(self, bucket: str, key: str) -> Entry: ...

    @abstractmethod
    def page(self, bucket: str, prefix: str, delimiter: str, most: int, after: str | None) -> Page: ...

    @abstractmethod
    def get_range(self, bucket: str, key: str, start: int, stop: int | None, tag: str | None) -> bytes:
        """Without `stop`, the whole object."""

    @abstractmethod
    def put_whole(self, bucket: str, key: str, content: bytes) -> None: ...

    @abstractmethod
    def begin_upload(self, bucket: str, key: str) -> str: ...

    @abstractmethod
    def put_part(self, bucket: str, key: str, upload: str, number: int, content: bytes) -> Any: ...

    @abstractmethod
    def end_upload(self, bucket: str, key: str, upload: str, parts: list[Any] | None) -> None:
        """Join the `parts`, or without any, discard the upload."""

    def request(self, path: str, method: Callable[..., T], *arguments: Any) -> T:
        """Call a method that takes a bucket and a key."""
        bucket, key = self._split(path)
        return self.ask(path, lambda: method(bucket, key, *arguments))

    def ask(self, path: str, request: Callable[[], T]) -> T:
        where = f"{self.scheme}://{self._split(path)[0]}"
        try:
            return patiently(where, request)
        except RecError:
            raise
        except Exception as error:
            status = http_status(error)
            if status == 404 and "NoSuchBucket" in f"{error!r} {error} {error.__cause__}":
                remedy = "Check its name and the endpoint. rec creates no bucket."
                raise RecError("there is no such bucket", where=where, remedy=remedy) from None
            if status == 404:
                raise FileNotFoundError(errno.ENOENT, "No such file", path) from None
            if status == 403:
                raise PermissionError(errno.EACCES, f"access is denied. {self.access_remedy}", path) from None
            if status == 412:
                raise OSError(errno.ESTALE, "the file has changed since reading began", path) from None
            raise

    def info(self, path: str, **options: Any) -> Entry:
        path, (bucket, key) = self._strip_protocol(path).rstrip("/"), self._split(path)
        denial = None
        try:
            if key:
                return self.request(path, self.head) | {"name": path, "type": "file"}
        except FileNotFoundError:
            pass
        except PermissionError as error:  # A key that may list only some folders gets this for absence.
            denial = error
        below = self.ask(path, lambda: self.page(bucket, f"{key}/" if key else "", "", 1, None))
        if below.files or not key:
            return _folder(path)
        if denial:
            with suppress(PermissionError):
                if not any(file["name"] == key for file in self.request(path, self.page, "", 1, None).files):
                    denial = None
        raise denial or FileNotFoundError(errno.ENOENT, "No such file or folder", path)

    def ls(self, path: str, detail: bool = True, **options: Any) -> Any:
        entries = list(self._entries(path, "/"))
        if not entries and (own := self.info(path))["type"] == "file":
            entries = [own]
        return entries if detail else [entry["name"] for entry in entries]

    def find(self, path: str, maxdepth: int | None = None, withdirs: bool = False, **options: Any) -> Any:
        if maxdepth or withdirs:
            return super().find(path, maxdepth, withdirs, **options)
        entries = list(self._entries(path, "")) or ([self.info(path)] if self.isfile(path) else [])
        found = {entry["name"]: entry for entry in entries}
        return found if options.get("detail") else list(found)

    def _entries(self, path: str, delimiter: str) -> Iterator[Entry]:
        path, (bucket, key), after = self._strip_protocol(path).rstrip("/"), self._split(path), None
        root, prefix = path.removesuffix(key).rstrip("/"), f"{key}/" if key else ""
        while True:
            page = self.request(
                path, lambda *_, after=after: self.page(bucket, prefix, delimiter, 1000, after)
            )
            if f"{prefix}/" in page.folders:
                self._refuse_nameless_folder(path, f"{prefix}/")
            # Consoles mark a folder with an empty object whose key ends in a slash.
            files = (file for file in page.files if not file["name"].endswith("/"))
            yield from (file | {"name": f"{root}/{file['name']}", "type": "file"} for file in files)
            yield from (_folder(f"{root}/{name[:-1]}") for name in page.folders if name != f"{prefix}/")
            if not (after := page.following):
                return

    def _refuse_nameless_folder(self, path: str, prefix: str) -> None:
        """No path names a key with two slashes in a row, so a listing would lose its file in silence."""
        page = self.request(path, lambda bucket, _: self.page(bucket, prefix, "", 1000, None))
        for key in (file["name"] for file in page.files):
            if (name := key.rpartition("/")[2]) and not name.startswith(("_", ".")):
                raise RecError(
                    "this file's path has two slashes in a row, and rec cannot read it",
                    where=f"{self.scheme}://{self._split(path)[0]}/{key}",
                    remedy="Move it to a path with one.",
                )

    def read_range(self, path: str, start: int, stop: int, tag: str | None = None) -> bytes:
        return self.request(path, self.get_range, start, stop, tag)

    def cat_file(self, path: str, start: int | None = None, end: int | None = None, **options: Any) -> bytes:
        if start is None and end is None:
            return self.request(path, self.get_range, 0, None, None)
        with self.open(path, "rb") as file:
            start, end, _ = slice(start, end).indices(file.size)
            file.seek(start)
            return bytes(file.read(max(end - start, 0)))

    def _create(self, path: str) -> "Upload":
        return Upload(self, path)

    def pipe_file(self, path: str, value: bytes, **options: Any) -> None:
        with Upload(self, path) as file:
            file.write(value)

    def mv(self, path1: str, path2: str, **options: Any) -> None:
        """Move one file. The drivers would take `[` in its name for a pattern."""
        self.cp_file(path1, path2)
        self.rm_file(path1)

    def rm(self, path: str, recursive: bool = False, **options: Any) -> None:
        for file in self.find(path) if recursive else [path]:
            self.rm_file(file)

    def makedirs(self, path: str, exist_ok: bool = False) -> None:
        """A folder needs no making, and s3fs would create a mistyped bucket."""

    def rmdir(self, path: str) -> None:
        """A folder ends with its last file, and s3fs would delete an empty bucket."""

    def unstrip_protocol(self, name: str) -> str:
        """ossfs would write three slashes."""
        return f"{self.scheme}://{self._strip_protocol(name).lstrip('/')}"

    def _split(self, path: str) -> tuple[str, str]:
        bucket, _, key = self._strip_protocol(path).strip("/").partition("/")
        return bucket, key


def _folder(path: str) -> Entry:
    return {"name": path, "type": "directory", "size": 0}


class Upload(io.RawIOBase):
    """A file that appears whole when it is closed, and not at all after a failure."""

    def __init__(self, store: BucketStore, path: str) -> None:
        self._store, self._path = store, path
        self._pending, self._size = bytearray(), 0
        self._upload: str | None = None
        self._parts: list[Any] = []

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._size

    def write(self, content: Any) -> int:
        if self.closed:
            raise ValueError("the file is closed")
        view = rest = memoryview(content).cast("B") if len(content) else memoryview(b"")
        while rest:
            if len(self._pending) == self._store.part_bytes:
                self._guarded(self._send_part)
            room = self._store.part_bytes - len(self._pending)
            self._pending += rest[:room]
            rest = rest[room:]
        self._size += len(view)
        return len(view)

    def close(self) -> None:
        if not self.closed:
            self._guarded(self._finish)
            super().close()

    def discard(self) -> None:
        super().close()
        self._pending.clear()
        if upload := self._upload:
            self._upload = None
            with suppress(Exception):
                self._store.request(self._path, self._store.end_upload, upload, None)

    def __exit__(self, kind: object, *error: object) -> None:
        if kind:
            self.discard()
        self.close()

    def __del__(self) -> None:
        """The base class would close the file, and so publish half of it."""

    def _guarded(self, step: Callable[[], None]) -> None:
        try:
            step()
        except BaseException:
            self.discard()
            raise

    def _take(self) -> bytes:
        content, self._pending = bytes(self._pending), bytearray()
        return content

    def _send_part(self) -> None:
        store, number = self._store, len(self._parts) + 1
        self._upload = self._upload or store.request(self._path, store.begin_upload)
        self._parts.append(store.request(self._path, store.put_part, self._upload, number, self._take()))

    def _finish(self) -> None:
        store = self._store
        if not self._upload:
            store.request(self._path, store.put_whole, self._take())
            return
        self._send_part()
        store.request(self._path, store.end_upload, self._upload, self._parts)

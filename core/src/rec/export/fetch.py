"""Copying one whole version of an export to this machine, from wherever it is kept."""

import fcntl
import os
import shutil
import socket
import tempfile
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO

from rec.errors import RecError
from rec.export.format import (
    INCREMENT,
    MANIFEST,
    Manifest,
    Piece,
    checksum_of,
    damaged,
    is_remote,
    manifest_bytes,
    parse_manifest,
    pieces_of,
    read_manifest,
    require_inside,
)
from rec.export.increments import write_rows
from rec.io.file_systems import locate, reporting
from rec.runtime.secrets import without_credentials
from rec.runtime.world import World

_PREFIX = "rec-export-copy-"
_ATTEMPTS = 10
_KEPT_OPEN = ("*.safetensors", "items.arrow")
"""The large files that an increment may leave as they are, or change in some rows, other than tables."""
_READ_ONCE = ("tables/*", "network.*", *_KEPT_OPEN)


class LocalCopy:
    """A temporary folder with an export's files. It is removed by `close`, or once nothing refers to it."""

    def __init__(self, uri: str, manifest: Manifest) -> None:
        self.manifest = manifest
        self._where = "/".join(filter(None, [_root(without_credentials(uri), manifest), manifest.folder]))
        self._unnamed: dict[str, IO[bytes]] = {}
        root = tempfile.mkdtemp(prefix=_PREFIX)
        lock = os.open(root, os.O_RDONLY)
        self._remove = weakref.finalize(self, _remove, root, lock, os.getpid(), self._unnamed)
        with suppress(OSError):  # Where folders cannot be locked, none is taken for abandoned either.
            fcntl.flock(lock, fcntl.LOCK_EX)
        # A warm start looks for a run in the two folders above an export, so those are private too.
        self.folder = Path(root, "run", "export").resolve()
        self.folder.mkdir(parents=True)

    def close(self) -> None:
        self._remove()

    @contextmanager
    def opening(self) -> Iterator[None]:
        """Read the copy within this block. Errors name the original, and the large files go afterwards."""
        with self.filling():
            yield
        # A mapping outlives its file's name, and so a process that is killed leaves nothing large behind.
        for path in {path for pattern in _READ_ONCE for path in self.folder.glob(pattern) if path.is_file()}:
            if path.parent == self.folder and any(map(path.match, _KEPT_OPEN)):
                self._unnamed[path.name] = path.open("rb")
            path.unlink()

    def copy_file(self, name: str, target: Path) -> None:
        """Give a later copy one of this one's files."""
        target.parent.mkdir(parents=True, exist_ok=True)
        if name not in self._unnamed:
            shutil.copyfile(self.folder / name, target)
            return
        self._unnamed[name].seek(0)
        with target.open("wb") as file:
            shutil.copyfileobj(self._unnamed[name], file)

    @contextmanager
    def filling(self) -> Iterator[None]:
        """If the block fails, the copy is removed and the error names the original."""
        try:
            yield
        except BaseException as error:
            self.close()
            if isinstance(error, RecError):
                error.where = error.where.replace(str(self.folder), self._where)
                error.what = error.what.replace(str(self.folder), self._where)
            raise


def needs_copy(uri: str) -> bool:
    """Whether an export cannot be read in place: it is remote, or a later publication will prune it."""
    return is_remote(uri) or current_manifest(uri).folder is not None


def fetch(uri: str, world: World) -> LocalCopy:
    """A checked copy for each rank. All get the same version, and each machine downloads it once."""
    _remove_abandoned()
    manifest = world.from_leader(lambda: current_manifest(uri))
    for _ in range(_ATTEMPTS):
        try:
            return _share(uri, manifest, world)
        except RecError:
            # A version that was replaced while it was read is not to blame.
            tried, manifest = manifest, world.from_leader(lambda: current_manifest(uri))
            if manifest == tried:
                raise
    raise RecError(
        f"the export was replaced {_ATTEMPTS} times over while it was being fetched",
        where=without_credentials(uri),
        remedy="Publish it less often, or make it smaller with export.tables.",
    )


def current_manifest(uri: str) -> Manifest:
    return parse_manifest(manifest_bytes(uri), without_credentials(uri).rstrip("/"))


def _share(uri: str, manifest: Manifest, world: World) -> LocalCopy:
    """The first rank of each machine downloads, and its other ranks link to those files."""
    copy, temporary = LocalCopy(uri, manifest), Path(tempfile.gettempdir()).stat()
    with copy.filling():
        ranks = world.gather(((socket.gethostname(), temporary.st_dev, temporary.st_ino), copy.folder))
        first = next(folder for machine, folder in ranks if machine == ranks[world.rank][0])
        download = partial(_download, uri, manifest, copy.folder)
        link = partial(shutil.copytree, first, copy.folder, copy_function=os.link, dirs_exist_ok=True)
        _on_some_ranks(download if first == copy.folder else None, copy, uri, world)
        _on_some_ranks(None if first == copy.folder else link, copy, uri, world)
    return copy


def _on_some_ranks(work: Callable[[], object] | None, copy: LocalCopy, uri: str, world: World) -> None:
    """Every rank waits for those that have work, and raises the error of any."""
    failure = None
    try:
        with copy.filling(), reporting(f"the export cannot be copied to {tempfile.gettempdir()}", uri):
            if work:
                work()
    except RecError as error:
        failure = error
    for failure_of_rank in filter(None, world.gather(failure)):
        raise failure_of_rank


def _download(uri: str, manifest: Manifest, folder: Path) -> None:
    plain = manifest.model_copy(update={"folder": None, "increment": None, "chain": []})
    (folder / MANIFEST).write_text(plain.model_dump_json(), encoding="utf-8")
    download, links = Download(uri, manifest, folder), manifest.links
    for name in manifest.checksums:
        download.build(name, *pieces_of(name, links))
    read_manifest(folder)


def _root(path: str, manifest: Manifest) -> str:
    """The folder that a manifest's paths begin in. An increment may be opened by its own folder."""
    return path.rstrip("/").removesuffix(f"/{manifest.folder}" if manifest.folder else "")


class Download:
    """Builds an export's files in a local folder, from the pieces in which they are stored."""

    def __init__(self, uri: str, manifest: Manifest, folder: Path) -> None:
        self._fs, path = locate(uri)
        self._fs.invalidate_cache()
        self._root, self._where = _root(path, manifest), _root(without_credentials(uri), manifest)
        self._is_local, self._is_chained, self._folder = not is_remote(uri), bool(manifest.chain), folder

    def build(self, name: str, whole: Piece | None, changes: Sequence[Piece]) -> None:
        """Without `whole`, the changed rows go into the file that is there. The caller checks the result."""
        file = self._folder / name
        file.parent.mkdir(parents=True, exist_ok=True)
        if whole:
            self._get(whole, file, checked=self._is_chained)
        for piece in changes:
            with self.briefly(piece) as rows:
                write_rows(rows, file)

    @contextmanager
    def briefly(self, piece: Piece) -> Iterator[Path]:
        """A checked copy of a piece, which has no name after the block."""
        self._get(piece, file := self._folder / f".{INCREMENT}", checked=True)
        yield file
        file.unlink()

    def _get(self, piece: Piece, file: Path, *, checked: bool) -> None:
        if self._is_local:
            require_inside(Path(self._root), piece.path)
        with suppress(FileNotFoundError):  # A check names the file.
            self._fs.get_file(f"{self._root}/{piece.path}", str(file))
        if checked and not (file.is_file() and checksum_of(file) == piece.checksum):
            error = damaged(f"{self._where}/{piece.path}")
            if self._is_chained:
                error.remedy = "An increment needs the versions before it. rec export publishes a whole one."
            raise error


def _remove(root: str, lock: int, owner: int, unnamed: dict[str, IO[bytes]]) -> None:
    for file in unnamed.values():
        file.close()
    if os.getpid() == owner:  # A forked worker must not remove its parent's copy.
        shutil.rmtree(root, ignore_errors=True)
    os.close(lock)


def _remove_abandoned() -> None:
    """Remove the copies of processes that were killed. A copy in use is locked before it has content."""
    for content in list(Path(tempfile.gettempdir()).glob(f"{_PREFIX}*/run")):
        with suppress(OSError):
            lock = os.open(content.parent, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(content.parent)
            finally:
                os.close(lock)

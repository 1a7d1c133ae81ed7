"""The versions that are published at one URI, kept so that a reader never sees half of one.

An object store cannot rename a folder, but it replaces one object in one step. So each version has its own
folder under `versions/`, and `export.json` names the one in service. That file also holds the history,
so a publication or a rollback is one write, which either happens or does not.
"""

import os
import re
import uuid
from contextlib import suppress
from datetime import UTC, datetime
from itertools import filterfalse
from pathlib import Path

from fsspec.implementations.local import LocalFileSystem
from pydantic import BaseModel, Field, ValidationError

from rec.errors import RecError
from rec.export.format import MANIFEST, VERSION_FOLDER, Manifest, Piece, damaged, parse_manifest
from rec.io.file_systems import locate
from rec.runtime.files import checksum, write_whole
from rec.runtime.secrets import without_credentials

_KEPT = 3
_COPIED_MANIFEST = "export.copied.json"


class Version(BaseModel):
    """One publication of an export."""

    folder: str = Field(pattern=f"^{VERSION_FOLDER}$")
    export_id: str
    step: int
    published: str
    rolled_back: bool = False
    is_increment: bool = False

    @property
    def number(self) -> int:
        return _number(self.folder)


class Published(Manifest):
    """The manifest of the version in service. That of a plain copy has no `folder` and no `history`."""

    history: list[Version] = []
    """The newest versions and all that were rolled back, oldest first. No export is in it twice."""

    @property
    def rolled_back(self) -> list[Version]:
        return [version for version in self.history if version.rolled_back]


class Versions:
    """The files at a URI. This class moves them, and `publish.py` decides what may replace what."""

    def __init__(self, uri: str) -> None:
        self.where = without_credentials(uri).rstrip("/")
        self._fs, path = locate(uri)
        self._path = path.rstrip("/")
        self._is_local = isinstance(self._fs, LocalFileSystem)

    def lies_in(self, folder: Path) -> bool:
        return self._is_local and Path(self._path).resolve().is_relative_to(folder.resolve())

    def try_writing(self) -> None:
        probe = f"{self._path}/.writable-{uuid.uuid4().hex}"
        self._fs.makedirs(self._path, exist_ok=True)
        write_whole(probe, b"", self._fs)
        self._fs.rm_file(probe)

    def current(self) -> Published | None:
        """The manifest that readers find now."""
        self._fs.invalidate_cache()
        try:
            content = self._fs.cat_file(f"{self._path}/{MANIFEST}")
        except FileNotFoundError:
            return None
        parse_manifest(content, self.where)
        try:
            return Published.model_validate_json(content)
        except ValidationError:
            raise damaged(f"{self.where}/{MANIFEST}") from None

    def kept(self, present: Published) -> list[Version]:
        """The versions of the history that have not been pruned."""
        return [each for each in present.history if self._fs.exists(f"{self._path}/{each.folder}/{MANIFEST}")]

    def holds(self, manifest: Manifest) -> bool:
        """Whether all the files that a published manifest needs are here at full size."""
        self._fs.invalidate_cache()
        with suppress(FileNotFoundError):
            return manifest.folder is not None and all(
                expected.startswith(f"{self._fs.size(f'{self._path}/{path}')}:")
                for path, expected in manifest.pieces
            )
        return False

    def is_sound(self, piece: Piece) -> bool:
        """Whether a published file is as it was written, which takes reading it."""
        with suppress(FileNotFoundError), self._fs.open(f"{self._path}/{piece.path}", "rb") as file:
            return checksum(file) == piece.checksum
        return False

    def upload(self, export: Path, manifest: Manifest, present: Published | None) -> Version:
        """Copy an export, or with a `chain` only its increment, to a version that no reader finds yet."""
        taken = [*self._folders(), *(each.folder for each in (present.history if present else ()))]
        folder = f"versions/{1 + max(map(_number, taken), default=0):06d}-{uuid.uuid4().hex[:8]}"
        # The version's own manifest goes first, so that pruning knows the files of one that was cut short.
        placed = manifest.model_copy(update={"folder": folder})
        self._fs.makedirs(f"{self._path}/{folder}", exist_ok=True)
        if manifest.chain:  # Its paths begin two folders up, which a reader can tell from `folder`.
            write_whole(f"{self._path}/{folder}/{MANIFEST}", placed.model_dump_json(indent=1), self._fs)
        else:
            self._upload_file(export / MANIFEST, f"{self._path}/{folder}/{MANIFEST}")
        for name in manifest.stored:
            self._upload_file(export / name, f"{self._path}/{folder}/{name}")
        if not self.holds(placed):
            raise RecError("some of its files were removed while they were published", where=self.where)
        now = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"
        return Version(
            folder=folder,
            export_id=manifest.export_id,
            step=manifest.step,
            published=now,
            is_increment=bool(manifest.chain),
        )

    def add(self, version: Version, manifest: Manifest, present: Published | None) -> None:
        """Put an uploaded version into service."""
        if present and not present.folder:
            # An export that was copied here by hand keeps all its files.
            self._fs.cp_file(f"{self._path}/{MANIFEST}", f"{self._path}/{_COPIED_MANIFEST}")
        history = [each for each in present.history if each.export_id != version.export_id] if present else []
        history.append(version)
        newest = [each for each in history if not each.rolled_back][-_KEPT:]
        self._switch(version, manifest, [each for each in history if each.rolled_back or each in newest])

    def return_to(self, version: Version, present: Published) -> None:
        """Put a kept version into service once its files prove sound, and mark all later ones."""
        manifest = self._verified(version.folder)
        if self.current() != present:  # Reading the files may have taken long.
            raise RecError("the version in service has changed in the meantime", where=self.where)
        position = present.history.index(version)
        rest = present.history[position:]
        marked = [each.model_copy(update={"rolled_back": each != version}) for each in rest]
        self._switch(version, manifest, present.history[:position] + marked)

    def prune(self, earlier: Published | None) -> None:
        """Remove the versions that no rollback needs.

        `earlier` stays, since someone may be reading it. So do the newest folders, since someone may be
        writing them, and the versions that any of these build on.
        """
        if not (present := self.current()):
            return
        needed = {each.folder for each in present.history if not each.rolled_back}
        needed |= {manifest.folder for manifest in (earlier, present) if manifest and manifest.folder}
        newest_first = sorted(self._folders(), key=_number, reverse=True)
        for folder in needed | {*newest_first[:_KEPT]}:
            manifest = self._manifest_in(f"{self._path}/{folder}")
            needed |= {folder, *(link.folder for link in (manifest.chain if manifest else ()) if link.folder)}
        needed |= {link.folder for link in present.chain if link.folder}
        # In this order, pruning that is cut short leaves no increment without its base.
        for folder in newest_first:
            if folder not in needed:
                self._remove(f"{self._path}/{folder}")

    def _switch(self, version: Version, manifest: Manifest, history: list[Version]) -> None:
        published = Published(**manifest.model_dump() | {"folder": version.folder, "history": history})
        write_whole(f"{self._path}/{MANIFEST}", published.model_dump_json(indent=1), self._fs)

    def _verified(self, folder: str) -> Manifest:
        path, where = f"{self._path}/{folder}", f"{self.where}/{folder}"
        manifest = parse_manifest(self._fs.cat_file(f"{path}/{MANIFEST}"), where)
        for piece in filterfalse(self.is_sound, manifest.model_copy(update={"folder": folder}).pieces):
            raise RecError(
                "this file of the version is missing or damaged",
                where=f"{self.where}/{piece.path}",
                remedy="Choose another version with --to, or publish that export again with --force.",
            )
        return manifest

    def _folders(self) -> list[str]:
        self._fs.invalidate_cache()
        try:
            paths = self._fs.ls(f"{self._path}/versions", detail=False)
        except FileNotFoundError:
            return []
        names = (f"versions/{path.rstrip('/').rpartition('/')[2]}" for path in paths)
        return [name for name in names if re.fullmatch(VERSION_FOLDER, name)]

    def _upload_file(self, file: Path, path: str) -> None:
        self._fs.makedirs(path.rpartition("/")[0], exist_ok=True)
        self._fs.put_file(str(file), path)
        if self._is_local:
            with Path(path).open("rb") as written:
                os.fsync(written.fileno())

    def _manifest_in(self, version: str) -> Manifest | None:
        """None if it is missing or damaged. A store that fails to answer is an error."""
        with suppress(FileNotFoundError):
            content = self._fs.cat_file(f"{version}/{MANIFEST}")
            with suppress(RecError):
                return parse_manifest(content, self.where)
        return None

    def _remove(self, version: str) -> None:
        """Remove the files that a version's manifest lists, and the folders that this empties."""
        if not (manifest := self._manifest_in(version)):
            return
        for name in (*manifest.stored, MANIFEST):
            with suppress(FileNotFoundError):
                self._fs.rm_file(f"{version}/{name}")
        folders = {folder for name in manifest.stored for folder in Path(name).parents}
        self._fs.invalidate_cache()
        for path in ("/".join([version, *folder.parts]) for folder in sorted(folders, reverse=True)):
            if self._fs.isdir(path) and not self._fs.ls(path):
                self._fs.rmdir(path)


def _number(folder: str) -> int:
    return int(folder.removeprefix("versions/").partition("-")[0])

"""Publishing an export to `export.uri`, so that a reader never sees half of it.

An object store cannot rename a folder, but it replaces one object in one step. So each publication goes
into a new folder under `versions/`, and then `export.json` is replaced by a manifest that names that folder.
"""

import json
import logging
import os
import re
import uuid
from contextlib import suppress
from pathlib import Path

from fsspec.implementations.local import LocalFileSystem

from rec.errors import RecError
from rec.export.format import MANIFEST, VERSION_FOLDER, Manifest, parse_manifest, read_manifest
from rec.io.file_systems import locate, reporting
from rec.io.overlap import require_outside_data
from rec.job.schema import Job
from rec.runtime.files import write_whole
from rec.runtime.secrets import without_credentials

logger = logging.getLogger(__name__)

_KEY = "export.uri"
_VERSIONS_KEPT = 3
_COPIED_MANIFEST = "export.copied.json"
_REPLACEABLE = ".export.replaceable"
"""A file in `model_dir`. For each URI, it has the versions that the run found there or put there."""


def check_destination(job: Job, *, try_writing: bool) -> None:
    """Refuse an `export.uri` that could not take the run's export."""
    if (uri := job.export.uri) is None:
        return
    require_outside_data(uri, job.data, key=_KEY)
    try:
        destination = _Destination(uri)
        destination.require_apart_from(Path(job.model_dir, "export"))
        with reporting("an export cannot be published here", uri):
            destination.current()
            if try_writing:
                destination.try_writing()
    except RecError as error:
        raise error.within(_KEY) from None


def note_destination(job: Job) -> None:
    """A run that begins to train may replace what is published now, but not what others publish later."""
    if (uri := job.export.uri) is not None:
        destination = _Destination(uri)
        with reporting("an export cannot be published here", uri):
            destination.allow_replacing(Path(job.model_dir), destination.current())


def publish(folder: Path, uri: str | None, *, by_run: bool = False) -> None:
    """Publish the export in `folder`, if there is a `uri`. The caller holds the run's lock on exports.

    With `by_run`, the same export is not sent twice, and a later one of another run is not replaced.
    """
    if uri is None:
        return
    manifest = read_manifest(folder)
    try:
        destination = _Destination(uri)
        with reporting("the export could not be published", uri):
            earlier = destination.current()
            if by_run and earlier and destination.holds(earlier, manifest):
                destination.allow_replacing(folder.parent, earlier)
            else:
                destination.add(folder, manifest, over_others=not by_run)
                logger.info("Published the export of step %d to %s", manifest.step, destination.where)
    except RecError as error:
        error.remedy = error.remedy or f"It is safe in {folder}. Run the same command again to publish it."
        raise error.within(_KEY) from None
    try:
        with reporting("they are left for the next publication", uri):
            destination.prune(earlier)
    except RecError as error:
        logger.warning("Old versions of the export could not be removed. %s", error)


class _Destination:
    def __init__(self, uri: str) -> None:
        self.where = without_credentials(uri).rstrip("/")
        self._fs, path = locate(uri)
        self._path = path.rstrip("/")
        self._is_local = isinstance(self._fs, LocalFileSystem)

    def require_apart_from(self, own: Path) -> None:
        if self._is_local and Path(self._path).resolve().is_relative_to(own.resolve()):
            raise RecError("this lies in the run's own export", where=self.where, remedy="Choose another.")

    def try_writing(self) -> None:
        probe = f"{self._path}/.writable-{uuid.uuid4().hex}"
        self._fs.makedirs(self._path, exist_ok=True)
        write_whole(probe, b"", self._fs)
        self._fs.rm_file(probe)

    def current(self) -> Manifest | None:
        """The manifest that readers find now."""
        self._fs.invalidate_cache()
        try:
            return parse_manifest(self._fs.cat_file(f"{self._path}/{MANIFEST}"), self.where)
        except FileNotFoundError:
            return None
        except RecError:
            raise RecError(
                f"publishing would replace its {MANIFEST}, which is not one that this release of rec writes",
                where=self.where,
                remedy="Move that file away, or choose another folder.",
            ) from None

    def holds(self, published: Manifest, manifest: Manifest) -> bool:
        """Whether `published` is the same export as `manifest`, and all its files are here at full size."""
        if not published.folder or published.model_copy(update={"folder": None}) != manifest:
            return False
        self._fs.invalidate_cache()
        with suppress(FileNotFoundError):
            return all(
                checksum.startswith(f"{self._fs.size(f'{self._path}/{path}')}:")
                for path, checksum in zip(published.paths, published.checksums.values(), strict=True)
            )
        return False

    def allow_replacing(self, model_dir: Path, *manifests: Manifest | None) -> None:
        versions = [manifest.folder for manifest in manifests if manifest]
        write_whole(model_dir / _REPLACEABLE, json.dumps(_replaceable(model_dir) | {self.where: versions}))

    def _require_replaceable(self, model_dir: Path) -> None:
        allowed, present = _replaceable(model_dir).get(self.where), self.current()
        if allowed is not None and present and present.folder not in allowed:
            raise RecError(
                f"another run has published here in the meantime (its step {present.step})",
                where=self.where,
                remedy="Give each job its own export.uri, or replace that export with rec export.",
            )

    def add(self, folder: Path, manifest: Manifest, *, over_others: bool) -> None:
        if not over_others:
            self._require_replaceable(folder.parent)
        number = 1 + max(map(_number, self._versions()), default=0)
        version = f"versions/{number:06d}-{uuid.uuid4().hex[:8]}"
        # The version's own manifest goes first, so that pruning knows the files of one that was cut short.
        for name in (MANIFEST, *manifest.checksums):
            self._upload(folder / name, f"{self._path}/{version}/{name}")
        published = manifest.model_copy(update={"folder": version})
        if not self.holds(published, manifest):
            raise RecError("some of its files were removed while they were published", where=self.where)
        if not over_others:  # The upload may have taken long.
            self._require_replaceable(folder.parent)
        self.allow_replacing(folder.parent, present := self.current(), published)
        if present and not present.folder:
            # An export that was copied here by hand keeps all its files.
            self._fs.cp_file(f"{self._path}/{MANIFEST}", f"{self._path}/{_COPIED_MANIFEST}")
        write_whole(f"{self._path}/{MANIFEST}", published.model_dump_json(indent=1), self._fs)

    def prune(self, earlier: Manifest | None) -> None:
        """The newest versions stay, and so do the present one and `earlier`, which someone may be reading."""
        in_use = {manifest.folder for manifest in (earlier, self.current()) if manifest}
        for version in sorted(self._versions(), key=_number)[:-_VERSIONS_KEPT]:
            if version not in in_use:
                self._remove(f"{self._path}/{version}")

    def _versions(self) -> list[str]:
        self._fs.invalidate_cache()
        try:
            paths = self._fs.ls(f"{self._path}/versions", detail=False)
        except FileNotFoundError:
            return []
        names = (f"versions/{path.rstrip('/').rpartition('/')[2]}" for path in paths)
        return [name for name in names if re.fullmatch(VERSION_FOLDER, name)]

    def _upload(self, file: Path, path: str) -> None:
        self._fs.makedirs(path.rpartition("/")[0], exist_ok=True)
        self._fs.put_file(str(file), path)
        if self._is_local:
            with Path(path).open("rb") as written:
                os.fsync(written.fileno())

    def _remove(self, version: str) -> None:
        """Remove the files that a version's manifest lists, and the folders that this empties."""
        try:
            manifest = parse_manifest(self._fs.cat_file(f"{version}/{MANIFEST}"), self.where)
        except (FileNotFoundError, RecError):
            return
        for name in (*manifest.checksums, MANIFEST):
            with suppress(FileNotFoundError):
                self._fs.rm_file(f"{version}/{name}")
        folders = {folder for name in manifest.checksums for folder in Path(name).parents}
        self._fs.invalidate_cache()
        for path in ("/".join([version, *folder.parts]) for folder in sorted(folders, reverse=True)):
            if self._fs.isdir(path) and not self._fs.ls(path):
                self._fs.rmdir(path)


def _replaceable(model_dir: Path) -> dict[str, list[str | None]]:
    file = model_dir / _REPLACEABLE
    return dict(json.loads(file.read_bytes())) if file.exists() else {}


def _number(version: str) -> int:
    return int(version.removeprefix("versions/").partition("-")[0])

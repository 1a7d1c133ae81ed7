"""Publishing an export and rolling it back: what may replace the version in service, and when."""

import json
import logging
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from rec.errors import RecError
from rec.export.fetch import fetch
from rec.export.format import MANIFEST, Manifest, checksum_of, is_remote, read_manifest, size_of
from rec.export.versions import Published, Version, Versions
from rec.io.file_systems import locate, reporting
from rec.io.overlap import require_outside_data
from rec.job.schema import Job
from rec.runtime.files import write_whole
from rec.runtime.world import World

logger = logging.getLogger(__name__)

_KEY = "export.uri"
_FORCE = "To put it into service all the same, use rec publish with --force."
_REPLACEABLE = ".export.replaceable"
"""A file in `model_dir`. For each URI, it has the versions that the run found there or put there."""


def check_destination(job: Job, *, try_writing: bool) -> None:
    """Refuse an `export.uri` that could not take the run's export."""
    if (uri := job.export.uri) is None:
        return
    require_outside_data(uri, job.data, key=_KEY)
    try:
        versions = Versions(uri)
        _require_apart(versions, Path(job.model_dir, "export"))
        with reporting("an export cannot be published here", uri):
            _to_replace(versions)
            if try_writing:
                versions.try_writing()
    except RecError as error:
        raise error.within(_KEY) from None


def note_destination(job: Job) -> None:
    """A run that begins to train may replace what is published now, but not what others publish later."""
    if (uri := job.export.uri) is not None:
        versions = Versions(uri)
        with reporting("an export cannot be published here", uri):
            claim, present = _Claim(Path(job.model_dir), versions.where), _to_replace(versions)
            if not claim.was_rolled_back(present):  # A restart must not undo a rollback.
                claim.allow(present.folder if present else None)


def publish(folder: Path, uri: str | None, *, by_run: bool = False, most_increments: int = 0) -> None:
    """Publish a run's export, if there is a `uri`. The caller holds the run's lock on exports.

    With `by_run`, the same export is not sent twice, and a later one of another run is not replaced.
    Up to `most_increments` exports in a row are sent as their increment alone.
    """
    if uri is None:
        return
    manifest = read_manifest(folder)
    try:
        versions = Versions(uri)
        claim = _Claim(folder.parent, versions.where)

        def approve(present: Published | None, uploaded: Version | None) -> None:
            _require_not_rolled_back(manifest, present, versions)
            if by_run:
                claim.require(present)
            if uploaded:
                claim.allow(present.folder if present else None, uploaded.folder)

        with reporting("the export could not be published", uri):
            present = _to_replace(versions)
            if by_run and present and _is_in_service(manifest, present, versions):
                claim.allow(present.folder)
            else:
                manifest = _to_send(folder, manifest, present, versions, most_increments)
                _add(folder, manifest, present, versions, approve)
    except RecError as error:
        error.remedy = error.remedy or f"It is safe in {folder}. Run the same command again to publish it."
        raise error.within(_KEY) from None
    _prune(versions, present, uri)


def publish_export(export: str, uri: str, *, force: bool = False, replaces: str | None = None) -> None:
    """Publish any export. Doing so twice changes nothing, and only `force` goes back to an older model.

    `replaces` is the URI of the version that must still be in service, or empty if there must be none.
    """
    versions = Versions(uri)
    if not is_remote(export):
        _require_apart(versions, Path(locate(export)[1]))
    # A private copy cannot change while it is uploaded, as a live run's export could.
    with closing(fetch(export, World())) as copy, reporting("the export could not be published", uri):
        manifest = read_manifest(copy.folder)

        def approve(present: Published | None, uploaded: Version | None) -> None:
            if present and not force:
                _require_not_rolled_back(manifest, present, versions)
                _require_newer(manifest, present, versions)
            if replaces is not None:
                _require_in_service(replaces, present, versions)

        present = _to_replace(versions)
        if present and not force and _is_in_service(manifest, present, versions):
            logger.info("Export %s is already in service at %s.", manifest.export_id, versions.where)
        else:
            _add(copy.folder, manifest, present, versions, approve)
    _prune(versions, present, uri)


def list_versions(uri: str) -> tuple[Published | None, list[Version]]:
    """The manifest in service, if any, and the versions that are kept, oldest first."""
    versions = Versions(uri)
    with reporting("the versions cannot be listed", uri):
        present = versions.current()
        return present, versions.kept(present) if present else []


def roll_back(uri: str, to: str | None = None) -> None:
    """Return to the version with this number or export id, or else to the one before the newest.

    The default is not "the one before that in service", so that a repeated command goes no further back.
    """
    versions, (present, kept) = Versions(uri), list_versions(uri)
    if not present or not kept:
        raise RecError("no version is published here", where=versions.where, remedy="Check the URI.")
    if to is None and present.history[-1].rolled_back:
        logger.info("The newest version is already rolled back. To go further back, name one with --to.")
        return
    if to is None:
        found = [each for each in kept if not each.rolled_back and each.folder != present.folder]
    else:
        found = [each for each in kept if to == each.export_id or to.lstrip("0") == str(each.number)]
    if not found:
        raise RecError(
            "there is no earlier version to return to" if to is None else f"there is no version {to!r}",
            where=versions.where,
            remedy="rec versions lists those that are kept. Any other export needs rec publish with --force.",
        )
    if (version := found[-1]).folder != present.folder:
        with reporting("the version could not be restored", uri):
            versions.return_to(version, present)
    logger.info(
        "Version %d (export %s) is in service at %s.", version.number, version.export_id, versions.where
    )


def _to_send(
    folder: Path, manifest: Manifest, present: Published | None, versions: Versions, most_increments: int
) -> Manifest:
    """The manifest with the chain that its increment can extend, or as it is if the export must go whole."""
    if not (increment := manifest.increment):
        return manifest
    if not all(
        (folder / name).is_file() and checksum_of(folder / name) == expected
        for name, expected in increment.files.items()
    ):
        return manifest.model_copy(update={"increment": None})
    if not present or present.export_id != increment.base or len(present.links) > most_increments:
        return manifest
    links = present.links
    if sum(size_of(each.files) for each in (*links[1:], increment)) >= size_of(manifest.checksums):
        return manifest  # A chain takes at most twice the room, and the download, of a whole export.
    # Nothing is built on a broken chain. Each increment is read back once, before the next one follows it.
    unread = map(links[-1].piece, links[-1].files) if present.chain else ()
    if not (versions.holds(present) and all(map(versions.is_sound, unread))):
        logger.warning("The version in service lacks sound files, so the next one is published whole.")
        return manifest
    return manifest.model_copy(update={"chain": links})


def _add(
    folder: Path,
    manifest: Manifest,
    present: Published | None,
    versions: Versions,
    approve: Callable[[Published | None, Version | None], None],
) -> None:
    """`approve` may refuse before the upload and again after it, since an upload can take long."""
    approve(present, None)
    version = versions.upload(folder, manifest, present)
    approve(present := _to_replace(versions), version)
    versions.add(version, manifest, present)
    share = size_of(manifest.stored) / size_of(manifest.checksums)
    form = f", an increment of {share:.1%} of its size" if manifest.chain else ""
    logger.info(
        "Published export %s to %s as version %d%s.", version.export_id, versions.where, version.number, form
    )


def _prune(versions: Versions, earlier: Published | None, uri: str) -> None:
    try:
        with reporting("they are left for the next publication", uri):
            versions.prune(earlier)
    except RecError as error:
        logger.warning("Old versions of the export could not be removed. %s", error)


def _to_replace(versions: Versions) -> Published | None:
    try:
        return versions.current()
    except RecError:
        raise RecError(
            f"publishing would replace its {MANIFEST}, which is not one that this release of rec writes",
            where=versions.where,
            remedy="Move that file away, or choose another folder.",
        ) from None


def _is_in_service(manifest: Manifest, present: Published, versions: Versions) -> bool:
    return present.export_id == manifest.export_id and versions.holds(present)


def _require_apart(versions: Versions, export: Path) -> None:
    if versions.lies_in(export):
        raise RecError("this lies in the run's own export", where=versions.where, remedy="Choose another.")


def _require_not_rolled_back(manifest: Manifest, present: Published | None, versions: Versions) -> None:
    for version in present.rolled_back if present else ():
        if version.export_id == manifest.export_id:
            what = f"this export was published as version {version.number}, and was rolled back"
            raise RecError(what, where=versions.where, remedy=_FORCE)


def _require_newer(manifest: Manifest, present: Published, versions: Versions) -> None:
    if not present.folder:
        raise RecError(
            "this holds a plain export, such as a run's own, to which a rollback could not return",
            where=versions.where,
            remedy="Give the export first and the destination second. To publish over it, pass --force.",
        )
    was_replaced = any(each.export_id == manifest.export_id for each in present.history)
    is_older = (manifest.time or "") < (present.time or "")
    if manifest.export_id != present.export_id and (was_replaced or is_older):
        raise RecError("a later export than this one is in service", where=versions.where, remedy=_FORCE)


def _require_in_service(expected: str, present: Published | None, versions: Versions) -> None:
    folder = present.folder if present else None
    if not (expected.rstrip("/").endswith(folder) if folder else not expected):
        raise RecError(
            f"the version in service is now {folder or 'none'}, which is not the one that --replaces names",
            where=versions.where,
            remedy="Compare the export with the version in service, and publish it again.",
        )


class _Claim:
    """The versions at one URI that a run may replace."""

    def __init__(self, model_dir: Path, where: str) -> None:
        self._file, self._where = model_dir / _REPLACEABLE, where

    def allow(self, *folders: str | None) -> None:
        write_whole(self._file, json.dumps(self._read() | {self._where: folders}))

    def was_rolled_back(self, present: Published | None) -> bool:
        allowed = self._read().get(self._where, [])
        return present is not None and any(each.folder in allowed for each in present.rolled_back)

    def require(self, present: Published | None) -> None:
        if self.was_rolled_back(present):
            raise RecError(
                "a version that this run published or began from was rolled back",
                where=self._where,
                remedy="To let this run publish here again, use rec export.",
            )
        allowed = self._read().get(self._where)
        if allowed is not None and present and present.folder not in allowed:
            raise RecError(
                f"another run has published here in the meantime (its step {present.step})",
                where=self._where,
                remedy="Give each job its own export.uri, or replace that export with rec export.",
            )

    def _read(self) -> dict[str, list[str | None]]:
        return dict(json.loads(self._file.read_bytes())) if self._file.exists() else {}

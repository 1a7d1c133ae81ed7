"""The files of an export, and the manifest that vouches for them."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, Field, ValidationError

from rec.config.base import confined_to
from rec.errors import RecError
from rec.io.file_systems import locate, reporting
from rec.job.load import load_as, saved_options
from rec.job.schema import ExportConfig, ModelJob, Precision
from rec.migrations import EXPORT_FORMAT, export_overrides
from rec.plugins.registry import Plugins
from rec.runtime.files import checksum
from rec.runtime.resources import usable_cores
from rec.runtime.secrets import without_credentials

MANIFEST = "export.json"
JOB = "job.yaml"
STATISTICS = "statistics.json"
LAYERS = "layers.safetensors"
INCREMENT = "increment"
VERSION_FOLDER = r"versions/[0-9]{6,}-[0-9a-f]{8}"


class ExportedTable(BaseModel):
    """A file with one tensor, `weight`: each row is `dim` numbers, `first_order` more, then padding.

    In int8 it has `codes`, which times their row's `scales` are the vectors, and any `first_order` apart.
    """

    file: str
    dim: int
    first_order: int
    precision: Precision = "fp32"


class ExportedNetwork(BaseModel):
    """A file for other runtimes, which rec never loads, and the names of its tensors."""

    file: str
    inputs: list[str]
    outputs: list[str]


class Increment(BaseModel):
    """What turns an earlier export into this one."""

    base: str
    """The id of that export."""
    files: dict[str, str]
    """The checksum of each file that is new, or of its `rows_file` if only some of its rows are."""


class Link(Increment):
    """A published version in a chain. The first is whole, and has an empty `base`."""

    folder: str | None = Field(pattern=f"^{VERSION_FOLDER}$")

    def piece(self, name: str) -> "Piece":
        return Piece(f"{self.folder}/{name}" if self.folder else name, self.files[name])


class Piece(NamedTuple):
    """A stored file, by its path from the folder that the export is published in."""

    path: str
    checksum: str


def rows_file(name: str) -> str:
    """Where an increment keeps the changed rows of a file."""
    return f"{INCREMENT}/{name}"


def pieces_of(name: str, links: Sequence[Link]) -> tuple[Piece | None, list[Piece]]:
    """The last whole form of a file among some links, if any, and the changed rows that follow it."""
    whole, changes = None, list[Piece]()
    for link in links:
        if name in link.files:
            whole, changes = link.piece(name), []
        elif rows_file(name) in link.files:
            changes.append(link.piece(rows_file(name)))
    return whole, changes


def size_of(checksums: Mapping[str, str]) -> int:
    """The bytes of some files, with which their checksums begin."""
    return sum(int(checksum.partition(":")[0]) for checksum in checksums.values())


class Manifest(BaseModel):
    format_version: int
    step: int
    time: str | None = None
    """When the export was written, in UTC. Older ones do not say."""
    tables: dict[str, ExportedTable] = {}
    network: ExportedNetwork | None = None
    plugins: list[str]
    """Copies of the job's local plugin files that the model needs."""
    checksums: dict[str, str]
    folder: str | None = Field(None, pattern=f"^{VERSION_FOLDER}$")
    """Where a published export keeps its files. Those of any other lie beside the manifest."""
    increment: Increment | None = None
    """What has changed since the run's export before it."""
    chain: list[Link] = []
    """The versions that it builds on, oldest first, if it was published as its increment alone."""

    @property
    def export_id(self) -> str:
        """A short name for the export's content, which is the same in every copy of it."""
        return hashlib.blake2b(repr(sorted(self.checksums.items())).encode(), digest_size=6).hexdigest()

    @property
    def stored(self) -> dict[str, str]:
        """The checksums of the files in its own folder."""
        return ({} if self.chain else self.checksums) | (self.increment.files if self.increment else {})

    @property
    def links(self) -> list[Link]:
        """What a reader builds the export from: a whole one, and then any increments."""
        if self.chain and self.increment:
            return [*self.chain, Link(folder=self.folder, **dict(self.increment))]
        return [Link(folder=self.folder, base="", files=self.checksums)]

    def links_after(self, export_id: str) -> list[Link]:
        """The increments that lead from an earlier export to this one, or none if there is a gap."""
        links = [*self.chain, Link(folder=self.folder, **dict(self.increment))] if self.increment else []
        starts = [index for index, link in enumerate(links) if link.base == export_id]
        return links[starts[-1] :] if starts else []

    @property
    def pieces(self) -> list[Piece]:
        """The files of all its `links`."""
        return [link.piece(name) for link in self.links for name in link.files]

    @property
    def paths(self) -> list[str]:
        """The path of each file, as seen from the manifest's folder."""
        own = Link(folder=self.folder, base="", files=self.stored)
        return [link.piece(name).path for link in (*self.chain, own) for name in link.files]


@dataclass(frozen=True)
class Export:
    """An export's folder, whose files have been verified against its manifest."""

    folder: Path
    manifest: Manifest
    input_tile: int = 3
    """Whether one user's ids are to be looked up once (3), or for each item (2)."""
    held_tables: Mapping[str, Any] = field(default_factory=dict)
    """By file, the tables that come from a model in memory. The folder lacks those files."""

    @property
    def step(self) -> int:
        return self.manifest.step

    @property
    def names(self) -> list[str]:
        """The names of its files."""
        return list(self.manifest.checksums)

    def file(self, name: str) -> Path:
        """The path of a file that the task wrote. A file that the manifest does not list is refused."""
        require_inside(self.folder, name)
        if name not in self.manifest.checksums:
            raise damaged(self.folder / MANIFEST)
        return self.folder / name

    def content(self, name: str) -> bytes | None:
        """One of the task's `prepared_files`, if this export has it."""
        return self.file(name).read_bytes() if name in self.manifest.checksums else None


def checksum_of(path: Path) -> str:
    with path.open("rb") as file:
        return checksum(file)


def is_remote(uri: str) -> bool:
    return "://" in uri and not uri.startswith("file://")


def export_files(folder: str | os.PathLike[str]) -> list[str]:
    """List the paths of an export's manifest and files, relative to its folder or URI.

    A path that leads outside the export is refused.
    """
    if is_remote(uri := os.fspath(folder)):
        return [MANIFEST, *parse_manifest(manifest_bytes(uri), without_credentials(uri).rstrip("/")).paths]
    local, names = Path(locate(uri)[1]), [MANIFEST]
    # Opening the export says what is wrong with a manifest that cannot be read.
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        if (local / MANIFEST).is_file():
            fields = json.loads((local / MANIFEST).read_bytes())
            if fields.get("increment"):
                names += Manifest.model_validate(fields).paths
            else:
                version = f"{fields['folder']}/" if fields.get("folder") else ""
                names += [version + name for name in fields["checksums"]]
    for name in names:
        require_inside(local, name)
    return names


def _require_relative(name: str, manifest: str) -> None:
    path = Path(name)
    if path.is_absolute() or ".." in path.parts or "\0" in name or "::" in name:
        what = f"the manifest lists {name!r}, which is not a file within the export"
        raise RecError(what, where=manifest, remedy="Make a new export with rec export.")


def require_inside(folder: Path, name: str) -> None:
    """Links may lead elsewhere in the folder, as those that Kubernetes mounts do.

    A folder of links to the files of one other export, its manifest among them, stands for that export.
    """
    _require_relative(name, str(folder / MANIFEST))
    real, manifest = (Path(os.path.realpath(folder / each)) for each in (name, MANIFEST))
    is_mirrored = manifest.name == MANIFEST and real == manifest.parent / name
    if not (is_mirrored or real.is_relative_to(os.path.realpath(folder))):
        raise RecError(
            "this link leads out of the export's folder",
            where=str(folder / name),
            remedy="If you trust it, copy the export with its links followed, as `cp -rL` does.",
        )


def manifest_bytes(uri: str) -> bytes:
    """The manifest of the export in a folder or at a URI, which takes one request."""
    fs, path = locate(uri)
    path, where = path.rstrip("/"), without_credentials(uri).rstrip("/")
    with reporting("the export cannot be read", uri):
        fs.invalidate_cache()
        if not is_remote(uri):
            require_inside(Path(path), MANIFEST)
        with suppress(FileNotFoundError):
            if is_remote(uri) or fs.isfile(f"{path}/{MANIFEST}"):
                return bytes(fs.cat_file(f"{path}/{MANIFEST}"))
        is_run = fs.isdir(f"{path}/export")
    remedy = f"Did you mean {where}/export?" if is_run else "Give a run's export folder, or its export.uri."
    raise RecError(f"this is not an export: it has no {MANIFEST}", where=where, remedy=remedy)


def parse_manifest(content: bytes, folder: str) -> Manifest:
    """A manifest that agrees with itself and lists nothing outside its folder, which messages name."""
    where = f"{folder}/{MANIFEST}"
    try:
        fields = json.loads(content)
        if (version := fields["format_version"]) not in range(1, EXPORT_FORMAT + 1):
            raise RecError(
                f"the export has format {version}, and this release reads up to {EXPORT_FORMAT}",
                where=folder,
                remedy="Upgrade rec: pip install --upgrade rec-core.",
            )
        manifest = Manifest.model_validate(fields)
    except (ValidationError, ValueError, KeyError, TypeError) as error:
        raise damaged(where) from error
    # Nothing vouches for the manifest itself, so it must at least agree with itself.
    used = [
        JOB,
        *[LAYERS] * bool(manifest.tables),
        *manifest.plugins,
        *(table.file for table in manifest.tables.values()),
    ]
    if len(manifest.checksums.keys() & used) < len(used):
        raise damaged(where)
    if manifest.chain and not (manifest.increment and manifest.folder):
        raise damaged(where)
    for files in (manifest.checksums, manifest.stored, *(link.files for link in manifest.chain)):
        for name in files:
            _require_relative(name, where)
    return manifest


def read_manifest(folder: Path) -> Manifest:
    """The manifest of an export whose files all lie beside it, and are as they were written."""
    manifest = parse_manifest(manifest_bytes(str(folder)), str(folder))
    for name in manifest.checksums:
        require_inside(folder, name)

    def check(name: str) -> None:
        if not (folder / name).is_file() or checksum_of(folder / name) != manifest.checksums[name]:
            raise damaged(folder / name)

    with ThreadPoolExecutor(usable_cores(), "rec-checksum") as pool:
        list(pool.map(check, manifest.checksums))
    return manifest


def read_job(folder: Path, manifest: Manifest, plugins: Plugins) -> ModelJob:
    """An export's job, in which nothing reaches the environment or a file that the manifest does not list."""
    with confined_to(folder, manifest.checksums):
        job = load_as(ModelJob, folder / JOB, export_overrides(manifest.format_version), plugins=plugins)
    if job.plugins:
        what = "an export's job may not name plugins, since its manifest does"
        raise RecError(what, where=str(folder / JOB), remedy="Make a new export with rec export.")
    return job


def read_options(folder: Path, manifest: Manifest) -> dict[str, Any]:
    """The same as plain values, for a reader that may lack its plugins."""
    return saved_options(folder / JOB, export_overrides(manifest.format_version))


def holds_step(folder: Path, step: int, form: ExportConfig) -> bool:
    """Whether `folder` is a whole export of that step, in that form."""
    try:
        manifest = read_manifest(folder)
    except RecError:
        return False
    network = Path(manifest.network.file).suffix[1:] if manifest.network else None
    precisions = {table.precision for table in manifest.tables.values()}
    if manifest.folder:  # Another run has published here.
        return False
    return manifest.step == step and network == form.network and precisions <= {form.tables}


def damaged(path: Path | str) -> RecError:
    return RecError(
        "this file of the export is missing or damaged",
        where=str(path),
        remedy="Copy the export again, or make a new one with rec export.",
    )

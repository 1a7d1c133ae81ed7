"""What installed packages offer, and what to say when one is absent or does not load."""

import sys
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from traceback import walk_tb
from typing import Any

import importlib_metadata
from importlib_metadata import Distribution, EntryPoint, EntryPoints, PackageNotFoundError, version
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from rec.errors import RecError

CORE = "rec-core"

_TORCH_STACK = ("torch", "torchrec", "fbgemm_gpu")
_MODEL_GROUPS = (
    "rec.models",
    "rec.losses",
    "rec.metrics",
    "rec.optimizers",
    "rec.encoders",
    "rec.samplers",
    "rec.schedulers",
    "rec.tasks",
)
_DATA_GROUPS = ("rec.readers", "rec.writers", "rec.datasets")
_FORMATS = {
    "csv": "rec-csv",
    "tsv": "rec-csv",
    "parquet": "rec-parquet",
    "pq": "rec-parquet",
    "kafka": "rec-kafka",
    "odps": "rec-odps",
    "delta": "rec-lakehouse",
    "iceberg": "rec-lakehouse",
}


def entry_points() -> EntryPoints:
    """The installed entry points. They are read anew only when a folder of the import path has changed."""
    folders = []
    for folder in map(Path, sys.path):
        with suppress(OSError):
            folders.append((folder.absolute(), folder.stat().st_mtime_ns))
    return _entry_points_in(tuple(folders))


@lru_cache(maxsize=1)
def _entry_points_in(folders: tuple[tuple[Path, int], ...]) -> EntryPoints:
    return importlib_metadata.entry_points()


def package_of(entry: EntryPoint) -> str:
    return _name_of(entry.dist) if entry.dist else entry.module  # type: ignore[arg-type]


# This and `_check_core_range` are cached, since the library parses a package's metadata at each use.
@lru_cache
def _name_of(package: Distribution) -> str:
    return canonicalize_name(package.name)


def import_entry(entry: EntryPoint) -> Any:
    """What an entry point names, if its package fits this core and can be imported."""
    if entry.dist:
        _check_core_range(entry.dist)  # type: ignore[arg-type]
    try:
        return entry.load()
    except Exception as error:
        package = package_of(entry)
        raise RecError(
            f"{entry.name!r} of {package} cannot be imported: {type(error).__name__}: {error}",
            remedy=remedy_for(error) or f"Reinstall or upgrade {package}, or report this to its authors.",
        ) from error


def remedy_for(error: BaseException) -> str:
    """How to repair a failed import, if its cause lies in torch, TorchRec or FBGEMM."""
    cause: BaseException | None = error
    while cause is not None:
        modules = [frame.f_globals.get("__name__", "") for frame, _ in walk_tb(cause.__traceback__)]
        if isinstance(cause, ImportError):
            modules.append(cause.name or "")
        in_stack = any(module.partition(".")[0] in _TORCH_STACK for module in modules)
        if in_stack or any(word in str(cause).lower() for word in ("fbgemm", "libtorch")):
            return "Run `rec doctor --fix`."
        cause = cause.__cause__
    return ""


def absent_package(group: str, name: str) -> str | None:
    """The package of ours that would provide a component, if it is not installed."""
    data_format = name.lower().removesuffix("v1").removesuffix("dataset")
    if group in _MODEL_GROUPS:
        package = "rec-models"
    elif group in _DATA_GROUPS and data_format in _FORMATS:
        package = _FORMATS[data_format]
    else:
        return None
    return None if _version(package) else package


@lru_cache
def _check_core_range(distribution: Distribution) -> None:
    for line in distribution.requires or []:
        try:
            needed = Requirement(line)
        except InvalidRequirement:
            continue
        if canonicalize_name(needed.name) != CORE or (needed.marker and not needed.marker.evaluate()):
            continue
        installed = _version(CORE)
        if installed and not needed.specifier.contains(installed, prereleases=True):
            package = _name_of(distribution)
            raise RecError(
                f"{package} works with {CORE}{needed.specifier}, but {CORE} {installed} is installed",
                remedy=f"Install versions of {package} and {CORE} that belong together.",
            )


def _version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None

"""Recognising the folders of Delta, Iceberg and Hudi tables, whose files are not the table's rows."""

import os
import posixpath
import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

from fsspec.implementations.local import LocalFileSystem

from rec.errors import OutageError, RecError
from rec.io.file_systems import is_file_system, locate
from rec.runtime.secrets import without_credentials

_ICEBERG_METADATA = re.compile(r"(^|/)(v\d+|\d+-[\da-f-]{36})(\.gz)?\.metadata\.json(\.gz)?$")
_NAMES = {"delta": "a Delta table", "iceberg": "an Iceberg table", "hudi": "a Hudi table"}


def table_format(uri: str) -> str | None:
    """`delta` or `iceberg`, if `uri` is the folder of such a table or an Iceberg metadata file."""
    if not _has_folders(uri):
        return None
    if _ICEBERG_METADATA.search(uri):
        return "iceberg"
    filesystem, path = locate(uri)
    with suppress(Exception):  # Whoever reads the source reports a failure.
        if "*" not in path and filesystem.isdir(path):
            found = _format_of(filesystem, path.rstrip("/"))
            return None if found == "hudi" else found
    return None


def refuse_table_files(uris: Iterable[str], files: Iterable[str]) -> None:
    """Refuse to read as plain files any that lie in a table. `files` are those that `uris` name."""
    files = list(files)
    stores = {uri.rpartition("://")[0]: uri for uri in uris if _has_folders(uri)}
    for uri in stores.values():
        filesystem, _ = locate(uri)
        protocols = [filesystem.protocol] if isinstance(filesystem.protocol, str) else filesystem.protocol
        own = [file for file in files if (file.rpartition("://")[0] or "file") in protocols]
        for folder, kind in _tables_around(filesystem, map(filesystem._strip_protocol, own)):
            remedy = (
                "rec has no reader for Hudi. Export the table's rows to Parquet files in another folder."
                if kind == "hudi"
                else f"Name the table's own folder, with no `type` or with `type: {kind}`, and choose its "
                f"partitions with `partitions`. That needs `pip install 'rec-lakehouse[{kind}]'`."
            )
            what = f"this is {_NAMES[kind]}, whose files also hold rows that were deleted or replaced"
            raise RecError(what, where=folder, remedy=remedy)


def refuse_writing_into_table(uri: str) -> None:
    """Refuse an output in a table's folder, where the table would ignore it and its clean-up delete it."""
    if _has_folders(uri):
        filesystem, path = locate(uri)
        for folder, kind in _tables_around(filesystem, [f"{path.rstrip('/')}/file"]):
            raise RecError(
                f"{folder} is {_NAMES[kind]}, and rec does not write into one",
                where=without_credentials(uri),
                remedy="Write somewhere else.",
            )


def _has_folders(uri: str) -> bool:
    scheme = uri.partition("://")[0].rpartition("::")[2] if "://" in uri else "file"
    return scheme not in ("http", "https") and is_file_system(scheme)


def _tables_around(filesystem: Any, paths: Iterable[str]) -> Iterator[tuple[str, str]]:
    """The folder and the format of each table that holds one of `paths`."""
    is_local, folders = isinstance(filesystem, LocalFileSystem), set()
    for path in paths:
        for spelling in (path, os.path.realpath(path)) if is_local else (path,):
            folder = posixpath.dirname(spelling)
            while folder.strip("/") and folder not in folders:
                folders.add(folder)
                folder = posixpath.dirname(folder)
    ordered = sorted(folders)
    with ThreadPoolExecutor(1 if is_local else 16) as pool:
        kinds = list(pool.map(partial(_format_of, filesystem), ordered))
    for folder, kind in zip(ordered, kinds, strict=True):
        if kind:
            yield folder if is_local else without_credentials(filesystem.unstrip_protocol(folder)), kind


def _format_of(filesystem: Any, folder: str) -> str | None:
    try:
        if filesystem.isdir(f"{folder}/_delta_log"):
            return "delta"
        if filesystem.isdir(f"{folder}/.hoodie"):
            return "hudi"
        if filesystem.isdir(metadata := f"{folder}/metadata"):
            names = filesystem.ls(metadata, detail=False)
            return "iceberg" if any(map(_ICEBERG_METADATA.search, names)) else None
    except OutageError:
        raise  # If the store came back, a table would pass for plain files.
    except Exception:
        return None  # A user may lack the right to look above the data. Reading reports other failures.
    return None

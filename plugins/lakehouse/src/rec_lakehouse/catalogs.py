"""Finding an Iceberg table, in a catalog or by its files."""

import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import fsspec

from rec import RecError, without_credentials

if TYPE_CHECKING:
    from pyiceberg.table import Table

_SCHEME = "iceberg://"
_COMMITTED = re.compile(r"v(\d+)(?:\.gz)?\.metadata\.json(?:\.gz)?")
_PROPOSED = re.compile(r"\d+-[\da-f-]{36}(?:\.gz)?\.metadata\.json")
_NO_SECRET = ("type", "warehouse", "py-io-impl", "py-catalog-impl")
_SHORTEST_SECRET = 6


def load_table(uri: str, properties: Mapping[str, str]) -> "Table":
    """The table as it is now. `properties` are pyiceberg's."""
    from pyiceberg.catalog import load_catalog
    from pyiceberg.table import StaticTable

    if not uri.startswith(_SCHEME):
        if "://" in uri and not properties:
            # This is the driver of rec's other sources, so the same variables and profiles apply.
            properties = {"py-io-impl": "pyiceberg.io.fsspec.FsspecFileIO"}
        file = (
            uri
            if uri.endswith((".metadata.json", ".metadata.json.gz"))
            else _current_metadata(uri.rstrip("/"))
        )
        return StaticTable.from_metadata(file, dict(properties))
    catalog, _, name = uri.removeprefix(_SCHEME).partition("/")
    if not catalog or not name:
        remedy = "Write iceberg://CATALOG/namespace.table."
        raise RecError("this names no table", where=without_credentials(uri), remedy=remedy)
    # Unless it is told not to, a SQL catalog creates its own tables in the database.
    options = {"init_catalog_tables": "false", **properties}
    return load_catalog(catalog, **options).load_table(name.strip("/").replace("/", "."))


def secrets_of(uri: str, properties: Mapping[str, str]) -> list[str]:
    """Whatever may be a credential among a catalog's properties, in the job or in pyiceberg's settings."""
    from pyiceberg.utils.config import Config

    name = uri.removeprefix(_SCHEME).partition("/")[0] if uri.startswith(_SCHEME) else ""
    settings = Config().get_catalog_config(name) if name else None
    return [*_secrets_in(properties), *_secrets_in(settings or {})]


def _secrets_in(properties: Mapping[str, Any]) -> Iterator[str]:
    for key, value in properties.items():
        if isinstance(value, Mapping):
            yield from _secrets_in(value)
        elif key == "uri":
            yield from re.findall(r"://[^/:@]*:([^@]+)@", value)
        elif key not in _NO_SECRET:
            # A `credential` is an id and a secret with a colon between them.
            parts = [str(value), *(str(value).split(":") if key == "credential" else ())]
            yield from (part for part in parts if len(part) >= _SHORTEST_SECRET)


def _current_metadata(folder: str) -> str:
    """A table without a catalog commits by naming a file `vN`, so its highest number is the current one.

    A catalog's table writes its file first, and a writer that then died or lost a race leaves it behind.
    """
    filesystem, path = fsspec.url_to_fs(folder)
    filesystem.invalidate_cache()
    names = [name.rpartition("/")[2] for name in filesystem.ls(f"{path}/metadata", detail=False)]
    numbers = {name: int(found[1]) for name in names if (found := _COMMITTED.fullmatch(name))}
    if not numbers or len(set(numbers.values())) < len(numbers) or any(map(_PROPOSED.match, names)):
        raise RecError(
            "only the table's catalog knows which of its metadata files was committed",
            where=without_credentials(folder),
            remedy="Name the table in its catalog, as iceberg://CATALOG/namespace.table, or name the "
            ".metadata.json file that the catalog gives as its metadata_location.",
        )
    return f"{folder}/metadata/{max(numbers, key=numbers.__getitem__)}"

"""Finding an Iceberg table, in a catalog or by its files."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import fsspec

from rec import RecError, without_credentials

if TYPE_CHECKING:
    from pyiceberg.table import Table

_SCHEME = "iceberg://"
_METADATA = re.compile(r"(?:v(\d+)|(\d+)-[\da-f-]{36})(?:\.gz)?\.metadata\.json")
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
        file = uri if uri.endswith(".metadata.json") else _newest_metadata(uri.rstrip("/"))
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


def _newest_metadata(folder: str) -> str:
    """Only a catalog knows which of two files with one number was committed."""
    filesystem, path = fsspec.url_to_fs(folder)
    filesystem.invalidate_cache()
    names = [name.rpartition("/")[2] for name in filesystem.ls(f"{path}/metadata", detail=False)]
    numbers = {name: int(found[1] or found[2]) for name in names if (found := _METADATA.fullmatch(name))}
    if not numbers or max(Counter(numbers.values()).values()) > 1:
        raise RecError(
            "its metadata files do not tell which of them is the current one",
            where=without_credentials(folder),
            remedy="Name one of them, or the table in its catalog: iceberg://CATALOG/namespace.table.",
        )
    return f"{folder}/metadata/{max(numbers, key=numbers.__getitem__)}"

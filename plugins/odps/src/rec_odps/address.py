"""`odps://` URIs. What passes here is safe in a URL and in DDL."""

import re
from dataclasses import dataclass

from rec import RecError, without_credentials

_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_TABLE = re.compile(rf"odps://({_NAME})/tables/(?:({_NAME})\.)?([A-Za-z0-9_]+)(?:/(.*))?", re.DOTALL)
_LEVEL = re.compile(rf"({_NAME})=((?! )[\w .:#$!@+-]+(?<! ))")
_FORM = "Write odps://project/tables/[schema.]table[/key=value/key2=value2[&key=value/key2=value2]]."

Partition = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Address:
    """A table, or a partition of it."""

    project: str
    schema: str | None
    table: str
    partition: Partition = ()

    @property
    def keys(self) -> list[str]:
        return [key for key, _ in self.partition]

    def spec(self, separator: str = "/") -> str:
        return separator.join(f"{key}={value}" for key, value in self.partition)

    def __str__(self) -> str:
        name = f"{self.schema}.{self.table}" if self.schema else self.table
        return f"odps://{self.project}/tables/{name}/{self.spec()}".rstrip("/")


def addresses(uri: str) -> list[Address]:
    """Commas separate tables, and `&` the partitions of one. Names lose their case, as in the service."""
    found = []
    for part in map(str.strip, uri.split(",")):
        where = without_credentials(part).partition("?")[0]
        if not (match := _TABLE.fullmatch(part)):
            raise RecError("this is not the URI of a MaxCompute table", where=where, remedy=_FORM)
        project, schema, table, specs = match.groups()
        for partition in [_partition(spec, where) for spec in specs.split("&")] if specs else [()]:
            found.append(Address(project.lower(), schema and schema.lower(), table.lower(), partition))
    return found


def _partition(spec: str, where: str) -> Partition:
    levels = []
    for level in spec.removesuffix("/").split("/"):
        if not (match := _LEVEL.fullmatch(level)):
            raise RecError(
                "a partition must be key=value, with only letters, digits, spaces and _.:#$!@+- in the value",
                where=where,
                remedy=_FORM,
            )
        levels.append((match[1].lower(), match[2]))
    return tuple(levels)

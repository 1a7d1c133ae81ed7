"""Tables in memory, and what a request and a reply are."""

import json
import re
from dataclasses import dataclass, field

import pyarrow as pa

CREATED = 1_767_225_600
_TYPES = {
    "boolean": pa.bool_(),
    "tinyint": pa.int8(),
    "smallint": pa.int16(),
    "int": pa.int32(),
    "bigint": pa.int64(),
    "float": pa.float32(),
    "double": pa.float64(),
    "string": pa.string(),
    "binary": pa.binary(),
    "date": pa.date32(),
    "datetime": pa.timestamp("ms"),
    "timestamp": pa.timestamp("ns"),
}


def top_level(text):
    """The items of a list whose items may hold commas in brackets."""
    items, depth = [""], 0
    for char in text:
        depth += (char in "<(") - (char in ">)")
        if char == "," and not depth:
            items.append("")
        else:
            items[-1] += char
    return [item.strip() for item in items]


def arrow_type(name):
    outer, inner = re.fullmatch(r"(\w+)(?:[<(](.*)[>)])?", name).groups()
    if outer == "array":
        return pa.list_(arrow_type(inner))
    if outer == "map":
        return pa.map_(*map(arrow_type, top_level(inner)))
    if outer == "struct":
        members = (member.split(":", 1) for member in top_level(inner))
        return pa.struct([(name.strip("`"), arrow_type(kind)) for name, kind in members])
    if outer == "decimal":
        return pa.decimal128(*map(int, top_level(inner)))
    return _TYPES[outer]


def type_name(kind):
    if pa.types.is_map(kind):
        return f"map<{type_name(kind.key_type)},{type_name(kind.item_type)}>"
    if pa.types.is_list(kind):
        return f"array<{type_name(kind.value_type)}>"
    if pa.types.is_struct(kind):
        return f"struct<{','.join(f'{member.name}:{type_name(member.type)}' for member in kind)}>"
    if pa.types.is_decimal(kind):
        return f"decimal({kind.precision},{kind.scale})"
    return next(name for name, each in _TYPES.items() if each == kind)


def levels(spec):
    """The keys and values of a partition, in any of the client's spellings."""
    return tuple(re.findall(r"`?(\w+)`?='?([^,/']+)", spec or ""))


@dataclass
class Table:
    schema: pa.Schema
    keys: dict
    """The type of each partition key."""
    parts: dict = field(default_factory=dict)
    """The rows by `levels`, which are empty in a table without partitions."""
    declared: dict = field(default_factory=dict)
    """Types that Arrow's do not tell apart, such as varchar."""
    kind: str = "MANAGED_TABLE"
    lifecycle: int | None = None
    changed: dict = field(default_factory=dict)
    """The second in which each part was last written."""

    def set_rows(self, partition, rows):
        self.parts[partition] = rows
        self.changed[partition] = max(self.changed.values(), default=CREATED) + 1

    def rows(self, spec):
        if levels(spec) not in self.parts:
            raise Refusal(404, "NoSuchPartition", f"there is no partition {spec}")
        return self.parts[levels(spec)]

    def definition(self):
        types = {column.name: type_name(column.type) for column in self.schema} | self.declared
        return {
            "createTime": CREATED,
            "lastModifiedTime": max(self.changed.values(), default=CREATED),
            "isVirtualView": self.kind == "VIRTUAL_VIEW",
            "columns": [{"name": name, "type": kind} for name, kind in types.items()],
            "partitionKeys": [{"name": name, "type": kind} for name, kind in self.keys.items()],
        }


@dataclass
class Session:
    table: Table
    rows: pa.Table = None
    status: str = "NORMAL"
    touched: float = 0
    """By the service's clock."""
    options: dict = field(default_factory=dict)
    blocks: dict = field(default_factory=dict)


@dataclass
class Request:
    method: str
    path: str
    query: dict
    headers: dict
    body: bytes
    action: str = ""
    fault: object = None
    rows: pa.Table = None
    """What a read was given."""


@dataclass
class Reply:
    body: object = b""
    """Bytes, text or JSON."""
    status: int = 200
    headers: dict = field(default_factory=dict)

    def encoded(self):
        body = json.dumps(self.body) if isinstance(self.body, dict) else self.body
        return body.encode() if isinstance(body, str) else body


class Refusal(Exception):
    def __init__(self, status, code, message):
        self.reply = Reply({"Code": code, "Message": message}, status)

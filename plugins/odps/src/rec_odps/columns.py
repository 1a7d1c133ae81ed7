"""Column types, both ways. pyodps's own converters refuse some of these, and misread DECIMAL(p,0)."""

from typing import Any

import pyarrow as pa
from odps import types

_PLAIN = {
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
_READ = _PLAIN | {"json": pa.string(), "timestamp_ntz": pa.timestamp("ns")}
_WRITTEN = {kind: name for name, kind in _PLAIN.items()} | {
    pa.null(): "string",
    pa.uint8(): "smallint",
    pa.uint16(): "int",
    pa.uint32(): "bigint",
    pa.uint64(): "bigint",
    pa.float16(): "float",
    pa.large_string(): "string",
    pa.string_view(): "string",
    pa.large_binary(): "binary",
    pa.binary_view(): "binary",
    pa.date64(): "date",
}


def arrow_schema(columns: list[Any]) -> pa.Schema:
    """A column that cannot be read gets the null type, and troubles only a job that uses it."""
    fields = []
    for column in columns:
        try:
            fields.append((column.name, _arrow_type(column.type)))
        except TypeError:
            fields.append((column.name, pa.null()))
    return pa.schema(fields)


def _arrow_type(kind: Any) -> pa.DataType:
    if isinstance(kind, types.Array):
        return pa.list_(_arrow_type(kind.value_type))
    if isinstance(kind, types.Vector):
        return pa.list_(_arrow_type(kind.element_type))
    if isinstance(kind, types.Map):
        return pa.map_(_arrow_type(kind.key_type), _arrow_type(kind.value_type))
    if isinstance(kind, types.Struct):
        return pa.struct([(name, _arrow_type(member)) for name, member in kind.field_types.items()])
    if isinstance(kind, types.Decimal):
        precision, scale = (kind.precision, kind.scale or 0) if kind.precision else (54, 18)
        return (pa.decimal256 if precision > 38 else pa.decimal128)(precision, scale)
    if isinstance(kind, types.Char | types.Varchar):
        return pa.string()
    if kind.name not in _READ:
        raise TypeError(kind.name)
    return _READ[kind.name]


def holds_json(kind: Any) -> bool:
    if isinstance(kind, types.Array | types.Map):
        return holds_json(kind.value_type)
    if isinstance(kind, types.Struct):
        return any(map(holds_json, kind.field_types.values()))
    return isinstance(kind, types.Json)


def any_column(definition: Any) -> str:
    """The column to fetch where only the number of rows matters. Both routes can read it, if any."""
    return str(min(definition.simple_columns, key=lambda column: holds_json(column.type)).name)


def sql_type(kind: pa.DataType) -> str:
    """The MaxCompute type that holds these values. Raises `TypeError` if there is none."""
    if pa.types.is_dictionary(kind):
        return sql_type(kind.value_type)
    if pa.types.is_map(kind):
        return f"map<{sql_type(kind.key_type)},{sql_type(kind.item_type)}>"
    if isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        return f"array<{sql_type(kind.value_type)}>"
    if pa.types.is_struct(kind) and all(is_name(member.name) for member in kind):
        return f"struct<{','.join(f'`{member.name}`:{sql_type(member.type)}' for member in kind)}>"
    if pa.types.is_decimal(kind) and kind.precision <= 38 and 0 <= kind.scale <= 18:
        return f"decimal({kind.precision},{kind.scale})"
    if pa.types.is_timestamp(kind):
        return "datetime" if kind.unit in ("s", "ms") else "timestamp"
    if kind not in _WRITTEN:
        raise TypeError(str(kind))
    return _WRITTEN[kind]


def stored_type(kind: pa.DataType) -> pa.DataType:
    """The type in which values of this one are read back."""
    return _arrow_type(types.validate_data_type(sql_type(kind)))


def is_name(name: str) -> bool:
    """Whether it may stand between backquotes in DDL."""
    return name.replace("_", "a").isalnum() and len(name.encode()) <= 128

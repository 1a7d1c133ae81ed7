"""Making the table or partition that an output goes to, or checking the one that is there."""

import pyarrow as pa

from rec import RecError
from rec_odps.address import Address
from rec_odps.columns import arrow_schema, is_name, sql_type, stored_type
from rec_odps.connection import Connection, wrong_keys
from rec_odps.retries import Refused

_HINTS = {"odps.sql.type.system.odps2": "true", "odps.sql.decimal.odps2": "true"}


def check_storable(address: Address, schema: pa.Schema) -> None:
    taken = set(address.keys)
    for field in schema:
        where, remedy = f"{address}, column {field.name!r}", "Rename it, or leave it out of the output."
        if not is_name(field.name):
            raise RecError("a column's name may hold only letters, digits and _", where=where, remedy=remedy)
        if field.name.lower() in taken:
            raise RecError("another column or a partition key has this name", where=where, remedy=remedy)
        taken.add(field.name.lower())
        try:
            sql_type(field.type)
        except TypeError:
            what = f"MaxCompute cannot hold the type {field.type}"
            raise RecError(what, where=where, remedy="Leave it out of the output.") from None


def prepare(connection: Connection, address: Address, schema: pa.Schema, lifecycle: int | None) -> pa.Schema:
    """Create what is missing, and give the table's columns."""
    try:
        definition = connection.definition(address)
    except Refused as refusal:
        if refusal.status != 404:
            raise
        columns = ", ".join(f"`{field.name.lower()}` {sql_type(field.type)}" for field in schema)
        levels = ", ".join(f"`{key}` string" for key in address.keys)
        statement = f"CREATE TABLE IF NOT EXISTS `{address.table}` ({columns})"
        statement += f" PARTITIONED BY ({levels})" if levels else ""
        statement += f" LIFECYCLE {lifecycle}" if lifecycle else ""
        _execute(connection, address, statement)
        definition = connection.definition(address)
    if (keys := [key.name for key in definition.partitions or ()]) != address.keys:
        raise wrong_keys(address, keys)
    stored = arrow_schema(definition.simple_columns)
    _check_fit(address, schema, stored)
    if address.partition and not connection.has_partition(address):
        spec = ", ".join(f"`{key}`='{value}'" for key, value in address.partition)
        _execute(connection, address, f"ALTER TABLE `{address.table}` ADD IF NOT EXISTS PARTITION ({spec})")
    return stored


def _execute(connection: Connection, address: Address, statement: str) -> None:
    connection.call(
        address,
        lambda: connection.project(address).execute_sql(
            f"{statement};", hints=dict(_HINTS), default_schema=address.schema
        ),
    )


def _check_fit(address: Address, schema: pa.Schema, stored: pa.Schema) -> None:
    remedy = "Write to another table, which will be created to fit."
    if sorted(name.lower() for name in schema.names) != sorted(stored.names):
        what = f"the table has the columns {stored.names}, but the output has {schema.names}"
        raise RecError(what, where=str(address), remedy=remedy)
    for field in schema:
        column = stored.field(field.name.lower())
        if not _holds(column, stored_type(field.type)):
            what = f"the table has {column.type}, but the output has {field.type}"
            raise RecError(what, where=f"{address}, column {field.name!r}", remedy=remedy)


def _holds(column: pa.Field, kind: pa.DataType) -> bool:
    """Whether the column's type is the same or wider."""
    both = [pa.schema([column]), pa.schema([column.with_type(kind)])]
    try:
        return bool(pa.unify_schemas(both, promote_options="permissive").field(0).type == column.type)
    except pa.ArrowException:
        return False

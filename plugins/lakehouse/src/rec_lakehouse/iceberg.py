"""Iceberg tables. pyiceberg reads the metadata, and rec reads the files that it lists."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray
from pydantic import SecretStr, field_serializer

from rec import RecError, without_credentials
from rec_lakehouse.catalogs import load_table, secrets_of
from rec_lakehouse.config import TableConfig
from rec_lakehouse.reader import GONE, TableReader
from rec_lakehouse.snapshot import Column, Opener, Ranges, Snapshot, TableFile, open_file

if TYPE_CHECKING:
    from pyiceberg.manifest import DataFile, ManifestEntry
    from pyiceberg.schema import Schema
    from pyiceberg.table import Table

_SAVED_PROPERTIES = ("type", "uri", "warehouse")
_STORAGE_PROPERTIES = ("s3.", "client.", "gcs.", "adls.", "hdfs.")
_REWRITE = "Rewrite its data files as Parquet without deletes, as Spark's rewrite_data_files does."


class IcebergReader(TableReader):
    """Reads an Iceberg table: `iceberg://CATALOG/namespace.table`, a metadata file, or a Hadoop folder."""

    class Config(TableConfig):
        version: int | str | None = None
        """The snapshot's id, or a tag or a branch. By default, the current snapshot when the run begins."""
        catalog: dict[str, SecretStr] = {}
        """Catalog properties for pyiceberg, which override those in `.pyiceberg.yaml`. Only `type`, `uri` and
        `warehouse` are saved with the job."""

        @field_serializer("catalog")
        def _as_saved(self, properties: dict[str, SecretStr]) -> dict[str, Any]:
            return {
                key: without_credentials(value.get_secret_value()) if key in _SAVED_PROPERTIES else value
                for key, value in properties.items()
            }

        @property
        def properties(self) -> dict[str, str]:
            return {key: value.get_secret_value() for key, value in self.catalog.items()}

    library, extra = "pyiceberg", "iceberg"

    @classmethod
    def secrets(cls, config: Config) -> list[str]:
        return secrets_of(config.uri[0], config.properties)

    @classmethod
    def find_version(cls, config: Config) -> dict[str, Any]:
        table, asked = load_table(config.uri[0], config.properties), config.version
        schema_id = table.schema().schema_id
        if asked is None:
            snapshot = table.current_snapshot()
        else:
            name = str(asked)
            snapshot = table.snapshot_by_id(int(name)) if name.isdecimal() else table.snapshot_by_name(name)
            if snapshot is None:
                remedy = f"Give the id of a snapshot that it still has, or one of: {', '.join(table.refs())}."
                raise RecError(f"the table has no version {asked!r}", where=config.where, remedy=remedy)
            # As in Spark, a branch has the table's present columns, and the others those of their time.
            is_branch = name in table.refs() and table.refs()[name].snapshot_ref_type == "branch"
            schema_id = schema_id if is_branch or snapshot.schema_id is None else snapshot.schema_id
        version = snapshot.snapshot_id if snapshot else None
        return {"table": str(table.metadata.table_uuid), "version": version, "schema": schema_id}

    @classmethod
    def list_snapshot(cls, config: Config, pin: dict[str, Any]) -> Snapshot:
        table = load_table(config.uri[0], config.properties)
        schema, entries = table.schemas()[pin["schema"]], []
        if pin["version"] is not None:
            if (snapshot := table.snapshot_by_id(pin["version"])) is None:
                what = f"version {pin['version']} is no longer in the table"
                raise RecError(what, where=config.where, remedy=GONE)
            manifests = snapshot.manifests(table.io)
            entries = [entry for each in manifests for entry in each.fetch_manifest_entry(table.io)]
        for entry in entries:
            _require_readable(entry.data_file, config.where)
        properties = table.io.properties
        has_own_access = any(key.startswith(_STORAGE_PROPERTIES) for key in properties)
        opener = partial(_open_with, dict(properties)) if has_own_access else open_file
        columns = _columns(table, schema)
        return Snapshot(columns, _files(table, columns, entries, opener), opener)


def _require_readable(file: "DataFile", where: str) -> None:
    if file.content.name == "EQUALITY_DELETES":
        what = "equality deletes"
    elif file.file_format.name == "PUFFIN":
        what = "deletion vectors"
    elif file.file_format.name != "PARQUET":
        what = f"{file.file_format.name} files"
    else:
        return
    raise RecError(f"the table has {what}, which rec cannot read", where=where, remedy=_REWRITE)


def _open_with(properties: dict[str, str], uri: str, ranges: Ranges) -> AbstractContextManager[Any]:
    """Open a file with the catalog's keys. The client is made here, so that each process has its own."""
    from pyiceberg.io import load_file_io

    return load_file_io(properties, uri).new_input(uri).open()


def _columns(table: "Table", schema: "Schema") -> dict[str, Column]:
    from pyiceberg.io.pyarrow import schema_to_pyarrow

    names = {mapped.field_id: mapped.names for mapped in table.name_mapping() or ()}
    return {
        field.name: Column(arrow, names.get(field.field_id, ()), field.field_id, field.initial_default)
        for field, arrow in zip(schema.fields, schema_to_pyarrow(schema), strict=True)
    }


def _files(
    table: "Table", columns: dict[str, Column], entries: Sequence["ManifestEntry"], opener: Opener
) -> list[TableFile]:
    """From the oldest commit to the newest."""
    from pyiceberg.table.delete_file_index import DeleteFileIndex

    index, files, specs = DeleteFileIndex(), [], table.specs()
    by_id = {column.id: column.field for column in columns.values()}
    for entry in entries:
        if entry.data_file.content.name != "DATA":
            index.add_delete_file(entry, entry.data_file.partition)
    for entry in sorted(entries, key=lambda each: each.sequence_number or 0):
        if (file := entry.data_file).content.name == "DATA":
            applying = index.for_data_file(entry.sequence_number or 0, file, file.partition)
            deletes = sorted(each.file_path for each in applying)
            partition, constants = _partition(specs[file.spec_id].fields, file.partition, by_id)
            deleted_rows = partial(_deleted_rows, opener, deletes, file.file_path)
            files.append(
                TableFile(
                    file.file_path, file.file_size_in_bytes, partition, constants, deletes, deleted_rows
                )
            )
    return files


def _partition(
    fields: Sequence[Any], values: Any, columns: dict[int | None, pa.Field]
) -> tuple[dict[str, pa.Scalar], dict[str, pa.Scalar]]:
    """A file's partition by the names that a job uses, and the part of it that is the values of columns."""
    partition, constants = {}, {}
    for position, field in enumerate(fields):
        value, transform, column = values[position], str(field.transform), columns.get(field.source_id)
        if column is None or transform == "void":
            continue
        if transform == "identity":
            partition[column.name] = constants[column.name] = pa.scalar(value, column.type)
        elif transform == "day":
            partition[field.name] = pa.scalar(value, pa.date32())
        elif transform in ("year", "month", "hour"):
            text = None if value is None else field.transform.to_human_string(None, value)
            partition[field.name] = pa.scalar(text, pa.string())
        else:
            is_bucket = transform.startswith("bucket")
            partition[field.name] = pa.scalar(value, pa.int32() if is_bucket else column.type)
    return partition, constants


def _deleted_rows(opener: Opener, deletes: Sequence[str], uri: str) -> NDArray[np.int64]:
    positions = [np.empty(0, np.int64)]
    for delete in deletes:
        with opener(delete, None) as stream:
            found = pq.read_table(
                stream,
                columns=["pos"],
                filters=[("file_path", "=", uri)],
                partitioning=None,
                use_threads=False,
            )
            positions.append(found["pos"].to_numpy())
    return np.concatenate(positions)

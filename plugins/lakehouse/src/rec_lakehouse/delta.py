"""Delta tables. deltalake reads the log, and rec reads the files that it lists."""

import os
from functools import partial
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pydantic import NonNegativeInt

from rec import RecError
from rec_lakehouse.config import TableConfig
from rec_lakehouse.reader import TableReader
from rec_lakehouse.snapshot import Column, Snapshot, TableFile

if TYPE_CHECKING:
    from deltalake import DeltaTable

_FOLLOWED_FEATURES = {
    "columnMapping",
    "deletionVectors",
    "timestampNtz",
    "typeWidening",
    "v2Checkpoint",
    "vacuumProtocolCheck",
    "variantType",
}


class DeltaReader(TableReader):
    """Reads a Delta table, given its folder."""

    class Config(TableConfig):
        version: NonNegativeInt | None = None
        """The version to read. By default, the newest when the run begins."""

    library, extra = "deltalake", "delta"

    @classmethod
    def find_version(cls, config: Config) -> dict[str, Any]:
        table = _opened(config, config.version)
        return {"table": str(table.metadata().id), "version": table.version()}

    @classmethod
    def list_snapshot(cls, config: Config, pin: dict[str, Any]) -> Snapshot:
        table = _opened(config, pin["version"])
        if str(table.metadata().id) != pin["table"]:
            raise RecError("another table has taken its place since reading began", where=config.where)
        if unknown := set(table.protocol().reader_features or ()) - _FOLLOWED_FEATURES:
            what = f"the table uses {', '.join(sorted(unknown))}, which rec cannot read"
            raise RecError(what, where=config.where, remedy="Copy the rows to a table without that feature.")
        return Snapshot(_columns(table), _files(table, config.uri[0].rstrip("/")))


def _opened(config: TableConfig, version: int | None) -> "DeltaTable":
    from deltalake import DeltaTable

    # The driver that reads the files takes these variables, so the log must be looked for in the same store.
    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    options = None
    if endpoint and config.uri[0].startswith(("s3://", "s3a://")):
        options = {"AWS_ENDPOINT_URL": endpoint, "AWS_ALLOW_HTTP": str(endpoint.startswith("http:")).lower()}
    return DeltaTable(config.uri[0], version=version, storage_options=options)


def _columns(table: "DeltaTable") -> dict[str, Column]:
    metadata, columns = table.metadata(), {}
    mode = metadata.configuration.get("delta.columnMapping.mode", "none").lower()
    for field in pa.schema(table.schema().to_arrow()):
        if field.name in metadata.partition_columns:  # The log has its values, whatever a file holds.
            columns[field.name] = Column(field, ())
        elif mode == "id":
            columns[field.name] = Column(field, (), int(field.metadata[b"delta.columnMapping.id"]))
        elif mode == "name":
            columns[field.name] = Column(
                field, [field.metadata[b"delta.columnMapping.physicalName"].decode()]
            )
        else:
            columns[field.name] = Column(field, [field.name])
    return columns


def _files(table: "DeltaTable", folder: str) -> list[TableFile]:
    """Sorted by partition, and then from the oldest."""
    actions, keys = pa.table(table.get_add_actions()), table.metadata().partition_columns
    if not actions.num_rows:
        return []
    values = [pc.struct_field(actions["partition"], [key]) for key in keys]
    order = pa.table(
        [*values, actions["modification_time"], actions["path"]], [*map(str, range(len(keys) + 2))]
    )
    has_vectors = "deletion_vector" in actions.column_names
    masks = _masks(table) if has_vectors else {}
    files = []
    for index in pc.sort_indices(order, [(name, "ascending") for name in order.column_names]).to_pylist():
        path = unquote(actions["path"][index].as_py())
        is_absolute = "://" in path or path.startswith(("/", "file:/"))
        partition = {key: column[index] for key, column in zip(keys, values, strict=True)}
        file = partial(
            TableFile,
            path if is_absolute else f"{folder}/{path}",
            actions["size_bytes"][index].as_py(),
            partition,
            partition,
        )
        if has_vectors and (vector := actions["deletion_vector"][index].as_py()):
            mask = masks[path if is_absolute else unquote(table.table_uri).rstrip("/") + f"/{path}"]
            name = f"{vector['pathOrInlineDv']}@{vector['offset']}".replace("/", "|")
            files.append(file([name], partial(_deleted_rows, mask)))
        else:
            files.append(file())
    return files


def _masks(table: "DeltaTable") -> dict[str, pa.Array]:
    """For each file with a deletion vector, a bit for each row that says whether it is kept."""
    return {
        unquote(uri.as_py()): mask.values
        for batch in pa.RecordBatchReader.from_stream(table.deletion_vectors())
        for uri, mask in zip(batch["filepath"], batch["selection_vector"], strict=True)
    }


def _deleted_rows(mask: pa.Array) -> NDArray[np.int64]:
    return np.flatnonzero(~mask.to_numpy(zero_copy_only=False))

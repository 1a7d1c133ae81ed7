"""Delta and Iceberg tables, which their own libraries write and change."""

import json

import deltalake
import pyarrow as pa
from pyiceberg.catalog.sql import SqlCatalog

import rec


class Delta:
    def __init__(self, folder, rows, by=(), **options):
        self.folder = folder / "table"
        self.source = {"uri": str(self.folder)}
        deltalake.write_deltalake(self.folder, rows, partition_by=list(by) or None, **options)

    @property
    def table(self):
        return deltalake.DeltaTable(self.folder)

    @property
    def version(self):
        return self.table.version()

    def append(self, rows, **options):
        deltalake.write_deltalake(self.folder, rows, mode="append", **options)

    def delete(self, condition):
        self.table.delete(condition)

    def forget_history(self):
        self.table.vacuum(retention_hours=0, dry_run=False, enforce_retention_duration=False)

    def actions(self, version):
        lines = (self.folder / f"_delta_log/{version:020}.json").read_text().splitlines()
        return {kind: action for line in lines for kind, action in json.loads(line).items()}

    def commit(self, **actions):
        """Write what only other engines do, by the protocol's specification."""
        lines = [json.dumps({kind: action}) for kind, action in actions.items()]
        (self.folder / f"_delta_log/{self.version + 1:020}.json").write_text("\n".join(lines))


class Iceberg:
    def __init__(self, folder, rows, by=()):
        properties = {"uri": f"sqlite:///{folder}/catalog.db", "warehouse": f"file://{folder}/warehouse"}
        self.source = {"uri": "iceberg://lake/shop.clicks", "catalog": properties}
        self.folder = folder / "warehouse/shop/clicks"
        catalog = SqlCatalog("lake", **properties)
        catalog.create_namespace("shop")
        self.table = catalog.create_table("shop.clicks", rows.schema)
        for name in by:
            self.table.update_spec().add_identity(name).commit()
        self.append(rows)

    @property
    def version(self):
        return self.table.current_snapshot().snapshot_id

    def append(self, rows):
        self.table.append(rows)

    def delete(self, condition):
        self.table.delete(condition)

    def forget_history(self):
        old = [each.snapshot_id for each in self.table.snapshots() if each.snapshot_id != self.version]
        self.table.maintenance.expire_snapshots().by_ids(old).commit()


def read(source, columns=rec.ALL_COLUMNS, **options):
    source = source if isinstance(source, dict) else {"uri": str(source)}
    reader = rec.open_reader(json.dumps(source | options), columns=columns)
    return pa.Table.from_batches(reader.to_batches(1000), reader.selected_schema)


def numbers(source, **options):
    return sorted(read(source, ["n"], **options)["n"].to_pylist())

import json
import struct
import zlib
from datetime import date, datetime

import deltalake
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from object_stores import s3  # noqa: F401
from plugins.lakehouse.tables import Delta, Iceberg, numbers, read
from pyiceberg import manifest
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.transforms import DayTransform, MonthTransform
from pyiceberg.typedef import Record
from pyiceberg.types import LongType
from pyroaring import BitMap

import rec
from rec.testing import check_reader
from rec_lakehouse import row_groups

THREE = pa.table({"n": [1, 2, 3]})
DAYS = pa.table(
    {
        "n": [1, 2, 3, 4],
        "day": [date(2024, 1, day) for day in (1, 2, 3, 3)],
        "shop": ["a b/%", "x' OR 1=1", None, "a b/%"],
    }
)


def test_a_table_gives_no_deleted_or_repeated_rows(create):
    table = create(THREE)
    first = table.version
    table.delete("n = 2")
    assert numbers(table.source) == [1, 3]
    assert numbers(table.source, version=first) == [1, 2, 3]
    with pytest.raises(rec.RecError, match="77"):
        numbers(table.source, version=77)


def test_a_table_keeps_the_contract_of_readers(create, monkeypatch):
    monkeypatch.setattr(row_groups, "_CHUNK_ROWS", 500)
    rows = pa.table({"n": range(5000), "tags": [["a"] * (n % 3) for n in range(5000)]})
    table = create(rows[:4000])
    table.append(rows[4000:])
    check_reader(table.source, rows)
    assert len(rec.open_reader(json.dumps(table.source)).plan_splits(4)) > 3


def test_partitions_are_chosen_by_their_values(create):
    source = create(DAYS, by=["day", "shop"]).source
    assert read(source).sort_by("n").to_pylist() == DAYS.to_pylist()
    assert numbers(source, partitions={"day": "2024-01-03"}) == [3, 4]
    assert numbers(source, partitions={"day": {"first": "2024-01-02"}, "shop": ["a b/%", None]}) == [3, 4]
    assert numbers(source, partitions={"day": {"last": "2024-01-02"}}) == [1, 2]
    assert numbers(source, partitions={"shop": "x' OR 1=1"}) == [2]
    assert len(read(source, ["day"])) == 4
    for partitions, message in [
        ({"n": 1}, "not partitioned by 'n'"),
        ({"day": "monday"}, "of the type date32"),
        ({"shop": "z"}, "no partition"),
    ]:
        with pytest.raises(rec.RecError, match=message):
            numbers(source, partitions=partitions)


def test_a_delta_deletion_vector_is_honoured(tmp_path, monkeypatch):
    monkeypatch.setattr(row_groups, "_CHUNK_ROWS", 4)
    rows = pa.table({"n": range(12), "shop": ["a b/%"] * 12})
    table = Delta(tmp_path / "a b", rows, ["shop"], configuration={"delta.enableDeletionVectors": "true"})
    bitmap = struct.pack("<iqi", 1681511377, 1, 0) + BitMap([0, 4, 5, 6, 7, 9]).serialize()
    vector = tmp_path / "vector.bin"
    vector.write_bytes(struct.pack(">bi", 1, len(bitmap)) + bitmap + struct.pack(">I", zlib.crc32(bitmap)))
    add, before = table.actions(0)["add"], rec.open_reader(str(table.folder)).contents()
    descriptor = {"storageType": "p", "pathOrInlineDv": vector.as_uri(), "offset": 1}
    table.commit(
        remove={"path": add["path"], "dataChange": True, "deletionTimestamp": 1},
        add=add | {"deletionVector": descriptor | {"sizeInBytes": len(bitmap), "cardinality": 6}},
    )
    assert numbers(table.source) == [1, 2, 3, 8, 10, 11]
    assert rec.open_reader(str(table.folder)).contents() != before


@pytest.mark.parametrize("mode", ["name", "id"])
def test_renamed_delta_columns_are_followed_and_mapped_structs_are_refused(tmp_path, mode):
    rows = pa.table({"a": [1], "b": [2], "shop": ["x"], "s": [{"x": 1}]})
    table = Delta(tmp_path, rows, ["shop"], configuration={"delta.columnMapping.mode": mode})
    metadata = table.actions(0)["metaData"]
    schema = json.loads(metadata["schemaString"])
    schema["fields"][0]["name"], schema["fields"][1]["name"] = "b", "a"
    table.commit(metaData=metadata | {"schemaString": json.dumps(schema)})
    assert read(table.source, ["a", "b", "shop"]).to_pylist() == [{"a": 2, "b": 1, "shop": "x"}]
    with pytest.raises(rec.RecError, match="within the column 's'"):
        read(table.source)


def test_a_column_added_to_a_delta_table_is_missing_in_older_rows(tmp_path):
    table = Delta(tmp_path, pa.table({"n": [1]}))
    table.append(pa.table({"n": [2], "new": ["x"]}), schema_mode="merge")
    assert read(table.source, ["new"])["new"].to_pylist() == [None, "x"]


def test_an_unknown_delta_feature_is_refused_by_name(tmp_path):
    table, features = Delta(tmp_path, THREE), ["rowMasks"]
    versions = {"minReaderVersion": 3, "minWriterVersion": 7}
    table.commit(protocol=versions | {"readerFeatures": features, "writerFeatures": features})
    with pytest.raises(rec.RecError, match="rowMasks"):
        read(table.source)


def test_iceberg_columns_are_followed_by_their_ids(tmp_path):
    table = Iceberg(tmp_path, pa.table({"a": pa.array([1], pa.int32()), "b": [2], "s": [{"x": 1}]}))
    table.table.manage_snapshots().create_tag(table.version, "first").commit()
    table.table.update_schema().update_column("a", LongType()).delete_column("b").commit()
    table.table.update_schema().rename_column("a", "c").add_column("b", LongType()).commit()
    table.table.update_schema().rename_column("s.x", "y").commit()
    assert read(table.source, ["c", "b"]) == pa.table({"c": [1], "b": pa.nulls(1, pa.int64())})
    assert read(table.source, version="first").to_pylist() == [{"a": 1, "b": 2, "s": {"x": 1}}]
    with pytest.raises(rec.RecError, match="within the column 's'"):
        read(table.source)


def commit_file(table, content, rows, partition=()):
    """pyiceberg writes no deletes and no days, so this commits a file as another engine would."""
    path = table.folder / f"data/{content.name}-{table.version}.parquet"
    pq.write_table(rows, path)
    file = manifest.DataFile.from_args(
        content=content,
        file_path=f"file://{path}",
        file_format=manifest.FileFormat.PARQUET,
        partition=Record(*partition),
        record_count=len(rows),
        file_size_in_bytes=path.stat().st_size,
    )
    file.spec_id = table.table.spec().spec_id
    with table.table.transaction() as change, change.update_snapshot().fast_append() as append:
        append.append_data_file(file)


def test_iceberg_position_deletes_are_honoured_and_equality_deletes_are_refused(tmp_path):
    table = Iceberg(tmp_path, THREE)
    (first,) = (task.file.file_path for task in table.table.scan().plan_files())
    table.append(pa.table({"n": [4, 5]}))
    deletes = pa.table({"file_path": [first] * 2, "pos": [0, 2]})
    commit_file(table, manifest.DataFileContent.POSITION_DELETES, deletes)
    assert numbers(table.source) == sorted(table.table.scan().to_arrow()["n"].to_pylist()) == [2, 4, 5]
    commit_file(table, manifest.DataFileContent.EQUALITY_DELETES, pa.table({"n": [4]}))
    with pytest.raises(rec.RecError, match="has equality deletes"):
        numbers(table.source)


@pytest.mark.parametrize(
    ("transform", "stored", "chosen"),
    [(DayTransform(), 19754, "2024-02-01"), (MonthTransform(), 649, "2024-02")],
)
def test_hidden_iceberg_partitions_are_chosen_as_dates(tmp_path, transform, stored, chosen):
    table = Iceberg(tmp_path, pa.table({"n": [0], "at": [datetime(2024, 1, 1)]}))
    schema = table.table.schema().as_arrow()
    table.table.update_spec().add_field("at", transform, "period").commit()
    for n, at in enumerate([datetime(2024, 1, 31), datetime(2024, 2, 1)], 1):
        rows = pa.table({"n": [n], "at": [at]}, schema)
        commit_file(table, manifest.DataFileContent.DATA, rows, [stored - 2 + n])
    with pytest.raises(rec.RecError, match="not partitioned by 'period'"):
        numbers(table.source, partitions={"period": chosen})
    table.delete("n = 0")
    assert numbers(table.source, partitions={"period": chosen}) == [2]


def test_an_iceberg_write_that_died_before_its_commit_is_never_read(tmp_path, monkeypatch):
    table = Iceberg(tmp_path, THREE)
    committed, write = table.table.metadata_location, SqlCatalog._write_metadata

    def write_and_die(*arguments, **options):
        write(*arguments, **options)
        raise KeyboardInterrupt

    monkeypatch.setattr(SqlCatalog, "_write_metadata", staticmethod(write_and_die))
    with pytest.raises(KeyboardInterrupt):
        table.append(THREE)
    with pytest.raises(rec.RecError, match="only the table's catalog knows"):
        numbers(table.folder)
    assert numbers(table.source) == numbers(committed) == [1, 2, 3]


def test_an_iceberg_table_without_a_catalog_is_read_by_its_folder(tmp_path):
    table = Iceberg(tmp_path, THREE)
    table.delete("n = 2")
    for number, file in enumerate(sorted(table.folder.glob("metadata/*.metadata.json")), start=8):
        file.rename(file.with_name(f"v{number}.metadata.json"))
    assert numbers(table.folder) == [1, 3]


def test_a_delta_table_is_read_from_s3(s3, tmp_path):  # noqa: F811
    table = Delta(tmp_path, DAYS, ["shop"])
    table.delete("n = 4")
    for path in filter(lambda path: path.is_file(), table.folder.rglob("*")):
        s3.put(str(path.relative_to(tmp_path)), path.read_bytes())
    assert numbers(f"{s3.uri}/table") == [1, 2, 3]
    with pytest.raises(rec.RecError, match="a Delta table"):
        numbers(f"{s3.uri}/table/*/*.parquet")


def test_only_the_needed_columns_are_fetched(s3, tmp_path):  # noqa: F811
    values = np.random.default_rng(0).random((21, 50_000))
    table = Delta(tmp_path, pa.table({f"c{index}": column for index, column in enumerate(values)}))
    for path in filter(lambda path: path.is_file(), table.folder.rglob("*")):
        s3.put(str(path.relative_to(tmp_path)), path.read_bytes())
    assert read(f"{s3.uri}/table", ["c3", "c11"])["c11"].to_pylist() == values[11].tolist()
    assert s3.fetched < 1.3 * 2 / 21 * next(table.folder.glob("*.parquet")).stat().st_size


def test_an_iceberg_table_is_read_from_s3(s3, tmp_path):  # noqa: F811
    properties = {"uri": f"sqlite:///{tmp_path}/catalog.db", "py-io-impl": "pyiceberg.io.fsspec.FsspecFileIO"}
    catalog = SqlCatalog("lake", warehouse=s3.uri, **properties)
    catalog.create_namespace("shop")
    table = catalog.create_table("shop.clicks", THREE.schema)
    table.append(THREE)
    table.delete("n = 2")
    assert numbers(table.metadata_location) == [1, 3]
    with_access = properties | {"s3.region": "us-east-1"}
    assert numbers("iceberg://lake/shop.clicks", catalog=with_access) == [1, 3]


def test_a_missing_library_is_named_with_its_extra(tmp_path, monkeypatch):
    deltalake.write_deltalake(tmp_path, THREE)
    monkeypatch.setattr("rec_lakehouse.DeltaReader.library", "absent_library")
    with pytest.raises(rec.RecError, match=r"pip install 'rec-lakehouse\[delta\]'"):
        numbers(tmp_path)

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from object_stores import oss  # noqa: F401
from plugins.lakehouse.tables import numbers

import rec
from rec.plugins import installed, registry

ROWS = pa.table({"n": [1, 2, 3], "shop": ["a", "a", "b"]})


def test_no_spelling_reads_a_table_as_plain_files(create, tmp_path):
    folder = create(ROWS, by=["shop"]).folder
    file = next(folder.rglob("*.parquet"))
    (tmp_path / "link").symlink_to(file.parent)
    for uri in [
        folder.parent,
        file.parent,
        file,
        f"file://{file}",
        f"{folder}/**/*.parquet",
        tmp_path / "link",
    ]:
        for options in ({}, {"type": "parquet"}):
            with pytest.raises(rec.RecError, match=r"(Delta|Iceberg) table(.|\n)*rec-lakehouse"):
                numbers(uri, **options)
    with pytest.raises(rec.RecError, match="deleted or replaced"):
        numbers(folder, type="parquet")


def test_a_hudi_table_is_refused_and_a_folder_named_metadata_is_no_table(tmp_path):
    pq.write_table(ROWS, tmp_path / "a.parquet")
    (tmp_path / "metadata").mkdir()
    (tmp_path / "metadata/shop.metadata.json").write_text("{}")
    assert numbers(tmp_path / "a.parquet") == [1, 2, 3]
    (tmp_path / ".hoodie").mkdir()
    with pytest.raises(rec.RecError, match="a Hudi table"):
        numbers(tmp_path)


def test_nothing_is_written_into_a_table(create, project):
    folder = create(ROWS).folder
    before = set(folder.rglob("*"))
    with (
        pytest.raises(rec.RecError, match="does not write into one"),
        rec.open_writer(f"{folder}/new/out.parquet", ROWS.schema),
    ):
        pass
    with pytest.raises(rec.RecError, match="does not write into one"):
        project.run(f"model_dir={folder}/run")
    assert set(folder.rglob("*")) == before


def test_without_the_plugin_a_table_is_refused_with_the_remedy(create, monkeypatch):
    folder, entries = create(ROWS).folder, installed.entry_points()
    others = type(entries)(entry for entry in entries if "lakehouse" not in entry.value)
    monkeypatch.setattr(registry, "entry_points", lambda: others)
    monkeypatch.setattr(installed, "_version", lambda package: None)
    with pytest.raises(rec.RecError, match="pip install rec-lakehouse"):
        numbers(folder)


def test_an_outage_does_not_make_a_table_pass_for_plain_files(oss, monkeypatch):  # noqa: F811
    monkeypatch.setenv("REC_MAX_OUTAGE_SECONDS", "0")
    pq.write_table(ROWS, sink := pa.BufferOutputStream())
    oss.put("t/_delta_log/00000000000000000000.json", b"{}")
    oss.put("t/a.parquet", sink.getvalue().to_pybytes())
    oss.fail(when=lambda request: request.key.endswith("_delta_log"))
    with pytest.raises(rec.RecError, match="has not answered"):
        numbers(f"{oss.uri}/t", type="parquet")

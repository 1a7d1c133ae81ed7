"""Smaller tables in an export."""

import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
from safetensors.torch import load_file, save_file
from toy import JOB, exported_weights, rows

import rec
from rec.embedding.tables import Table
from rec.export.format import ExportedTable
from rec.export.network import open_tables
from rec.export.precision import StoredTable, narrowed
from rec.task import export

UNSEEN = rows(50, seed=7)


def scores(project, table=UNSEEN, **options):
    return rec.load_model(project.export).predict(table, **options)["score"].to_numpy()


def widened_tables(project):
    """By the manual's description of the files."""
    tables = {}
    for name, table in project.manifest()["tables"].items():
        parts = load_file(project.export / table["file"])
        if "codes" in parts:
            none = torch.zeros(len(parts["codes"]), 0)
            parts["weight"] = torch.cat([parts["codes"] * parts["scales"], parts.get("first_order", none)], 1)
        tables[name] = parts["weight"].float()[:, : table["dim"] + table["first_order"]]
    return tables


@pytest.mark.parametrize(("precision", "error", "share"), [("fp16", 2**-11, 0.55), ("int8", 1 / 254, 0.45)])
def test_a_finished_run_exports_smaller_tables(finished, cli, precision, error, share):
    def size():
        return sum(file.stat().st_size for file in finished.export.glob("tables/*"))

    tables, before, full_size = widened_tables(finished), scores(finished), size()
    assert finished.manifest()["format_version"] == 3
    assert cli("export", finished.job_file, f"export.tables={precision}")[0] == 0
    assert finished.manifest()["format_version"] == 3
    assert size() < share * full_size
    for name, table in widened_tables(finished).items():
        bound = 1.001 * error * tables[name].abs().amax(1, keepdim=True)
        assert ((table - tables[name]).abs() <= bound).all()
    assert 0 < abs(scores(finished) - before).max() < error * 2

    user = {"user": 3, "history": "i1;i2"}
    items = UNSEEN.drop_columns(list(user))
    repeated = pa.table(
        {name: items[name] for name in items.column_names} | {k: [v] * 50 for k, v in user.items()}
    )
    np.testing.assert_allclose(scores(finished, items, user=user), scores(finished, repeated), atol=1e-6)


def test_a_finished_run_exports_again_only_if_the_block_changed(finished):
    def written():
        return (finished.export / "export.json").stat().st_mtime_ns

    original = scores(finished)
    finished.run("export.tables=int8")
    first = written()
    assert {table["precision"] for table in finished.manifest()["tables"].values()} == {"int8"}
    finished.run("export.tables=int8")
    assert written() == first
    finished.run()
    assert scores(finished).tolist() == original.tolist()


def test_int8_keeps_a_small_vector_beside_a_large_first_order_weight():
    weight = torch.tensor([[1e-4, -3e-4, 80.0, 0], [5.0, 2.0, 1e-6, 0], [0, 0, 0, 0]])
    stored = StoredTable(narrowed(Table("t", 3, 2, 1, ()), weight, "int8"))
    torch.testing.assert_close(stored(torch.arange(3)), weight, rtol=0.012, atol=0)


@pytest.mark.parametrize(("precision", "value"), [("fp16", -7e4), ("fp16", np.nan), ("int8", np.inf)])
def test_a_value_that_does_not_fit_is_refused(precision, value):
    with pytest.raises(rec.RecError, match=f"'t' has a value of size .*, which {precision} cannot hold"):
        narrowed(Table("t", 1, 4, 0, ()), torch.tensor([[0, value, 1, 2]], dtype=torch.float32), precision)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_small_tables_are_mapped(tmp_path, precision):
    save_file(narrowed(Table("t", 99, 4, 1, ()), torch.rand(99, 8), precision), tmp_path / "table")
    files = {"t": ExportedTable(file="table", dim=4, first_order=1, precision=precision)}
    table = open_tables(tmp_path, files, torch.device("cpu"))["t"]
    lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if str(tmp_path) in line]
    spans = [range(*(int(end, 16) for end in line.split()[0].split("-"))) for line in lines]
    assert {any(part.data_ptr() in span for span in spans) for part in table.buffers()} == {True}


def test_a_warm_start_reads_int8_tables(finished):
    export(finished.job("export.tables=int8"))
    frozen = [f"features.{index}.trainable=false" for index in (0, 1, 4)]
    result = finished.run_in("next", f"train.warm_start={finished.export}", "train.num_steps=1", *frozen)
    weights = exported_weights(result.export_dir)
    for name in ("user", "item"):
        assert torch.equal(weights[f"tables.{name}"][:, :4], widened_tables(finished)[name][:, :4])


def test_item_vectors_come_from_the_int8_tables(project, cli):
    project.define(
        data={"train": "train.parquet"},
        retrieval={"item_id_field": "item"},
        features=JOB["features"][:2],
        model="dssm",
    )
    project.run("train.num_steps=2")
    exact = load_file(project.export / "items.safetensors")["vectors"].clone()
    export(project.job("export.tables=int8"))
    assert not torch.equal(load_file(project.export / "items.safetensors")["vectors"], exact)
    model = rec.load_model(project.export)
    best = model.recommend(pa.table({"user": [3]}), k=20)
    pairs = model.predict(pa.table({"user": [3] * 20, "item": best["item"]}))
    np.testing.assert_allclose(best["score"], pairs["score"], atol=1e-5)
    with pytest.raises(rec.RecError, match="a retrieval model has no portable network"):
        export(project.job("export.network=pt2"))

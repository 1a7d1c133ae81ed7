"""Without `retrieval.items`, a warm start can still recommend what the earlier run could."""

import json
import shutil

import pyarrow as pa
import pytest
from plugins.models.retrieval.shop import Shop

import rec
from rec.runtime.files import checksum
from rec.task import evaluate, export
from rec_models.retrieval.catalogue import load_items

STILL = ["train.sparse_optimizer.lr=1e-12", "train.dense_optimizer.lr=1e-12"]
FEATURES = [
    {"name": "user", "type": "id", "num_buckets": 2, "embedding_dim": 8},
    {"name": "item", "type": "id", "vocab": {}, "embedding_dim": 4},
    {"name": "kind", "type": "id", "vocab": {}, "embedding_dim": 4},
]


def day(items):
    return pa.table({"user": [x % 2 for x in items], "item": items, "kind": [f"k{x % 3}" for x in items]})


def scores(folder):
    found = rec.load_model(folder, trust_plugins=True).recommend(pa.table({"user": [1]}), k=99)
    return dict(zip(map(int, found["item"].to_pylist()), found["score"].to_pylist(), strict=True))


def start_from(shop, source, name="train.parquet"):
    return [f"train.warm_start={source}", f"data.train={shop.folder / name}", *STILL]


@pytest.fixture
def shop(tmp_path):
    shop = Shop(tmp_path)
    shop.write("first", day(list(range(8))))
    shop.write("train", day([1, 2, 20]))
    shop.write("eval", day([5, 6]))
    shop.define(features=FEATURES, retrieval={"item_id_field": "item", "user_id_field": "user"})
    shop.first = shop.run_in("first", f"data.train={tmp_path}/first.parquet").export_dir.parent
    return shop


@pytest.mark.parametrize("inner", ["", "export", "checkpoints/step-000000001"])
def test_earlier_items_keep_their_attributes_and_so_their_scores(shop, inner):
    before = scores(shop.first / "export")
    (shop.folder / "first.parquet").unlink()
    after = scores(shop.run(*start_from(shop, shop.first / inner)).export_dir)
    assert after.keys() == {*range(8), 20}
    assert {item: after[item] for item in before} == pytest.approx(before, abs=1e-7)


def test_the_catalogue_outlives_the_earlier_run_and_passes_down_a_chain(shop):
    options = start_from(shop, shop.first)
    shop.run(*options)
    shutil.rmtree(shop.first)
    assert shop.run(*options, "train.num_epochs=2").metrics["recall@10"] == 1
    assert evaluate(shop.job(*options)).metrics["recall@10"] == 1
    shutil.rmtree(shop.export)
    assert scores(export(shop.job(*options))).keys() == {*range(8), 20}

    # Ids that were integers now come as text, and one item has changed.
    (shop.folder / "third.csv").write_text("user,item,kind\n0,30,k0\n1,2,k1\n")
    third = shop.run_in("third", *start_from(shop, shop.model_dir, "third.csv"))
    assert load_items((third.export_dir / "items.arrow").read_bytes()).to_pydict() == {
        "item": [*"01234567", "20", "30"],
        "kind": ["k0", "k1", "k1", "k0", "k1", "k2", "k0", "k1", "k2", "k0"],
    }


def test_listed_items_replace_the_earlier_ones(shop):
    listed = f"retrieval.items={shop.folder}/train.parquet"
    assert scores(shop.run(*start_from(shop, shop.first), listed).export_dir).keys() == {1, 2, 20}


@pytest.mark.parametrize("has_data", [True, False])
def test_an_export_that_saved_only_ids_takes_attributes_from_its_data(shop, caplog, has_data):
    folder, before = shop.first / "export", scores(shop.first / "export")
    ids = load_items((folder / "items.arrow").read_bytes()).select(["item"])
    with pa.ipc.new_file(folder / "items.arrow", ids.schema) as writer:
        writer.write(ids)
    manifest = json.loads((folder / "export.json").read_text())
    with (folder / "items.arrow").open("rb") as file:
        manifest["checksums"]["items.arrow"] = checksum(file)
    (folder / "export.json").write_text(json.dumps(manifest))
    if not has_data:
        (shop.folder / "first.parquet").unlink()

    after = scores(shop.run(*start_from(shop, folder)).export_dir)
    assert after.keys() == {*range(8), 20}
    assert (after[5] == pytest.approx(before[5], abs=1e-7)) == has_data
    assert ("saved no kind for its items. The 6 that" in caplog.text) != has_data

"""The export of a retrieval model: recommendations, vectors and the scores of pairs."""

import json
import math
import shutil
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
import torch
import yaml
from plugins.models.retrieval.shop import ITEMS, Shop
from toy import Project, exported_weights

import rec
from rec_models.retrieval.network import MatchNetwork

USERS = {"user": [3, 0, 5, 1], "history": ["i1;i2;other", "", ";".join(ITEMS), ";".join(ITEMS[2:])]}


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    """Moved away from its job, whose files are gone."""
    shop = Shop(tmp_path_factory.mktemp("shop"))
    shop.run("retrieval.exclude_seen=true")
    moved = shutil.move(shop.export, tmp_path_factory.mktemp("moved"))
    shutil.rmtree(shop.folder)
    return Path(moved)


@pytest.fixture(scope="module")
def towers(export):
    weights = exported_weights(export)
    return (weights["tables.user"] * weights["model.scale"]).numpy(), weights["tables.item"][2:].numpy()


@pytest.fixture
def run(export, cli, tmp_path):
    def command(name, *flags, rows=USERS, output="out.parquet"):
        if rows:
            pq.write_table(pa.table(rows), tmp_path / "in.parquet")
            flags = ("--input", tmp_path / "in.parquet", *flags)
        status, printed = cli(name, export, "--output", tmp_path / output, "--trust-plugins", *flags)
        assert (status, (tmp_path / output).exists()) in [(0, True), (2, False)], printed
        read = pq.read_table if output.endswith("parquet") else pyarrow.csv.read_csv
        return None if status else read(tmp_path / output).to_pylist(), printed

    return command


def by_sorting(towers, k, exclude_seen):
    expected = []
    for user, history in zip(*USERS.values(), strict=True):
        scores = dict(zip(ITEMS, (towers[1] @ towers[0][user]).tolist(), strict=True))
        left = [item for item in ITEMS if not (exclude_seen and item in history.split(";"))]
        for rank, item in enumerate(sorted(left, key=scores.get, reverse=True)[:k], 1):
            expected.append(
                {"user": user, "rank": rank, "item": item, "score": pytest.approx(scores[item], abs=1e-5)}
            )
    return expected


@pytest.mark.parametrize(
    ("flags", "k", "exclude_seen", "output"),
    [
        ([], 10, True, "out.csv"),
        (["-k", 3, "--batch-size", 1], 3, True, "out.parquet"),
        (["-k", 10**12, "--include-seen"], 12, False, "out.parquet"),
        (["-k", 3, "--index", "faiss", "--exclude-seen"], 3, True, "out.parquet"),
    ],
)
def test_the_best_items_in_raw_ids(run, towers, flags, k, exclude_seen, output):
    written, printed = run("recommend", *flags, output=output)
    assert written == by_sorting(towers, k, exclude_seen)
    assert list(written[0]) == ["user", "rank", "item", "score"]
    assert ("1 user(s) have seen every item" in printed) == exclude_seen


def test_several_interests_have_a_row_each(run, towers, monkeypatch):
    alone = MatchNetwork.user_vectors
    monkeypatch.setattr(
        MatchNetwork, "user_vectors", lambda *batch: alone(*batch) * torch.tensor([[1], [-1]])
    )
    assert run("vectors", rows={"user": [3, 0]})[0] == [
        {"user": user, "interest": interest, "vector": (sign * towers[0][user]).tolist()}
        for user in (3, 0)
        for interest, sign in [(1, 1), (2, -1)]
    ]


def test_kept_columns_stay_with_their_user(run):
    written, _ = run("recommend", "-k", 2, "--keep", "name", rows=USERS | {"name": list("abcd")})
    assert [row["name"] for row in written] == list("aabbdd")
    assert list(written[0]) == ["name", "rank", "item", "score"]


def test_in_python(export, towers, monkeypatch):
    monkeypatch.setattr("rec.export.load._ROWS_AT_A_TIME", 3)
    model, users = rec.load_model(export, trust_plugins=True), pa.table(USERS)
    found = model.recommend(users.to_pandas(), k=3)
    assert found["row"].to_pylist() == [0, 0, 0, 1, 1, 1, 3, 3]
    assert found.drop_columns("row").to_pylist() == by_sorting(towers, 3, True)
    found = model.recommend(users.select(["user"]), exclude_seen=False)
    assert found.drop_columns("row").to_pylist() == by_sorting(towers, 10, False)
    assert model.recommend(users[:0]) == found[:0]
    for options, message in [
        ({"k": 0}, "k must be"),
        ({"k": 2.5}, "k must be"),
        ({"index": "fais"}, "'faiss'"),
    ]:
        with pytest.raises(rec.RecError, match=message):
            model.recommend(users, **options)


def test_pairs_are_scored_by_both_towers(run, towers):
    written, _ = run("predict", rows={"user": [3, 0], "item": ["i2", "i11"]})
    expected = (towers[0][[3, 0]] * towers[1][[2, 11]]).sum(1)
    assert [row["score"] for row in written] == pytest.approx(expected.tolist(), abs=1e-5)


def test_vectors(run, towers):
    written, _ = run("vectors", "--batch-size", 5, rows=None, output="items.csv")
    assert [row["item"] for row in written] == ITEMS
    assert np.array_equal(np.array([row["vector"].split("\x03") for row in written], np.float32), towers[1])
    written, _ = run("vectors", rows={"user": [3, 0]}, output="users.parquet")
    assert written == [{"user": user, "interest": 1, "vector": towers[0][user].tolist()} for user in (3, 0)]
    written, _ = run("vectors", "--tower", "item", rows={"item": ["i7"]})
    assert written == [{"item": "i7", "vector": towers[1][7].tolist()}]


@pytest.mark.parametrize(
    ("command", "rows", "message"),
    [
        (["recommend"], {"user": [1]}, "'history'"),
        (["recommend", "--keep", "item"], USERS | {"item": ITEMS[:4]}, "the kept column 'item'"),
        (["recommend", "--probes", 4], USERS, "no effect on an exact search"),
        (["recommend", "--index", "faiss"], USERS, "pip install 'rec-core[faiss]'"),
        (["vectors", "--tower", "user"], None, "--input"),
        (["vectors", "--keep", "item"], None, "--input"),
    ],
)
def test_mistakes(run, monkeypatch, command, rows, message):
    monkeypatch.setitem(sys.modules, "faiss", None)
    written, printed = run(*command, rows=rows)
    assert written is None
    assert message in printed


def test_a_ranking_export_has_no_catalogue(project, cli):
    project.run()
    status, printed = cli("vectors", project.export, "--output", project.folder / "out.csv")
    assert status == 2
    assert "is a ranking model" in printed


@pytest.mark.parametrize("file", ["items.arrow", "items.safetensors"])
def test_the_export_names_no_source_and_vouches_for_its_items(export, tmp_path, file):
    saved = yaml.safe_load((export / "job.yaml").read_text())["retrieval"]
    columns = {"item_id_field", "user_id_field", "seen_field", "item_id_delim", "several_items"}
    assert set(saved) == columns | {"exclude_seen", "only", "exclude", "where", "cap"}
    copy = shutil.copytree(export, tmp_path / "copy")
    (copy / file).write_bytes((copy / file).read_bytes()[:-1])
    with pytest.raises(rec.RecError, match="damaged"):
        rec.load_model(copy, trust_plugins=True)


@pytest.mark.parametrize("model", ["dssm", "mind", "sasrec"])
def test_the_reported_metrics_follow_from_the_output(tmp_path, cli, model):
    """Half of the items are outside the vocabulary, so they tie."""
    project, random = Project(tmp_path), np.random.default_rng(0)
    ids = np.arange(1000, 1040, dtype=np.int32)
    walks = [random.permutation(ids)[: random.integers(1, 7)].tolist() for _ in range(60)]
    rows = pa.table(
        {"user": range(60), "item": [walk[0] for walk in walks], "history": [walk[1:] for walk in walks]}
    )
    project.write("rows", rows)
    project.write("items", pa.table({"item": ids[::-1]}))
    item = {"name": "item", "type": "id", "vocab_list": ids[:20].tolist(), "embedding_dim": 8}
    history = item | {"name": "history", "sequence_length": 4, "embedding_name": "item"}
    user = {"name": "user", "type": "id", "num_buckets": 60, "embedding_dim": 8}
    columns = {"item_id_field": "item", "user_id_field": "user", "seen_field": "history"}
    project.define(
        data={"train": "rows.parquet", "eval": "rows.parquet", "batch_size": 16},
        retrieval=columns | {"items": "items.parquet", "exclude_seen": True},
        features=[item, user if model == "dssm" else history],
        model={"type": model} | ({} if model == "dssm" else {"history": ["history"]}),
        metrics=["hit_rate@15", "ndcg@15", "coverage@15"],
        train={"tensorboard": False, "report": False},
    )
    project.run()
    files = ["--input", project.folder / "rows.parquet", "--output", tmp_path / "out.parquet"]
    assert cli("recommend", project.export, *files, "-k", 15, "--batch-size", 7)[0] == 0

    written = pq.read_table(tmp_path / "out.parquet")
    assert (len(written), written["item"].type) == (60 * 15, pa.int32())
    ranks = [row["rank"] for row in written.to_pylist() if row["item"] == walks[row["user"]][0]]
    assert json.loads((project.export.parent / "metrics.json").read_text())["metrics"] == pytest.approx(
        {
            "hit_rate@15": len(ranks) / 60,
            "ndcg@15": sum(1 / math.log2(rank + 1) for rank in ranks) / 60,
            "coverage@15": len(written["item"].unique()) / 40,
        }
    )
    pairs = rows.take(written["user"]).set_column(1, "item", written["item"])
    scores = rec.load_model(project.export).predict(pairs)["score"]
    assert scores.to_pylist() == pytest.approx(written["score"].to_pylist(), abs=1e-5)

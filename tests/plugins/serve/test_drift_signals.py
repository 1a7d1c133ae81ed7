"""The drift signals in /metrics."""

import shutil

import pyarrow.parquet as pq
from plugins.serve.served import ITEMS, USERS, serving
from toy import rows

from rec_serve import drift
from rec_serve.request import Rows
from rec_serve.version import Source, load_export, load_version

PRICE = {"feature": "price", "signal": "distance"}


def test_cents_show_until_another_export_is_served(finished, exports, tmp_path):
    usual = rows(200, seed=5).to_pylist()
    cents = [row | {"price": row["price"] * 100} for row in usual]
    with serving(finished.export) as client:
        client.scores({"rows": usual})
        assert client.figure("rec_drift_rows") == 200
        assert "rec_drift_moved" in (text := client.get("/metrics").body.decode())
        assert not [line for line in text.splitlines() if "moved{" in line and line.endswith("1.0")]
        for _ in range(5):
            client.scores({"rows": cents})
        assert client.figure("rec_drift_moved", **PRICE) == 1
        assert client.figure("rec_drift_distance", **PRICE) > client.figure("rec_drift_limit", **PRICE)
        empty = sum(not row["tags"] for row in usual) / 200
        assert abs(client.figure("rec_drift_share", feature="tags", signal="nulls") - empty) < 1e-6
        shutil.rmtree(finished.export)
        shutil.copytree(exports("ranking"), finished.export)
        for _ in range(2):
            client.watcher.check()
        assert (client.figure("rec_drift_rows"), client.figure("rec_drift_moved", **PRICE)) == (0, 0)


def test_items_sent_by_id_are_counted_with_their_columns(exports, items_file):
    with serving(exports("sequence"), items=items_file) as client:
        client.scores({"user": USERS[0], "items": [item["item"] for item in ITEMS]})
        assert client.figure("rec_drift_share", feature="price", signal="nulls") == 0.25
        assert client.figure("rec_drift_limit", **PRICE) > 1  # One user's request proves nothing.


def test_the_best_score_of_each_plain_recommendation_is_compared(project):
    retrieval = {"item_id_field": "item", "user_id_field": "user", "seen_field": "history"}
    pairs = {"train": "train.parquet", "eval": "eval.parquet"}
    project.define(model="item_knn", features=[], data=pairs, retrieval=retrieval, train={"report": False})
    project.run()
    strangers = {"rows": [{"history": f"new{number}"} for number in range(200)]}
    with serving(project.export) as client:
        client.scores(strangers | {"exclude": ["i1"]}, "/v1/recommend")
        assert "scores:score" not in client.get("/metrics").body.decode()
        client.scores(strangers, "/v1/recommend")
        assert client.figure("rec_drift_moved", feature="scores:score", signal="distance") == 1


def test_workers_show_the_recent_rows_of_all(finished, tmp_path, monkeypatch):
    def shown(watch):
        return next(each.samples[0].value for each in watch.collect() if each.name == "rec_drift_rows")

    version = load_version(source := Source(finished.export), load_export(source))
    table, watches = pq.read_table(finished.folder / "eval.parquet"), []
    for worker in (1, 2):
        monkeypatch.setattr(drift.os, "getpid", lambda worker=worker: worker)
        watches.append(watch := drift.DriftWatch(tmp_path))
        watch.follow(version.model)
        watch.note(version, Rows(200, {name: table[name] for name in version.model.inputs}, {}, [], []))
        assert shown(watch) == 200 * worker
    assert shown(watches[0]) == 400
    later = drift._period() + 2
    monkeypatch.setattr(drift, "_period", lambda: later)
    assert shown(watches[0]) == 0
    assert not list(tmp_path.glob("*.drift"))

"""Lists over HTTP: by id, with filters, from a table that changes, and from several workers."""

import json
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest
from commands import REC, Command, wait_until
from plugins.models.retrieval.stock import ITEMS, job_in, write_items
from plugins.serve.served import Client, serving

import rec
from rec_serve import watcher

USER = {"history": "3;8"}
FILTER = {"where": {"in_stock": True, "price": {"max": 20}}, "exclude": [4], "cap": {"category": 2}}


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    return rec.run(rec.load_job(job_in(tmp_path_factory.mktemp("stock"), "item_knn"))).export_dir


def check(client, times=2):
    for _ in range(times):
        client.watcher.check()
    return client.get("/healthz").json


def test_requests_give_the_lists_of_python_and_name_their_export(export):
    model, manifest = rec.load_model(export), json.loads((export / "export.json").read_text())
    with serving(export) as client:
        answer, health = client.post({"user": USER} | FILTER, "/v1/recommend"), client.get("/healthz").json
        assert answer.json == model.recommend({"history": ["3;8"]}, **FILTER).to_pydict()
        assert answer.headers["Rec-Export-Id"] == health["export_id"] == model.export_id
        assert answer.headers["Rec-Export-Time"] == health["export_time"] == manifest["time"]
        assert client.scores({"item": 3} | FILTER, "/v1/similar") == model.similar(3, **FILTER).to_pydict()
        found = client.scores({"items": ["new", 3, "8"], "k": 1}, "/v1/similar")
        assert (found["row"], found["similar_to"]) == ([1, 2], ["3", "8"])
        assert client.scores({"items": []}, "/v1/similar") == {name: [] for name in found}
        assert "/v1/similar" in client.get("/openapi.json").json["paths"]
        for path, body, cause in [
            ("recommend", {"user": USER, "where": {"stock": True}}, "no column 'stock'"),
            ("recommend", {"user": USER, "where": "1=1"}, "where"),
            ("recommend", {"user": USER, "events": [1]}, "keys are 'events', 'user'"),
            ("recommend", {"user": 7}, "lacks the column 'history'"),
            ("similar", {"item": "new"}, "does not know the item 'new'"),
            ("similar", {"item": 3, "cap": {"brand": 1}}, "no column 'brand'"),
        ]:
            answer = client.post(body, f"/v1/{path}")
            assert (answer.status, cause in answer.json["detail"]) == (422, True), answer.body


class ByEvents(rec.ExportedModel):
    """Recommends a user's own events, and says where each came from."""

    user_id_field, item_id_field = "user", "item"

    def recommending(self, k, events=None):
        schema = pa.schema(
            {"rank": pa.int64(), "item": pa.string(), "score": pa.float32(), "source": pa.string()}
        )

        def answer(batch, given):
            own = [] if events is None else events.to_pylist()
            found = [{"rank": 1, "item": x["item"], "score": 1, "source": f"user {x['user']}"} for x in own]
            return pa.array([0] * len(own), pa.int64()).to_numpy(), pa.RecordBatch.from_pylist(found, schema)

        return rec.Query(rec.DataParser([]), schema, answer, ["user"])


def test_a_request_by_id_carries_events_in_and_extra_columns_out(export):
    with serving(export) as client:
        model = client.watcher.current.model
        del vars(model)["recommend_inputs"], vars(client.watcher.current)["recommend_inputs"]
        del vars(client.watcher.current)["recommend_options"]
        model.__class__, model.excludes_seen = ByEvents, False
        found = client.scores({"user": 42, "events": ["a", {"item": "b", "user": 7}]}, "/v1/recommend")
        assert list(found) == ["row", "rank", "item", "score", "source"]
        assert (found["item"], found["source"]) == (["a", "b"], ["user 42", "user 7"])


def test_a_changed_table_is_followed_and_a_broken_one_is_not(export, tmp_path):
    def in_stock():
        return client.scores({"user": USER, "where": {"in_stock": True}, "k": 999}, "/v1/recommend")["item"]

    with serving(export, items=write_items(tmp_path)) as client:
        assert len(in_stock()) == 199
        write_items(tmp_path, [item | {"in_stock": False} for item in ITEMS] + [ITEMS[1] | {"item": 777}])
        assert (check(client)["status"], in_stock()) == ("ok", ["777"])
        write_items(tmp_path, [*ITEMS, ITEMS[0]])
        assert ("is in rows 1 and 301" in check(client)["problem"], in_stock()) == (True, ["777"])
        (tmp_path / "items.csv").unlink()
        assert (check(client)["status"], in_stock()) == ("stale", ["777"])
        write_items(tmp_path)
        assert (check(client, 5)["status"], len(in_stock())) == ("ok", 199)
        assert client.figure("rec_item_loads_total", result="ok") == 2


def test_a_failed_reload_is_tried_again_without_a_change(export, monkeypatch):
    def fail(source):
        raise OSError("No space left on device")

    with serving(export) as client:
        os.utime(export / "export.json")
        with monkeypatch.context() as patched:
            patched.setattr(watcher, "load_export", fail)
            assert "No space left" in check(client, 3)["problem"]
        assert check(client)["status"] == "ok"
        assert client.figure("rec_model_loads_total", result="ok") == 2


def test_workers_share_their_counts_outlast_a_death_and_stop_together(export, tmp_path):
    def workers():
        return {*command.pids()} - {command.process.pid}

    def send(count):
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda _: client.scores({"user": USER}, "/v1/recommend"), range(count)))
        return client.figure("rec_requests_total", endpoint="recommend", status="200")

    with Command(tmp_path, REC, "serve", export, "--port", 0, "--workers", 2) as command:
        wait_until(lambda: "/docs" in command.stderr() or command.process.poll() is not None)
        client, first = Client(int(re.search(r"http://127.0.0.1:(\d+)", command.stderr())[1])), workers()
        assert (len(first), send(20), client.figure("rec_model_loads_total", result="ok")) == (2, 20, 2)
        os.kill(min(first), signal.SIGKILL)
        wait_until(lambda: workers() - first, 30)
        assert send(20) == 40
        assert 0 < client.figure("rec_drift_rows") <= 40
        command.process.send_signal(signal.SIGTERM)
        status, *printed = command.finish()
    assert (status, "Traceback" in "".join(printed), workers()) == (143, False, set())


def test_workers_report_a_wrong_export_once(tmp_path):
    with Command(tmp_path, REC, "serve", tmp_path, "--port", 0, "--workers", 2) as command:
        status, *printed = command.finish()
    assert (status, "".join(printed).count("this is not an export")) == (2, 1)

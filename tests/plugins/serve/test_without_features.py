"""Serving models that have no features and score no rows."""

import json

import pytest
from plugins.serve.served import serving

import rec

LIKED = {"u1": "abc", "u2": "ab", "u3": "a", "u4": "ab", "u5": "cd"}


def export(folder, model, **retrieval):
    lines = [f"{user},{item}\n" for user, items in LIKED.items() for item in items]
    (folder / "log.csv").write_text("user,item\n" + "".join(lines))
    job = {
        "model_dir": "run",
        "model": model,
        "data": {"train": "log.csv"},
        "retrieval": {"item_id_field": "item", "user_id_field": "user", **retrieval},
        "train": {"report": False, "tensorboard": False},
    }
    (folder / "job.yaml").write_text(json.dumps(job))
    return rec.run(rec.load_job(folder / "job.yaml")).export_dir


def test_a_model_that_reads_no_column_answers_every_user(tmp_path):
    with serving(export(tmp_path, "popular")) as server:
        found = server.scores({"rows": [{"user": "u1"}, {}], "k": 2}, "/v1/recommend")
        assert (found["row"], found["item"]) == ([0, 0, 1, 1], list("abab"))
        assert [path for path in server.get("/openapi.json").json["paths"] if "v1" in path] == [
            "/v1/recommend"
        ]
        for rows in ([], [{"user": "u1"}]):
            assert "does not score rows" in server.post({"rows": rows}).json["detail"]


@pytest.mark.parametrize("exclude_seen", [True, False])
def test_a_user_without_a_history_gets_popular_items(tmp_path, exclude_seen):
    with serving(export(tmp_path, "item_knn", seen_field="history")) as server:
        request = {"k": 2, "exclude_seen": exclude_seen}
        assert server.scores(request | {"user": {}}, "/v1/recommend")["item"] == list("ab")
        misspelt = server.post(request | {"user": {"histry": "d"}}, "/v1/recommend")
        assert "lacks the column 'history'" in misspelt.json["detail"]

"""Bad requests get an answer that names the cause, and never a 500."""

import json
import random
import re
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest
import schemathesis
from commands import wait_until
from hypothesis import HealthCheck, Phase, given, settings
from plugins.serve.served import ARROW, ITEMS, ROWS, USERS, ipc, serving

TABLE = pa.Table.from_pylist(ROWS)


def with_value(column, text):
    return json.dumps({"rows": [ROWS[0] | {column: "?"}, ROWS[0]]}).replace('"?"', text)


def renamed(row, name, wrong):
    return {wrong if key == name else key: value for key, value in row.items()}


def with_column(name, values):
    return TABLE[: len(values)].drop_columns(name).append_column(name, values)


JSON_MISTAKES = [
    ("", "not valid JSON"),
    (b"\xff\xfe", "not valid JSON"),
    ("[" * 100_000, "not valid JSON"),
    ("[]", "must be a JSON object"),
    ({"row": ROWS}, "keys are 'row'. It takes rows, or user and items"),
    ({"rows": ROWS, "user": {}}, "keys are 'rows', 'user'"),
    ({"rows": {}}, "rows must be a list"),
    ({"user": [], "items": []}, "user must be a JSON object"),
    ({"user": USERS[0], "items": ["i1"]}, "start the server with --items"),
    ({"user": USERS[0], "items": ROWS}, "for both the user and the rows"),
    ({"rows": [renamed(ROWS[0], "price", "cost")]}, "lacks the column 'price', and has 'cost'"),
    ({"user": renamed(USERS[0], "likes", "Likes"), "items": ITEMS}, "'likes', and has 'Likes'"),
    ({"rows": [ROWS[0], renamed(ROWS[0], "price", "prise")]}, "a row has 'prise' but not 'price'"),
    (with_value("price", '"cheap"'), "column 'price': 'cheap' is not a number"),
    (with_value("price", "1e999"), "not a finite float32"),
    (with_value("price", "9" * 400), "not a finite float32"),
    (with_value("item", "9" * 10_000), "not valid JSON"),
    (with_value("item", r'"\ud800"'), "not valid JSON"),
    (
        with_value("tags", "[" * 50 + "]" * 50).replace('"a|c"', "null"),
        "column 'tags': its values are nested too deeply",
    ),
    (with_value("tags", '[["a"]]'), "column 'tags': it mixes text and lists"),
    (with_value("likes", '{"a": 1}'), "column 'likes': it mixes objects and other values"),
]


@pytest.mark.parametrize(("body", "cause"), JSON_MISTAKES, ids=[cause for _, cause in JSON_MISTAKES])
def test_mistakes_in_json(client, body, cause):
    answer = client.post(body)
    assert answer.status == 422
    assert cause in answer.json["detail"]


def test_arrow_that_is_unsound_or_stands_for_too_much(client):
    def lists(length):
        return pa.LargeListArray.from_arrays([0, length], pa.Array.from_buffers(pa.null(), length, [None]))

    long_word = pa.array(["a" * 2**20])
    words = pa.DictionaryArray.from_arrays([0] * 1000, long_word)
    views = long_word.cast(pa.string_view())
    views = pa.Array.from_buffers(
        views.type, 1000, [None, pa.py_buffer(views.buffers()[1].to_pybytes() * 1000), views.buffers()[2]]
    )
    stray = pa.DictionaryArray.from_arrays([9], ["a"], safe=False)
    tiled = pa.table({"item": ["i1"] * 1000}, metadata={"user": json.dumps({"history": "i;" * 2**19})})
    for body, status, cause in [
        (b"", 422, "not valid Arrow"),
        (ipc(TABLE)[:-50], 422, "not valid Arrow"),
        (ipc(TABLE, compression="zstd"), 422, "compressed"),
        (ipc(TABLE.append_column("user", TABLE["user"])), 422, "one name"),
        (ipc(with_column("item", pa.array([b"\xff"]).view(pa.string()))), 422, "not valid Arrow"),
        (ipc(with_column("item", stray)), 422, "not valid Arrow"),
        (ipc(with_column("item", pa.array([{"a": 1}]))), 422, "its type is struct"),
        (ipc(with_column("item", pa.RunEndEncodedArray.from_arrays([2], [1]))), 422, "run_end_encoded"),
        (ipc(TABLE.replace_schema_metadata({"user": "{"})), 422, "`user` is not valid JSON"),
        (ipc(pa.table({"item": lists(2**30).values})), 413, "--max-rows"),
        (ipc(with_column("tags", lists(2**30))), 413, "written out in full"),
        (ipc(pa.table({"item": words})), 413, "written out in full"),
        (ipc(pa.table({"item": views})), 413, "written out in full"),
        (ipc(tiled), 413, "written out in full"),
    ]:
        answer = client.post(body, Content_Type=ARROW)
        assert (answer.status, cause in answer.json["detail"]) == (status, True), answer.body


def test_arrow_with_random_damage(client):
    maps = pa.array([[("a", 1.0)]] * len(ROWS), pa.map_(pa.string(), pa.float64()))
    table = with_column("likes", maps).set_column(0, "user", TABLE["user"].dictionary_encode())
    sound, draw, statuses = ipc(table), random.Random(0), Counter()
    assert len(client.scores(sound, Content_Type=ARROW)["score"]) == len(ROWS)
    for _ in range(300):
        body = bytearray(sound)
        for _ in range(2):
            body[draw.randrange(len(body))] = draw.choice([0, 1, 127, 128, 255, draw.randrange(256)])
        statuses[client.post(bytes(body), Content_Type=ARROW).status] += 1
    assert {200, 422} <= statuses.keys() <= {200, 413, 422}


@pytest.mark.parametrize(("job", "path"), [("tasks", "/v1/predict"), ("retrieval", "/v1/recommend")])
def test_requests_generated_from_the_schema(exports, items_file, job, path):
    statuses = Counter()
    with serving(exports(job), items=items_file) as client:
        operation = schemathesis.openapi.from_dict(client.get("/openapi.json").json)[path]["POST"]

        @settings(
            max_examples=25,
            deadline=None,
            database=None,
            derandomize=True,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        )
        @given(operation.as_strategy())
        def send(case):
            response = case.call(base_url=f"http://127.0.0.1:{client.port}")
            operation.validate_response(response)
            statuses[response.status_code] += 1

        send()
    assert {200} <= statuses.keys() <= {200, 413, 422}


def test_the_page_shows_the_columns_and_fetches_nothing_from_elsewhere(client):
    body = client.get("/openapi.json").json["paths"]["/v1/predict"]["post"]["requestBody"]
    tiled, _ = (form["properties"] for form in body["content"]["application/json"]["schema"]["anyOf"])
    assert tiled["user"]["properties"].keys() == USERS[0].keys()
    assert tiled["items"]["items"]["properties"].keys() == ITEMS[0].keys()
    page = client.get("/docs").body.decode()
    assert "//" not in page
    assert [client.get(f"/{link}").status for link in re.findall(r'(?:href|src)="(.*?)"', page)] == [200] * 3


def test_limits_on_size(exports):
    with serving(exports("ranking"), body_bytes=5000, rows=3, upload_seconds=0.5) as client:
        assert len(client.scores(json.dumps({"rows": ROWS[:3]}).ljust(5000))["score"]) == 3
        for answer, cause in [
            (client.post({"rows": ROWS[:4]}), "4 rows are over the limit of 3"),
            (client.post({"user": USERS[0], "items": ITEMS}), "4 items are over the limit of 3"),
            (client.post(ipc(TABLE), Content_Type=ARROW), "12 rows are over the limit of 3"),
            # Neither of these bodies ever ends.
            (client.post(b"", Content_Length="5001"), "5,000 bytes"),
            (
                client.post((b"400\r\n" + b" " * 1024 + b"\r\n") * 5, Transfer_Encoding="chunked"),
                "5,000 bytes",
            ),
        ]:
            assert (answer.status, cause in answer.json["detail"]) == (413, True)
        assert client.post(b"{", Content_Length="2").status == 408
        assert client.figure("rec_requests_total", endpoint="predict", status="413") == 5
        assert client.figure("rec_queue_length") == 0


def test_while_scoring_is_stuck_the_queue_fills_and_the_server_still_answers(exports):
    release = threading.Event()
    with serving(exports("ranking"), queue=2) as client, ThreadPoolExecutor(2) as pool:
        client.watcher.current.model.on_out_of_range = lambda counts: release.wait(30)
        waiting = [pool.submit(client.post, {"rows": ROWS}) for _ in range(2)]
        wait_until(lambda: client.figure("rec_queue_length") == 2, 20)
        refused = client.post({"rows": ROWS})
        assert (refused.status, refused.headers["Retry-After"]) == (503, "1")
        assert "--max-queue" in refused.json["detail"]
        assert client.get("/healthz").status == 200
        release.set()
        assert [each.result().status for each in waiting] == [200, 200]
        assert client.post({"rows": ROWS}).status == 200


def test_the_token(exports):
    with serving(exports("ranking"), token="sesame") as client:
        for header in ("", "sesame", "Bearer", "Bearer sesam", "Bearer sésame", "Basic sesame"):
            assert client.post({"rows": ROWS}, Authorization=header).status == 401
        assert client.post({"user": {}}, "/v1/recommend").status == 401
        assert client.post({"rows": ROWS}, Authorization="bearer sesame").status == 200
        assert client.get("/nowhere").status == 404
        for path in ("/healthz", "/metrics", "/openapi.json"):
            answer = client.get(path)
            assert (answer.status, re.search(b"sesame|nowhere", answer.body)) == (200, None)


def test_a_client_that_is_still_sending_reads_the_cause(exports):
    body = b" " * (16 << 20)  # More than the sockets buffer.
    with serving(exports("ranking"), token="sesame") as client:
        assert client.post(body, Connection="close").status == 401
        answer = client.post(body, Connection="close", Authorization="Bearer sesame")
    assert (answer.status, "--max-body" in answer.json["detail"]) == (413, True)

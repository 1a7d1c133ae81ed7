"""Jobs with every kind of column, and a real server on a thread of this process."""

import json
import threading
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from commands import wait_until
from prometheus_client.parser import text_string_to_metric_families
from toy import HISTORY, JOB, Project, rows

from rec_serve.app import create_app
from rec_serve.limits import Limits
from rec_serve.metrics import Metrics
from rec_serve.server import http_server, listen
from rec_serve.version import Source
from rec_serve.watcher import Watcher

ARROW = "application/vnd.apache.arrow.stream"
LONG_ID = 98765432109876543211
FEATURES = [
    *JOB["features"],
    HISTORY,
    {"name": "liking", "type": "lookup", "map": "user:likes", "key": "item:tags", "separator": "|"},
    {"name": "topics", "type": "id", "weighted": True, "separator": "|", "hash_bucket_size": 20,
     "embedding_dim": 4},
    {"name": "photos", "type": "id", "sequence_length": 3, "value_dim": 0, "separator": "|",
     "hash_bucket_size": 20, "embedding_dim": 4},
    {"name": "size", "type": "raw", "value_dim": 2, "separator": "|"},
]  # fmt: skip
POOLED = {"history": ["photos"], "encoder": {"type": "pooling"}}
SEQUENCES = [{"history": ["history"], "query": ["item"]}, POOLED]
JOBS = {
    "ranking": {"features": [each for each in FEATURES if "sequence_length" not in each]},
    "sequence": {"features": FEATURES, "model": {"type": "din", "hidden_units": [8], "sequences": SEQUENCES}},
    "tasks": {
        "features": FEATURES,
        "data": JOB["data"] | {"label_fields": ["label", "bought"]},
        "model": {"type": "mmoe", "hidden_units": [8], "sequences": SEQUENCES},
    },
    "retrieval": {
        "features": [JOB["features"][0], JOB["features"][1]],
        "data": {"train": "train.parquet", "batch_size": 64},
        "retrieval": {"item_id_field": "item", "user_id_field": "user", "seen_field": "history"},
        "model": {"type": "dssm"},
    },
}

# As a file spells them. The last user and the last two items were not in training.
USERS = [
    {"user": "3", "history": "i1;i7;i4", "likes": "a:2|c:0.5"},
    {"user": None, "history": None, "likes": None},
    {"user": "77", "history": f"{LONG_ID};new", "likes": "z:1"},
]
ITEMS = [
    {"item": "i1", "tags": "a|c", "price": 0.25, "topics": "x:2|y:1", "photos": "p|q;r", "size": "1|2"},
    {"item": "i2", "tags": None, "price": None, "topics": None, "photos": None, "size": None},
    {"item": "42", "tags": "c", "price": 3.0, "topics": "y:0.5", "photos": "q;p|q|r;p", "size": "0.5|4"},
    {"item": str(LONG_ID), "tags": "z|b", "price": 1.0, "topics": "w:1", "photos": "s", "size": "3|3"},
]
ROWS = [user | item for user in USERS for item in ITEMS]


def train(folder, name, *overrides):
    project, table = Project(folder), rows(128)
    for column in ("likes", "topics", "photos", "size"):
        table = table.append_column(column, pa.array([ROWS[n % len(ROWS)][column] for n in range(128)]))
    table = table.append_column("bought", pa.array(np.arange(128) % 2))
    project.write("train", table)
    project.write("eval", table)
    project.define(**JOBS[name])
    project.run(*overrides)
    return project.export


class Answer(NamedTuple):
    status: int
    body: bytes
    headers: object

    @property
    def json(self):
        return json.loads(self.body)


class Client(NamedTuple):
    port: int
    watcher: Watcher | None = None

    def connect(self):
        return closing(HTTPConnection("127.0.0.1", self.port, timeout=60))

    def send(self, method, path, body=None, **headers):
        with self.connect() as connection:
            connection.request(method, path, body, {key.replace("_", "-"): headers[key] for key in headers})
            response = connection.getresponse()
            return Answer(response.status, response.read(), response.headers)

    def get(self, path):
        return self.send("GET", path)

    def post(self, body, path="/v1/predict", **headers):
        return self.send("POST", path, json.dumps(body) if isinstance(body, dict) else body, **headers)

    def scores(self, body, path="/v1/predict", **headers):
        answer = self.post(body, path, **headers)
        assert answer.status == 200, answer.body
        return answer.json

    def figure(self, name, **labels):
        families = text_string_to_metric_families(self.get("/metrics").body.decode())
        samples = (sample for family in families for sample in family.samples)
        return sum(each.value for each in samples if (each.name, each.labels) == (name, labels))


@contextmanager
def serving(export, *, token=None, items=None, item_id=None, **limits):
    metrics = Metrics()
    watcher = Watcher(Source(export, items and str(items), item_id), metrics)
    server = http_server(create_app(watcher, Limits(**limits), metrics, token), Limits(**limits))
    with listen("127.0.0.1", 0) as listener:
        client = Client(listener.getsockname()[1], watcher)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            wait_until(lambda: server.started, 30)
            yield client
        finally:
            server.should_exit = True
            thread.join()


def ipc(table, new=pa.ipc.new_stream, **options):
    sink = pa.BufferOutputStream()
    with new(sink, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write(table)
    return sink.getvalue().to_pybytes()

"""A model scores a value alike however it arrives, and refuses a request that stands for too much."""

from datetime import date

import pyarrow as pa
import pytest
from plugins.serve.served import ARROW, ipc, serving
from toy import JOB, Project, rows

import rec

FEATURES = [
    {"name": "member", "type": "id", "expression": "user:member", "vocab": {}, "embedding_dim": 4},
    {"name": "day", "type": "id", "vocab": {}, "embedding_dim": 4},
    {"name": "pair", "type": "combo", "expression": ["user:history", "tags"], "separator": "|",
     "hash_bucket_size": 50, "embedding_dim": 4},
]  # fmt: skip
TEXT = pa.table(
    {"member": ["True", "False", "True"], "day": ["2026-03-01", "2026-03-01", "2026-03-02"]}
    | {"history": ["i1"] * 3, "tags": ["a"] * 3}
)


class Frame:
    """Offers its rows once, as views of text, and has nothing else."""

    def __init__(self, table):
        views = pa.schema(
            (f.name, pa.string_view() if f.type == pa.string() else f.type) for f in table.schema
        )
        self._reader = table.cast(views).to_reader()

    def __arrow_c_stream__(self, requested_schema=None):
        return self._reader.__arrow_c_stream__(requested_schema)


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("ways_in"))
    table = TEXT.take([0, 1, 2] * 32).append_column("label", rows(96)["label"])
    table.to_pandas().to_csv(project.folder / "train.csv", index=False)
    project.define(features=FEATURES, data={**JOB["data"], "train": "train.csv", "eval": None})
    project.run()
    return project.export


def test_typed_values_score_as_the_text_that_was_trained_on(export):
    model = rec.load_model(export)
    expected = model.predict(TEXT)["score"].to_pylist()
    assert len(set(expected)) == 3
    days = pa.array([date(2026, 3, day) for day in (1, 1, 2)]).cast(pa.timestamp("ns"))
    typed = TEXT.set_column(0, "member", pa.array([True, False, True])).set_column(1, "day", days)
    for given in (typed, typed.to_pandas(), Frame(typed), Frame(TEXT)):
        assert model.predict(given)["score"].to_pylist() == expected
    items = model.encode_items(Frame(typed.slice(1)), "day")
    scores = model.predict(Frame(TEXT.drop(["tags"])), items=items)["score"].to_pylist()
    assert scores == pytest.approx(expected)
    with serving(export) as client:
        records = typed.set_column(1, "day", TEXT["day"]).to_pylist()
        assert client.scores({"rows": records})["score"] == pytest.approx(expected)
        assert client.scores(ipc(typed), Content_Type=ARROW)["score"] == pytest.approx(expected)


def test_a_request_that_would_generate_too_much_is_refused(export):
    many = "|".join(map(str, range(100)))
    with serving(export) as client:
        answer = client.post({"user": {"history": many}, "items": [{"tags": many}] * 3000})
    assert answer.status == 422
    assert "30,000,000 combinations from one batch" in answer.json["detail"]


def test_recommend_takes_any_arrow_stream(exports):
    model = rec.load_model(exports("retrieval"))
    users = pa.table({"user": ["3", "4"], "history": ["i1;i2", None]})
    assert model.recommend(Frame(users)).to_pylist() == model.recommend(users).to_pylist()

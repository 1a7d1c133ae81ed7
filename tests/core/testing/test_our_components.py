"""Our own components keep their contracts. A model or a loss is checked as soon as it is installed."""

import json

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

import rec
from rec.plugins.registry import Plugins
from rec.testing import check_feature, check_loss, check_model, check_reader, check_writer

COUNT = 2000
ROWS = pa.table(
    {
        "n": range(COUNT),
        "price": [n / 4 if n % 7 else None for n in range(COUNT)],
        "text": [f'é "{n}",\n{"x" * 100}' for n in range(COUNT)],
    }
)
BAR = {"separator": "|"}
FEATURES = {
    "id": ({"vocab_list": ["a", "b"], **BAR}, {"x": ["b|a", "z", None]}, [[3, 2], [1], []]),
    "raw": ({"value_dim": 2, "default_value": -1, **BAR}, {"x": ["5|1.5", None]}, [[5, 1.5], [-1, -1]]),
    "time": ({"part": "weekday"}, {"x": ["2024-03-31", "2024-04-01", None]}, [[7], [1], [0]]),
    "combo": (
        {"expression": ["a", "b"], "vocab_list": ["p_q", "p_r"]},
        {"a": ["p", "s", None], "b": [["q", "r"], ["q"], ["q"]]},
        [[2, 3], [1], []],
    ),
    "bool_mask": (
        {"expression": ["a", "b"], "num_buckets": 9, **BAR},
        {"a": ["1|2|3", "4"], "b": ["1|0|1", "0"]},
        [[1, 3], []],
    ),
    "expr": ({"expression": "a*b", "variables": ["a", "b"]}, {"a": [2, 3], "b": [0.5, 4]}, [[1], [12]]),
    "lookup": ({"map": "a", "key": "b", **BAR}, {"a": ["p:3|q:4", "p:3"], "b": ["q|p", "r"]}, [[7], [0]]),
    "match": (
        {"nested_map": "a", "pkey": "b", "skey": "c"},
        {"a": ["s^r:1,b:2|h^r:5", "h^r:5"], "b": ["s", "h"], "c": ["b", "r"]},
        [[2], [5]],
    ),
    "kv_dot_product": (
        {"query": "a", "document": "b", **BAR},
        {"a": ["p:0.5|q:2", "p:1"], "b": ["q|p:3", "r"]},
        [[3.5], [0]],
    ),
    "combine": ({"value_map": {"p": 1, "q": 5}, "combiner": "mean", **BAR}, {"x": ["p|q", "r"]}, [[3], [0]]),
    "overlap": (
        {"query": "a", "title": "b", "method": "query_common_ratio", **BAR},
        {"a": ["p|q", "p", None], "b": ["r|q", "p", "p"]},
        [[0.5], [1], [0]],
    ),
    "tokenize": ({"vocab_file": "words.json"}, {"x": ["red shoes", "blue", None]}, [[1, 2], [0], []]),
    "sequence": (
        {"sequence_length": 2, "features": [{"name": "item", "type": "id", "num_buckets": 9}]},
        {"x__item": ["4;5;6", "7"]},
        [[[4], [5]], [[7]]],
    ),
}
WORDS = {"type": "WordLevel", "unk_token": "?", "vocab": {"?": 0, "red": 1, "shoes": 2}}
LOSS_OPTIONS = {
    "jrc": {"grouping_key": "session"},
    "tzrec_jrc": {"grouping_key": "session"},
    "softmax_cross_entropy": {"num_classes": 3},
    "sum": {"losses": ["binary_cross_entropy", "focal"]},
}


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_file_readers(tmp_path, suffix):
    pyarrow.csv.write_csv(ROWS, tmp_path / "rows.csv")
    pq.write_table(ROWS, tmp_path / "rows.parquet", row_group_size=300)
    check_reader(tmp_path / f"rows.{suffix}", ROWS)


@pytest.mark.parametrize("suffix", ["csv", "csv.gz", "parquet"])
def test_file_writers(tmp_path, suffix):
    check_writer(lambda name: tmp_path / f"{name}.{suffix}", ROWS[:20])


@pytest.mark.parametrize("name", [x.name for x in Plugins().offers("rec.features") if x.origin == "rec-core"])
def test_features(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tokenizer = {"version": "1.0", "pre_tokenizer": {"type": "Whitespace"}, "model": WORDS}
    (tmp_path / "words.json").write_text(json.dumps(tokenizer))
    options, columns, expected = FEATURES[name]
    check_feature({"name": "x", "type": name, **options}, columns, expected)


@pytest.mark.parametrize("name", Plugins().names("rec.losses"))
def test_losses(name):
    check_loss({"type": name, **LOSS_OPTIONS.get(name, {})})


EVENTS = {"history": ["history"], "times": "numbers", "actions": {"feature": "numbers", "masks": [1, 2]}}
TRANSDUCERS = {
    "dlrm_hstu": {"candidates": ["candidates"], **EVENTS},
    "ultra_hstu": {"candidates": ["candidates"], "channels": [EVENTS, {"history": ["history"]}]},
    "hstu_match": EVENTS,
}


def is_network(name):
    """The other models are checked through their tasks."""
    return issubclass(Plugins().load("rec.models", name), rec.BaseModel) and name != "rq_vae"


@pytest.mark.parametrize("name", list(filter(is_network, Plugins().names("rec.models"))))
def test_models(name):
    if name in TRANSDUCERS:
        check_model({"type": name, **TRANSDUCERS[name]})
    elif "history" in Plugins().load("rec.models", name).Config.model_fields:
        check_model({"type": name, "history": ["history"]})
    else:
        query = "user" if name in ("dssm", "dat") else "item"
        check_model({"type": name, "sequences": [{"history": ["history"], "query": [query]}]})

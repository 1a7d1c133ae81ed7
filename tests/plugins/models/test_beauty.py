"""The retrieval example's split and jobs. Their quality is measured by benchmarks/retrieval.py."""

import csv
import runpy
from itertools import pairwise
from pathlib import Path

import pytest
import yaml

import rec

EXAMPLE = Path(__file__).resolve().parents[3] / "examples/beauty"
MODELS = yaml.safe_load((EXAMPLE / "models.yaml").read_text())
LONG = [f"i{number}" for number in range(120)]


@pytest.fixture
def data(tmp_path, monkeypatch):
    (tmp_path / "log").write_text(f"long {' '.join(LONG)}\n\nfour a b c d\nshort b a\n")
    runpy.run_path(str(EXAMPLE / "prepare.py"))["main"](tmp_path / "log", tmp_path)
    monkeypatch.setenv("DATA", str(tmp_path))
    return tmp_path


def test_each_step_is_trained_on_once_and_the_last_two_never(data):
    def rows(name):
        return list(csv.DictReader((data / name).read_text().splitlines()))

    def in_time_order(name):
        return [[*row["history"].split(";")[::-1], row["item"]] for row in rows(name)]

    steps = sorted([*pairwise(LONG[:-2]), ("a", "b"), ("b", "a")])
    assert sorted(step for items in in_time_order("train.csv") for step in pairwise(items)) == steps
    assert sorted(tuple(items[-2:]) for items in in_time_order("prefixes.csv")) == steps
    assert in_time_order("valid.csv") == [LONG[:-1], ["a", "b", "c"]]
    assert in_time_order("test.csv") == [LONG, ["a", "b", "c", "d"]]
    limit = rec.load_job(EXAMPLE / "job.yaml").features[1].sequence_length
    assert max(map(len, in_time_order("train.csv"))) == limit + 1
    weights = dict.fromkeys([*LONG, "c", "d"], "1") | {item: "2" for _, item in steps}
    assert {row["item"]: row["weight"] for row in rows("items.csv")} == weights


@pytest.mark.parametrize("name", MODELS)
def test_each_variant_is_the_model_that_it_says_and_trains(data, name):
    job = rec.load_job(
        EXAMPLE / "job.yaml", [*MODELS[name], f"model_dir={data / 'run'}", "train.num_steps=1"]
    )
    assert job.model.type == name
    assert rec.run(job).metrics.keys() >= {"hit_rate@10", "ndcg@10"}

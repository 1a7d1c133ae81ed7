"""The examples' jobs and scripts. Their quality is measured by benchmarks/quality.py."""

import csv
import gzip
import runpy
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import yaml

import rec

EXAMPLES = Path(__file__).resolve().parents[3] / "examples"
FRAPPE_MODELS = yaml.safe_load((EXAMPLES / "frappe/models.yaml").read_text())


def prepare(name, source, target):
    runpy.run_path(str(EXAMPLES / name / "prepare.py"))["main"](source, target)


def steps_trained(name, folder):
    job = rec.load_job(EXAMPLES / name / "job.yaml", [f"model_dir={folder / 'run'}", "train.num_steps=1"])
    return rec.run(job).step


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.setenv("DATA", str(tmp_path / "data"))
    return tmp_path / "data"


def test_movielens_is_joined_with_earlier_films_only(tmp_path, data):
    (tmp_path / "u.genre").write_text("Action|0\nDrama|1\n\n")
    (tmp_path / "u.user").write_text("1|24|M|writer|85711\n")
    films = [f"{film}|Été|01-Jan-19{70 + film}||url|{film % 2}|1\n" for film in range(1, 21)]
    (tmp_path / "u.item").write_text("".join(films), encoding="latin-1")
    (tmp_path / "u.data").write_text(
        "".join(f"1\t{film}\t{film % 5 + 1}\t{100 - film}\n" for film in range(1, 21))
    )
    prepare("movielens", tmp_path, data)

    train, valid = (
        list(csv.DictReader((data / name).read_text().splitlines())) for name in ("train.csv", "valid.csv")
    )
    assert (len(train), len(valid), len({row["item_id"] for row in train + valid})) == (16, 2, 18)
    for row in train + valid:
        film = int(row["item_id"])
        assert row["history"] == ";".join(map(str, range(film + 1, 21)))
        assert (row["release_year"], row["liked"]) == (str(1970 + film), str(int(film % 5 >= 3)))
        assert row["genres"] == ("Action|Drama" if film % 2 else "Drama")
    assert steps_trained("movielens", tmp_path) == 1


def test_census_holds_out_a_fifth_and_drops_the_labels_columns(tmp_path, data):
    def line(row):
        marital, income = "Never married" if row % 3 else "Widowed", "50000+." if row % 2 else "- 50000."
        return ", ".join([str(row), *["0"] * 6, marital, *["0"] * 33, income]) + "\n"

    text = "".join(map(line, range(50)))
    (tmp_path / "census-income.test").write_text(text)
    (tmp_path / "census-income.test.gz").write_bytes(gzip.compress(text.encode()))
    prepare("census", tmp_path, data)

    train, valid = (pq.read_table(data / name).to_pylist() for name in ("train.parquet", "valid.parquet"))
    assert len(valid) == 10
    assert sorted((int(row["age"]), row["income"], row["marital"]) for row in train + valid) == [
        (row, bool(row % 2), bool(row % 3)) for row in range(50)
    ]
    assert not {"income_class", "marital_status"} & train[0].keys()
    assert steps_trained("census", tmp_path) == 1


@pytest.mark.parametrize("name", FRAPPE_MODELS)
def test_each_frappe_variant_is_the_model_that_it_says(data, name):
    assert rec.load_job(EXAMPLES / "frappe/job.yaml", FRAPPE_MODELS[name]).model.type == name


def test_the_reference_job_with_histories_loads_as_it_is(shared, monkeypatch, tmp_path):
    monkeypatch.setenv("WORKLOADS", str(tmp_path))
    (sequence,) = rec.load_job(shared / "jobs/histories.yaml").model.sequences
    assert (sequence.query, sequence.encoder.hidden_units) == (["item_id", "category"], [64, 32])

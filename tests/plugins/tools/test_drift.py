"""`rec drift`, on a log whose rows come in clumps by user, and the statistics that it reads."""

import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from toy import HISTORY, JOB, Project

import rec
import rec.export.statistics

NOW = 1_700_000_000
FEATURES = [
    {"name": "user", "type": "id", "expression": "user:user", "vocab": {"min_count": 1}, "embedding_dim": 4},
    {"name": "age", "type": "raw", "expression": "user:age"},
    {"name": "item", "type": "id", "num_buckets": 300, "embedding_dim": 4},
    {"name": "page", "type": "id", "hash_bucket_size": 5000, "embedding_dim": 4},
    {"name": "coupon", "type": "id", "hash_bucket_size": 50, "embedding_dim": 4},
    {"name": "price", "type": "raw", "normalizer": "method=log10,threshold=0.01,default=-2"},
    {"name": "cost", "type": "raw", "boundaries": [5, 10, 50], "embedding_dim": 4},
    {"name": "refund", "type": "raw"},
    {"name": "sent", "type": "raw"},
    {"name": "weekday", "type": "time", "expression": "item:sent", "part": "weekday", "unit": "s",
     "embedding_dim": 4},
]  # fmt: skip


def log(count, seed, *, users=None, start=NOW - 30 * 86400, days=30):
    """Nearly every page is new, a tenth of the users are, and few rows have a coupon."""
    random = np.random.default_rng(seed)
    if users is None:
        users = np.where(random.random(count) < 0.1, random.integers(10**5, 10**6, count), 0)
        users = np.where(users, users, random.integers(1000, 1500, count))
    price = random.lognormal(2.5, 1, count).round(2)
    return pa.table(
        {
            "user": users.astype(str),
            "age": 18 + users * 7919 % 60,
            "item": random.integers(0, 300, count),
            "page": random.integers(0, 10**12, count).astype(str),
            "coupon": pa.array(random.choice(["spring", "vip"], count), mask=random.random(count) < 0.97),
            "price": price,
            "cost": price / 2,
            "refund": np.where(random.random(count) < 0.04, random.uniform(5, 50, count), 0),
            "sent": start + random.integers(0, days * 86400, count),
            "label": (random.random(count) < 0.2 + 0.4 * (users % 2)).astype(int),
        }
    )


def today(count, seed, **options):
    return log(count, seed, start=NOW, days=1, **options)


def with_column(rows, name, values):
    return rows.set_column(rows.column_names.index(name), name, values)


def prefixed(rows, name):
    return with_column(rows, name, pc.binary_join_element_wise("id_", rows[name].cast(pa.string()), ""))


def times(rows, name, factor):
    return with_column(rows, name, pc.multiply(rows[name], factor))


def train(folder, **data):
    project = Project(folder)
    project.write("train", log(12_000, 0).sort_by("price"))
    project.write("eval", log(2000, 1))
    project.define(features=FEATURES, data=JOB["data"] | {"batch_size": 1024} | data)
    project.run("train.num_epochs=2")
    return project


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    return train(tmp_path_factory.mktemp("shop"))


@pytest.fixture
def moved(cli, tmp_path):
    """The signals that trip the gate for some rows, by feature."""

    def run(export, rows, *flags):
        pq.write_table(rows, tmp_path / "new.parquet")
        status, printed = cli(
            "drift", export, "--input", tmp_path / "new.parquet", "--gate", "--json", *flags
        )
        assert status in (0, 3), printed
        found = {}
        for each in (each for each in json.loads(printed)["signals"] if each["moved"]):
            found.setdefault(each["feature"], set()).add(each["signal"])
        assert status == (3 if found else 0)
        return found

    return run


@pytest.mark.parametrize(
    ("change", "feature", "signal"),
    [
        (lambda rows: prefixed(rows, "user"), "user", "unknown"),
        (lambda rows: prefixed(rows, "item"), "item", "unknown"),
        (lambda rows: prefixed(rows, "page"), "page", "spelling"),
        (lambda rows: with_column(rows, "age", pa.nulls(len(rows), pa.int64())), "age", "nulls"),
        (lambda rows: with_column(rows, "coupon", pa.repeat("", len(rows))), "coupon", "nulls"),
        (lambda rows: with_column(rows, "user", pa.repeat("undefined", len(rows))), "user", "spelling"),
        (lambda rows: times(rows, "price", 100), "price", "distance"),
        (lambda rows: times(rows, "cost", 100), "cost", "distance"),
        (lambda rows: times(rows, "refund", 100), "refund", "distance"),
        (lambda rows: prefixed(rows, "cost"), "cost", "unreadable"),
        (lambda rows: times(rows, "sent", 1000), "sent", "distance"),
    ],
)
def test_a_changed_column_trips_the_gate_and_is_named(shop, moved, change, feature, signal):
    found = moved(shop.export, change(today(2000, 2)))
    assert signal in found[feature]
    assert found.keys() - {"scores:score", "weekday"} == {feature}


def test_twenty_samples_of_unchanged_rows_pass(shop, moved):
    random = np.random.default_rng(0)
    for seed, count in enumerate([1, 2, 5, 10, 30, 100, 300, 1000, 3000, 10_000]):
        assert moved(shop.export, today(count, 10 + seed)) == {}
        assert moved(shop.export, shop.train_rows.take(random.choice(12_000, count, replace=False))) == {}


def test_many_rows_of_few_users_pass_and_yet_show_cents(shop, moved):
    for count in (1, 3, 10, 40):
        rows = today(
            25 * count, count, users=np.random.default_rng(count).integers(1000, 1500, count).repeat(25)
        )
        assert moved(shop.export, rows) == {}
    assert "price" in moved(shop.export, times(rows, "price", 100))


def test_a_trivial_difference_passes_in_any_number_of_rows(shop):
    drift = rec.Drift(rec.load_model(shop.export))
    rows = times(today(20_000, 3), "price", 1.05)
    counts = drift.count(rows)
    counts = sum([counts] * 49, counts)
    assert counts.rows == 1_000_000
    assert not any(each.moved for each in drift.compare(counts))


def test_shares_are_those_of_the_rows(shop):
    drift, rows = rec.Drift(rec.load_model(shop.export)), today(500, 4)
    signals = {(each.feature, each.signal): each for each in drift.compare(drift.count(rows))}
    known = pc.is_in(rows["user"], shop.train_rows["user"].combine_chunks())
    assert signals["user", "unknown"].share == pytest.approx(1 - np.mean(known))
    assert signals["coupon", "nulls"].share == pytest.approx(rows["coupon"].null_count / 500)
    assert signals["coupon", "nulls"].usual_share == pytest.approx(0.97, abs=0.01)


def test_flags_loosen_the_gate(shop, moved, cli, tmp_path):
    rows = times(today(2000, 5), "cost", 2)
    assert "cost" in moved(shop.export, rows)
    assert "cost" not in moved(shop.export, rows, "--ignore", "cost")
    assert moved(shop.export, rows, "--threshold", "0.6") == {}
    assert moved(shop.export, rows.append_column("shop", pa.array([1, 2] * 1000)), "--by", "shop") == {}
    status, printed = cli("drift", shop.export, "--input", tmp_path / "new.parquet")
    assert status == 0
    assert "Moved: cost" in printed


def test_without_held_out_rows_fresh_ids_pass_and_scores_are_not_judged(tmp_path, moved):
    export = train(tmp_path, eval=None).export
    assert moved(export, today(5000, 6)) == {}
    assert moved(export, prefixed(today(500, 6), "user")).keys() == {"user"}


def test_a_large_sorted_source_is_sampled_all_over(tmp_path, moved, monkeypatch):
    monkeypatch.setattr(rec.export.statistics, "_READ_BYTES", 200_000)
    project, rows = Project(tmp_path), log(14_000, 7).sort_by("price")
    (tmp_path / "parts").mkdir()
    for start in range(0, 14_000, 200):
        pyarrow.csv.write_csv(rows[start : start + 200], tmp_path / "parts" / f"{start:05}.csv")
    project.define(features=FEATURES, data={"train": "parts/*.csv", "label_fields": ["label"]})
    project.run("train.num_steps=1")
    assert moved(project.export, today(5000, 8)) == {}
    assert moved(project.export, rows[:2000]).keys() == {"price", "cost"}


def test_the_statistics_quote_no_value(shop):
    text = (shop.export / "statistics.json").read_text()
    assert "statistics.json" in shop.manifest()["checksums"]
    assert "spring" not in text
    assert not {*json.loads(text)["features"]["age"]["edges"]} & {*shop.train_rows["age"].to_pylist()}


def test_what_cannot_be_compared_never_passes(shop, cli, tmp_path):
    old = next(Path(__file__).parents[2].glob("core/formats/**/export.json")).parent
    for export, rows, flags, message in [
        (shop.export, today(5, 0).drop_columns("price"), [], "no column 'price'"),
        (shop.export, today(5, 0)[:0], [], "no rows"),
        (shop.export, today(5, 0), ["--ignore", "prize"], "no feature 'prize'"),
        (old, today(5, 0), [], "has no statistics"),
    ]:
        pq.write_table(rows, tmp_path / "new.parquet")
        status, printed = cli("drift", export, "--input", tmp_path / "new.parquet", "--gate", *flags)
        assert status == 2
        assert message in printed


def test_a_later_export_does_without_the_training_files(finished, cli):
    statistics = finished.export / "statistics.json"
    first = statistics.read_bytes()
    shutil.rmtree(finished.export)
    assert cli("export", finished.job_file)[0] == 0
    assert statistics.read_bytes() == first
    (finished.folder / "train.parquet").unlink()
    assert cli("export", finished.job_file, "export.tables=int8")[0] == 0
    assert statistics.read_bytes() == first
    shutil.rmtree(finished.export)
    status, printed = cli("export", finished.job_file)
    assert status == 0
    assert "no statistics" in printed
    assert len(rec.load_model(finished.export).predict(finished.eval_rows)) == 200


def test_a_later_export_takes_no_statistics_from_rows_that_have_changed(finished, cli):
    shutil.rmtree(finished.export)
    finished.write("train", times(finished.train_rows, "price", 100))
    status, printed = cli("export", finished.job_file)
    assert (status, "train.parquet has changed" in printed) == (0, True), printed
    assert not (finished.export / "statistics.json").exists()


RETRIEVAL = {"item_id_field": "item", "user_id_field": "user", "seen_field": "history"}
PAIRS = {"train": "train.parquet", "eval": "eval.parquet"}


@pytest.mark.parametrize(
    ("keys", "column"),
    [
        ({"model": {"type": "lightgbm", "num_trees": 5}, "train": {"report": False}}, "item"),
        ({"model": "mmoe", "data": JOB["data"] | {"label_fields": ["label", "bought"]}}, "item"),
        (
            {
                "model": "dssm",
                "features": [*JOB["features"][:2], HISTORY],
                "data": PAIRS,
                "retrieval": RETRIEVAL,
            },
            "history",
        ),
        (
            {
                "model": "item_knn",
                "features": [],
                "data": PAIRS,
                "retrieval": RETRIEVAL,
                "train": {"report": False},
            },
            "history",
        ),
    ],
)
def test_other_kinds_of_model(project, moved, cli, tmp_path, keys, column):
    for name in ("train", "eval"):
        project.replace(name, "bought", getattr(project, f"{name}_rows")["label"])
    project.define(**keys)
    project.run()
    rows = project.eval_rows
    assert moved(project.export, rows) == {}
    assert any(name.startswith("scores:") for name in rec.Drift(rec.load_model(project.export)).names)
    found = moved(project.export, with_column(rows, column, pc.replace_substring(rows[column], "i", "no_i")))
    assert column in found
    if keys["model"] == "item_knn":  # It knows no neighbour of any of these items.
        signals = json.loads(cli("drift", project.export, "--input", tmp_path / "new.parquet", "--json")[1])
        assert signals["signals"][-1]["feature"] == "scores:score"
        assert signals["signals"][-1]["distance"] > 0.5

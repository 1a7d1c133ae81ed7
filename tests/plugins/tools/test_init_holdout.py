"""`rec init`: which rows the job trains, evaluates and tests on."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import rec
from rec_tools.init import profile, source

ROWS = 1000
RANDOM = np.random.default_rng(0)
LOG = pd.DataFrame(
    {"row": range(ROWS), "y": RANDOM.integers(2, size=ROWS)}
    | {name: RANDOM.integers(60, size=ROWS) for name in ("user_id", "item_id")}
)
TIMES = pd.date_range("2024-01-01", periods=ROWS, freq="3h")
SECONDS = TIMES.as_unit("s").astype("int64")
LATEST = (list(range(700)), list(range(700, 850)), list(range(850, ROWS)))


@pytest.fixture
def init(cli, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)

    def run(frame, *options, path="log.csv"):
        frame.to_csv(path, index=False) if path.endswith(".csv") else frame.to_parquet(path)
        status, printed = cli("init", path, "--label=y", *options)
        assert status == 0, printed
        return rec.load_job(
            "job.yaml", ["train.report=false", "train.tensorboard=false", "train.num_epochs=2"]
        ), printed

    return run


def parts_of(job):
    readers = (
        each.component(each, columns=["row"]) for each in (job.data.train, job.data.eval, job.data.test)
    )
    return tuple(
        sorted(int(row) for rows in reader.to_batches(ROWS) for row in rows["row"].to_pylist())
        for reader in readers
    )


@pytest.mark.parametrize(
    ("name", "cells", "path"),
    [
        ("timestamp", TIMES, "log.csv"),
        ("seen", TIMES.tz_localize("Asia/Tokyo"), "log.parquet"),
        ("event_time", TIMES.strftime("%F %T UTC"), "log.csv"),
        ("created_at", TIMES.strftime("%F %T +0100"), "log.csv"),
        ("ts", TIMES.strftime("%F %T.5 +0000 UTC"), "log.csv"),
        ("Datum", TIMES.strftime("%d.%m.%Y %H:%M"), "log.csv"),
        ("hour", TIMES.strftime("%y%m%d%H"), "log.csv"),
        ("clicktime", SECONDS * 1000, "log.parquet"),
        ("zeit", SECONDS + 0.5, "log.csv"),
        ("timestamp", np.arange(ROWS) * 3, "log.csv"),
    ],
)
def test_the_latest_rows_are_held_out(init, name, cells, path):
    job, printed = init(LOG.assign(**{name: cells}).sample(frac=1, random_state=0), path=path)
    assert parts_of(job) == LATEST
    assert f"latest rows by {name}" in printed


def test_a_time_that_is_excluded_still_orders_the_rows(init):
    job, _ = init(LOG.assign(ts=SECONDS), "--exclude=ts")
    assert parts_of(job) == LATEST
    assert {each.input.column for each in job.features} == {"user_id", "item_id"}


def test_a_few_rows_without_a_time_are_trained_on(init):
    assert parts_of(init(LOG.assign(ts=TIMES.where(LOG["row"] != 5)))[0]) == LATEST


def test_a_sorted_file_larger_than_the_sample_is_cut_by_all_its_rows(init, monkeypatch):
    monkeypatch.setattr(source, "_BATCH", 64)
    monkeypatch.setattr(profile, "SAMPLE_ROWS", 200)
    trained, evaluated, tested = parts_of(init(LOG.assign(ts=SECONDS))[0])
    assert trained + evaluated + tested == list(range(ROWS))
    assert [len(evaluated), len(tested)] == pytest.approx([150, 150], abs=50)


ATTRIBUTES = {
    "birthdate": TIMES[::-1],
    "release_date": TIMES[::-1],
    "created_at": TIMES[LOG["user_id"]],
    "geburtstag": pd.date_range("1950-01-01", periods=ROWS, freq="20D"),
}


def test_dates_of_users_and_items_are_not_event_times(init):
    assert parts_of(init(LOG.assign(**ATTRIBUTES, bought=TIMES.date))[0])[2] == list(range(848, ROWS))


@pytest.mark.parametrize(
    ("columns", "reason"),
    [
        ({"ts": [*TIMES[1:].astype(str), "soon"]}, "not every value of ts"),
        (ATTRIBUTES, "no column says when"),
        ({"day": ["2024-03-01", "2024-03-02"] * 500}, "the times in day are too few"),
        ({"day": ["2024-03-01"] * 998 + ["2024-03-02", "2024-03-03"]}, "the times in day are too few"),
        ({"day": [f"{row % 9 + 1}/2/2024" for row in range(ROWS)]}, "day and month could change places"),
    ],
)
def test_without_usable_times_it_hashes_and_says_why(init, columns, reason):
    job, printed = init(LOG.assign(**columns))
    parts = parts_of(job)
    assert sorted(row for part in parts for row in part) == list(range(ROWS))
    assert list(map(len, parts)) == pytest.approx([700, 150, 150], abs=40)
    assert job.data.holdout.fraction
    assert reason in printed
    assert reason in Path("job.yaml").read_text()


def test_the_result_is_measured_on_rows_that_did_not_choose_the_epoch(init):
    job, _ = init(LOG)
    assert job.train.early_stopping
    result = rec.run(job)
    tested = LOG.iloc[parts_of(job)[2]]
    scores = np.asarray(rec.load_model(result.export_dir).predict(tested)["score"])
    auc = (scores[tested["y"] == 1, None] > scores[tested["y"] == 0]).mean()
    assert result.metrics["auc"] == pytest.approx(auc, abs=0.005)


def test_the_rows_of_eval_do_not_choose_the_epoch(init):
    LOG.assign(row=LOG["row"] + ROWS, ts=SECONDS + 10**8).to_csv("later.csv", index=False)
    job, _ = init(LOG.assign(ts=SECONDS), "--eval=later.csv")
    assert job.train.early_stopping
    assert parts_of(job) == (list(range(850)), list(range(850, ROWS)), list(range(ROWS, 2 * ROWS)))


@pytest.mark.parametrize(("step", "has_month"), [("3h", False), ("17h", True)])
def test_the_month_is_a_feature_only_where_the_log_spans_a_year(init, step, has_month):
    job, _ = init(LOG.assign(timestamp=pd.date_range("2024-01-01", periods=ROWS, freq=step)))
    parts = {feature.part for feature in job.features if feature.type == "time"}
    assert parts == {"hour", "weekday"} | ({"month"} if has_month else set())

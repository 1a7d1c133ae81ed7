"""The counting models through the commands, from a job with no features."""

import csv
import gzip
import json
import runpy
from collections import Counter
from datetime import date
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from plugins.serve.served import serving

import rec
import rec.task
from rec_models.counts import ease

EXAMPLES = Path(__file__).resolve().parents[4] / "examples"
_rng = np.random.default_rng(0)
WALKS = {
    f"u{n}": [f"i{(start + step) % 20}" for step in range(7)]
    for n, start in enumerate(_rng.integers(20, size=40))
}
RETRIEVAL = {"item_id_field": "item", "user_id_field": "user", "seen_field": "history", "exclude_seen": True}


def write(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)


def read(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def steps(targets, length=99):
    rows = [
        [user, items[at], ";".join(items[:at][::-1][:length])]
        for user, items in WALKS.items()
        for at in targets
    ]
    return [["user", "item", "history"], *rows]


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "train.csv", steps(range(1, 6), 2))
    write(tmp_path / "eval.csv", steps([6]))
    data = {"train": "train.csv", "eval": "eval.csv"}
    options = {"model_dir": "run", "data": data, "retrieval": RETRIEVAL, "metrics": ["hit_rate@2"]}
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(options | {"model": {"type": "popular"}}))
    return tmp_path / "job.yaml"


def scores(job, *overrides, history=""):
    model = rec.load_model(rec.run(rec.load_job(job, overrides)).export_dir)
    found = model.recommend(pa.table({"history": [history]}), k=99)
    return dict(zip(found["item"].to_pylist(), found["score"].to_pylist(), strict=True))


@pytest.mark.parametrize("name", ["popular", "item_knn", "ease"])
def test_every_command_gives_the_lists_that_were_measured(job, tmp_path, cli, name):
    model, export = f"model.type={name}", tmp_path / "run/export"
    hit_rate = rec.run(rec.load_job(job, [model])).metrics["hit_rate@2"]
    assert (hit_rate > 0.5) == (name != "popular")
    for command in ("check", "export", "eval"):
        status, printed = cli(command, job, model)
        assert status == 0, printed
    assert json.JSONDecoder().raw_decode(printed)[0]["metrics"]["hit_rate@2"] == hit_rate

    status, printed = cli(
        "recommend", export, "--input", tmp_path / "eval.csv", "--output", tmp_path / "top.csv", "-k", 2
    )
    assert status == 0, printed
    top = read(tmp_path / "top.csv")
    assert sum(row["item"] == WALKS[row["user"]][-1] for row in top) / len(WALKS) == pytest.approx(hit_rate)
    assert not any(row["item"] in WALKS[row["user"]][:-1] for row in top)

    rows = [{"history": WALKS["u0"][-2::-1]}, {"history": ["unknown"]}, {"history": None}]
    with serving(export) as client:
        served = client.scores({"rows": rows, "k": 2}, "/v1/recommend")["item"]
    assert served[:2] == [row["item"] for row in top if row["user"] == "u0"]
    assert served[2:4] == served[4:]
    counts = Counter(item for items in WALKS.values() for item in items[:6])
    assert [counts[item] for item in served[4:]] == [count for _, count in counts.most_common(2)]


def test_the_shape_of_the_rows_does_not_change_the_model(job, tmp_path):
    write(tmp_path / "windows.csv", steps([5]))
    first = scores(job, "model.type=item_knn", history="i4;i3")
    second = scores(job, "model.type=item_knn", "data.train=windows.csv", "model_dir=other", history="i4;i3")
    assert first == pytest.approx(second)


@pytest.mark.parametrize(("is_positive", "expected"), [(False, [0, 2, 0]), (True, [1, 2, 0])])
def test_labels_and_weights_say_what_counts(job, tmp_path, is_positive, expected):
    rows = [["user", "item", "history", "y", "w"], ["u", "b", "a", 1, 2], ["u", "c", "b;a", 0, 1]]
    write(tmp_path / "train.csv", rows)
    options = ["data.label_fields=[y]", "data.sample_weight_fields=[w]", "data.eval=null", "metrics=[]"]
    found = scores(job, *options, f"retrieval.positive_histories={is_positive}")
    assert [found[item] for item in "abc"] == expected


@pytest.mark.parametrize(
    "times",
    [
        [10, 6, 8],
        ["10", "6", "8.0"],
        ["2024-03-05", "2024-03-01 00:00", "2024-03-03T00:00:00"],
        ["2024-03-05T01:00:00+01:00", "2024-03-01T00:00:00Z", "2024-03-03T00:00:00Z"],
        [date(2024, 3, 5), date(2024, 3, 1), date(2024, 3, 3)],
    ],
)
def test_a_half_life_is_in_days_or_in_the_unit_of_numbers(job, tmp_path, times):
    pq.write_table(
        pa.table({"user": [1, 2, 3], "item": ["a", "b", "b"], "at": times}), tmp_path / "t.parquet"
    )
    found = scores(job, "data.train=t.parquet", "model={type: popular, half_life: 2, time_field: at}")
    assert found == pytest.approx({"a": 1, "b": 0.75})


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model={type: popular, half_life: 2, time_field: user}"], "ISO 8601"),
        (["model={type: popular, half_life: 2, time_field: absent}"], "absent"),
        (["model={type: popular, time_field: user}"], "no effect without a half_life"),
        (["model={type: item_knn, content_weight: 1}"], "need text_fields"),
        (["model={type: item_knn, text_fields: [absent]}"], "absent"),
        (["model.type=ease", "retrieval.user_id_field=null"], "user_id_field"),
        (["model.type=ease", "retrieval.seen_field=null", "retrieval.exclude_seen=false"], "from a history"),
        (["model.type=ease", "retrieval.item_id_delim='|'"], "is taken for one item"),
        (["model.type=ease", "retrieval.eval_negatives=5"], "no effect on ease"),
        (["data.shuffle=true"], "no effect on popular"),
        (["data.drop_remainder=true"], "no effect on popular"),
        (["model.type=item_knn", "data.eval=null", "data.holdout=0.3"], "holdout"),
    ],
)
def test_a_job_that_cannot_be_right_is_refused(job, cli, overrides, message):
    status, printed = cli("run", job, *overrides)
    assert status == 2, printed
    assert message in " ".join(printed.split())


def example(name, job, data, monkeypatch, *arguments):
    runpy.run_path(str(EXAMPLES / name / "prepare.py"))["main"](arguments[0], data, *arguments[1:])
    monkeypatch.setenv("DATA", str(data))
    return rec.run(rec.load_job(EXAMPLES / name / job, [f"model_dir={data / 'run'}"]))


def test_the_beauty_example_finds_new_items_by_their_titles(tmp_path, monkeypatch, put):
    """No user's last two items are trained on, and each is named like the user's third."""
    log = put("log", "".join(f"u{n} a{n} b{n} c{n} d{n} e{n}\n" for n in range(30)))
    write(
        tmp_path / "titles.csv",
        [["item", "title"], *([f"{x}{n}", f"Soap &amp; oil{n}"] for n in range(30) for x in "cde")],
    )
    attributes = put("attributes.json", json.dumps({"a0": [1, 2]}))
    result = example(
        "beauty", "item_knn.yaml", tmp_path / "with", monkeypatch, log, tmp_path / "titles.csv", attributes
    )
    assert result.metrics["hit_rate@10"] == 1
    items = read(tmp_path / "with/items.csv")
    assert (items[0]["attributes"], items[2]["title"]) == ("1;2", "Soap & oil0")
    assert (
        example("beauty", "item_knn.yaml", tmp_path / "without", monkeypatch, log).metrics["hit_rate@10"] == 0
    )


def test_the_movielens_example_measures_whole_sets_of_items(tmp_path, monkeypatch, put):
    put("train.txt", "0 1 2\n1 1 2 3\n2 3 4\n")
    put("test.txt.gz", gzip.compress(b"0 3 9\n1\n"))
    assert example("ml-1m", "job.yaml", tmp_path / "data", monkeypatch, tmp_path).metrics["recall@20"] == 0.5


def test_a_check_foresees_that_ease_will_not_fit(job, monkeypatch):
    monkeypatch.setattr(ease, "usable_memory", lambda: 2 * 12 * 10**2)
    with pytest.raises(rec.RecError, match="Set max_items to 10 or less"):
        rec.task.check(rec.load_job(job, ["model.type=ease"]), 10)
    assert rec.task.check(rec.load_job(job, ["model={type: ease, max_items: 10}"]), 10).rows


def test_the_manuals_own_model_runs_and_recommends(job):
    page = (EXAMPLES.parent / "docs/contracts/retrieval-model.md").read_text("utf-8")
    Path("again.py").write_text(
        page.partition("## Models without gradients")[2].split("```")[1].removeprefix("python")
    )
    overrides = ["plugins=[again.py]", "model=again", "retrieval.exclude_seen=false"]
    model = rec.load_model(rec.run(rec.load_job(job, overrides)).export_dir, trust_plugins=True)
    found = model.recommend(pa.table({"history": ["i3;unknown;i9;i3;i1", "", "i5"]}), k=2)
    assert found["item"].to_pylist() == ["i3", "i9", "i5"]

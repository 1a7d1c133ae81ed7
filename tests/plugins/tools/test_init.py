"""`rec init`: what it decides, read back as a job."""

import csv
import re
import shlex
import subprocess
import sys
from collections import Counter
from datetime import datetime, timedelta
from pathlib import Path

import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from pydantic import SecretStr

import rec
from rec_tools.init import profile, source

ROWS = 300
CLICKS = np.random.default_rng(1).integers(0, 2, ROWS)
COLOURS = np.random.default_rng(2).choice(["red", "green", "blue"], ROWS)
SIZES = np.random.default_rng(3).normal(size=ROWS).round(4)


@pytest.fixture(autouse=True)
def in_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def write(columns, path="rows.csv", header=True):
    with Path(path).open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([list(columns)] * header + list(zip(*columns.values(), strict=True)))
    return path


@pytest.fixture
def init(cli):
    def run(data, *options, label="y", output="job.yaml"):
        data = write(data) if isinstance(data, dict) else data
        status, printed = cli("init", data, "--label", label, "--output", output, *options)
        assert status == 0, printed
        return rec.load_job(output)

    return run


def columns_of(job):
    return {feature.input.column for feature in job.features}


def parsed(job, name):
    """A label of every row, as a run would see it."""
    parser = rec.DataParser(job.features[:0], label_fields=[name], label_values=job.data.label_values)
    reader = rec.open_reader(job.data.train.uri[0], columns=[name], text_columns=parser.text_columns)
    (rows,) = reader.to_batches(10**6)
    return parser.parse(rows)[name].tolist()


def run(output="job.yaml", epochs=None):
    overrides = ["train.tensorboard=false", "train.report=false", "train.checkpoint.every_epochs=null"]
    overrides += [f"train.num_epochs={epochs}"] if epochs else []
    return rec.run(rec.load_job(output, overrides=overrides)).metrics


def test_each_kind_of_column_gets_its_features_and_the_job_learns(init):
    random, rows = np.random.default_rng(0), 1500
    items, price = random.integers(1, 80, rows), random.lognormal(3, 1.5, rows).round(2)
    tags = ["|".join(random.choice(list("abcdef"), random.integers(1, 4))) for _ in range(rows)]
    job = init(
        {
            "RowId": range(rows),
            "item_id": items,
            "price": price,
            "age": [random.choice(["NA", "", *map(str, range(20, 60))]) for _ in range(rows)],
            "tags": tags,
            "seen": [" ".join(map(str, random.integers(1, 80, 5))) for _ in range(rows)],
            "vector": [f"{a:.3f},{b:.3f}" for a, b in random.random((rows, 2))],
            "title": [f"Film {item}x, The" if item % 5 == 0 else f"Film {item}x" for item in items],
            "day": np.datetime64("2024-03-01") + random.integers(0, 20, rows),
            "country": ["NO"] * rows,
            "nothing": [""] * rows,
            "private": random.integers(0, 5, rows),
            "y": (np.log(price) - 3 + 2 * (items % 2) - 1 + random.logistic(size=rows) > 0).astype(int),
        },
        "--exclude=private",
    )
    features = {feature.name: feature for feature in job.features}
    assert {name: feature.type for name, feature in features.items()} == {
        **dict.fromkeys(["item_id", "tags", "seen", "title"], "id"),
        **dict.fromkeys(["price", "age", "vector"], "raw"),
        "day_weekday": "time",
    }
    assert (features["tags"].separator, features["tags"].is_sequence) == ("|", False)
    assert (features["seen"].sequence_delim, features["seen"].sequence_length) == (" ", 5)
    assert (features["title"].separator, features["vector"].value_dim) == ("\x1d", 2)
    assert "log" in features["price"].normalizer
    assert features["age"].normalizer == "method=zscore"
    text = Path("job.yaml").read_text()
    assert set(re.findall(r"# Left out (\w+)", text)) == {"RowId", "country", "nothing", "private"}
    assert job.data.holdout.by == ["day"]
    assert run(epochs=4)["auc"] > 0.75


@pytest.mark.parametrize(
    ("no", "yes", "label"),
    [
        (["0"], ["1"], "y"),
        (["False"], ["True"], "y"),
        (["no", "No"], ["YES", "yes"], "y"),
        (["N"], ["Y"], "y"),
        (["-1"], ["1", "1.0"], "y"),
        (["1"], ["2"], "y"),
        (["stayed"], ["left"], "y=left"),
        (["a", "b"], ["<=5, or less"], "y=<=5, or less"),
        (["1", "2"], ["4", "5"], "y=4,y=5"),
        ([""], ["x"], "y=x"),
        (["b"], ["${HOME}: #1"], "y=${HOME}: #1"),
    ],
)
def test_binary_labels_in_any_spelling(init, no, yes, label):
    words = [(yes if click else no)[-(row % 2)] for row, click in enumerate(CLICKS)]
    job = init({"size": SIZES, "y": words}, label=label)
    assert parsed(job, "y") == CLICKS.tolist()
    assert job.loss.type == "binary_cross_entropy"


def test_the_rarer_word_is_positive_in_the_evaluation_rows_too(init):
    rich = np.arange(ROWS) % 4 == 0
    write({"size": SIZES, "y": np.where(rich, ">50K.", "<=50K.")}, "test.csv")
    job = init({"size": SIZES, "extra": COLOURS, "y": np.where(rich, ">50K", "<=50K")}, "--eval=test.csv")
    assert job.data.label_values == {"y": {"<=50K": 0, "<=50K.": 0, ">50K": 1, ">50K.": 1}}
    assert job.data.holdout is None
    assert Path(job.data.eval.uri[0]).name == "test.csv"
    assert columns_of(job) == {"size"}


def test_classes_a_large_number_and_a_binary_label_are_learned_as_tasks(init):
    random = np.random.default_rng(0)
    a, b = random.normal(size=(2, 600)).round(3)
    price = 200_000 + 30_000 * (a + b + random.normal(0, 0.3, 600))
    kind = np.array(["low", "middle", "top"])[np.digitize(a - b, [-0.6, 0.6])]
    job = init({"a": a, "b": b, "price": price, "a/kind": kind, "y": a * b > 0}, label="price,a/kind,y")
    assert columns_of(job) == {"a", "b"}
    metrics = run(epochs=6)
    assert metrics["mse_price"] < 0.25 * price.var()
    assert metrics["accuracy_a_kind"] > 0.8
    assert metrics["auc_y"] > 0.8


@pytest.mark.parametrize(("name", "loss"), [("rating", "l2"), ("cover", "softmax_cross_entropy")])
def test_a_few_whole_numbers_are_classes_unless_named_as_an_amount(init, name, loss):
    job = init({"size": SIZES, name: np.arange(ROWS) % 5 + 1}, label=name)
    assert job.loss.type == loss
    assert set(parsed(job, name)) == ({1, 2, 3, 4, 5} if loss == "l2" else {0, 1, 2, 3, 4})


@pytest.mark.parametrize("rows", [100, 3000])
def test_leaks_are_told_from_ids_noise_and_good_features(init, rows):
    random = np.random.default_rng(0)
    score = random.normal(size=rows)
    y = score > 1
    leaks = {
        "score": score,
        "stars": np.where(y, random.integers(4, 6, rows), random.integers(1, 4, rows)),
        "status": np.where(y, "paid", "open"),
        "receipt": [f"r{row}" if paid else "" for row, paid in enumerate(y)],
        "amount": np.where(y, random.random(rows).round(3).astype(str), ""),
    }
    others = {
        "user_id": random.integers(0, rows, rows),
        "good": score + random.normal(0, 0.6, rows),
        **{f"noise{n}": random.random(rows) for n in range(30)},
    }
    assert columns_of(init(leaks | others | {"y": y})) == others.keys()
    (line,) = re.findall(r"# Left out (.*) \(a leak", Path("job.yaml").read_text())
    assert line.split(", ") == list(leaks)


def test_one_positive_row_makes_no_leak(init):
    assert columns_of(init({"size": SIZES[:100], "y": SIZES[:100] == SIZES[:100].max()})) == {"size"}


def test_a_column_that_follows_from_the_label_is_a_leak(init):
    rating = np.arange(ROWS) % 5 + 1
    job = init({"size": SIZES, "liked": rating > 3, "rating": rating}, label="rating")
    assert columns_of(job) == {"size"}


def test_any_name_stays_text(init):
    names = [
        "a: b",
        "# c",
        "${HOME}",
        "two\nlines",
        "é.ü",
        "user:x",
        "null",
        "007",
        "a,b",
        "type",
        "a b",
        "x\u2028x",
    ]
    label, constant = "y=${X}\n, #", "k\nseed: 5"
    job = init(
        {**dict.fromkeys(names, COLOURS), "n": SIZES, constant: [1] * ROWS, label: CLICKS}, label=label
    )
    assert columns_of(job) == {*names, "n"}
    assert (job.data.label_fields, job.seed) == ([label], 0)
    assert run(epochs=1)["log_loss"] < 1


def test_parquet_types(init):
    random = np.random.default_rng(0)
    table = {
        "tags": [list(random.choice(["a", "b"], row % 3)) for row in range(ROWS)],
        "vector": random.random((ROWS, 3)).tolist(),
        "at": pa.array(random.integers(0, 10**12, ROWS), pa.timestamp("ms", "Europe/Oslo")),
        "colour": pa.array(COLOURS).dictionary_encode(),
        "bytes": [bytes([255, row % 3]) for row in range(ROWS)],
        "ratio": np.where(SIZES > 1, np.inf, np.where(SIZES < -1, np.nan, SIZES)),
        "nested": [{"a": 1}] * ROWS,
        "y": CLICKS == 1,
    }
    pq.write_table(pa.table(table), "rows.parquet")
    assert columns_of(init("rows.parquet")) == table.keys() - {"nested", "y"}
    assert run(epochs=1)["log_loss"] < 1


def test_a_name_that_ends_in_id_is_an_id_unless_it_is_a_word(init):
    ids, numbers = ["visitorid", "ADID", "heroid2"], ["paid", "amountpaid", "days_valid", "maxbid", "humid"]
    job = init({name: np.arange(ROWS) % 70 * 701 for name in ids + numbers} | {"y": CLICKS})
    assert [each.type for each in job.features] == ["id"] * len(ids) + ["raw"] * len(numbers)


@pytest.mark.parametrize("path", ["rows.csv", "twice.csv", "rows.parquet", "named.parquet"])
def test_the_index_of_a_frame_is_no_feature(init, path):
    frame = pd.DataFrame({"size": SIZES, "y": CLICKS}, index=np.arange(ROWS) % 100 * 7)
    frame.to_parquet("rows.parquet")
    frame.set_index(pd.Index(np.arange(ROWS) ** 2, name="line")).to_parquet("named.parquet")
    frame.to_csv("rows.csv")
    pd.read_csv("rows.csv").to_csv("twice.csv")
    assert columns_of(init(path)) == {"size"}


def test_lists_in_brackets_are_read_as_lists(init):
    random = np.random.default_rng(0)
    lists = {
        "history": [random.integers(0, 50, row % 4).tolist() for row in range(ROWS)],
        "tags": [random.choice(["a b", "c", "d"], 2).tolist() for _ in range(ROWS)],
        "seen": [random.integers(0, 50, 3) for _ in range(ROWS)],
        "vector": list(random.random((ROWS, 2)).round(3)),
    }
    job = init(lists | {"cast": [[{"id": row % 9}] for row in range(ROWS)], "y": CLICKS})
    assert {each.name: (each.type, each.is_sequence) for each in job.features} == {
        "history": ("id", True),
        **dict.fromkeys(["tags", "seen"], ("id", False)),
        "vector": ("raw", False),
    }
    run(epochs=1)
    model = rec.load_model(Path(job.model_dir) / "export")
    printed = {name: list(map(str, cells)) for name, cells in lists.items()}
    assert model.predict(pa.table(printed)) == model.predict(pa.table(lists))


def test_a_late_word_makes_a_column_categories(init, monkeypatch):
    monkeypatch.setattr(source, "_BATCH", 64)
    monkeypatch.setattr(profile, "SAMPLE_ROWS", 100)
    job = init({"power": [*(np.arange(ROWS - 1) % 40), "high"], "size": SIZES, "y": CLICKS})
    assert job.features[0].type == "id"


@pytest.mark.parametrize(("path", "kind"), [("rows.csv", "raw"), ("rows.parquet", "id")])
def test_marks_for_none_among_numbers_are_null_only_in_text_files(init, path, kind):
    columns = {"size": SIZES, "y": CLICKS}
    columns |= {name: [*map(str, np.arange(ROWS - 1) % 40), mark] for name, mark in (("a", "?"), ("b", "NA"))}
    write(columns)
    pq.write_table(pa.table(columns), "rows.parquet")
    assert [each.type for each in init(path).features] == ["raw", kind, kind]
    assert run(epochs=1)["log_loss"] < 1


def test_times_in_other_forms_are_read_unless_in_doubt(init):
    times = [datetime(2014, 10, 1) + timedelta(hours=7 * row) for row in range(ROWS)]
    forms = {"hour": "%y%m%d%H", "date": "%Y%m%d", "Datum": "%d.%m.%Y", "sold": "%m/%d/%Y %H:%M"}
    columns = {name: [time.strftime(form) for time in times] for name, form in forms.items()}
    columns |= {"part_no": columns["date"], "due": [f"{row % 9 + 1}/2/2024" for row in range(ROWS)]}
    job = init(columns | {"version": [f"1.2.{row % 12}" for row in range(ROWS)], "y": CLICKS})
    assert {each.input.column: each.format for each in job.features if each.type == "time"} == forms
    assert "may be %d/%m/%Y or %m/%d/%Y" in Path("job.yaml").read_text()
    assert run(epochs=1)["log_loss"] < 1


@pytest.mark.parametrize("marks", [",.", ".,", " ,"])
def test_thousands_are_read_where_the_decimal_mark_is_plain(init, marks):
    amounts, spelt = np.exp(SIZES + 7), str.maketrans(",.", marks)
    columns = {"sum": [f"{each:,.2f}" for each in amounts], "visits": [f"{each:,.0f}" for each in amounts]}
    job = init(
        {name: [cell.translate(spelt) for cell in cells] for name, cells in columns.items()} | {"y": CLICKS}
    )
    assert ([each.type for each in job.features], job.data.train.decimal) == (["raw", "raw"], marks[1])
    assert f"# {amounts.min():.0f} to {amounts.max():.0f}\n" in Path("job.yaml").read_text()


def test_numbers_that_cannot_be_read_are_neither_lists_nor_row_ids(init):
    amounts = np.exp(SIZES + 7)
    columns = {
        "price": [f"${each:,.2f}" for each in amounts],
        "visits": [f"{each:,.0f}" for each in amounts],
        "size": [*SIZES[1:], "-"],
        "rate": [f"{row % 9},5 %" for row in range(ROWS)],
        "tags": [f"{100 + row % 9},{200 + row % 120}" for row in range(ROWS)],
    }
    job = init(columns | {"y": CLICKS})
    assert {each.name: each.separator == "," for each in job.features} == {"rate": False, "tags": True}
    assert re.findall(r"Left out (\w+) \(not read as num", Path("job.yaml").read_text()) == [*columns][:3]


def test_the_sample_is_fair_and_counts_are_of_the_whole(monkeypatch):
    monkeypatch.setattr(profile, "SAMPLE_ROWS", 2000)
    rows = pa.table({"y": np.arange(90_000) // 30_000, "user": np.arange(90_000) // 2})
    found = profile.profile(rows.to_batches(5000), rows.schema, ["y"])
    assert found.columns["y"].counts == dict.fromkeys("012", 30_000)
    assert Counter(found.columns["y"].sample.to_pylist()) == pytest.approx(dict.fromkeys("012", 667), rel=0.1)
    assert found.columns["user"].distinct == pytest.approx(45_000, rel=0.03)


def test_large_data_gets_hashes_and_a_fused_optimizer(init, monkeypatch):
    monkeypatch.setattr("rec_tools.init.features._LARGEST_VOCABULARY", 20)
    monkeypatch.setattr("rec_tools.init.recipe._MOST_ROWS_FOR_DECAY", 100)
    job = init({"user_id": np.arange(ROWS) % 50, "size": SIZES, "y": CLICKS})
    assert job.features[0].hash_bucket_size == 100
    assert (job.train.sparse_optimizer.type, job.train.num_epochs) == ("adagrad", 2)


def test_columns_names_a_file_with_no_header(init):
    job = init(write({"a": COLOURS, "b": SIZES, "c": CLICKS}, header=False), "--columns=colour, size,y")
    assert columns_of(job) == {"colour", "size"}
    parts = (part.component(part).to_batches(ROWS) for part in (job.data.train, job.data.eval, job.data.test))
    assert sum(len(rows) for part in parts for rows in part) == ROWS


def test_the_job_says_how_to_score_a_file_that_needs_options(init, cli):
    init(write({"a": COLOURS, "b": SIZES, "c": CLICKS}, header=False), "--columns=colour,the size,y")
    (line,) = re.findall(r"rec (predict .*)", Path("job.yaml").read_text())
    run(epochs=1)
    status, printed = cli(*shlex.split(line))
    assert status == 0, printed
    assert len(Path("scores.csv").read_text().split()) == 1 + ROWS


def test_a_european_export_with_no_header(init):
    numbers = [f"{size:.2f}".replace(".", ",") if row % 9 else "NA" for row, size in enumerate(SIZES)]
    prices = [
        f"{size * 3 + click * 9:.2f}".replace(".", ",") for size, click in zip(SIZES, CLICKS, strict=True)
    ]
    Path("rows.txt").write_text(
        "".join(f"{';'.join(row)}\n" for row in zip(COLOURS, numbers, prices, strict=True))
    )
    job = init("rows.txt", label="c2")
    assert ({each.name: each.type for each in job.features}, job.loss.type) == (
        {"c0": "id", "c1": "raw"},
        "l2",
    )
    assert run(epochs=1)["mae"] < 10


def test_paths_start_at_the_job_and_nothing_is_replaced_unasked(init, cli):
    data = write({"size": SIZES, "y": CLICKS}, "my ${rows} é.csv")
    job = init(data, output="jobs/a.yaml")
    assert job.data.train.uri == [str(Path(data).resolve())]
    assert yaml.safe_load(Path("jobs/a.yaml").read_text())["data"]["train"].startswith("../my ")
    Path("jobs/a.yaml").write_text("mine")
    assert cli("init", data, "--label=y", "--output=jobs/a.yaml")[0] == 2
    assert Path("jobs/a.yaml").read_text() == "mine"
    assert columns_of(init(data, "--force", output="jobs/a.yaml")) == {"size"}
    Path("link.yaml").symlink_to(data)
    for spelling, output in [
        (data, data),
        (data, "link.yaml"),
        ("*.csv", data),
        (f"file://{Path(data).resolve()}", data),
    ]:
        assert "this is the data" in cli("init", spelling, "--label=y", "--output", output, "--force")[1]


def test_the_job_is_not_written_among_its_data(cli):
    write({"size": SIZES, "y": CLICKS})
    assert "would be read as part of it" in cli("init", ".", "--label=y")[1]
    assert not Path("job.yaml").exists()


def test_no_credential_is_written(cli):
    uri = "memory://me:hunter2@init/rows.csv"
    with fsspec.open(uri, "wb") as file:
        file.write(Path(write({"size": SIZES, "y": CLICKS})).read_bytes())
    status, printed = cli("init", uri, "--label=y")
    text = Path("job.yaml").read_text()
    assert status == 0
    assert "hunter2" not in printed + text
    assert "memory://init/rows.csv" in text
    assert "Credentials are left out" in text
    assert source._without_secrets({"a": {"key": SecretStr("hunter2"), "b": 1}}) == {"a": {"b": 1}}


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        ([*CLICKS[2:], "", "NA"], [], "missing in 2 of the rows"),
        ([1] * ROWS, [], 'every row holds "1"'),
        ([f"n{row}" for row in range(ROWS)], [], "too many values"),
        (COLOURS, ["--label=y=pink"], "no row holds 'pink'"),
        (CLICKS, ["--label=Size"], "Did you mean 'size'"),
        (CLICKS, ["--exclude=size,sise"], "no column 'sise'"),
        (CLICKS, ["--exclude=size"], "no column is left"),
        (CLICKS, ["--columns=a,b"], "header"),
    ],
)
def test_refusals(cli, y, options, message):
    status, printed = cli("init", write({"size": SIZES, "y": y}), "--label=y", *options)
    assert status == 2
    assert message in printed
    assert not Path("job.yaml").exists()


def test_the_command_loads_nothing_heavy():
    code = "import sys, rec_tools.init.command; print({'torch', 'numpy', 'pyarrow'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.long
def test_movielens(init, shared):
    job = init(shared / "data/movielens-100k/train.csv", "--exclude=loved", label="liked")
    assert "Left out rating (a leak" in Path("job.yaml").read_text()
    assert not {"rating", "loved"} & columns_of(job)
    assert job.data.holdout.by == ["timestamp"]
    # The figure is that of a random split. The latest ratings are mostly of new users, and give less.
    at_random = "  holdout: {by: [user_id, item_id], fraction: 0.1}"
    Path("job.yaml").write_text(re.sub("  holdout: .*", at_random, Path("job.yaml").read_text()))
    assert run()["auc"] >= 0.77

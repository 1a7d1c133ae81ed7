"""Rows set aside from one source, and labels that are not numbers."""

import datetime
import json

import pyarrow as pa
import pyarrow.csv
import pytest
from toy import rows

import rec

BY_ROW = ("data.eval=null", "data.holdout={by: row, fraction: 0.25}")


def numbers_in(source):
    reader = source.component(source, columns=["row"])
    return [int(number) for batch in reader.to_batches(50) for number in batch["row"].to_pylist()]


def sides(job):
    return numbers_in(job.data.train), numbers_in(job.data.eval)


def test_each_row_is_on_one_side_whatever_the_format_order_and_other_rows(project):
    project.write("train", rows(4000))
    trained, held = sides(project.job(*BY_ROW))
    assert sorted(trained + held) == list(range(4000))
    assert 900 < len(held) < 1100
    pyarrow.csv.write_csv(rows(4000).take(list(range(1999, -1, -1))), twin := project.folder / "twin.csv")
    assert sides(project.job(*BY_ROW, f"data.train={twin}"))[1] == [n for n in held if n < 2000][::-1]
    assert held[:6] == [1, 3, 7, 14, 15, 16], "released jobs rely on this draw"


def test_rows_that_agree_stay_together(project):
    job = project.job("data.eval=null", "data.holdout={by: [user, item], fraction: 0.5}")
    pairs = [(row["user"], row["item"]) for row in project.train_rows.to_pylist()]
    trained, held = ({pairs[number] for number in side} for side in sides(job))
    assert not trained & held
    assert {user for user, _ in trained} == {user for user, _ in held}


@pytest.mark.parametrize(
    ("spell", "since"),
    [
        (lambda day: day, "600"),
        (lambda day: datetime.date(2025, 1, 1) + datetime.timedelta(day), "2026-08-24"),
        (lambda day: datetime.datetime(2025, 1, 1) + datetime.timedelta(day), "2026-08-23 12:00:00"),
        (lambda day: f"{datetime.date(2025, 1, 1) + datetime.timedelta(day)}T23:00:00-02:00", "2026-08-25"),
    ],
)
def test_by_time(project, spell, since):
    project.replace("train", "day", [spell(day) for day in range(640)])
    job = project.job("data.eval=null", f"data.holdout={{by: day, since: {since}}}")
    assert sides(job) == (list(range(600)), list(range(600, 640)))


def test_a_run_resumes_from_its_saved_job_and_keeps_its_holdout(project):
    held = len(sides(project.job(*BY_ROW))[1])
    project.run(*BY_ROW, "train.num_steps=3")
    result = rec.run(rec.load_job(project.model_dir / "job.yaml", ["train.num_steps=null"]))
    assert result.step == -(-(640 - held) // 64)
    assert json.loads((project.model_dir / "metrics.json").read_text())["rows"] == held
    assert rec.load_model(project.export).predict(rows(3)).num_rows == 3
    with pytest.raises(rec.RecError, match=r"data.holdout.fraction was 0.25 and is now 0.5"):
        project.run(*BY_ROW, "data.holdout.fraction=0.5", "train.num_epochs=2")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.holdout={by: row}", "either fraction or since"),
        ("data.holdout={by: [row, user], since: 3}", "one column"),
        ("data.holdout={by: rov, since: 3}", "no column 'rov'"),
        ("data.holdout={by: item, since: 3}", r"train.parquet, data.holdout by item: .* not a number"),
        ("data.holdout={by: tags, since: 3}", "each row needs one time"),
        ("data.label_values={lable: {a: 1}}", "Did you mean 'label'"),
        ("data.label_values={label: {1: 1}}", "'0' is not in data.label_values"),
    ],
)
def test_mistakes(project, override, message):
    with pytest.raises(rec.RecError, match=message):
        project.run(override)


@pytest.mark.parametrize(
    ("no", "yes", "values"),
    [
        ("No", " YES", "{}"),
        ("false", "yes", "{}"),
        ("- 50000.", " 50000+.", "{label: {50000+.: 1, '- 50000.': 0}}"),
        ("Widowed", "Never married", "{label: {Never married: 1, '*': 0}}"),
        (3.0, 5.0, "{label: {5: 1, '*': 0}}"),
        (True, False, "{label: {false: 1, true: 0}}"),
    ],
)
def test_labels_in_words(project, no, yes, values):
    expected = project.train_rows["label"].to_pylist()
    project.replace("train", "label", [yes if label else no for label in expected])
    batches = rec.create_dataloader(project.job(f"data.label_values={values}"), "train")
    assert [label for batch in batches for label in batch.labels["label"].tolist()] == expected


def test_a_missing_label_is_not_one_of_the_others():
    parser = rec.DataParser([], label_fields=["y"], label_values={"y": {"a": 1, "*": 0}})
    with pytest.raises(rec.RecError, match=r"'' is not in data\.label_values"):
        parser.parse({"y": pa.array(["a", None])})

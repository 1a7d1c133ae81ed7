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


def test_a_test_part_comes_out_of_the_training_rows_and_gives_the_result(project):
    before, held = sides(project.job(*BY_ROW))
    with_test = (*BY_ROW, "data.holdout.test_fraction=0.2")
    job = project.job(*with_test)
    trained, evaluated, tested = *sides(job), numbers_in(job.data.test)
    assert (evaluated, sorted(trained + tested)) == (held, before)
    assert 100 < len(tested) < 160
    assert project.run(*with_test).step == -(-len(trained) // 64)
    assert numbers_in(rec.load_job(project.model_dir / "job.yaml").data.test) == tested
    other = project.job(*with_test, f"data.test={job.data.train.uri[0]}")
    assert (sides(other), numbers_in(other.data.test)) == ((trained, held), list(range(640)))


def parts_by(project, cells, **options):
    project.replace("train", "day", cells)
    holdout = json.dumps({"by": "day", "since": "2026-08-24", "test_since": "2026-09-13", **options})
    job = project.job("data.eval=null", f"data.holdout={holdout}")
    return *sides(job), numbers_in(job.data.test)


DAYS = [datetime.datetime(2025, 1, 1, tzinfo=datetime.UTC) + datetime.timedelta(day) for day in range(640)]
PARTS = (list(range(600)), list(range(600, 620)), list(range(620, 640)))


@pytest.mark.parametrize("per_second", [1, 1.0, 10**3, 10**6, 10**9])
@pytest.mark.parametrize("kind", [lambda number: number, str])
def test_dates_cut_unix_times_in_any_unit(project, per_second, kind):
    assert parts_by(project, [kind(int(day.timestamp()) * per_second) for day in DAYS]) == PARTS


@pytest.mark.parametrize(
    "form",
    ["%d.%m.%Y", "%m/%d/%Y %H:%M", "%b %d, %Y", "%Y%m%d", "%Y%m%d%H", "%y%m%d%H", "%F %T UTC", "%F %T %z"],
)
def test_dates_cut_times_in_the_common_spellings(project, form):
    assert parts_by(project, [day.strftime(form) for day in DAYS]) == PARTS


def test_days_that_could_be_months_need_a_format(project):
    cells = ["01/02/2026"] * 600 + ["01/09/2026"] * 20 + ["01/10/2026"] * 20
    with pytest.raises(rec.RecError, match="may be written as %d/%m/%Y or %m/%d/%Y"):
        parts_by(project, cells)
    assert parts_by(project, cells, format="%d/%m/%Y") == PARTS


def test_rows_without_a_time_are_trained_on_only_if_the_job_says_so(project):
    with pytest.raises(rec.RecError, match="each row needs one time"):
        parts_by(project, [None, *DAYS[1:]])
    assert parts_by(project, [None, *DAYS[1:]], train_undated=True) == PARTS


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
        ("data.holdout={by: row, fraction: 0.1, test_since: 3}", "either fraction or since"),
        ("data.holdout={by: row, fraction: 0.5, test_fraction: 0.5}", "no rows are left"),
        ("data.holdout={by: row, since: 3, test_since: 3}", "later than since"),
        ("data.holdout={by: row, since: 3, test_since: 2024-01-01}", "both be numbers"),
        ("data.holdout={by: row, since: soon}", "'soon' is not a date"),
        ("data.holdout={by: row, since: 2024-01-01}", "neither a date nor a Unix time"),
        ("data.holdout={by: row, since: 3, format: '%Y%m%d'}", "no effect"),
        ("data.holdout={by: row, fraction: 0.1, train_undated: true}", "no effect"),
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
    batches = rec.create_dataloader(project.job(f"data.label_values={values}", "data.shuffle=false"), "train")
    assert [label for batch in batches for label in batch.labels["label"].tolist()] == expected


def test_a_missing_label_is_not_one_of_the_others():
    parser = rec.DataParser([], label_fields=["y"], label_values={"y": {"a": 1, "*": 0}})
    with pytest.raises(rec.RecError, match=r"'' is not in data\.label_values"):
        parser.parse({"y": pa.array(["a", None])})

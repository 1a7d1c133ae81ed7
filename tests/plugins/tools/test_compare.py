"""`rec compare`, against scikit-learn's metrics of the scores that `predict` gives."""

import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from plugins.recommender.test_chain import fitted, shop_events
from scipy.stats import norm
from sklearn.metrics import log_loss, roc_auc_score
from toy import JOB, Project, rows

import rec
from rec.cli.main import main
from rec_tools.bootstrap import Estimate, Interval
from rec_tools.compare.pairing import paired

SEGMENTS = np.array(["[bold]new", "old\x1b[2J\nforged", ":smile:"])


def with_column(table, name, values):
    return table.select([each for each in table.column_names if each != name]).append_column(name, [values])


def labelled(count, seed):
    table = rows(count, seed)
    table = with_column(table, "visitor", np.arange(count) // 10)
    return with_column(table, "segment", SEGMENTS[np.arange(count) % 3])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """`good` has every feature. `poor` has one, int8 tables, and a metric by slice."""
    project = Project(tmp_path_factory.mktemp("compare"))
    project.write("eval", labelled(200, 1))
    project.write("rows", labelled(4500, 2))  # More than one batch.
    project.run_in("good", "train.num_epochs=4")
    project.define(features=JOB["features"][2:3], metrics=[{"type": "auc", "slice_by": "segment"}])
    project.run_in("poor", "export.tables=int8")
    project.define(model_dir="good")
    return project.folder


@pytest.fixture
def compare(folder, monkeypatch, capsys):
    """Gives the status, stdout (parsed, with --json) and stderr."""
    monkeypatch.chdir(folder)

    def run(*arguments):
        capsys.readouterr()
        status = main(["compare", *map(str, arguments)])
        out, err = capsys.readouterr()
        return status, json.loads(out) if out and "--json" in arguments else out, err

    return run


def by_name(result):
    return {(each["metric"], each["slice"]): each for each in result["comparisons"]}


def scores(export, table, column="score"):
    return rec.load_model(export).predict(table)[column].to_numpy()


def test_values_are_those_of_the_served_scores_overall_and_by_slice(compare):
    status, result, _ = compare("poor/export", "good", "--input", "rows.parquet", "--json")
    table, found = pq.read_table("rows.parquet"), by_name(result)
    labels, old, new = table["label"].to_numpy(), scores("poor/export", table), scores("good/export", table)
    assert (status, result["rows"], result["by"], result["gate"]) == (0, 4500, "user", None)
    assert len(found) == 8
    for name, metric in {"auc": roc_auc_score, "log_loss": log_loss}.items():
        for part, own in {None: slice(None), "segment=[bold]new": slice(0, None, 3)}.items():
            each, values = found[name, part], [metric(labels[own], x[own]) for x in (old, new)]
            assert [each["baseline"], each["value"]] == pytest.approx(values, abs=1e-6)
            assert each["difference"] == pytest.approx(values[1] - values[0], abs=1e-6)
            assert each["low"] < each["difference"] < each["high"]
        assert found[name, None]["verdict"] == "better"


def test_the_interval_is_as_wide_as_the_paired_standard_error_over_the_clusters(compare):
    flags = ["poor", "good", "--input", "rows.parquet", "--json", "--metric", "mse", "--by", "visitor"]
    result, table = compare(*flags)[1], pq.read_table("rows.parquet")
    old, new = ((scores(f"{name}/export", table) - table["label"].to_numpy()) ** 2 for name in flags[:2])
    of_visitors, each = (new - old).reshape(-1, 10).mean(1), by_name(result)["mse", None]
    assert each["high"] - each["low"] == pytest.approx(3.92 * of_visitors.std() / 450**0.5, rel=0.2)
    assert compare(*flags)[1] == result != compare(*flags, "--seed", 1)[1]


@pytest.mark.parametrize(
    ("exports", "status", "words"),
    [
        (["good", "poor"], 3, "The gate has failed: poor is worse in auc."),
        (["good", "good", "poor"], 3, "The gate has failed: poor is worse in log_loss."),
        (["poor", "good"], 0, "The gate has passed"),
        (["good", "good"], 0, "+0.0000 to +0.0000  within noise"),
    ],
)
def test_the_gate(compare, exports, status, words):
    found = compare(*exports, "--input", "eval.parquet", "--gate", "--by", "row")
    assert found[0] == status
    assert words in found[1]
    assert compare(*exports, "--input", "eval.parquet")[0] == 0


def test_a_loss_that_is_chance_among_many_comparisons_passes_the_gate(compare, monkeypatch):
    def interval(self, confidence=0.95):
        """The difference is 2.1 standard errors: beyond noise alone (1.96), but not as one of two (2.24)."""
        margin = abs(self.value) / 2.1 * norm.ppf((1 + confidence) / 2)
        return Interval(self.value - margin, self.value + margin)

    monkeypatch.setattr(Estimate, "interval", interval)
    flags = ["--input", "eval.parquet", "--gate"]
    status, out, _ = compare("good", "poor", *flags, "--metric", "auc")
    assert (status, out.count("worse, fails the gate")) == (3, 1)
    for arguments in (["good", "poor"], ["good", "poor", "poor", "--metric", "auc"]):
        status, out, _ = compare(*arguments, *flags)
        assert (status, out.count("worse, but within the gate's noise")) == (0, 2)
        assert "among 2 gated comparisons: its 97.50% interval holds zero" in out


def test_a_trait_of_users_is_not_taken_for_their_id(compare, project):
    def trained(name, *columns):
        ids = [JOB["features"][1] | {"name": each, "expression": f"user:{each}"} for each in columns]
        project.define(features=[*ids, JOB["features"][3]], metrics=metrics)
        return project.run_in(name).export_dir

    for name in ("train", "eval"):
        table = with_column(rows(640), "gender", ["F", "M"] * 320)
        project.write(name, with_column(table, "shopper", np.arange(640) // 4))
    source, metrics = ["--input", project.folder / "eval.parquet", "--json", "--gate"], ["auc"]
    status, result, _ = compare(*[trained("trait", "gender")] * 2, *source)
    assert (status, result["by"]) == (0, None)
    assert "set --by" in result["notes"][-1]
    metrics = ["auc", {"type": "grouped_auc", "grouping_key": "item"}]
    assert compare(*[trained("both", "gender", "shopper")] * 2, *source)[1]["by"] == "shopper"


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda table: table[:0], "no rows"),
        (lambda table: table[:5], "too few"),
        (lambda table: with_column(table, "label", [1] * len(table)), "undefined"),
    ],
)
def test_a_gate_that_the_rows_cannot_decide_does_not_pass(compare, tmp_path, change, words):
    pq.write_table(change(labelled(200, 1)), path := tmp_path / "rows.parquet")
    status, out, err = compare("good", "good", "--input", path, "--gate")
    assert status == 2
    assert words in err
    assert "passed" not in out


def test_a_csv_gives_what_parquet_does_to_exports_that_read_it_differently(compare, tmp_path):
    table = with_column(labelled(200, 1), "segment", ["a", "b"] * 100)
    pyarrow.csv.write_csv(table, tmp_path / "rows.csv")
    pq.write_table(table, tmp_path / "rows.parquet")
    results = [
        compare("poor", "good", "--input", tmp_path / name, "--json", "--slice-by", "weight")[1]
        for name in ("rows.csv", "rows.parquet")
    ]
    assert results[0]["comparisons"] == results[1]["comparisons"]
    assert ("auc", "weight=3") in by_name(results[0])


def test_text_in_the_table_stays_text(compare, tmp_path):
    shutil.copytree("good/export", odd := tmp_path / "[red]a\x1b[1m\nb")
    out = compare("poor", odd, "--input", "eval.parquet")[1]
    assert "\x1b" not in out
    assert not any(line.startswith(("forged", "b ")) for line in out.splitlines())
    assert all(text in out for text in (r"[red]a\x1b[1m\nb", "segment=[bold]new", "segment=:smile:"))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--by", "visiter"], "'visiter'"),
        (["--slice-by", "nowhere"], "'nowhere'"),
        (["--slice-by", "row"], "more than 100 values"),
        (["--metric", "recall@10"], "ranking"),
        (["--metric", "aucc"], "Did you mean"),
        (["--metric", "calibration_ratio", "--gate"], "neither higher nor lower"),
        (["--metric", "accuracy", "--metric", "{type: accuracy, threshold: 0.3}"], "two metrics are named"),
    ],
)
def test_bad_flags_are_refused(compare, flags, words):
    status, out, err = compare("good", "poor", "--input", "eval.parquet", *flags)
    assert (status, out) == (2, "")
    assert words in err


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["good", "poor", "--gate"], "--gate: this needs rows"),
        (["good", "poor", "--metric", "auc"], "--metric: this needs rows"),
        (["good", "--input", "eval.parquet"], "two exports"),
        (["good", "absent"], "no such folder"),
        (["good", "."], "holds no run"),
        (["good", "s3://me:hunter2@bucket/export"], "s3://bucket/export: "),
    ],
)
def test_bad_arguments_are_refused(compare, arguments, words):
    status, out, err = compare(*arguments)
    assert (status, out) == (2, "")
    assert words in err


def test_several_tasks_are_paired_by_name_and_weighed_as_the_first_export_does(compare, project):
    for name, table in {"train": rows(640), "eval": rows(400, 1)}.items():
        project.write(name, with_column(table, "cheap", table["price"].to_numpy() < 0.3))
    data = JOB["data"] | {"label_fields": ["label", "cheap"]}
    tasks = [{"name": "cheap"}, {"name": "label", "sample_weight": "weight"}]
    project.define(data=data | {"sample_weight_fields": ["weight"]}, model={"type": "mmoe", "tasks": tasks})
    old = project.run_in("old").export_dir
    project.define(data=data, model={"type": "mmoe"})
    new, table = project.run_in("new").export_dir, project.eval_rows
    source = ["--input", project.folder / "eval.parquet"]

    result = compare(old, new, *source, "--json", "--metric", "auc")[1]
    for task, weights in {"cheap": None, "label": table["weight"]}.items():
        expected = roc_auc_score(table[task], scores(new, table, f"score_{task}"), sample_weight=weights)
        assert by_name(result)[f"auc_{task}", None]["value"] == pytest.approx(expected)
    assert "other sample weights" in result["notes"][0]
    assert list(by_name(compare(old, new, *source, "--json", "--metric", "auc_cheap")[1])) == [
        ("auc_cheap", None)
    ]

    status, _, err = compare("good", new, "--input", "absent.parquet")
    assert status == 2
    assert "good predicts a probability for 'label', but" in err


def test_retrieval_exports_with_different_catalogues_are_paired(compare, project):
    def train(name, items):
        project.write("train", pa.table({"user": np.arange(len(items)), "item": items}))
        keys = {"item_id_field": "item", "user_id_field": "user", "exclude_seen": False}
        model = {"type": "popular"}
        project.define(data={"train": "train.parquet"}, retrieval=keys, features=[], model=model, train={})
        return project.run_in(name, "train.report=false", "train.tensorboard=false").export_dir

    old, new = train("old", list("aaabb")), train("new", list("ccccdddaab"))
    project.write("eval", pa.table({"user": np.arange(200), "item": list("aaaaaacbde" * 20)}))
    flags = [old, new, "--input", project.folder / "eval.parquet", "--json", "--gate"]
    status, result, _ = compare(*flags, "--metric", "hit_rate@1")
    (each,) = result["comparisons"]
    assert (status, result["by"], each["baseline"], each["value"]) == (3, "user", 0.6, 0.1)
    assert "coverage@5 has no interval" in compare(*flags, "--metric", "coverage@5")[2]
    assert "a list for 'item'" in compare("good", new, "--input", "eval.parquet")[2]


def test_recommenders_that_know_different_users_are_paired(compare, tmp_path):
    events = shop_events(60)
    earlier, later = events[events["day"] < 50], events[events["day"] >= 50]
    later.to_csv(tmp_path / "later.csv", index=False)
    exports = [
        fitted(tmp_path / name, own, sources=[name], ranker="none", exclude_seen=False).export_dir
        for name, own in {"popular": earlier[earlier["who"] != "u1"], "repeat": earlier}.items()
    ]
    result = compare(*exports, "--input", tmp_path / "later.csv", "--json", "--metric", "hit_rate@3")[1]
    (each,), had = result["comparisons"], later.groupby("who")["what"].agg(set)
    for key, export in zip(("baseline", "value"), exports, strict=True):
        lists = rec.load_model(export).recommend({"who": list(had.index)}, 3).to_pandas()
        hits = [bool(had[user] & set(own)) for user, own in lists.groupby("who")["what"]]
        assert each[key] == pytest.approx(sum(hits) / len(had))
    assert each["low"] < each["difference"] < each["high"]


def test_batches_of_different_sizes_are_paired_and_different_rows_are_not():
    def batches(size, count=20, shift=0):
        for start in range(0, count, size):
            own = np.array([row for row in range(start, min(start + size, count)) if row % 3], int)
            yield [rec.Outcome(own, own * size, own + shift, pa.record_batch({"row": own}), own / 2)]

    parts = [outcomes for _, outcomes in paired([batches(7), batches(1), batches(4)], 1)]
    found = [
        (*(each.predictions[at] for each in outcomes), outcomes[0].weights[at], row)
        for outcomes in parts
        for at, row in enumerate(outcomes[0].columns["row"].to_pylist())
    ]
    assert found == [(7 * row, row, 4 * row, row / 2, row) for row in range(20) if row % 3]
    for other in (batches(4, count=19), batches(4, count=21), batches(4, shift=1)):
        with pytest.raises(rec.RecError, match="the same rows"):
            list(paired([batches(7), other], 1))


@pytest.mark.parametrize("good", ["good", "good/export", "good/job.yaml", "job.yaml"])
def test_runs_are_listed_with_the_keys_in_which_they_differ(compare, folder, good):
    status, result, _ = compare(good, "poor", "--json")
    assert (status, result["notes"]) == (0, [])
    assert result["runs"][0] == {"run": good, "eval": json.loads((folder / "good/metrics.json").read_text())}
    differences = result["differences"]
    features = {"features.user", "features.item", "features.price"}
    assert differences.keys() == {*features, "metrics", "train.num_epochs", "export.tables"}
    assert differences["export.tables"] == {good: "fp32", "poor": "int8"}
    assert list(differences["features.user"]) == [good]


def test_the_table_of_runs(compare, folder):
    lines = [line.split() for line in compare("good", "poor")[1].splitlines()]
    auc = json.loads((folder / "poor/metrics.json").read_text())["metrics"]["auc"]
    assert lines[0] == ["run", "measured", "on", "step", "rows", "auc", "log_loss"]
    assert lines[2] == ["poor", "eval", "10", "200", f"{auc:.4f}", "-"]
    assert ["features.price", "raw", "-"] in lines


def test_runs_are_told_apart_by_what_their_files_held_and_not_by_where_they_lay(compare, project):
    project.write("eval", labelled(200, 1))
    project.run_in("same", "export.uri=memory://me:hunter2@host/published")
    project.write("eval", labelled(200, 3))
    project.run_in("other", f"data.test={project.folder / 'eval.parquet'}")
    same, other = project.folder / "same", project.folder / "other"

    out = compare("good", same)[1]
    assert "different rows" not in out
    assert "host/published" in out
    assert "hunter2" not in out
    result = compare("good", same, other, "--json")[1]
    assert f"on different rows, and do not compare: good, {same} | {other}." in result["notes"][0]
    assert result["runs"][2].keys() == {"run", "eval", "test"}

    shutil.rmtree(other / "checkpoints")
    assert "do not record" in compare(same, other)[1]
    (other / ".export.due").touch()
    assert compare(same, other, "--json")[1]["notes"] == [f"{other} has not finished, and is left out."]
    assert compare(other)[0] == 2

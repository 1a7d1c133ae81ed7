"""The figures of `rec check`, against plain Python on the same rows."""

import re
from collections import Counter
from pathlib import Path

import pyarrow as pa
import pytest
import toy
import yaml
from plugins.models.retrieval.shop import HISTORY, ITEM, USER, Shop

import rec
from rec.plugins import registry

TYPES_PAGE = (Path(__file__).parents[3] / "docs/features.md").read_text("utf-8")
EXAMPLES = [yaml.safe_load(text) for text in re.findall(r"```yaml\n(# example\n.*?)```", TYPES_PAGE, re.S)]


@pytest.fixture
def check(cli):
    """Each feature's line as a dict, and all that was printed."""

    def run(*arguments):
        status, printed = cli("check", *arguments)
        assert status == 0, printed
        table = printed[re.search("^feature  ", printed, re.M).start() : printed.index("Counted in")]
        (_, *header), *lines = (re.split(r"  +", line) for line in table.splitlines())
        return {name: dict(zip(header, cells, strict=True)) for name, *cells in lines}, printed

    return run


def figures(found, *keys):
    return {name: tuple(line[key] for key in keys) for name, line in found.items()}


def percent(flags):
    flags = list(flags)
    return f"{sum(flags) / len(flags):.1%}"


def test_figures_are_those_of_the_first_rows(project, check):
    project.define(features=[*toy.JOB["features"], toy.HISTORY])
    project.replace("eval", "item", [f"i{number % 45}" for number in range(200)])
    project.replace("train", "price", [None if number % 4 == 0 else number % 7 for number in range(640)])
    sizes = [f"features.{name}.hash_bucket_size=40" for name in ("item", "history")]
    found, printed = check(project.job_file, *sizes, "--rows", 12)

    def cells(rows, column, separator, most=None):
        return [cell.split(separator)[:most] if cell else [] for cell in rows[column].to_pylist()[:12]]

    train, held = project.train_rows, project.eval_rows
    items, histories = set(train["item"].to_pylist()[:12]), cells(train, "history", ";", 5)
    in_histories = {item for history in histories for item in history}
    seen = sorted(items | in_histories)
    hasher = rec.DataParser.from_config([{"name": "a", "type": "id", "hash_bucket_size": 40}])
    row_of = dict(zip(seen, hasher.parse({"a": pa.array(seen)})["a.values"].tolist(), strict=True))
    load = Counter(row_of.values())
    users, tags = train["user"].to_pylist()[:12], cells(train, "tags", "|")

    assert figures(found, "nulls", "distinct", "collisions", "unknown") == {
        "user": (
            "0.0%",
            str(len(set(users))),
            "-",
            percent(u not in users for u in held["user"].to_pylist()[:12]),
        ),
        "item": (
            "0.0%",
            str(len(items)),
            percent(load[row_of[item]] > 1 for item in items),
            percent(f"i{number}" not in seen for number in range(12)),
        ),
        "tags": (
            percent(not cell for cell in tags),
            str(len({tag for cell in tags for tag in cell})),
            "-",
            percent(tag == "e" for cell in cells(held, "tags", "|") for tag in cell),
        ),
        "price": ("25.0%", str(len({number % 7 for number in range(12) if number % 4})), "-", "-"),
        "history": (
            percent(not history for history in histories),
            str(len(in_histories)),
            percent(load[row_of[item]] > 1 for item in in_histories),
            percent(item not in seen for cell in cells(held, "history", ";", 5) for item in cell),
        ),
    }
    assert "0.0%" not in (found["item"]["collisions"], found["item"]["unknown"], found["tags"]["unknown"])
    assert (found["history"]["memory"], found["price"]["memory"]) == ("in item", "-")
    assert "the first 12 rows of data.train, the first 12 rows of data.eval" in printed


@pytest.mark.parametrize(("optimizer", "floats"), [("sgd", 8), ("adagrad", 16), ("rowwise_adagrad", 9)])
def test_memory_includes_the_optimizers_state(project, check, optimizer, floats):
    """A row is 4 numbers and a first-order weight, padded to 8."""
    size, state = f"features.item.hash_bucket_size={2**20}", f"train.sparse_optimizer={optimizer}"
    found, printed = check(project.job_file, size, state)
    assert (found["item"]["table rows"], found["item"]["memory"]) == ("1,048,576", f"{floats * 4}.0 MiB")
    assert f"32.0 MiB in all, and {floats * 4}.0 MiB with" in printed
    assert "all 640 rows of data.train, all 200 rows of data.eval.\n" in printed


def test_counts_add_up_over_batches_and_vocabularies_are_fitted_on_the_same_rows(project, check):
    project.define(features=[{"name": "item", "type": "id", "vocab": {"min_count": 2}, "embedding_dim": 4}])
    project.write("train", pa.table({"item": [*range(50_000), *range(30_000)], "label": [0] * 80_000}))
    project.write("eval", pa.table({"item": [0] * 20_000 + [20_000] * 5_000, "label": [0] * 25_000}))
    found, _ = check(project.job_file, "--rows", 70_000)
    assert figures(found, "distinct", "unknown", "table rows") == {"item": ("50,000", "20.0%", "20,002")}


def test_an_id_outside_its_table_is_found_beyond_the_batches_that_are_tried(project, cli, check):
    project.replace("train", "user", [0] * 639 + [20])
    project.replace("eval", "user", [0] * 150 + [20] * 50)
    status, printed = cli("check", project.job_file)
    assert (status, "feature 'user': 20 is not an id from 0 to 19" in printed) == (2, True), printed
    assert check(project.job_file, "features.user.out_of_range=default")[0]["user"]["unknown"] == "25.0%"


@pytest.mark.parametrize("mode", ["bucketize", "none"])
def test_encoded_rows_give_what_can_still_be_seen(project, cli, check, mode):
    project.define(features=[*toy.JOB["features"], toy.HISTORY])
    raw, _ = check(project.job_file)
    sources = {name: project.folder / f"{name}-encoded.parquet" for name in ("train", "eval")}
    for name, output in sources.items():
        source = project.folder / f"{name}.parquet"
        assert cli("encode", project.job_file, "--input", source, "--output", output, "--to", mode)[0] == 0
    found, _ = check(project.job_file, f"data.fg_mode={mode}", *(f"data.{k}={v}" for k, v in sources.items()))
    if mode == "bucketize":
        assert found == raw
    else:
        assert [found[name] for name in ("user", "tags", "price")] == [
            raw[n] for n in ("user", "tags", "price")
        ]
        assert (found["item"]["collisions"], found["history"]["nulls"]) == ("-", raw["history"]["nulls"])


def test_a_retrieval_job_takes_item_features_from_its_catalogue(tmp_path, check):
    shop = Shop(tmp_path)
    tags = {"name": "tags", "type": "id", "hash_bucket_size": 1, "embedding_dim": 4}
    cost = {"name": "cost", "type": "id", "expression": "price", "num_buckets": 12, "embedding_dim": 4}
    shop.define(features=[USER, HISTORY | {"expression": "user:history"}, ITEM, tags, cost], model="dssm")
    found, printed = check(shop.job_file)
    # The rows' items are 4, 0, 4, 5, none, 9, 1 and 7 of twelve, of which the even ones have two tags.
    assert figures(found, "nulls", "distinct", "collisions", "unknown") == {
        "user": ("0.0%", "6", "-", "0.0%"),
        "history": ("12.5%", "9", "-", "0.0%"),
        "item": ("12.5%", "6", "-", "0.0%"),
        "tags": ("62.5%", "2", "100.0%", "0.0%"),
        "cost": ("12.5%", "6", "-", "50.0%"),
    }
    assert "all 12 rows of the catalogue" in printed


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example["features"][-1]["name"])
def test_every_type_of_feature_is_counted(project, check, example):
    """No feature's ids can be more varied than its values and its default."""
    (project.folder / "tokenizer.json").write_text(re.search(r"```json\n(.*?)```", TYPES_PAGE, re.S)[1])
    project.write("train", pa.table(example["columns"]))
    job = {"data": {"train": "train.parquet"}, "features": example["features"], "output": "out.parquet"}
    project.job_file.write_text(yaml.safe_dump(job))
    found, printed = check(project.job_file)

    assert f"Counted in all {len(project.train_rows)} rows of data.train.\n" in printed
    assert {key.rpartition(".")[0] for key in example["gives"]} <= found.keys()
    for name, line in found.items():
        if line["table rows"] != "-" and (ids := example["gives"].get(f"{name}.values")):
            assert int(line["distinct"]) + 1 >= len(set(ids))
            assert 0 < int(line["distinct"]) <= len(ids)


PLUGIN = """
import rec

class Same(rec.BaseFeature):
    class Config(rec.OneInputOptions, rec.IdOptions):
        pass

    @property
    def inputs(self):
        return [self.config.input]

    def compute(self, cells):
        return cells

@rec.hookimpl
def rec_components():
    return {"rec.features": {"same": Same}}
"""


@pytest.mark.parametrize("table", [{"hash_bucket_size": 40}, {"vocab": {"min_count": 1}}], ids=str)
def test_a_plugins_feature_gets_the_figures_of_a_built_in_one(project, check, table):
    (project.folder / "same.py").write_text(PLUGIN)
    project.replace("eval", "item", [f"i{number % 45}" for number in range(200)])
    options = {"expression": "item", "embedding_dim": 4, **table}
    features = [{"name": kind, "type": kind, **options} for kind in ("id", "same")]
    project.define(plugins=["same.py"], features=features)
    found, _ = check(project.job_file)
    assert found["same"] == found["id"]
    assert found["same"]["unknown"] not in ("-", "0.0%")


def test_names_are_neither_markup_nor_cut_to_the_terminal(project, cli, check, monkeypatch):
    monkeypatch.setenv("COLUMNS", "30")
    name = "[bold]item[/x]" + "x" * 120
    project.define(features=[toy.JOB["features"][1] | {"name": name, "expression": "item"}])
    assert list(check(project.job_file)[0]) == [name]
    assert cli("plan", project.job_file)[1].splitlines()[1].split()[0] == name


def test_without_rec_tools_a_job_is_still_tried(project, cli, monkeypatch):
    entries = registry.entry_points()
    entries = type(entries)(entry for entry in entries if entry.dist.name != "rec-tools")
    monkeypatch.setattr(registry, "entry_points", lambda **wanted: entries.select(**wanted))
    status, printed = cli("check", project.job_file)
    assert (status, "distinct" in printed) == (0, False), printed
    assert "rows of data.eval went through the model" in printed


@pytest.mark.parametrize("items", ["items.csv", None])
def test_numbers_are_read_by_their_files_rules_also_for_items(tmp_path, check, items):
    (tmp_path / "items.csv").write_text("item;cost\na;1,5\nb;NA\nc;2,5\nd;1,5\n")
    (tmp_path / "log.csv").write_text("age;item;cost\n" + "?;a;1,5\n0,5;b;NA\n7;c;2,5\n7;d;1,5\n" * 4)
    number = {"type": "raw", "normalizer": "method=zscore"}
    features = [number | {"name": "age", "expression": "user:age"}]
    features += [number | {"name": "cost", "expression": "item:cost"}]
    job = {"model_dir": "run", "data": {"train": "log.csv", "eval": "log.csv"}, "features": features}
    job |= {"model": "dssm", "retrieval": {"item_id_field": "item", "items": items}}
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(job))
    found, _ = check(tmp_path / "job.yaml")
    assert figures(found, "nulls", "distinct") == {"age": ("25.0%", "2"), "cost": ("25.0%", "2")}

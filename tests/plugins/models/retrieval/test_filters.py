"""Filters, caps, neighbours and fresh tables of items, for two towers and for the counting models."""

import csv
import io
import json
from collections import Counter
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest
from plugins.models.retrieval.stock import ITEMS, USERS, job_in, write_items

import rec
from rec_models.retrieval.filters import ItemTable, Selection
from rec_models.retrieval.history import HistoryModel

MODELS = ["dssm", "item_knn", "ease", "popular"]
CASES = [
    ({"where": {"in_stock": True}}, lambda item: item["in_stock"]),
    (
        {"where": {"category": ["c1", "c3"], "price": {"max": 20}}},
        lambda x: x["category"] in "c1c3" and x["price"] <= 20,
    ),
    ({"only": [5.0, "7", 299, "other"], "exclude": [7]}, lambda item: item["item"] in (5, 299)),
    ({"exclude": list(range(20)), "cap": {"category": 2}}, lambda item: item["item"] >= 20),
    ({"cap": {"category": 3, "in_stock": 4}}, lambda item: True),
    ({"only": []}, lambda item: False),
]


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    return cache(lambda name: rec.run(rec.load_job(job_in(tmp_path_factory.mktemp(name), name))).export_dir)


def lists_of(table, rows=3):
    found = table.to_pylist()
    return [[int(each["item"]) for each in found if each["row"] == row] for row in range(rows)]


def by_hand(ranking, qualifies, caps, k=10):
    taken, found = Counter(), []
    for item in filter(qualifies, (ITEMS[index] for index in ranking)):
        if all(taken[name, item[name]] < most for name, most in caps.items()):
            taken.update((name, item[name]) for name in caps)
            found.append(item["item"])
    return found[:k]


@pytest.mark.parametrize("name", MODELS)
def test_a_filtered_list_is_the_whole_ranking_less_what_does_not_qualify(exports, name):
    model = rec.load_model(exports(name))
    whole = lists_of(model.recommend(USERS, len(ITEMS)))
    for options, qualifies in CASES:
        expected = [by_hand(ranking, qualifies, options.get("cap", {})) for ranking in whole]
        assert lists_of(model.recommend(USERS, **options)) == expected
        if name == "dssm":
            assert lists_of(model.recommend(USERS, index="faiss", **options)) == expected


@pytest.mark.parametrize("name", MODELS[:3])
def test_neighbours_take_the_same_filters(exports, name):
    model, items = rec.load_model(exports(name)), [3, 40, 9999]
    found = model.similar(items, len(ITEMS))
    whole = lists_of(found)
    assert [len(each) for each in whole] == [len(ITEMS) - 1, len(ITEMS) - 1, 0]
    assert (3 not in whole[0], set(found["similar_to"].to_pylist())) == (True, {"3", "40"})
    if name == "dssm":
        vectors = model.item_vectors() / np.linalg.norm(model.item_vectors(), axis=1, keepdims=True)
        assert whole[0][:5] == np.argsort(-vectors @ vectors[3])[1:6].tolist()
    else:
        assert whole[0] == lists_of(model.recommend({"history": ["3"]}, len(ITEMS)))[0]
    for options, qualifies in CASES:
        expected = [by_hand(ranking, qualifies, options.get("cap", {})) for ranking in whole]
        assert lists_of(model.similar(items, **options)) == expected


def test_a_model_that_knows_nothing_of_filters_is_searched_deeper(exports):
    model, allowed = rec.load_model(exports("ease"))._model, np.arange(len(ITEMS)) > 280
    seen = rec.Ragged(np.array([1, 2, 299]), np.array([2, 0, 1], np.int32))
    plain, own = HistoryModel.among(model, allowed)(seen, 19, seen), model.among(allowed)(seen, 19, seen)
    np.testing.assert_array_equal(plain, own)
    assert (own[0] >= 0).sum(axis=1).tolist() == [19, 19, 18]


TEXT = {
    "id": ["a", "b", "c", "d"],
    "flag": ["True", "0", "true", ""],
    "price": ["9.50", "100", "5.0", "NA"],
    "tags": ["x|y", "y", "xy", None],
    "day": ["2024-01-05", "2023-12-31 10:00:00", "2024-03-01", ""],
}
TYPED = TEXT | {
    "flag": [True, False, True, None],
    "price": pa.array([9.5, 100, 5, None], pa.float32()),
    "tags": [["x", "y"], ["y"], ["xy"], []],
    "day": pa.array([*TEXT["day"][:3], None]).cast(pa.timestamp("ms")),
}


@pytest.mark.parametrize("columns", [TEXT, TYPED])
@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ({"flag": True}, "ac"),
        ({"flag": "TRUE"}, "ac"),
        ({"flag": False}, "b"),
        ({"flag": None}, "d"),
        ({"flag": {"not": False}}, "acd"),
        ({"price": [5, 9.5]}, "ac"),
        ({"price": {"min": "6", "max": 100}}, "ab"),
        ({"tags": {"has": "x"}}, "a"),
        ({"day": {"min": "2024-01-05"}}, "ac"),
        ({"id": "a' OR 1=1 --"}, ""),
    ],
)
def test_values_compare_alike_as_text_and_with_types(columns, where, expected):
    allowed = Selection.of(ItemTable(pa.table(columns))).narrowed(where=where).allowed
    assert "".join(np.array(TEXT["id"])[allowed]) == expected


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"where": {"prise": 1}}, "no column 'prise'\n  Did you mean 'price'"),
        ({"cap": {"brand": 1}}, "cap.brand: the items have no column"),
        ({"cap": {"tags": 0}}, "cap.tags"),
        ({"where": {"price": {"most": 1}}}, "no condition 'most'"),
        ({"where": {"price": {"max": "cheap"}}}, "take a number or a date"),
        ({"where": {"tags": {"max": 1}}}, "where.tags: one of its values is no number"),
        ({"where": {"tags": True}}, "not true or false"),
        ({"where": "price < 20"}, "where"),
        ({"only": [[1]]}, "is not a value"),
    ],
)
def test_a_wrong_filter_is_refused(options, cause):
    with pytest.raises(rec.RecError, match=cause):
        Selection.of(ItemTable(pa.table(TEXT))).narrowed(**options)


@pytest.mark.parametrize("name", ["dssm", "item_knn"])
def test_the_jobs_filter_is_measured_and_a_caller_cannot_lift_it(tmp_path, name):
    job = job_in(tmp_path, name, where={"in_stock": True}, cap={"category": 2}, exclude=[1])
    model, rows = (
        rec.load_model(rec.run(rec.load_job(job)).export_dir),
        pyarrow.csv.read_csv(tmp_path / "eval.csv"),
    )
    lists = lists_of(model.recommend(rows), len(rows))
    hits = np.mean([item in own for item, own in zip(rows["item"].to_pylist(), lists, strict=True)])
    assert (
        0
        < hits
        == pytest.approx(json.loads((tmp_path / "run/metrics.json").read_text())["metrics"]["hit_rate@10"])
    )
    assert all(own == by_hand(own, lambda item: item["in_stock"], {"category": 2}) for own in lists)
    assert lists_of(model.recommend(rows, cap={"category": 9}), len(rows)) == lists
    assert not len(model.recommend(rows, where={"in_stock": False}))
    assert not len(model.recommend(rows, only=[1]))


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"where": {"stock": True}}, "retrieval.where.stock"),
        ({"where": {"category": "c9"}}, "leaves no item"),
    ],
)
def test_a_wrong_filter_in_a_job_is_refused_before_training(tmp_path, cli, keys, cause):
    status, printed = cli("run", job_in(tmp_path, "dssm", **keys))
    assert (status, cause in printed) == (2, True), printed
    assert not list(tmp_path.glob("run/checkpoints/step*"))


@pytest.mark.parametrize("name", MODELS)
def test_a_fresh_table_changes_stock_withdraws_items_and_adds_new_ones(exports, name):
    model = rec.load_model(exports(name))
    before = lists_of(model.recommend(USERS, len(ITEMS)))
    items = [item | {"in_stock": item["item"] < 5} for item in (*ITEMS[:0:-1], ITEMS[40] | {"item": 777})]
    fresh, is_reached = model.with_items(pa.Table.from_pylist(items)), name in ("dssm", "item_knn")
    assert {*lists_of(fresh.recommend({"user": [0], "history": [""]}, where={"in_stock": True}))[0]} == {
        1,
        2,
        3,
        4,
    }
    assert (777 in lists_of(fresh.recommend(USERS, 999))[0]) == is_reached
    if is_reached:
        assert 40 in lists_of(fresh.similar(777, 3))[0]
        assert 777 in lists_of(fresh.similar(40, 30))[0]
    assert lists_of(model.recommend(USERS, len(ITEMS))) == before
    with pytest.raises(rec.RecError, match="is in rows 1 and 2"):
        model.with_items(pa.Table.from_pylist([ITEMS[0]] * 2))


def test_columns_that_nothing_reads_cannot_fail_a_run(tmp_path):
    job = job_in(tmp_path, "popular", where={"price": {"max": 3}})
    lines = [b",item,note,note,price,title", *(b"%d,%d,a,b,%d,caf\xe9" % (n, n, n) for n in range(50))]
    (tmp_path / "items.csv").write_bytes(b"\n".join(lines))
    model = rec.load_model(rec.run(rec.load_job(job)).export_dir)
    assert {*lists_of(model.recommend(USERS))[2]} == {0, 1, 2, 3}


def test_the_commands_take_filters_and_a_fresh_table(exports, cli, tmp_path):
    export, top = exports("item_knn"), tmp_path / "top.csv"
    pyarrow.csv.write_csv(pa.table(USERS), tmp_path / "users.csv")
    (tmp_path / "gone.csv").write_text("item\n4\n5\n")
    dearer = [{"item": item["item"], "price": 2 * item["price"]} for item in ITEMS]
    flags = ["--where", "{price: {max: 20}}", "--where", "in_stock=true", "--cap", "category=3"]
    flags += [
        "--exclude",
        tmp_path / "gone.csv",
        "--exclude",
        "1,2",
        "--items",
        write_items(tmp_path, dearer),
    ]
    options = {
        "where": {"price": {"max": 10}, "in_stock": True},
        "cap": {"category": 3},
        "exclude": [1, 2, 4, 5],
    }
    model, recommend = rec.load_model(export), ["recommend", export, "--input", tmp_path / "users.csv"]

    def written(*arguments):
        status, printed = cli(*arguments, "--output", top, *flags)
        assert status == 0, printed
        return list(map(str, pyarrow.csv.read_csv(top)["item"].to_pylist()))

    assert written(*recommend) == model.recommend(USERS, **options)["item"].to_pylist()
    near = model.similar([4, 5], **options)["item"].to_pylist()
    assert written("similar", export, "--input", tmp_path / "gone.csv") == near
    assert written("similar", export, "-k", 1) == model.similar(range(300), 1, **options)["item"].to_pylist()
    printed = cli("similar", export, "--item", "4,5", *flags)[1]
    assert [row["item"] for row in csv.DictReader(io.StringIO(printed))] == near
    for arguments, cause in [
        ([*recommend, "--output", top, "--where", "colour=red"], "no column 'colour'"),
        ([*recommend, "--output", top, "--exclude", "missing.csv"], "missing.csv"),
        ([*recommend, "--output", top, "--events", tmp_path / "gone.csv"], "without the option events"),
        ([*recommend, "--output", tmp_path / "items.csv", *flags], "items.csv"),
        (["similar", export, "--item", "x"], "does not know the item 'x'"),
        (["similar", exports("popular"), "--item", "1"], "does not know which items are alike"),
    ]:
        status, printed = cli(*arguments)
        assert (status, cause in printed) == (2, True), printed


def test_a_fresh_table_may_write_its_numbers_with_decimal_commas():
    def allowed(prices, condition):
        table = ItemTable(pa.table({"item": list("abcd"), "price": prices}))
        return np.flatnonzero(Selection.of(table).narrowed(where={"price": condition}).allowed).tolist()

    prices = ["2,99", "12,0", "NA", "1,250"]
    assert allowed(prices, {"max": 3}) == [0, 3]
    assert allowed(prices, [2.99, 12]) == [0, 1]
    assert allowed(prices, {"not": 2.99}) == [1, 2, 3]
    with pytest.raises(rec.RecError, match="1,250"):
        allowed(["3", "12", "NA", "1,250"], {"max": 3})

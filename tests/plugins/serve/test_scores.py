"""Whatever form a request takes, its scores are those of `rec predict`."""

import json
import math

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from plugins.serve.served import ARROW, ITEMS, LONG_ID, ROWS, USERS, ipc, serving

import rec


@pytest.fixture
def predicted(cli, tmp_path):
    def run(export, rows, command="predict", *options):
        pq.write_table(pa.Table.from_pylist(rows), tmp_path / "in.parquet")
        files = ["--input", tmp_path / "in.parquet", "--output", tmp_path / "out.parquet"]
        status, printed = cli(command, export, *files, *options)
        assert status == 0, printed
        return pq.read_table(tmp_path / "out.parquet").to_pydict()

    return run


def assert_same(found, expected, part=slice(None)):
    assert list(found) == list(expected)
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name][part], rtol=0, atol=1e-6)


def without_nulls(row):
    return {name: value for name, value in row.items() if value is not None}


@pytest.mark.parametrize("job", ["ranking", "sequence", "tasks", "retrieval"])
def test_rows_tiles_ids_and_arrow_all_give_the_scores_of_rec_predict(exports, items_file, predicted, job):
    expected = predicted(exports(job), ROWS)
    assert list(expected) == (["score_label", "score_bought"] if job == "tasks" else ["score"])
    assert all(len(set(scores)) > len(ITEMS) for scores in expected.values())
    ids = ["i1", {"item": "i2"}, 42, LONG_ID]
    with serving(exports(job)) as plain, serving(exports(job), items=items_file) as holding:
        for server in (plain, holding):
            assert_same(server.scores({"rows": ROWS}), expected)
        assert_same(plain.scores({"rows": list(map(without_nulls, ROWS))}), expected)
        for new in (pa.ipc.new_stream, pa.ipc.new_file):
            answer = plain.post(ipc(pa.Table.from_pylist(ROWS), new), Content_Type=ARROW, Accept=ARROW)
            assert_same(pa.ipc.open_stream(answer.body).read_all().to_pydict(), expected)
        for number, user in enumerate(USERS):
            own = slice(number * len(ITEMS), (number + 1) * len(ITEMS))
            assert_same(plain.scores({"user": user, "items": ITEMS}), expected, own)
            assert_same(holding.scores({"user": user, "items": ids}), expected, own)
            last = slice(own.stop - 1, own.stop)
            assert_same(holding.scores({"user": user, "items": ids[-1:]}), expected, last)
            table = pa.Table.from_pylist(ITEMS, metadata={"user": json.dumps(user)})
            assert_same(plain.scores(ipc(table), Content_Type=ARROW), expected, own)
            assert_same(holding.scores(ipc(table.select(["item"])), Content_Type=ARROW), expected, own)
        for body in ({"rows": []}, {"user": USERS[0], "items": []}):
            assert plain.scores(body) == holding.scores(body) == {name: [] for name in expected}


@pytest.mark.parametrize(
    ("column", "sent", "spelt"),
    [
        ("user", [3, "4", 5.0, None, True], ["3", "4", "5", None, "1"]),
        ("item", [LONG_ID, LONG_ID + 1, 7, "i1"], [str(LONG_ID), str(LONG_ID + 1), "7", "i1"]),
        ("item", [2**53 + 1, 2.5, 1e16], [str(2**53 + 1), "2.5", str(10**16)]),
        ("price", [1, 0.5, math.nan, None], ["1", "0.5", None, None]),
        ("price", ["0.5", 2, math.nan, 1e-7], ["0.5", "2", None, "0.0000001"]),
        ("tags", [["a", "c"], [], None, ["b", None]], ["a|c", None, None, "b"]),
        ("tags", [["a", "c"], "b|c", 7, ""], ["a|c", "b|c", "7", None]),
        ("history", [["i1", 7, LONG_ID], "i2;i3", [], 5], [f"i1;7;{LONG_ID}", "i2;i3", None, "5"]),
        ("photos", [[["p", "q"], ["r"]], ["p|q", "s"], "q;p|r"], ["p|q;r", "p|q;s", "q;p|r"]),
        ("likes", [{"a": 2, "c": 0.5}, {}, None, {"c": "3"}], ["a:2|c:0.5", None, None, "c:3"]),
        ("topics", [{"x": 2, "y": 0.5}, None], ["x:2|y:0.5", None]),
        ("size", [[1, 2.5], None, "3|4"], ["1|2.5", None, "3|4"]),
    ],
)
def test_json_values_mean_what_their_text_means(exports, client, predicted, column, sent, spelt):
    expected = predicted(exports("sequence"), [ROWS[0] | {column: value} for value in spelt])
    assert_same(client.scores({"rows": [ROWS[0] | {column: value} for value in sent]}), expected)
    others = {name: value for name, value in ROWS[0].items() if name != column}
    for row, value in enumerate(sent):
        assert_same(
            client.scores({"user": {column: value}, "items": [others]}), expected, slice(row, row + 1)
        )


def test_a_column_that_is_never_named_is_missing_and_counted(exports, predicted):
    expected = predicted(exports("sequence"), ROWS)
    with serving(exports("sequence")) as client:
        assert_same(client.scores({"user": {}, "items": [{"item": "i2"}]}), expected, slice(5, 6))
        assert client.figure("rec_absent_columns_total", column="price") == 1
        assert client.figure("rec_absent_columns_total", column="item") == 0
        client.scores({"rows": ROWS})
        assert client.figure("rec_out_of_range_ids_total", feature="user") == len(ITEMS)
        assert client.figure("rec_rows_total") == 1 + len(ROWS)


def test_an_unknown_item_has_only_its_id(exports, items_file, predicted):
    rows = [USERS[0] | item for item in (ITEMS[2], ITEMS[1] | {"item": "i9"}, ITEMS[1] | {"item": None})]
    with serving(exports("sequence"), items=items_file) as client:
        found = client.scores({"user": USERS[0], "items": [42, "i9", None]})
        assert_same(found, predicted(exports("sequence"), rows))
        assert client.figure("rec_unknown_items_total") == 2
        for items, cause in [(ITEMS, "'tags' comes from the server's table"), ([{}], "have no 'item'")]:
            assert cause in client.post({"user": USERS[0], "items": items}).json["detail"]


def test_items_send_the_columns_that_the_table_lacks(exports, predicted, tmp_path):
    table = pa.Table.from_pylist(ITEMS).drop_columns("price").append_column("sku", [[5, 6, 7, 8]])
    pq.write_table(table, tmp_path / "items.parquet")
    with serving(exports("sequence"), items=tmp_path / "items.parquet", item_id="sku") as client:
        found = client.scores({"user": USERS[0], "items": [{"sku": 7, "price": 9}, {"sku": 5, "price": 2}]})
    rows = [USERS[0] | ITEMS[2] | {"price": 9}, USERS[0] | ITEMS[0] | {"price": 2}]
    assert_same(found, predicted(exports("sequence"), rows))


def test_integer_ids_find_only_items_that_are_spelt_so(exports):
    model = rec.load_model(exports("ranking"))
    table = pa.Table.from_pylist(ITEMS).append_column("sku", [["10", "007", "9.0", "x"]])
    items, unknown = model.encode_items(table, "sku"), []
    items.on_unknown = unknown.append
    found = model.predict({"sku": [9, 10, 9]}, user=USERS[0], items=items)
    assert (found, unknown) == (model.predict(table.take([2, 0, 2]), user=USERS[0]), [])
    for ids in ([7, 10], [11, 10], [-(2**63), 9]):
        model.predict({"sku": ids}, user=USERS[0], items=items)
    assert unknown == [1, 1, 1]


def test_the_model_describes_its_columns(exports):
    inputs = rec.load_model(exports("sequence")).inputs
    assert {name: (column.side, column.kind) for name, column in inputs.items()} == {
        "user": ("user", "values"),
        "history": ("user", "sequence"),
        "likes": ("user", "map"),
        "item": ("item", "values"),
        "tags": ("item", "values"),
        "price": ("item", "number"),
        "topics": ("item", "map"),
        "photos": ("item", "sequence"),
        "size": ("item", "values"),
    }
    assert inputs["photos"].separators == (";", "|")


def test_encoded_items_refuse_what_would_be_ambiguous(exports):
    model, table = rec.load_model(exports("ranking")), pa.Table.from_pylist(ITEMS)
    for rows, id_column, cause in [
        (table.take([0, 1, 0]), "item", "'i1' is repeated"),
        (table, "tags", "an item has no id"),
        (table[:0], "item", "no items"),
        (table, "iten", "Did you mean 'item'"),
    ]:
        with pytest.raises(rec.RecError, match=cause):
            model.encode_items(rows, id_column)
    items = model.encode_items(table, "item")
    with pytest.raises(rec.RecError, match="'tags' comes from the table"):
        model.predict(table, user=USERS[0], items=items)
    with pytest.raises(rec.RecError, match="another model"):
        rec.load_model(exports("ranking")).predict(table.select(["item"]), user=USERS[0], items=items)


def test_recommendations_are_those_of_rec_recommend(exports, predicted, client):
    users = [{"user": 3, "history": "i1;i7;i4"}, {"user": 77, "history": None}]
    expected = predicted(exports("retrieval"), users, "recommend", "-k", 28, "--exclude-seen")
    with serving(exports("retrieval"), rows=100) as server:
        found = server.scores({"rows": users, "k": 28, "exclude_seen": True}, "/v1/recommend")
        assert list(found) == ["row", "rank", "item", "score"]
        assert (found["rank"], found["item"]) == (expected["rank"], expected["item"])
        assert found["score"] == pytest.approx(expected["score"], abs=1e-6)
        assert [users[row]["user"] for row in found["row"]] == expected["user"]
        alone = server.scores({"user": {"user": 77}}, "/v1/recommend")
        assert alone["item"] == expected["item"][-28:][:10]
        assert server.post({"user": {"history": "i1"}}, "/v1/recommend").status == 200
        assert server.scores({"rows": []}, "/v1/recommend") == {name: [] for name in found}
        for options, status in [
            ({"k": 51}, 413),
            ({"k": 0}, 422),
            ({"exclude_seen": 1}, 422),
            ({"K": 1}, 422),
        ]:
            assert server.post({"rows": users} | options, "/v1/recommend").status == status
    assert "is a ranking model" in client.post({"user": {}}, "/v1/recommend").json["detail"]


def test_unknown_values_are_counted_by_feature(exports):
    with serving(exports("ranking")) as client:
        client.scores({"rows": [ROWS[0] | {"tags": tags} for tags in ("a|z", "y|x|b")]})
        names = ("rec_unknown_values_total", "rec_feature_values_total")
        assert [client.figure(name, feature="tags") for name in names] == [3, 5]

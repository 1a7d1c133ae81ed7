import logging
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from rec import DataParser, RecError
from rec.config.base import configure, validate
from rec.features.item_index import ItemIndex
from rec.io import whole_tables
from rec.io.source import resolve_source
from rec.plugins.registry import Plugins
from rec_models.retrieval.catalogue import load_catalogue
from rec_models.retrieval.config import RetrievalConfig

PLUGINS = Plugins()
TYPED_HEADER = "id:int64\tweight:float\tattrs:string\n"


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        path = tmp_path / name
        if isinstance(content, str):
            path.write_text(content)
        else:
            pq.write_table(pa.table(content), path)
        return str(path)

    return write


@pytest.fixture
def load(write):
    def load(columns=(), train=None, **options):
        config = validate(RetrievalConfig, {"item_id_field": "item", **options}, PLUGINS)
        source = resolve_source(write("train.parquet", train or {"item": [2, 2, 1, 9, None]}), PLUGINS)
        return load_catalogue(config, columns, source)

    return load


@pytest.mark.parametrize(
    "ids", [pa.array([7, 42]), pa.array([7.0, 42.0]), pa.chunked_array([["7"], ["42.0"]])]
)
@pytest.mark.parametrize(
    "asked",
    [
        pa.array([42, None, 5, 7], pa.int32()),
        pa.array([42.0, float("nan"), 7.5, 7.0]),
        pa.array(["42", "", "07", "7.0"]),
        pa.array(["42", None, "x", "7"]).dictionary_encode(),
    ],
)
def test_ids_are_found_whatever_their_type(ids, asked):
    assert ItemIndex(ids).find(asked).tolist() == [1, -1, -1, 0]
    assert ItemIndex(ids).find(asked[:0]).tolist() == []


def test_a_null_is_not_the_id_zero():
    assert ItemIndex(pa.array([None, 0])).find(pa.array([0, None])).tolist() == [1, -1]


@pytest.mark.parametrize(
    ("cells", "places", "lengths"),
    [
        (["2|1|2.0|x|y|x", None, "", "|1|", "x"], [1, 0, -1, -1, 0, -1], [4, 0, 0, 1, 1]),
        ([[2, 1, 2, 8, 9, 8], None, [], [None, 1], [8]], [1, 0, -1, -1, 0, -1], [4, 0, 0, 1, 1]),
        ([2, None, 8, 2], [1, -1, 1], [1, 0, 1, 1]),
        ([None, None], [], [0, 0]),
    ],
)
def test_lists_keep_each_distinct_id_once(cells, places, lengths):
    found = ItemIndex(pa.array([1, 2])).find_lists(pa.array(cells), "|")
    assert (found.values.tolist(), found.lengths.tolist()) == (places, lengths)


def test_items_span_files_with_string_ids_and_lists(write, load, tmp_path):
    write("items-0.parquet", {"item": pa.array(["1", "b"]).dictionary_encode(), "tags": [[1, 2], []]})
    write("items-1.parquet", {"item": pa.array(["2"]).dictionary_encode(), "tags": [[3]], "other": [0]})
    catalogue = load(["tags"], items=str(tmp_path / "items-*.parquet"))
    assert catalogue.take(np.array([2, -1, 0])).to_pydict() == {
        "item": ["2", None, "1"],
        "tags": [[3], None, [1, 2]],
    }
    assert catalogue.counts.tolist() == [1, 0, 2]
    assert catalogue.weights.tolist() == [1, 1, 2]


def test_text_stays_text(write, load):
    catalogue = load(["code"], items=write("items.csv", "item,code\n007,01\n7,1\n"))
    assert catalogue.rows.to_pydict() == {"item": ["007", "7"], "code": ["01", "1"]}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("items.csv", "item,tag\n1,a\n2,b\n1.0,c\n", "the id '1.0' is in rows 1 and 3"),
        ("items.csv", "item,tag\n1,a\n,b\n", "row 2 has no id"),
        ("items.csv", "item,tag\n", "there is no item"),
        ("items.csv", "item,tags\n1,a\n", "there is no column 'tag'"),
        ("items.parquet", {"item": [[1]], "tag": ["a"]}, "a cell must hold one id"),
    ],
)
def test_a_bad_item_table_is_named(write, load, name, content, message):
    with pytest.raises(RecError, match=f"{name}.*{message}"):
        load(["tag"], items=write(name, content))


def test_attrs_are_split_into_columns(write, load):
    items = write("items.tsv", TYPED_HEADER + "1\t0.5\t1|x|a\x1db\n2\t3\t2||c\n")
    train = {"item": [1], "tags": [["a"]]}
    catalogue = load(
        ["tags", "kind"], train, items=items, attr_fields=["item", "kind", "tags"], attr_delimiter="|"
    )
    assert catalogue.rows.to_pydict() == {"item": [1, 2], "tags": [["a", "b"], ["c"]], "kind": ["x", ""]}
    assert catalogue.weights.tolist() == [0.5, 3]


def test_attrs_come_through_any_reader(write, load):
    items = write("items.parquet", {"id": ["a"], "weight": [2], "attrs": ["x:y"]})
    catalogue = load(["kind"], items=items, attr_fields=["other", "kind"])
    assert catalogue.rows.to_pydict() == {"item": ["a"], "kind": ["y"]}


@pytest.mark.parametrize(
    ("rows", "column", "message"),
    [
        ("1\t1\t1:x:y\n", "kind", "'1:x:y' has 3 values, but attr_fields names 2"),
        ("1\t1\t2:x\n", "kind", "the item 1 has another id here, '2'"),
        ("a\t1\ta:x\n", "kind", "an id is no integer"),
        ("1\t1\t1:x\n", "kinds", "reads 'kinds', which is not listed"),
        ("", "kind", "there is no item"),
    ],
)
def test_bad_attrs(write, load, rows, column, message):
    with pytest.raises(RecError, match=message):
        load([column], items=write("items.tsv", TYPED_HEADER + rows), attr_fields=["item", "kind"])


@pytest.mark.parametrize(
    ("weight", "message"),
    [
        ("-1", "a weight is -1"),
        ("nan", "a weight is missing or NaN"),
        ("inf", "a weight is inf"),
        ("", "a weight is missing"),
        ("heavy", "'heavy' is not a number"),
        ("0", "every weight is 0"),
    ],
)
def test_bad_weights(write, load, weight, message):
    items = write("items.tsv", f"{TYPED_HEADER}1\t0\tx\n2\t{weight}\ty\n")
    with pytest.raises(RecError, match=f"items.tsv.*: {message}"):
        _ = load(items=items, attr_fields=["kind"]).weights


def test_items_that_never_occur_cannot_be_drawn_by_count(write, load):
    with pytest.raises(RecError, match="none of these items is in data"):
        _ = load(items=write("items.csv", "item\na\n")).weights


def test_a_log_gives_its_distinct_items_with_their_last_values(load, monkeypatch, caplog):
    monkeypatch.setattr(whole_tables, "_ROWS_AT_A_TIME", 7)
    items = [*np.random.default_rng(0).integers(30, size=200).tolist(), None]
    train = {"item": items, "price": range(201), "vector": [[float("nan"), item] for item in items]}
    with caplog.at_level(logging.WARNING):
        catalogue = load(["price", "vector"], train)
    last = dict(zip(items[:-1], range(200), strict=True))
    assert catalogue.rows.select(["item", "price"]).to_pydict() == {
        "item": [*last],
        "price": [*last.values()],
    }
    assert catalogue.counts.tolist() == list(Counter(items[:-1]).values())
    (warning,) = caplog.messages
    assert "several values of price." in warning


@pytest.mark.parametrize("seen", [["5;1", None, "6;5"], [[5, 1], [], [6, 5]]])
def test_histories_add_items_that_are_only_ids(load, seen):
    train = {"item": pa.array([1, 2, 1], pa.int32()), "seen": seen, "kind": ["a", "b", "a"]}
    catalogue = load(["item"], train, seen_field="seen")
    assert catalogue.rows["item"].chunks == [pa.array([1, 2, 5, 6], pa.int32())]
    assert catalogue.counts.tolist() == [2, 1, 0, 0]
    assert load(["kind"], train, seen_field="seen").rows["item"].to_pylist() == [1, 2]


@pytest.mark.parametrize(
    ("train", "message"),
    [
        ({"item": [1], "seen": ["2,3"]}, "column 'seen': item ids are int64, but one here is not"),
        ({"item": [1], "seen": ["01"]}, "cannot hold '01'"),
        ({"item": [""], "seen": [""]}, "there is no item"),
    ],
)
def test_a_bad_log(load, train, message):
    with pytest.raises(RecError, match=message):
        load([], train, seen_field="seen")


@pytest.mark.parametrize("tags", [[["a", "b"], [], ["c"]], None])
def test_a_drawn_item_is_encoded_as_in_a_training_row(write, load, tags):
    train = {"item": ["x", "y", "z"], "tags": tags or ["a\x1db", "", "c"], "price": [0.1, 2.0, None]}
    items = write(
        "items.tsv", "id:string\tweight:float\tattrs:string\nz\t1\tc:\nx\t1\ta\x1db:0.1\ny\t1\t:2\n"
    )
    catalogue = load(["tags", "price"], train, items=items, attr_fields=["tags", "price"])
    features = [
        {"name": name, "type": "id", "hash_bucket_size": 1000, "embedding_dim": 4}
        for name in ("item", "tags")
    ]
    features.append({"name": "price", "type": "raw"})
    parser = DataParser(
        [configure(PLUGINS.load("rec.features", each["type"]), each, PLUGINS) for each in features]
    )
    drawn = parser.parse(catalogue.take(catalogue.index.find(pa.array(train["item"]))))
    logged = parser.parse(pa.record_batch(train))
    torch.testing.assert_close(drawn, logged, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("header", ["ID;Weight;Attrs", "ID:int64; Weight:float; Attrs:string"])
def test_a_table_of_attributes_may_come_from_a_spreadsheet(load, write, header):
    items = write("items.csv", f"{header}\n1;0,5;red\n2;2;blue\n")
    catalogue = load(["colour"], items=items, attr_fields=["colour"])
    assert (catalogue.rows["colour"].to_pylist(), catalogue.weights.tolist()) == (["red", "blue"], [0.5, 2])

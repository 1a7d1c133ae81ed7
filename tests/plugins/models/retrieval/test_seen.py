"""The column of seen items is cut in one way, wherever it is read."""

import pyarrow as pa
import pytest
from plugins.models.retrieval.shop import HISTORY, ITEM, ITEMS, ROWS, USER, Shop

import rec

EXCLUDE = "retrieval.exclude_seen=true"


@pytest.fixture
def shop(tmp_path):
    return Shop(tmp_path)


def histories(form):
    return [form(each.split(";")) if each else "" for each in ROWS["history"]]


@pytest.mark.parametrize(
    ("feature", "option"), [(HISTORY, "sequence_delim"), (HISTORY | {"sequence_length": None}, "separator")]
)
def test_seen_items_are_cut_as_their_feature_cuts_them(shop, feature, option):
    options = [EXCLUDE, "retrieval.items=null", "metrics=[ndcg@4]"]
    shop.define(features=[ITEM, feature | {option: ";"}])
    usual = shop.run_in("usual", *options)
    shop.define(features=[ITEM, feature | {option: " "}])
    for name in ("train", "eval"):
        shop.replace(name, "history", histories(" ".join))
    result = shop.run(*options)
    assert result.metrics == usual.metrics
    model = rec.load_model(result.export_dir, trust_plugins=True)
    found = model.recommend(pa.table({"history": ["i1 i2 i10"]}), k=99)["item"].to_pylist()
    assert set(found) == {*ITEMS, "gone"} - {"i8", "i1", "i2", "i10"}


@pytest.mark.parametrize(
    ("features", "overrides", "message"),
    [
        (
            [HISTORY],
            ["retrieval.item_id_delim='|'"],
            r"at ';' by the feature 'history' and at '\|' by item_id",
        ),
        (
            [HISTORY, HISTORY | {"name": "again", "expression": "user:history", "sequence_delim": ","}],
            [],
            "at ',' by the feature 'again'",
        ),
    ],
)
def test_two_ways_to_cut_them_are_refused(shop, features, overrides, message):
    shop.define(features=[ITEM, *features])
    with pytest.raises(rec.RecError, match=message):
        shop.job(*overrides)


@pytest.mark.parametrize("form", [" ".join, ", ".join, str], ids=["spaces", "commas", "brackets"])
@pytest.mark.parametrize(
    ("features", "overrides", "rows"),
    [([HISTORY], [], "train"), ([USER], ["retrieval.items=null"], "train"), ([USER], [EXCLUDE], "eval")],
    ids=["feature", "catalogue", "evaluation"],
)
def test_histories_that_are_cut_otherwise_than_declared_are_refused(shop, form, features, overrides, rows):
    shop.define(features=[ITEM, *features])
    shop.write("train", pa.concat_tables([shop.train_rows, shop.train_rows]))
    shop.replace("train", "item", ITEMS + ITEMS[:4])
    shop.replace(rows, "history", histories(form) * (2 if rows == "train" else 1))
    with pytest.raises(rec.RecError, match=r"'history'.*it is cut at ';', but then"):
        shop.run(*overrides)


def test_recommending_refuses_another_delimiter_but_not_unknown_items(shop):
    model = rec.load_model(shop.run(EXCLUDE).export_dir, trust_plugins=True)
    assert len(model.recommend(pa.table({"user": [0], "history": ["i1;a new one;i2 deluxe"]}), k=99)) == 11
    with pytest.raises(rec.RecError, match=r"'i1\|i2' is taken for one item"):
        model.recommend(pa.table({"user": [0], "history": ["i1|i2"]}))

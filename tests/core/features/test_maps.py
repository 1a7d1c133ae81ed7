"""lookup, match, kv_dot_product and combine, on cases worked out by hand."""

import pyarrow as pa
import pytest

import rec
from rec.features.types.match import MatchConfig, MatchFeature

FLOAT_MAP = pa.map_(pa.string(), pa.float32())
NESTED = "a^x:1,y:2|b^x:3,z:4"


def run(kind, columns, *, fg_mode="dag", **options):
    parser = rec.DataParser.from_config(
        features=[{"name": "f", "type": kind, **options}], fg_mode=fg_mode, conventions="pyfg"
    )
    arrays = {name: pa.array(rows) if isinstance(rows, list) else rows for name, rows in columns.items()}
    return {key.removeprefix("f."): tensor.tolist() for key, tensor in parser.parse(arrays).items()}


def lookup(maps, keys, **options):
    return run("lookup", {"m": maps, "k": keys}, map="user:m", key="item:k", separator="|", **options)


def match(maps, pkeys, skeys, **options):
    inputs = {"pkey": "ALL" if pkeys is None else "item:p", "skey": "ALL" if skeys is None else "item:s"}
    columns = {name: rows for name, rows in {"m": maps, "p": pkeys, "s": skeys}.items() if rows is not None}
    return run("match", columns, nested_map="user:m", **inputs, **options)


def dot(queries, documents, **options):
    columns = {"q": queries, "d": documents}
    return run("kv_dot_product", columns, query="user:q", document="item:d", separator="|", **options)


def combine(cells, **options):
    return run("combine", {"f": cells}, separator="|", **options)


def column(output):
    return [number for (number,) in output["values"]]


@pytest.mark.parametrize(
    ("combiner", "expected"),
    [
        ("sum", [12, 2, -1]),
        ("mean", [4, 2, -1]),
        ("avg", [4, 2, -1]),
        ("min", [1, 2, -1]),
        ("max", [9, 2, -1]),
        ("count", [3, 1, -1]),
        ("gap_min", [7, -1, -1]),
        ("gap_max", [8, -1, -1]),
    ],
)
def test_combiners_reduce_the_hits_and_skip_the_misses(combiner, expected):
    options = {"combiner": combiner, "default_value": "-1"}
    assert column(lookup(["a:1|b:2|c:9"] * 3, ["a|c|x|b", "b", "x"], **options)) == expected
    assert column(combine(["1|9||2", "2|nan" if combiner != "count" else "2", None], **options)) == expected


@pytest.mark.parametrize(
    "maps",
    [
        ["42:1|007:2"],
        ["42.0:1|007:2"],
        [["42:1", None, "007:2"]],
        pa.array(["42:1|007:2"]).dictionary_encode(),
        pa.array([[("42", 1), ("007", 2)]], FLOAT_MAP),
        pa.array([[(42, "1")]], pa.map_(pa.int32(), pa.string())),
        pa.array([[(42.0, 1)]], pa.map_(pa.float64(), pa.int8())),
    ],
)
@pytest.mark.parametrize("keys", [["42|7"], ["42.00"], [42], [42.0], [[7, 42]]])
def test_keys_compare_as_ids_in_every_form(maps, keys):
    assert column(lookup(maps, keys)) == [1]


def test_the_first_of_equal_keys_wins_and_a_key_without_a_value_misses():
    maps = ["a:1|a:2", "a|a:|a:3", "a:b:4", "a"]
    assert column(lookup(maps, ["a|a", "a", "a:b", "a"], default_value="9")) == [2, 3, 4, 9]
    assert column(lookup(pa.array([[("a", None), ("a", 3)]], FLOAT_MAP), ["a"])) == [3]


def test_the_result_is_normalized_but_the_default_is_not():
    options = {"normalizer": "method=minmax,min=0,max=10", "default_value": "7"}
    assert column(lookup(["a:2|b:3"] * 2, ["a|b", "c"], **options)) == [0.5, 7]
    assert column(match([NESTED] * 2, ["b", "c"], ["z", "z"], **options)) == pytest.approx([0.4, 7])
    assert column(dot(["a:5", ""], ["a", "a"], **options)) == [0.5, 7]
    assert combine(["20|15", ""], num_buckets=8, **options)["values"] == [3, 7]


@pytest.mark.parametrize(
    "options",
    [
        {"num_buckets": 3},
        {"num_buckets": 3, "value_dim": 1},
        {"boundaries": [1, 2], "combiner": ""},
        {"boundaries": [1, 2], "need_discrete": True},
        {"vocab_list": ["0", "1", "2"], "default_bucketize_value": 0},
    ],
)
def test_discrete_hits_are_all_kept_in_the_order_of_the_keys(options):
    assert lookup(["a:1|b:2"] * 2, ["b|x|a", "x"], **options) == {"values": [2, 1, 0], "lengths": [2, 1]}


def test_need_key_puts_the_key_before_the_value():
    output = lookup(["7:x|8:2.0"] * 2, [[8.0, 7.0], [1.0]], need_key=True, vocab_list=["7_x", "8_2"])
    assert output == {"values": [3, 2, 0], "lengths": [2, 1]}


@pytest.mark.parametrize(("default", "filled"), [("5", [5, 5]), ("5/6", [5, 6]), ("5|6", [5, 6])])
def test_a_vector_is_the_first_hit(default, filled):
    options = {"value_dim": 2, "value_separator": "/", "default_value": default}
    maps, keys = ["a:1/2|b:3/4"] * 2, ["x|b|a", "x"]
    assert lookup(maps, keys, **options) == {"values": [[3, 4], filled]}
    assert lookup(maps, keys, num_buckets=9, **options) == {"values": [3, 4, *filled], "lengths": [2, 2]}


def test_a_discrete_stub_passes_text_on():
    features = [
        {"name": "found", "type": "lookup", "need_discrete": True, "stub_type": True, "separator": "|"},
        {"name": "f", "type": "id", "expression": "feature:found", "vocab_list": ["x", "y"]},
    ]
    parser = rec.DataParser.from_config(features=features, fg_mode="dag")
    assert parser.parse({"map": pa.array(["a:x|b:y"]), "key": pa.array(["b|a"])})["f.values"].tolist() == [
        3,
        2,
    ]


def test_a_sequence_looks_each_item_up_in_the_one_map():
    maps, keys = ["a:1|b:2", "a:3"], ["b|a;x;a", ""]
    assert lookup(maps, keys, sequence_length=5) == {"values": [[3], [0], [1], [0]], "lengths": [3, 1]}
    assert lookup(maps, keys, sequence_length=5, boundaries=[1, 2], combiner="")["values"] == [2, 0, 1, 0]
    assert lookup(maps, keys, sequence_length=2, num_buckets=3, value_dim=0) == {
        "values": [2, 1, 0, 0],
        "key_lengths": [2, 1, 1],
        "lengths": [2, 1],
    }


@pytest.mark.parametrize(
    "maps", [["a:1|b:2;a:3"], pa.array([[[("a", 1), ("b", 2)], [("a", 3)]]], pa.list_(FLOAT_MAP))]
)
def test_each_item_may_have_a_map_of_its_own(maps):
    assert column(lookup(maps, ["b;a"], sequence_length=5, sequence_fields=["m", "k"])) == [2, 3]


@pytest.mark.parametrize(
    "maps",
    [
        [NESTED] * 4,
        [NESTED.split("|")] * 4,
        pa.array([[("a", "x:1,y:2"), ("b", "x:3,z:4")]] * 4, pa.map_(pa.string(), pa.string())),
    ],
)
def test_match_needs_both_keys(maps):
    assert column(match(maps, ["a", "b", "a", None], ["y", "x", "z", "x"], default_value=9)) == [2, 3, 9, 9]


def test_match_compares_keys_as_ids_and_takes_the_first_of_equal_ones():
    assert column(match(["1.0^2:5,2.0:6|1^2:7"], [1], [2.0])) == [5]


@pytest.mark.parametrize(
    ("pkeys", "skeys", "values", "lengths"),
    [
        (None, ["x", "x"], [1, 3, 0], [2, 1]),
        (["b", "b"], None, [3, 4, 0], [2, 1]),
        (None, None, [1, 2, 3, 4, 0], [4, 1]),
        ([["b", "a"], []], [["z", "y"], []], [2, 4, 0], [2, 1]),
        (["ALL", "ALL"], ["x", "x"], [0, 0], [1, 1]),
    ],
)
def test_wildcards_and_several_keys_hit_in_the_order_of_the_map(pkeys, skeys, values, lengths):
    assert match([NESTED, None], pkeys, skeys, num_buckets=5) == {"values": values, "lengths": lengths}


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({}, ["f_1", "f_3"]),
        ({"show_pkey": True}, ["f_a_1", "f_b_3"]),
        ({"show_skey": True}, ["f_x_1", "f_x_3"]),
        ({"show_pkey": True, "show_skey": True}, ["f_a_x_1", "f_b_x_3"]),
    ],
)
def test_a_matched_word_has_a_prefix_but_the_default_has_none(flags, words):
    assert match([NESTED] * 2, None, ["x", "q"], vocab_list=words, **flags)["values"] == [2, 3, 0]


def test_a_match_vocabulary_has_one_spare_row():
    assert MatchFeature(MatchConfig(name="f", vocab_list=["f_1", "f_2"])).spec.embedding.rows == 5


def test_match_gives_vectors_and_sequences():
    assert match(["a^x:1 2"], ["a"], ["x"], value_dim=2, separator=" ") == {"values": [[1, 2]]}
    assert match([NESTED], None, ["x"], value_dim=2) == {"values": [[1, 3]]}
    assert match([NESTED], ["a;b;b"], ["y;y;z"], sequence_length=5) == {
        "values": [[2], [0], [4]],
        "lengths": [3],
    }
    assert match([NESTED], ["b;a"], None, sequence_length=5, num_buckets=5)["values"] == [3, 1]


def test_the_dot_product_is_zero_without_shared_keys_and_the_default_without_a_side():
    queries, documents = ["a:2|b|c:3", "a", "", "a"], ["b:5|a:0.5|d", "b", "a", None]
    assert column(dot(queries, documents, default_value="7")) == [6, 0, 7, 7]
    assert dot([""], ["a"], default_value="", boundaries=[-1, 1]) == {"values": [1], "lengths": [1]}


def test_the_dot_product_reads_every_form():
    assert column(dot(["a=2|b:c=3"], ["a=4|b:c"], kv_delimiter="=")) == [11]
    assert column(dot([[1, 2]], pa.array([[("2.0", 4), ("3", 1)]], FLOAT_MAP))) == [4]
    assert column(dot(["a:nan|b:2"], ["a|b"])) == [2]
    assert dot(["a:2|b:3"], ["a;b:2|a;"], sequence_length=5) == {"values": [[2], [8], [0]], "lengths": [3]}


def test_the_weights_of_a_repeated_key_add_up_on_either_side():
    assert column(dot(["a:1|a:2", "a:4|a"], ["a:4|a", "a:1|a:2"])) == [15, 15]


def test_a_value_map_skips_what_it_does_not_list():
    options = {"value_map": {"click": 1, "buy": 5, "7.0": 2}, "combiner": "mean", "default_value": "9"}
    assert column(combine(["click|view|buy", "view", "7"], **options)) == [3, 9, 2]
    assert column(combine([[7, 8]], **options)) == [2]
    assert combine(["buy|click;;buy"], sequence_length=5, **options)["values"] == [[3], [9], [5]]


@pytest.mark.parametrize(
    ("fg_mode", "cells"),
    [("dag", ["1|0.5", "0.7|0.2|0.1", "16777217", ""]), ("bucketize", [1.5, 1, 16777217, None])],
)
def test_num_buckets_drops_the_fraction(fg_mode, cells):
    output = combine(cells, num_buckets=2**25, fg_mode=fg_mode)
    assert output == {"values": [1, 1, 16777217], "lengths": [1, 1, 1, 0]}


def test_combine_keeps_every_number_without_a_combiner():
    assert combine(["1|2.5"], combiner="", num_buckets=3) == {"values": [1, 2], "lengths": [2]}


def test_bucketize_mode_reads_a_match_as_operator_output():
    assert run("match", {"f": ["f_a|b"]}, fg_mode="bucketize", vocab_list=["f_a|b"])["values"] == [2]


@pytest.mark.parametrize("rows", [0, 2])
@pytest.mark.parametrize("kind", [pa.null(), pa.string(), pa.int64(), FLOAT_MAP])
def test_columns_with_nothing_in_them_give_the_default(kind, rows):
    maps, keys = pa.nulls(rows, kind), pa.nulls(rows)
    assert column(lookup(maps, keys)) == column(dot(maps, maps)) == [0] * rows
    assert column(combine(keys, combiner="gap_max")) == [0] * rows
    assert lookup(maps, keys, need_key=True, vocab_list=["a"])["values"] == [0] * rows
    assert match(maps, keys, None, show_pkey=True, vocab_list=["a"])["values"] == [0] * rows


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: lookup(["a:x"], ["a"]), "'x' is not a number"),
        (lambda: lookup(["a:1,2,3"], ["a"], value_dim=2), "3 numbers, but value_dim is 2"),
        (lambda: lookup(["a:1|b:2"], ["a|b"], combiner=""), "2 numbers, but value_dim is 1"),
        (lambda: lookup(["a:1"], ["a"], combiner="median"), "combiner"),
        (lambda: lookup(["a:1"], ["a"], need_key=True, num_buckets=3), "need_key gives text"),
        (lambda: lookup(["a:1"], ["a"], need_key=True, vocab_list=["a"], value_dim=2), "does not go with"),
        (lambda: lookup(["a:1"], ["a"], value_dim=2, value_separator=":"), "ends a key"),
        (lambda: lookup(["a:1"], ["a"], num_buckets=3, normalizer="method=minmax,min=0,max=1"), "no effect"),
        (lambda: match([NESTED], None, ["x"]), "2 numbers, but value_dim is 1"),
        (lambda: match([NESTED], ["a"], ["x"], show_skey=True), "show_skey gives text"),
        (lambda: match(pa.array([[("a", 1)]], FLOAT_MAP), ["a"], ["x"]), "not an inner map"),
        (lambda: dot(["a:heavy"], ["b"]), "'heavy' is not a number"),
        (lambda: dot(["a:1e300"], ["a:1e300"]), "not a finite"),
        (lambda: combine(["1|x"]), "'x' is not a number"),
        (lambda: combine(["2|2"], num_buckets=4), "4"),
        (lambda: combine(["1"], value_map={"1": 1, "1.0": 2}), "the same token"),
        (lambda: combine(["1"], hash_bucket_size=4), "hash_bucket_size"),
    ],
)
def test_bad_input_is_refused(attempt, message):
    with pytest.raises(rec.RecError, match=message):
        attempt()

"""The `combo` and `bool_mask` features."""

from itertools import product

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rec import DataParser, RecError

COMBO = {"type": "combo", "vocab_list": ["a_1", "a_2", "b_1", "b_2"]}
MASK = {"type": "bool_mask", "num_buckets": 10}


def generate(columns, **options):
    feature = {"name": "f", "expression": list(columns), "separator": "|", **options}
    parser = DataParser.from_config(features=[feature], fg_mode="dag", conventions="pyfg")
    tensors = parser.parse({name: pa.array(column) for name, column in columns.items()})
    return {key.removeprefix("f."): tensor.tolist() for key, tensor in tensors.items()}


def test_the_last_input_varies_fastest():
    got = generate({"x": ["a|b", "b", "c"], "y": [[1, 2], [2], [1]]}, **COMBO)
    assert got == {"values": [2, 3, 4, 5, 5, 1], "lengths": [4, 1, 1]}


def test_an_empty_input_gives_the_default_once():
    got = generate({"x": ["a|b", None], "y": [None, 1]}, **COMBO, default_value="-")
    assert got == {"values": [0, 0], "lengths": [1, 1]}


@pytest.mark.parametrize("numbers", [[1, 2], [1.0, 2.0], ["1.0", "2"]])
def test_whole_numbers_are_crossed_without_a_fraction(numbers):
    assert generate({"x": ["a", "b"], "y": numbers}, **COMBO)["values"] == [2, 5]


def test_a_sequence_crosses_each_item_with_the_user():
    columns, options = {"x": ["a|b", "b"], "y": ["1;;2", None]}, {"expression": ["user:x", "item:y"]}
    got = generate(columns, **COMBO, **options, sequence_length=5, value_dim=0)
    assert got == {"values": [2, 4, 0, 3, 5, 0], "key_lengths": [2, 1, 2, 1], "lengths": [3, 1]}
    assert generate(columns, **COMBO, **options, sequence_length=2) == {
        "values": [2, 0, 0],
        "lengths": [2, 1],
    }


cells = st.lists(st.text("abé_€", min_size=1, max_size=3), max_size=3)


@settings(derandomize=True, deadline=None, database=None, max_examples=40)
@given(st.lists(st.tuples(cells, cells, cells), min_size=1, max_size=5), st.integers(0, 4))
def test_combinations_agree_with_itertools(rows, value_dim):
    want = [list(map("_".join, product(*row)))[: value_dim or None] for row in rows]
    words = sorted({"-", *(word for row in want for word in row)})
    columns = dict(zip("xyz", map(list, zip(*rows, strict=True)), strict=True))
    got = generate(columns, type="combo", vocab_list=words, value_dim=value_dim)
    assert got["values"] == [words.index(word) + 2 for row in want for word in row]
    assert got["lengths"] == list(map(len, want))


def test_a_huge_product_is_refused_unless_it_is_cut():
    columns = {name: [list(range(2**16))] for name in "wxyz"}  # 2**64 wraps round to 0.
    with pytest.raises(RecError, match="65536 x 65536 x 65536 x 65536 combinations, and the limit is 10000"):
        generate(columns, type="combo", hash_bucket_size=9)
    got = generate(columns, type="combo", vocab_list=["0_0_0_0", "0_0_0_1"], value_dim=2)
    assert got["values"] == [2, 3]


@pytest.mark.parametrize(
    "mask",
    [
        ["true|false|TRUE", "false", "true", None],
        ["1|0|1.0", "0", "1", ""],
        [[True, False, True], [False], [True], []],
        [[1.0, 0.0, 1.0], [0.0], [1.0], None],
    ],
)
def test_a_mask_keeps_what_is_true(mask):
    columns = {"x": ["1|2|3", "4", None, "5|6"], "y": mask}
    assert generate(columns, **MASK) == {"values": [1, 3], "lengths": [2, 0, 0, 0]}
    assert generate(columns, **MASK, default_value=9, value_dim=1)["values"] == [1, 9, 9, 9]


def test_a_masked_item_takes_the_default():
    got = generate({"x": ["1|2;3;4"], "y": ["0|1;0;1"]}, **MASK, sequence_length=5)
    assert got == {"values": [2, 0, 4], "lengths": [3]}


@pytest.mark.parametrize(
    ("mask", "options", "message"),
    [
        ("1", MASK, "starts with '7' has 2 values, but its mask has 1"),
        ("1|2", MASK, "'2' is neither true nor false"),
        ("1|yes", MASK, "(?s)'yes' is not a number.*true, false, 1 or 0"),
        ("1|1", {"type": "bool_mask"}, "needs hash_bucket_size"),
        ("1|1", MASK | {"expression": ["x", "y", "y"]}, "expression"),
        ("1|1", {"type": "combo"}, "needs hash_bucket_size"),
        ("1|1", {"type": "combo", "num_buckets": 9}, "num_buckets cannot take"),
        ("1|1", COMBO | {"expression": ["x"]}, "expression"),
        ("1|1", COMBO | {"expression": None}, "input"),
        ("1|1", COMBO | {"value_dim": 10_001}, "at most 10000"),
    ],
)
def test_mistakes_are_refused(mask, options, message):
    with pytest.raises(RecError, match=message):
        generate({"x": ["7|8"], "y": [mask]}, **options)

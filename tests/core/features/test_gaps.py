"""A missing value among others never moves its neighbours where their places matter."""

from math import nan

import pyarrow as pa
import pytest

from rec import DataParser, RecError

MASK = {"type": "bool_mask", "expression": ["x", "y"], "num_buckets": 2**62}
EXPR = {"type": "expr", "variables": ["x", "y"], "default_value": -1}


def generate(x, y, **options):
    parser = DataParser.from_config(features=[{"name": "f", "separator": "|", **options}], fg_mode="dag")
    return parser.parse({"x": pa.array([x]), "y": pa.array([y])})["f.values"].tolist()


@pytest.mark.parametrize("values", [[None, 2, 3, 4], [nan, 2.0, 3.0, 4.0], ["", "2", "3", "4"], "|2|3|4"])
@pytest.mark.parametrize("mask", [[True, False, True, None], [1.0, 0.0, 1.0, nan], "1|0|1|", "1|0|1|nan"])
def test_a_mask_stays_beside_its_values(values, mask):
    assert generate(values, mask, **MASK) == [3]


def test_a_gap_rounds_no_large_id():
    assert generate([None, 2**61 + 1], [1, 1], **MASK) == [2**61 + 1]


def test_a_mask_stays_beside_the_values_of_an_item():
    got = generate([[None, 2, 3], [4]], "1|0|1;1", **MASK, sequence_length=5)
    assert got == [3, 4]


@pytest.mark.parametrize("x", [[1, None], [1.0, nan], "1|", "1|nan"])
def test_a_vector_with_a_gap_is_no_scalar(x):
    assert generate(x, [10, 20], **EXPR, expression="dot(x, y)") == [[-1]]
    assert generate(x, [10, 20], **EXPR, expression="isnan(x) ? y : x", value_dim=2) == [[1, 20]]


@pytest.mark.parametrize("x", [[None, None], [nan, nan], "|", "nan|nan"])
def test_nothing_but_gaps_is_an_empty_cell(parse, x):
    assert generate(x, 1, **EXPR, expression="len(x)") == [[-1]]
    assert parse([x], type="raw", separator="|", value_dim=2, default_value=7) == {"values": [[7, 7]]}


@pytest.mark.parametrize("fg_mode", ["dag", "bucketize"])
@pytest.mark.parametrize("x", [[1, None, 3], [1.0, nan, 3.0], "1||3", "1|nan|3"])
@pytest.mark.parametrize("width", [2, 3])
def test_a_dense_vector_with_a_gap_is_refused(parse, fg_mode, x, width):
    with pytest.raises(RecError, match=f"2 numbers and 1 missing, but value_dim is {width}"):
        parse([x], fg_mode=fg_mode, type="raw", separator="|", value_dim=width)


def test_a_looked_up_vector_with_a_gap_is_refused():
    with pytest.raises(RecError, match="2 numbers and 1 missing"):
        generate("k:1,,3", "k", type="lookup", map="x", key="y", value_dim=2)


def test_any_number_of_buckets_leaves_gaps_out(parse):
    got = parse(["1||3"], type="raw", separator="|", value_dim=0, boundaries=[2])
    assert got == {"values": [0, 1], "lengths": [2]}


def test_padding_may_be_written_as_nan():
    got = generate([1, 2], [1, 2, 3], **EXPR, expression="reduce_sum(isnan(x + y))", fill_missing=nan)
    assert got == [[1]]


@pytest.mark.parametrize("options", [MASK, EXPR | {"expression": "x + y"}])
def test_a_map_has_no_places(options):
    with pytest.raises(RecError, match="it is a map"):
        generate(pa.scalar([(1, 2)], pa.map_(pa.int64(), pa.int64())), 1, **options)

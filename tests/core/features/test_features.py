"""Hand-computed cases for each type and mode."""

import re
import runpy
import subprocess
import sys
from math import inf, nan

import numpy as np
import pyarrow as pa
import pytest

from rec import BaseFeature, DataParser, Input, NumberOptions, Ragged, RecError
from rec.config.base import configure
from rec.plugins.registry import Plugins

IDS = {"num_buckets": 10, "separator": "|"}
RAW = {"type": "raw", "separator": "|"}
NONE = {"fg_mode": "none"}
SEQUENCE = {"sequence_length": 3}

CASES = {
    "empty values are left out": (["1|2", "|", None, "", "|3||4|"], IDS, [1, 2, 3, 4], [2, 0, 0, 0, 2]),
    "a lone separator takes the default": (["|", "1"], IDS | {"default_value": "7|8"}, [7, 8, 1], [2, 1]),
    "value_dim keeps the first": (["1|2|3", "4"], IDS | {"value_dim": 2}, [1, 2, 4], [2, 1]),
    "list elements are whole": (
        [["a|b", None, "a"]],
        {"vocab_list": ["a", "a|b"], "separator": "|"},
        [3, 2],
        [2],
    ),
    "default and unknown differ": (
        ["b", None, "z"],
        {"vocab_list": ["a", "b"], "default_value": "-"},
        [3, 0, 1],
        [1] * 3,
    ),
    "a listed default": ([None], {"vocab_list": ["a", "b"], "default_value": "b"}, [3], [1]),
    "no reserved rows": (
        ["a", "z"],
        {"vocab_list": ["a", "b"], "default_bucketize_value": 1},
        [0, 1],
        [1, 1],
    ),
    "zeros in front count": (["007", "7.0", "07.0"], {"vocab_list": [7, "007"]}, [3, 2, 1], [1] * 3),
    "64 bits survive": ([str(2**62 + 1)], {"num_buckets": 2**63 - 1}, [2**62 + 1], [1]),
    "buckets are left-closed": (
        [0.09, 0.1, 0.3, inf, nan],
        RAW | {"boundaries": [0.1, 0.3]},
        [0, 1, 2, 2, 0],
        [1] * 5,
    ),
    "no default, no id": ([None, 1], RAW | {"boundaries": [1], "default_value": ""}, [1], [0, 1]),
    "numbers in text": ([" 1.5 ", "+2", "True", "NaN", "-1e1"], RAW, [[1.5], [2], [1], [0], [-10]], None),
    "a default is repeated": (
        ["1|2", ""],
        RAW | {"value_dim": 2, "default_value": 5},
        [[1, 2], [5, 5]],
        None,
    ),
    "a default is not normalized": (
        [4, None],
        RAW | {"normalizer": "method=minmax,min=2,max=6"},
        [[0.5], [0]],
        None,
    ),
    "log10": ([100, 1], RAW | {"normalizer": "method=log10,threshold=1,default=-3"}, [[2], [-3]], None),
    "zscore": ([7], RAW | {"normalizer": "method=zscore,mean=1,standard_deviation=4"}, [[1.5]], None),
    "a sequence keeps its head": (
        ["1|9;2;3;4", None, "5;;"],
        IDS | SEQUENCE,
        [1, 2, 3, 0, 5, 0, 0],
        [3, 1, 3],
    ),
    "a sequence as a list": (
        [[1, None, 3, 4], []],
        IDS | SEQUENCE | {"default_value": 9},
        [1, 9, 3, 9],
        [3, 1],
    ),
    "a delimiter alone makes a sequence": (["1,2,3,4"], IDS | {"sequence_delim": ","}, [1, 2, 3, 4], [4]),
    "a dense sequence": (
        ["1|2;;3|4", ""],
        RAW | SEQUENCE | {"value_dim": 2},
        [[1, 2], [0, 0], [3, 4], [0, 0]],
        [3, 1],
    ),
    "bucketize does not normalize": (
        [5, None],
        RAW
        | {
            "fg_mode": "bucketize",
            "expression": "y",
            "boundaries": [1],
            "normalizer": "method=minmax,min=0,max=9",
        },
        [1, 0],
        [1, 1],
    ),
    "none does not hash": (
        ["1\x032", None],
        NONE | {"hash_bucket_size": 9, "default_value": "a"},
        [1, 2],
        [2, 0],
    ),
    "none fills a scalar once": (
        [1, None],
        NONE | IDS | {"fg_encoded_default_value": "7\x038"},
        [1, 7],
        [1, 1],
    ),
    "none fills empty rows": (
        ["", "1;2;3;4", None, "5"],
        NONE | IDS | SEQUENCE | {"fg_encoded_default_value": 9},
        [9, 1, 2, 3, 4, 9, 5],
        [1, 4, 1, 1],
    ),
    "none regroups": ([[1, 2, 3, 4], []], NONE | RAW | SEQUENCE | {"value_dim": 2}, [[1, 2], [3, 4]], [2, 0]),
}


@pytest.mark.parametrize(("column", "options", "values", "lengths"), CASES.values(), ids=CASES)
def test_values(parse, column, options, values, lengths):
    assert parse(column, **options) == {"values": values} | ({"lengths": lengths} if lengths else {})


def test_items_may_hold_several_ids(parse):
    expected = {"values": [1, 2, 0, 3, 0], "lengths": [3, 1], "key_lengths": [2, 1, 1, 1]}
    for column in (["1|2;;3;4", ""], [["1|2", None, "3", "4"], []], [[[1, 2], [], [3], [4]], None]):
        assert parse(column, **IDS, **SEQUENCE, value_dim=0) == expected


@pytest.mark.parametrize(
    ("column", "options", "message"),
    [
        (["1", "abc"], RAW, "'abc' is not a number"),
        (["1|2"], RAW, "'1|2' is not a number"),
        ([1.0, -inf], RAW, "-inf is not a finite"),
        ([1e300], RAW, "1e+300 is not a finite"),
        (["1|2|3", "4"], RAW | {"value_dim": 2}, "starts with 1.0 has 3 numbers"),
        ([[1.0, nan]], RAW | {"value_dim": 2}, "has 1 numbers"),
        ([3, 10], IDS, "10 is not an id from 0 to 9"),
        (["1|-1"], IDS, "'-1' is not an id"),
        ([1.5], IDS, "1.5 is not an id"),
        (["1;seven"], IDS | SEQUENCE, "'seven' is not an id"),
        ([10], IDS | {"out_of_range": "error", "training": False}, "10 is not an id"),
        (["abc"], NONE | IDS, "'abc' is not an integer"),
        ([0.5], NONE | IDS, "0.5 is not an integer"),
        (["1", "1;;2"], NONE | IDS | SEQUENCE, "'1;;2' has an empty item"),
        (["1\x03"], NONE | IDS, "has an empty value"),
        (["1\x032;3"], NONE | IDS | SEQUENCE, "an item has 2 ids"),
        ([1.0, nan], NONE | RAW, "null, NaN or empty"),
    ],
)
def test_a_bad_value_is_named(parse, column, options, message):
    with pytest.raises(RecError, match=f"^feature 'x', column 'x': .*{re.escape(message)}"):
        parse(column, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "needs one of"),
        (IDS | {"hash_bucket_size": 3}, "only one of"),
        (IDS | {"default_value": 10}, "default_value: '10' is not an id"),
        (IDS | {"default_bucketize_value": 10}, "below the table's 10 rows"),
        (IDS | {"expression": "usr:x"}, "Did you mean 'user'"),
        (IDS | {"sequence_delim": "|"}, "are both"),
        (IDS | {"fg_mode": "dog"}, "Did you mean 'dag'"),
        ({"vocab_list": ["a", "a"]}, "listed twice"),
        ({"vocab_list": [False]}, "in quotes"),
        (RAW | {"out_of_range": "error"}, "no effect without a bucketizer"),
        (RAW | {"value_dim": 0}, "value_dim of 1 or more"),
        (RAW | {"boundaries": [2, 1]}, "must ascend"),
        (RAW | {"default_value": "nan"}, "not a finite"),
        (RAW | {"default_value": "1|2"}, "has 2 numbers"),
        (RAW | {"normalizer": "method=zscore,mean=1"}, "standard_deviation=NUMBER"),
        (RAW | {"normalizer": "method=minmax,min=1,max=1"}, "greater than min"),
    ],
)
def test_bad_options_are_refused(parse, options, message):
    with pytest.raises(RecError, match=message):
        parse([1], **options)


class Product(BaseFeature):
    class Config(NumberOptions):
        pass

    @property
    def inputs(self):
        return [Input("user", "rate"), Input("item", "price")]

    def compute(self, rate, price):
        rate, price = (cells.to_numbers().fill(np.array([nan])) for cells in (rate, price))
        return Ragged(rate.values * price.values, price.lengths)


def test_an_operator_gains_sequences_defaults_and_bucketizers():
    options = {"name": "x", "sequence_length": 2, "boundaries": [5, 25], "default_value": 99}
    parser = DataParser([configure(Product, options, Plugins())])
    tensors = parser.parse({"rate": pa.array([2, 10, 1]), "price": pa.array(["1;3;9", "2", None])})
    assert tensors["x.values"].tolist() == [0, 1, 1, 2]
    assert tensors["x.lengths"].tolist() == [2, 1, 1]


def test_features_load_without_torch_or_numba():
    modules = "rec.features.types.id, rec.features.types.raw, rec.features.engine.base"
    code = f"import sys, {modules}; print(sorted({{'torch', 'numba'}} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_every_conformance_vector_holds(shared, capsys):
    main = runpy.run_path(str(shared / "conformance/check.py"))["main"]
    assert main([]) == 0, capsys.readouterr().out

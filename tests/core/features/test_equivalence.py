"""Every route from raw rows to tensors gives the same ones, for every type of feature."""

from functools import partial

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import rec
from rec.parsing.recode import Recoder

HASHED = {"hash_bucket_size": 1000}
CUTS = {"boundaries": [-1, 0.5, 2]}
COMMAS = {"separator": ","}
PLAIN = [
    {"name": "id", "type": "id", "expression": "item:words", **HASHED, **COMMAS},
    {
        "name": "first",
        "type": "id",
        "expression": "item:words",
        "vocab_list": ["a", "é"],
        "value_dim": 1,
        **COMMAS,
    },
    {
        "name": "farm",
        "type": "id",
        "expression": "item:word",
        "hash": "farm",
        "default_value": "none",
        **HASHED,
    },
    {"name": "weighted", "type": "id", "expression": "item:pairs", "weighted": True, **HASHED, **COMMAS},
    {"name": "raw", "type": "raw", "expression": "item:x", "normalizer": "method=minmax,min=-1,max=6"},
    {"name": "cut", "type": "raw", "expression": "item:x", "default_value": "3", **CUTS},
    {"name": "vector", "type": "raw", "expression": "item:xy", "value_dim": 2},
    {"name": "combo", "type": "combo", "expression": ["item:word", "item:words"], **HASHED, **COMMAS},
    {"name": "lookup", "type": "lookup", "map": "item:pairs", "key": "item:words", **COMMAS},
    {
        "name": "hits",
        "type": "lookup",
        "map": "item:pairs",
        "key": "item:words",
        "need_discrete": True,
        **HASHED,
        **COMMAS,
    },
    {
        "name": "match",
        "type": "match",
        "nested_map": "item:nested",
        "pkey": "item:word",
        "skey": "item:word",
        **HASHED,
    },
    {"name": "expr", "type": "expr", "variables": ["item:x", "item:y"], "expression": "x / y + sqrt(x)"},
    {
        "name": "overlap",
        "type": "overlap",
        "query": "item:word",
        "title": "item:words",
        "method": "index_of",
        **COMMAS,
    },
    {
        "name": "dot",
        "type": "kv_dot_product",
        "query": "item:pairs",
        "document": "item:words",
        **CUTS,
        **COMMAS,
    },
    {"name": "masked", "type": "bool_mask", "expression": ["item:word", "item:flag"], **HASHED},
    {
        "name": "combine",
        "type": "combine",
        "expression": "item:words",
        "value_map": {"a": 1, "b": 2.5},
        **COMMAS,
    },
    {"name": "hour", "type": "time", "expression": "item:when", "part": "hour"},
]
SEQUENCES = [
    {"name": "ids", "type": "id", "expression": "item:s__items", "sequence_length": 3, **HASHED, **COMMAS},
    {
        "name": "bags",
        "type": "id",
        "expression": "item:s__items",
        "sequence_length": 3,
        "value_dim": 0,
        **HASHED,
        **COMMAS,
    },
    {"name": "numbers", "type": "raw", "expression": "item:xs", "sequence_length": 2},
    {
        "name": "s",
        "type": "sequence",
        "sequence_length": 3,
        "features": [
            {
                "name": "cross",
                "type": "combo",
                "expression": ["user:word", "item:items"],
                "value_dim": 0,
                **HASHED,
                **COMMAS,
            },
            {"name": "found", "type": "lookup", "map": "user:pairs", "key": "item:items", **COMMAS},
        ],
    },
]
FEATURES = PLAIN + SEQUENCES


def joined(parts, separator):
    return st.lists(parts, max_size=4).map(separator.join)


word = st.sampled_from(["a", "b", "é", "42", "42.0", "007", "x y", "日本"])
number = st.floats(-8, 8, width=32) | st.integers(-3, 3).map(float)
pair = st.tuples(word, number).map(lambda both: f"{both[0]}:{both[1]!r}")
COLUMNS = {
    "word": (pa.string(), word | st.just("")),
    "words": (pa.string(), joined(word | st.just(""), ",")),
    "pairs": (pa.string(), joined(pair, ",")),
    "nested": (pa.string(), joined(st.tuples(word, pair).map("^".join), "|")),
    "x": (pa.float64(), number),
    "y": (pa.int64(), st.integers(-2, 2)),
    "xy": (pa.list_(pa.float32()), st.lists(number, min_size=2, max_size=2)),
    "flag": (pa.bool_(), st.booleans()),
    "when": (pa.timestamp("s"), st.integers(0, 2**31)),
    "s__items": (pa.string(), joined(joined(word, ","), ";")),
    "xs": (pa.list_(pa.float64()), st.lists(number, max_size=4)),
}
SCHEMA = pa.schema({name: kind for name, (kind, _) in COLUMNS.items()})
row = st.fixed_dictionaries({name: values | st.none() for name, (_, values) in COLUMNS.items()})
batches = st.lists(row, min_size=1, max_size=8).map(lambda rows: pa.RecordBatch.from_pylist(rows, SCHEMA))
seeded = settings(derandomize=True, max_examples=30, deadline=None, database=None)


@pytest.fixture(scope="module", params=["rec", "pyfg"])
def parsers(request):
    modes = ("dag", "normal", "none", "bucketize")
    parser = partial(rec.DataParser.from_config, FEATURES, conventions=request.param)
    return {mode: parser(fg_mode=mode) for mode in modes} | {"threads": parser(fg_threads=3)}


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, atol=0, rtol=0, equal_nan=True)


@seeded
@given(batches)
def test_normal_and_threads_equal_dag(parsers, rows):
    expected = parsers["dag"].parse(rows)
    assert_same(parsers["normal"].parse(rows), expected)
    assert_same(parsers["threads"].parse(rows), expected)


@pytest.mark.parametrize("as_text", [False, True])
@pytest.mark.parametrize("mode", ["none", "bucketize"])
@seeded
@given(batches)
def test_encoded_columns_parse_to_what_dag_gives(parsers, mode, as_text, rows):
    recoder = Recoder(parsers["dag"], mode, multival_sep="\x03", as_text=as_text)
    encoded = pa.record_batch(recoder.recode(rows))
    assert encoded.schema == pa.record_batch(recoder.recode(rows.slice(0, 0))).schema
    assert_same(parsers[mode].parse(encoded), parsers["dag"].parse(rows))


@seeded
@given(batches, st.integers(0, 8))
def test_batch_boundaries_change_nothing(parsers, rows, cut):
    parse = parsers["dag"].parse
    head, tail = parse(rows.slice(0, cut)), parse(rows.slice(min(cut, len(rows))))
    assert_same({name: torch.cat([head[name], tail[name]]) for name in head}, parse(rows))


def other_forms(column):
    kind = column.type
    yield pa.chunked_array([column[:1], column[1:1], column[1:]])
    yield pa.concat_arrays([column, column])[len(column) :]
    if pa.types.is_string(kind):
        yield column.dictionary_encode()
        yield from map(column.cast, (pa.large_string(), pa.string_view(), pa.binary()))
    if pa.types.is_int64(kind):
        yield from map(column.cast, (pa.int8(), pa.float32(), pa.decimal128(22, 2), pa.string()))
    if pa.types.is_list(kind):
        yield column.cast(pa.large_list(kind.value_type))
    if column.null_count == len(column):
        yield pa.nulls(len(column))


@seeded
@given(batches, st.integers(0, 2**32))
def test_the_arrow_form_of_a_column_changes_nothing(parsers, rows, seed):
    random = np.random.default_rng(seed)
    forms = {name: list(other_forms(rows[name])) for name in COLUMNS}
    changed = {name: options[random.integers(len(options))] for name, options in forms.items()}
    assert_same(parsers["dag"].parse(changed), parsers["dag"].parse(rows))

"""A shortcut gives what the feature's full step gives, or leaves the column to it."""

from functools import cache

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import rec

HASHED = {"type": "id", "hash_bucket_size": 1000}
SEQUENCE = {"sequence_length": 3}
IDS = [
    ("dag", HASHED),
    ("dag", {**HASHED, "separator": ";", "value_dim": 2, "default_value": "none", "hash": "farm"}),
    ("dag", {**HASHED, **SEQUENCE, "separator": "é"}),
    ("dag", {"type": "id", "vocab_list": ["7", "a", "日本"], "separator": ";"}),
    ("dag", {"type": "id", "num_buckets": 50, "separator": ";", "out_of_range": "default"}),
    ("normal", {"type": "id", "num_buckets": 50, **SEQUENCE, "separator": "|"}),
    ("bucketize", {**HASHED, **SEQUENCE, "separator": "|"}),
    ("none", HASHED),
    ("none", {**HASHED, "fg_encoded_default_value": "5"}),
    ("none", {**HASHED, **SEQUENCE}),
    ("none", {**HASHED, **SEQUENCE, "fg_encoded_default_value": "5"}),
]
NUMBERS = [
    ("dag", {"type": "raw"}),
    ("dag", {"type": "raw", "default_value": "0.1"}),
    ("none", {"type": "raw"}),
    ("none", {"type": "raw", "fg_encoded_default_value": "-2"}),
]
CASES = [(mode, options, "rec") for mode, options in IDS + NUMBERS]
CASES += [(*case, "pyfg") for case in (IDS[2], IDS[5], NUMBERS[0], NUMBERS[2])]


def texts(words, separators):
    rows = st.builds(str.join, st.sampled_from(separators), st.lists(words, max_size=30))
    kinds = st.sampled_from([pa.string(), pa.large_string()])
    return st.builds(pa.array, st.lists(st.none() | words | rows, min_size=1, max_size=8), kinds)


def numbers(values, kind):
    return st.lists(st.none() | values, min_size=1, max_size=20).map(lambda rows: pa.array(rows, kind))


digits = st.integers(0, 49).map(str)
odd = st.sampled_from(
    ["", "a", "42.0", "-1", "007", "é", "日本", "12345678", "123456789", "x" * 63, "y" * 130]
)
columns = st.one_of(
    texts(digits, ";"),
    texts(digits, "|"),
    texts(digits | st.sampled_from(["a", "日本", "x" * 63, "y" * 64]), ";"),
    texts(digits | odd, ";|é\x1d"),
    numbers(st.integers(0, 49), pa.int32()),
    numbers(st.integers(-(2**63), 2**63 - 1), pa.int64()),
    numbers(st.floats(width=32), pa.float32()),
    numbers(st.floats(), pa.float64()),
)


@cache
def parsers(case):
    mode, options, conventions = CASES[case]
    quick, full = (
        rec.DataParser.from_config(
            [{"name": "x", **options}], fg_mode=mode, fg_encoded_multival_sep="|", conventions=conventions
        )
        for _ in range(2)
    )
    full.engine._shortcuts.clear()
    return quick, full


def outcome(parser, column):
    try:
        return {name: (each.dtype, str(each.tolist())) for name, each in parser.parse({"x": column}).items()}
    except rec.RecError as error:
        return str(error)


def with_nulls_over_values(column, seed):
    """Arrow lets anything lie under a null."""
    valid = (np.random.default_rng(seed).random(len(column)) < 0.7) & np.asarray(column.is_valid())
    bitmap = pa.py_buffer(np.packbits(valid, bitorder="little"))
    return pa.Array.from_buffers(column.type, len(column), [bitmap, *column.buffers()[1:]])


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(columns, st.integers(0, 9))
def test_shortcuts_equal_full_steps(column, start):
    sliced = pa.concat_arrays([column] * 10).slice(start, len(column))
    for form in (column, sliced, with_nulls_over_values(column, start)):
        for case in range(len(CASES)):
            quick, full = parsers(case)
            assert outcome(quick, form) == outcome(full, form), CASES[case]


@pytest.mark.parametrize("kind", [pa.string(), pa.int64(), pa.float32()])
def test_nulls_are_found_in_a_long_slice_at_any_bit(kind):
    column = with_nulls_over_values(pa.array(np.arange(200) % 50).cast(kind), seed=0)
    for start, size in [(0, 200), (0, 64), (3, 128), (7, 193), (8, 65), (71, 129)]:
        for case in range(len(CASES)):
            quick, full = parsers(case)
            part = column.slice(start, size)
            assert outcome(quick, part) == outcome(full, part), CASES[case]


@pytest.mark.parametrize("case", range(len(CASES)))
def test_a_usual_column_takes_the_shortcut(case):
    options = CASES[case][1]
    if options["type"] == "raw":
        column = pa.array([1.5, 2])
    else:
        column = pa.array(["1;2;3;4" if "sequence_length" in options else "7", None, ""])
    assert list(parsers(case)[0].engine._take_shortcuts({"x": column})) == ["x"]


def test_a_large_batch_keeps_its_values_while_others_are_made():
    features = [{"name": name, "type": "raw"} for name in "ab"] + [{"name": name, **HASHED} for name in "cd"]
    parser = rec.DataParser.from_config(features, fg_mode="none")
    values = np.random.default_rng(0).integers(1000, size=(3, 4, 20_000))
    batches = [parser.to_batch(parser.parse(pa.table(dict(zip("abcd", v, strict=True))))) for v in values]
    for batch, expected in zip(batches, torch.from_numpy(values), strict=True):
        assert torch.equal(batch.group().dense.values(), expected[:2].T.float())
        assert torch.equal(batch.group().sparse.values(), expected[2:].flatten())

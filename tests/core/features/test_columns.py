"""Every Arrow form of a column gives the same result."""

from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from rec import RecError

NUMBERS = [3, None, 7, 3, 3, 3]
INTEGERS = [pa.type_for_alias(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
TEXTS = [pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary(), pa.binary_view()]
COLUMNS = [
    *(pa.array(NUMBERS).cast(kind) for kind in [*INTEGERS, pa.float16(), pa.float32(), pa.float64()]),
    *(pa.array(["3", None, "7.0", "3", "3", "3"], kind) for kind in TEXTS),
    *(
        pa.array([number and [number] for number in NUMBERS], kind)
        for kind in (pa.list_(pa.int8()), pa.large_list(pa.int64()), pa.list_(pa.int64(), 1))
    ),
    pa.array([number and [number] for number in NUMBERS], pa.list_view(pa.int64())),
    pa.array([number and Decimal(number) for number in NUMBERS], pa.decimal128(5, 2)),
    pa.array([b"3", None, b"7", b"3", b"3", b"3"], pa.binary(1)),
    pa.array([3.0, np.nan, 7.0, 3.0, 3.0, 3.0]),
    pa.array(NUMBERS).dictionary_encode(),
    pa.array(NUMBERS).cast(pa.string()).dictionary_encode(),
    pa.array(NUMBERS).cast(pa.string()).dictionary_encode(null_encoding="encode"),
    pa.DictionaryArray.from_arrays(pa.array([1, None, 2, 1, 1, 1], pa.uint8()), ["unused", "3", "7"]),
    pc.run_end_encode(pa.array(NUMBERS)),
]


@pytest.mark.parametrize("column", COLUMNS, ids=lambda column: str(column.type))
def test_forms_agree_whole_chunked_sliced_and_empty(parse, column):
    hashed = parse(["3", "7"], hash_bucket_size=1000)["values"]
    chunked = pa.chunked_array([column[:2], column[:0], column[2:]])
    for form in (column, chunked):
        for fg_mode in ("dag", "none"):
            parsed = parse(form, num_buckets=10, fg_mode=fg_mode)
            assert parsed == {"values": [3, 7, 3, 3, 3], "lengths": [1, 0, 1, 1, 1, 1]}
        assert parse(form[1:4], hash_bucket_size=1000) == {"values": hashed[::-1], "lengths": [0, 1, 1]}
        assert parse(form[1:4], type="raw") == {"values": [[0], [7], [3]]}
    for empty in (column[:0], column[6:], pa.chunked_array([], column.type)):
        assert parse(empty, hash_bucket_size=9, sequence_length=2) == {"values": [], "lengths": []}
        assert parse(empty, type="raw") == {"values": []}


@pytest.mark.parametrize(
    "kind", [pa.null(), pa.string(), pa.int32(), pa.float64(), pa.list_(pa.null())], ids=str
)
def test_a_column_of_nulls_takes_the_default(parse, kind):
    assert parse(pa.nulls(2, kind), hash_bucket_size=9) == {"values": [], "lengths": [0, 0]}
    assert parse(pa.nulls(2, kind), type="raw", default_value=4) == {"values": [[4], [4]]}
    assert parse(pa.nulls(2, kind), num_buckets=9, sequence_length=3) == {"values": [0, 0], "lengths": [1, 1]}


def test_bytes_under_a_null_are_ignored(parse):
    _, offsets, data = pa.array(["1", "junk", "2"]).buffers()
    column = pa.Array.from_buffers(pa.string(), 3, [pa.py_buffer(bytes([0b101])), offsets, data])
    assert parse(column, num_buckets=3) == {"values": [1, 2], "lengths": [1, 0, 1]}


@pytest.mark.parametrize(
    ("column", "text"),
    [
        (pa.array([2**64 - 1, 5], pa.uint64()), [str(2**64 - 1), "5"]),
        (pa.array([2**53 + 1, None, -(2**63)]), [str(2**53 + 1), None, str(-(2**63))]),
        (pa.array([5.2, 42.0, -0.0, 1e15]), ["5.2", "42", "0", "1000000000000000"]),
        (pa.array([5.2], pa.float32()), ["5.2"]),
        (pa.array([True, False]), ["1", "0"]),
    ],
)
def test_a_number_has_the_id_of_its_text(parse, column, text):
    assert parse(column, hash_bucket_size=2**62) == parse(text, hash_bucket_size=2**62)


def test_bytes_that_are_not_text_are_hashed_but_are_no_number(parse):
    assert parse([b"\xff\xfe"], hash_bucket_size=1) == {"values": [0], "lengths": [1]}
    with pytest.raises(RecError, match="is not a number"):
        parse([b"\xff\xfe"], type="raw")


@pytest.mark.parametrize(("column", "message"), [([{"a": 1}], "struct"), ([[[1]]], "nested too deeply")])
def test_other_shapes_are_refused(parse, column, message):
    with pytest.raises(RecError, match=f"feature 'x', column 'x': .*{message}"):
        parse(column, num_buckets=3)

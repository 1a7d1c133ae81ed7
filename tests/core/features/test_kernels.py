"""The compiled kernels against plain Python, on arbitrary text and with bounds checks on."""

import re

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rec.columns import kernels
from rec.columns.column import Column
from rec.columns.text import Text
from rec.columns.values import as_integers, as_text
from rec.features.bucketizers import Hash, Vocabulary

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)
words = st.one_of(
    st.text(max_size=40),
    st.text("01-+.9;|é€", max_size=8),
    st.builds("{}{}".format, st.integers(-(2**64), 2**64), st.sampled_from(["", ".", ".0", ".00", ".01"])),
    st.sampled_from([str(2**63 - 1), str(2**63), "-0.0", "00.0", ".0", "-.0"]),
)
rows = st.lists(words, max_size=12)


def strings(text):
    return [word.decode() for word in text.to_arrow().to_pylist()]


def canonical(word):
    return str(int(word.split(".")[0])) if re.fullmatch(r"-?(0|[1-9][0-9]*)\.0+", word) else word


def std_hash(word):
    data, m, size = word.encode(), 0xC6A4A7935BD1E995, 2**64
    state = 0xC70F6907 ^ (len(data) * m % size)
    for at in range(0, len(data), 8):
        block = int.from_bytes(data[at : at + 8], "little")
        if at + 8 <= len(data):
            block = block * m % size
            block = (block ^ block >> 47) * m % size
        state = (state ^ block) * m % size
    state = (state ^ state >> 47) * m % size
    return state ^ state >> 47


def test_bounds_checks_are_on():
    text = Text.of(["ab"])
    with pytest.raises(IndexError):
        Text(text.data, text.starts, text.ends + 1).to_arrow()


@seeded
@given(rows, st.sampled_from(";é€0"))
def test_split(column, separator):
    parts, lengths = Text.of(column).split(separator)
    expected = [row.split(separator) if row else [] for row in column]
    assert strings(parts) == [part for row in expected for part in row]
    assert lengths.tolist() == [len(row) for row in expected]


@seeded
@given(rows)
def test_zero_fractions_are_trimmed(column):
    assert strings(as_text(Text.of(column))) == [canonical(word) for word in column]


@seeded
@given(rows, st.integers(1, 2**63 - 1))
def test_hash(column, buckets):
    expected = [std_hash(canonical(word)) % buckets for word in column]
    assert Hash(buckets)(Text.of(column)).tolist() == expected


@seeded
@given(rows)
def test_integers(column):
    def integer(word):
        number = int(word.split(".")[0]) if re.fullmatch(r"[+-]?[0-9]+(\.0+)?", word) else 2**63
        return number if abs(number) < 2**63 else kernels.NOT_AN_INTEGER

    assert as_integers(Text.of(column)).tolist() == [integer(word) for word in column]


@seeded
@given(rows, rows)
def test_vocabulary(known, others):
    ids = {canonical(word): row for row, word in enumerate(known)}
    column = others + known
    found = Vocabulary(ids, unknown=99, rows=100)(Text.of(column))
    assert found.tolist() == [ids.get(canonical(word), 99) for word in column]


@seeded
@given(st.lists(st.none() | st.text("ab;|", max_size=9), max_size=9), st.integers(1, 4), st.booleans())
def test_sequences_are_cut_into_items_and_values(column, limit, as_dictionary):
    array = pa.array(column, pa.string())
    array = array.dictionary_encode() if as_dictionary else array
    items, lengths = Column.read(array).sequences(";", "|").head(limit)
    expected = [row.split(";")[:limit] if row else [] for row in column]
    cells = [[word for word in item.split("|") if word] for row in expected for item in row]
    assert lengths.tolist() == [len(row) for row in expected]
    assert items.lengths.tolist() == [len(cell) for cell in cells]
    assert strings(items.values) == [word for cell in cells for word in cell]


def test_a_read_past_the_buffer_is_caught_in_these_tests():
    text = Text.of(["abc"])
    with pytest.raises(IndexError):
        Hash(10)(Text(text.data, text.starts, text.ends + 16))


@pytest.mark.parametrize("buckets", [1, 2, 3, 1000, 2**31 - 1, 2**32, 2**48 - 1, 2**48])
def test_short_words_hash_and_parse_as_they_do_beside_a_long_one(buckets):
    column = [str(7**power % 10 ** (1 + power % 8)) for power in range(500)]
    for extra in ([], ["123456789"], ["-1"]):
        text = Text.of(column + extra)
        assert Hash(buckets)(text).tolist() == [std_hash(word) % buckets for word in column + extra]
        assert as_integers(text).tolist() == [int(word) for word in column + extra]

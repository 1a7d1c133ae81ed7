"""The kernels behind maps against plain Python, on arbitrary text and with bounds checks on."""

import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rec.columns.ragged import Ragged
from rec.columns.text import Text
from rec.features.operators import keys, pairs

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)
words = st.one_of(st.text(max_size=20), st.text("10.:€", max_size=4), st.sampled_from(["1", "1.0", "a"]))
cell = st.lists(words, max_size=10)


def ragged(cells):
    return Ragged(Text.of([word for cell in cells for word in cell]), np.array([*map(len, cells)], np.int32))


def canonical(word):
    return str(int(word.split(".")[0])) if re.fullmatch(r"-?(0|[1-9][0-9]*)\.0+", word) else word


@seeded
@given(cell, st.sampled_from(":€"))
def test_tokens_are_cut_at_the_last_delimiter(tokens, delimiter):
    cut = pairs.split_pairs(ragged([tokens]), delimiter)
    expected = [token.rpartition(delimiter)[::2] if delimiter in token else (token, "") for token in tokens]
    assert [(cut.values.item(i), cut.paired.item(i)) for i in range(len(tokens))] == expected


@pytest.mark.parametrize("hashes", [1, keys._HASHES], ids=["all collide", "as usual"])
@seeded
@given(rows=st.lists(st.tuples(cell, cell), max_size=5))
def test_a_key_is_found_at_its_first_place_in_its_own_cell(hashes, rows):
    expected, offset = [], 0
    for wanted, held in rows:
        names = [*map(canonical, held)]
        expected += [offset + names.index(key) if key in names else -1 for key in map(canonical, wanted)]
        offset += len(held)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(keys, "_HASHES", hashes)
        places = keys.find_keys(ragged([row[0] for row in rows]), ragged([row[1] for row in rows]))
    assert places.tolist() == expected


def test_every_key_of_a_long_map_is_found():
    ids, lengths = np.arange(200_000), np.array([200_000], np.int32)
    assert np.array_equal(keys.find_keys(Ragged(ids[::-1].copy(), lengths), Ragged(ids, lengths)), ids[::-1])

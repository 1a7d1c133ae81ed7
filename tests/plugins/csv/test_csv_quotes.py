"""The quick search for the ends of quoted rows against the one that reads byte by byte."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from rec_csv.quote_pairs import paired_row_ends
from rec_csv.quotes import quoted_row_ends

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=200)
quoted = st.text('a",\n\ré', max_size=40).map(lambda cell: '"' + cell.replace('"', '""') + '"')
cells = st.tuples(quoted | st.text("aé ", max_size=5), st.sampled_from([",", "\n", "\r\n"])).map("".join)
tables = st.lists(cells, max_size=20).map("".join)


def both(text):
    data = np.frombuffer(text.encode(), np.uint8)
    is_end = np.zeros(len(data), np.bool_)
    stray = quoted_row_ends(data, ord(","), is_end)
    found = paired_row_ends(data, ord(","))
    return None if found is None else found.tolist(), (np.flatnonzero(is_end) + 1).tolist(), stray


@seeded
@given(tables, st.integers(0, 400))
def test_well_quoted_text_is_searched_wherever_it_stops(text, size):
    found, expected, _ = both(text[:size])
    assert found == expected


@seeded
@given(tables, st.text('a",\n', max_size=6), tables)
def test_odd_quotes_are_read_alike_or_left_alone(before, odd, after):
    found, expected, stray = both(before + odd + after)
    assert found is None or (found == expected and stray == -1)

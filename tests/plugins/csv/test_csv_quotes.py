"""The one pass over quotes, against Python's own parser and against cells that are known."""

import csv
import io
from itertools import accumulate, pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from rec_csv.dialect import STAND_IN, Dialect
from rec_csv.first_rows import cut_rows
from rec_csv.quotes import scan

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=200)
quoted = st.text('a",:\n\r é', max_size=20).map(lambda cell: '"' + cell.replace('"', '""') + '"')
cells = quoted | st.sampled_from(["a", "é b", '5" disk', 'end"'])
tables = st.lists(st.lists(cells, min_size=2, max_size=4), max_size=6)


def parsed(text):
    return [row for row in csv.reader(io.StringIO(text, newline=""), strict=True) if row]


@seeded
@given(tables, st.integers(0, 200))
def test_rows_end_at_the_same_offsets_wherever_the_text_stops(table, size):
    lines = [(",".join(row) + "\n").encode() for row in table]
    found = scan(b"".join(lines)[:size], Dialect(",", quoting=True))
    expected = [end for end in accumulate(map(len, lines)) if end <= size]
    assert (found.row_ends().tolist(), found.last_row_end()) == (expected, max(expected, default=0))
    assert found.stray is None


@seeded
@given(st.text('a",\n\r', max_size=14))
def test_any_text_is_cut_or_refused_as_python_does(text):
    text += "\n"
    found = scan(text.encode(), Dialect(",", quoting=True))
    is_whole = found.stray is None and found.last_row_end() == len(text)
    try:
        expected = parsed(text)
    except csv.Error:
        assert not is_whole
        return
    assert is_whole
    pieces = [parsed(text[start:stop]) for start, stop in pairwise([0, *found.row_ends()])]
    assert [piece for piece in pieces if piece] == [[row] for row in expected]


@seeded
@given(tables, st.sampled_from([",", "::", "\t"]), st.sampled_from(["", " ", "  "]))
def test_long_delimiters_and_padding_give_the_same_cells(table, delimiter, padding):
    text = "".join(
        delimiter.join(padding + cell + padding for cell in row) + "\r\n" for row in table
    ).encode()
    dialect = Dialect(delimiter, quoting=True, trim_spaces=bool(padding))
    assert scan(text, dialect).respelt().decode() == "".join(
        chr(STAND_IN).join(row) + "\r\n" for row in table
    )
    assert [row.cells for row in cut_rows(text, dialect)] == [parsed(",".join(row))[0] for row in table]


def test_among_the_first_rows_a_quote_that_goes_wrong_is_plain_text():
    rows = cut_rows(b'"Big" sale,1\n"a,b",2\n"open,3\n', Dialect(",", quoting=True))
    assert [row.cells for row in rows] == [['"Big" sale', "1"], ["a,b", "2"], ['"open', "3"]]

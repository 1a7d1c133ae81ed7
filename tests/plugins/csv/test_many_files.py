"""A file among many is judged by a shorter way, which must come to the same result."""

import random

import pyarrow as pa
import pytest

import rec
from rec_csv import reader
from rec_csv.cells import kind_of, obvious_kind

CELLS = [
    *("", "NA", "NA ", " ", "?", "0", "7", "-7", "-0", "007", "+7", "1" * 15, "1" * 16, " 7", "1 234"),
    *("1.5", "-0.25", "1.234", "1e-05", "1e5", "1.", ".5", "nan", "NaN", "Inf", "infinity", "1;2", "1|2"),
    *("true", "False", "tRue", "a", "no way", "e1 2", "E5", "east", "68fd1e64", "é", "aé"),
]


def test_an_obvious_kind_is_the_one_that_arrow_finds():
    told = 0
    for cells in ([first, second] for at, first in enumerate(CELLS) for second in CELLS[at:]):
        if kind := obvious_kind(map(str.encode, cells)):
            told += 1
            assert kind == kind_of(pa.array(cells)), cells
    assert told > 50


@pytest.mark.parametrize("mark", [",", ";"])
@pytest.mark.long
def test_a_file_among_many_is_read_and_refused_as_it_is_alone(tmp_path, monkeypatch, mark):
    def outcome(path, many):
        monkeypatch.setattr(reader, "_MANY_FILES", many)
        try:
            source = rec.open_reader(str(path), columns=["a", "b"])
            schema = source.selected_schema
        except rec.RecError as error:
            return str(error)
        return schema, str([rows.to_pylist() for rows in source.to_batches(9)])

    draw = random.Random(0)
    cells = [*["7", "1.5", "a"] * 6, '"7"', '"a"', '""', '"1,5"', '"1,234"', "1,5", '"a\nb"', '"a""b"', "007"]
    for number in range(80):
        lines = [f"a{mark}b", *(mark.join(draw.choices(cells, k=2)) for _ in range(2))]
        path = tmp_path / f"{number}.csv"
        path.write_bytes((draw.choice(["\n", "\r\n"]).join(lines) + draw.choice(["", "\n"])).encode())
        assert outcome(path, 1) == outcome(path, 2), lines

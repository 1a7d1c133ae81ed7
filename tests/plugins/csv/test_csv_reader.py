import csv
import gzip
import io
import json
import random

import pyarrow as pa
import pytest
from reading import read, reader_of, table_of

from rec import RecError
from rec_csv import CsvReader, blocks

CLEAN = "id,price,note\n007,1.5,é\n8,,NA\n"
VALUES = {"id": ["007", "8"], "price": [1.5, None], "note": ["é", "NA"]}
MANY = "n,pad\n" + f"1,{'x' * 97}\n" * 25_000
"""Longer than the sample that types are inferred from, and than one block."""


def compressed(text, codec):
    sink = pa.BufferOutputStream()
    with pa.CompressedOutputStream(sink, codec) as stream:
        stream.write(text.encode())
    return sink.getvalue().to_pybytes()


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.csv", CLEAN, {}),
        ("a.csv", CLEAN.rstrip(), {}),
        ("a.csv", "\ufeff" + CLEAN, {}),
        ("a.csv", CLEAN.replace("\n", "\r\n"), {}),
        ("a.csv", CLEAN.replace("\n", "\r"), {}),
        ("a.csv", "\n" + CLEAN.replace("\n", "\n\n"), {}),
        ("a.csv", '\ufeff"id","price","note"\r\n"007","1.5","é"\r\n"8","","NA"', {}),
        ("a.csv", CLEAN.replace(",,", r",\N,"), {}),
        ("a.tsv", CLEAN.replace(",", "\t"), {}),
        ("a.csv", CLEAN.replace(",", ";"), {"delimiter": ";"}),
        ("a.csv", CLEAN.partition("\n")[2], {"with_header": False, "input_fields": list(VALUES)}),
        (
            "a.csv.gz",
            gzip.compress(CLEAN[:20].encode(), mtime=0) + gzip.compress(CLEAN[20:].encode(), mtime=0),
            {},
        ),
        ("a.csv.zst", compressed(CLEAN, "zstd"), {}),
        ("a.csv.bz2", compressed("\ufeff" + CLEAN, "bz2"), {}),
    ],
)
def test_every_spelling_gives_the_same_values(put, name, content, options):
    assert read(put(name, content), **options) == VALUES


def test_only_needed_columns_are_decoded(put):
    assert read(put("a.csv", b"a,x,x,b\n1,\xff,,2\n"), ["b", "a"]) == {"b": [2], "a": [1]}


def test_ids_keep_their_spelling(put):
    path = put("a.csv", "a,b,c\n00123,12345678901234567890,42\n")
    assert read(path) == {"a": ["00123"], "b": ["12345678901234567890"], "c": [42]}
    assert read(path, ["c"], text=["c"]) == {"c": ["42"]}


@pytest.mark.parametrize("late", ["00123", "12345678901234567890", "abc", "0.5"])
def test_with_no_hints_a_late_value_of_any_kind_survives(put, late):
    assert read(put("a.csv", f"{MANY}{late},x\n"))["n"][-2:] == ["1", late]


def test_whole_numbers_may_turn_to_fractions(put):
    assert read(put("a.csv", f"{MANY}0.5,x\n"), ["n"])["n"][-2:] == [1, 0.5]


@pytest.mark.parametrize(
    ("content", "line", "value"),
    [
        ('n,pad\n1,"two\nlines"\n\nabc,x\n3,x\n', 5, "abc"),
        (MANY + "abc,x\n", 25_002, "abc"),
        (MANY + "9007199254740993,x\n", 25_002, "9007199254740993"),
    ],
    ids=["early", "late", "rounded"],
)
def test_a_cell_that_is_no_number_is_named(put, content, line, value):
    path = put("a.csv", content)
    with pytest.raises(RecError, match=value) as caught:
        read(path, ["n"])
    assert caught.value.where == f"{path}, line {line}, column 'n'"


def test_declared_types_win(put):
    fields = [{"name": "a", "type": "string"}, {"name": "b", "type": "float32"}]
    table = table_of(reader_of(put("a.csv", "b,a,c\n1,2,true\n"), input_fields=fields))
    assert table.schema == pa.schema({"b": pa.float32(), "a": pa.string(), "c": pa.bool_()})
    assert table.to_pylist() == [{"b": 1.0, "a": "2", "c": True}]


def test_harmless_differences_between_files_are_reconciled(put, tmp_path):
    put("day=1/a.csv", "a,b,extra\n1,,x\n")
    put("day=2/a.csv", "b,a\n3,2.5\n")
    put("day=3/a.csv", "a,b\n")
    assert read(tmp_path, ["day", "a", "b"]) == {"day": ["1", "2"], "a": [1, 2.5], "b": [None, 3]}
    assert read(tmp_path, ["day"]) == {"day": ["1", "2"]}


@pytest.mark.parametrize("second", ["a,b\nred,1\n", "b\n1\n", "a,a\n1,2\n"])
def test_files_that_disagree_stop_before_reading(put, tmp_path, second):
    put("1.csv", "a,b\n1,1\n")
    path = put("2.csv", second)
    with pytest.raises(RecError, match="'a'") as caught:
        reader_of(tmp_path, ["a"]).plan_splits(1)
    assert caught.value.where == str(path)


@pytest.mark.parametrize(
    ("content", "place", "message"),
    [
        ("", "", "empty"),
        ("\n\n", "", "empty"),
        ("a,b\n1,2\n3\n", ", line 3", "1 cells"),
        ("a,b\r\n1,2\r\n3,4,5\r\n", ", line 3", "3 cells"),
        ('a,b\n1,x\n2,"open\n3,x\n', ", line 3", "never closed"),
        ('a,b\n1,"open\n2,x\n3,"again\n', ", line 2", "quoting: false"),
        ("a,b\n1,x\n2,中\n".encode("gbk"), ", line 3, column 'b'", "encoding: gbk"),
        ("1,2\n3,4\n", "", "no header.*input_fields"),
        (bytes(range(3)) * 50, "", "not text"),
        (gzip.compress(b"a,b\n1,2\n", mtime=0)[:-9], "", "cannot be read"),
        (b"PK\x03\x04\x14\x00", "", "zip"),
    ],
)
def test_a_bad_file_is_named_with_its_line(put, content, place, message):
    path = put("a.csv", content)
    with pytest.raises(RecError, match=message) as caught:
        read(path, ["a", "b"])
    assert caught.value.where == f"{path}{place}"


def test_quotes_can_be_plain_text(put):
    assert read(put("a.tsv", 'a\tb\n"Al" Y\t"\n'), quoting=False, with_header=True) == {
        "a": ['"Al" Y'],
        "b": ['"'],
    }


def test_an_endless_row_is_refused(put, monkeypatch):
    monkeypatch.setattr(blocks, "MAX_ROW_BYTES", 1 << 20)
    with pytest.raises(RecError, match="line 2: the row is longer than 1 MiB"):
        read(put("a.csv", 'a,b\n1,"' + MANY))


@pytest.mark.parametrize("suffix", [".csv", ".csv.gz"])
@pytest.mark.parametrize("seed", range(4))
def test_splits_agree_with_pythons_parser_whatever_the_quotes(put, monkeypatch, suffix, seed):
    monkeypatch.setattr(CsvReader, "smallest_split", 1)
    rng = random.Random(seed)
    cells = ['5" disk', '"x\n1,y\n2,z"', '""', '"\n"', '"a""\r\n""b"', '","', "plain", 'end"', "\ufeff"]
    lines = (f"{rng.choice(cells)},{rng.choice(cells)}" + rng.choice(["\n", "\r\n"]) for _ in range(300))
    text = "a,b\n" + "".join(lines)
    path = put(f"a{suffix}", gzip.compress(text.encode()) if suffix.endswith("gz") else text)
    reader = reader_of(path, text=["a", "b"])
    assert len(reader.plan_splits(300)) > 30
    assert table_of(reader, 300).to_pylist() == list(csv.DictReader(io.StringIO(text, newline="")))


def test_a_file_without_quotes_is_cut_without_reading_it_all(put, monkeypatch):
    monkeypatch.setattr(blocks, "MAX_ROW_BYTES", 1000)
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 1000)
    monkeypatch.delattr(blocks.TextFile, "_walk")
    path = put("a.csv", "n\n" + "".join(f"{n}\n" for n in range(100_000)))
    assert len(reader_of(path).plan_splits(4)) == 4
    assert read(path, ["n"], parts=4)["n"] == list(range(100_000))


def test_the_csv_spectrum_reads_to_its_json(shared):
    for path in (shared / "data/csv-spectrum/csvs").glob("*.csv"):
        expected = json.loads((shared / f"data/csv-spectrum/json/{path.stem}.json").read_text())
        if isinstance(expected, list):
            assert table_of(reader_of(path, text=expected[0])).to_pylist() == expected, path.name

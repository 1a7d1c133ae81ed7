"""Files as people have them give the clean file's values, or an error that names the option to set."""

import csv
import gzip
import io
import logging
import random
from dataclasses import asdict

import pyarrow as pa
import pytest
from reading import read, reader_of, saved, table_of, write

from rec import RecError, Split, open_writer
from rec.io.source import resolve_source
from rec.loading.dataset import BaseDataset
from rec.parsing.parser import DataParser
from rec.plugins.registry import Plugins
from rec_csv import CsvReader

CLEAN = "id,price,city\n007,1.5,Orléans\n008,,Málaga\n009,20.25,Le Mans\n"
BODY = CLEAN.partition("\n")[2]
VALUES = {"id": ["007", "008", "009"], "price": [1.5, None, 20.25], "city": ["Orléans", "Málaga", "Le Mans"]}
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
MANY = "n,pad\n" + f"1,{'x' * 97}\n" * 25_000

FORMS = {
    **{repr(each): CLEAN.replace(",", each) for each in ["\t", ";", "|", "::", "\x01", ", ", " ; "]},
    **{each: CLEAN.encode(each) for each in ["utf-8-sig", "utf-16", "utf-32"]},
    "marked utf-16-be": f"\ufeff{CLEAN}".encode("utf-16-be"),
    "compressed utf-16": gzip.compress(EUROPEAN.encode("utf-16")),
    "padded quotes": 'id, price, city\n"007", "1.5", "Orléans" \n008, , "Málaga"\n009, 20.25, Le Mans ',
    "title": "Sales, by city\n\n" + CLEAN,
    "padded titles": "Sales,,\r\nMade on,2026-01-02,\r\n,,\r\n" + CLEAN,
    "excel's hint": "sep=;\n" + EUROPEAN,
    "blank rows": ",,\n" + CLEAN.replace("\n008", "\n,,\n  \n , ,\n008") + ",,\n,,",
    "decimal commas": EUROPEAN,
    "title and decimal commas": "Sales, by city\n" + EUROPEAN,
    "padded header": " id ,price , city\n" + BODY,
}


@pytest.mark.parametrize("content", FORMS.values(), ids=FORMS)
def test_a_form_is_detected(put, content):
    path = put("a b/é.csv", content)
    assert read(path) == VALUES
    assert read(path, list(VALUES), text=["id", "city"], numbers=["price"]) == VALUES


@pytest.mark.parametrize("name", ["a.txt", "a.dat", "a.data", "census.test.gz"])
def test_other_names_are_delimited_text(put, name):
    assert read(put(name, CLEAN)) == VALUES


def test_spaces_part_numbers_only_outside_csv_files(put):
    assert read(put("a.txt", "1 2\n3 4\n")) == {"c0": [1, 3], "c1": [2, 4]}
    assert read(put("a.csv", "1 2\n3 4\n"), with_header=False) == {"c0": ["1 2", "3 4"]}


@pytest.mark.parametrize("on_bad_row", ["error", "skip"])
@pytest.mark.parametrize(
    ("encoding", "cities", "line"),
    [
        ("cp1250", ["Radom", "Białystok", "Gdańsk"], 3),
        ("cp1252", ["Orléans", "Málaga"], 2),
        ("gbk", ["億州", "北京", "上海", "深圳", "西安"], 2),  # A byte of the first is the delimiter.
        ("utf-16-le", ["Orléans"], 1),
        ("utf-16-be", ["Orléans"], 1),
    ],
)
def test_an_encoding_is_never_guessed(put, encoding, cities, line, on_bad_row):
    path = put("a.csv", ("n|city\n" + "".join(f"1|{city}\n" for city in cities * 20)).encode(encoding))
    with pytest.raises(RecError, match=rf"(?s)line {line}\b.*`encoding: "):
        read(path, ["city"], text=["city"], on_bad_row=on_bad_row)
    assert read(path, encoding=encoding)["city"] == cities * 20


def test_a_first_row_in_another_encoding_is_not_taken_for_a_doubtful_header(put):
    path = put("a.csv", "城市,国家\n北京,中国\n".encode("gbk"))
    with pytest.raises(RecError, match=r"(?s)line 1\b.*`encoding: gbk`"):
        read(path)


def test_rows_that_are_not_in_the_declared_encoding_can_be_skipped(put):
    path = put("a.csv", b"n,city\n1,Rome\n2,\xff\n")
    assert read(path, encoding="utf-8", on_bad_row="skip") == {"n": [1], "city": ["Rome"]}


def test_a_byte_order_mark_comes_before_the_declared_encoding(put, tmp_path):
    for name in ("cp1252", "utf-8-sig", "utf-16"):
        put(f"mixed/{name}.csv", CLEAN.encode(name))
    assert read(tmp_path / "mixed", encoding="cp1252")["city"] == VALUES["city"] * 3
    with pytest.raises(RecError, match="`encoding: utf-16-le`"):
        read(put("a.csv", CLEAN.encode("utf-16-be")), encoding="utf-16")


def test_a_position_saved_under_an_encoding_asks_for_it(put):
    path = put("a.csv", CLEAN.encode("cp1252"))
    splits = reader_of(path, ["id"], encoding="cp1252").plan_splits(1)
    with pytest.raises(RecError, match=r"(?s)line 2.*`encoding: cp1252`"):
        reader_of(path, ["id"]).check_plan(splits, 1)


def test_a_file_without_a_header_is_named_by_the_job_or_by_number(put):
    path = put("a.csv", BODY)
    assert read(path, input_fields=list(VALUES)) == VALUES
    assert read(path) == dict(zip(["c0", "c1", "c2"], VALUES.values(), strict=True))


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ("x,y\nAnn,Rome\n", {"with_header": True}, {"x": ["Ann"], "y": ["Rome"]}),
        ("x,y\nAnn,Rome\n", {"with_header": False}, {"c0": ["x", "Ann"], "c1": ["y", "Rome"]}),
        ("x,2025\nAnn,7\n", {"with_header": True}, {"x": ["Ann"], "2025": [7]}),
        ("1;2,5\n3;4,5\n", {"delimiter": ";"}, {"c0": [1, 3], "c1": [2.5, 4.5]}),
        ("a,b\n1,中\n".encode("gbk"), {"encoding": "gbk"}, {"a": [1], "b": ["中"]}),
        ("a,b\n1,Москва\n".encode("cp1251"), {"encoding": "cp1251"}, {"a": [1], "b": ["Москва"]}),
        ("a,b\n1,서울특별시\n".encode("euc-kr"), {"encoding": "euc-kr"}, {"a": [1], "b": ["서울특별시"]}),
        ("a,b\nx,1\nTotal,1\n,\n", {"footer_rows": 1}, {"a": ["x"], "b": [1]}),
        ("a,b\nx,1\nTotal,1\n", {"footer_rows": 0}, {"a": ["x", "Total"], "b": [1, 1]}),
        (gzip.compress(b"a,b\nx,1\nTotal,1", mtime=0), {"footer_rows": 1}, {"a": ["x"], "b": [1]}),
        ("Our sales\n1,2\n3,4\n", {"skip_lines": 1}, {"c0": [1, 3], "c1": [2, 4]}),
    ],
)
def test_what_is_ambiguous_names_the_option_that_settles_it(put, content, options, expected):
    path = put("a.csv", content)
    with pytest.raises(RecError, match=f"`[^`]*{next(iter(options))}"):
        read(path)
    assert read(path, **options) == expected


def test_other_names_in_the_header_are_not_taken_for_data(put):
    with pytest.raises(RecError, match="skip_lines: 1"):
        read(path := put("a.csv", "x,y\n1,2\n"), input_fields=["a", "b"])
    assert read(path, input_fields=["a", "b"], with_header=False, skip_lines=1) == {"a": [1], "b": [2]}


def test_spaces_can_be_kept_or_dropped(put):
    assert read(put("a.csv", "a,b\n1, x\n"), trim_spaces=False)["b"] == [" x"]
    assert read(put("b.csv", "a,b\n1, x\n2,y\n"), trim_spaces=True)["b"] == ["x", "y"]


@pytest.mark.parametrize("numbers", [(), ["b"]])
def test_a_comma_before_three_digits_needs_a_witness_or_the_option(put, numbers):
    path = put("a.csv", "a;b\n1;1,234\n")
    with pytest.raises(RecError, match="`decimal"):
        read(path, ["b"], numbers=numbers)
    assert read(path, ["b"], numbers=numbers, decimal=".") == {"b": [1234]}
    assert read(path, ["b"], numbers=numbers, decimal=",") == {"b": [1.234]}
    assert read(put("b.csv", "a;b\n0,5;1,234\n"), ["b"], numbers=numbers) == {"b": [1.234]}
    path = put("c.csv", "a;b\n0,5;1.234\n")
    with pytest.raises(RecError, match="`decimal"):
        read(path, ["b"], numbers=numbers)
    assert read(path, ["b"], numbers=numbers, decimal=",") == {"b": [1234]}


def test_lists_of_ids_are_not_decimals(put):
    assert read(put("a.tsv", "a\tb\n1,5\t2\n7\t3\n"))["a"] == ["1,5", "7"]
    assert read(put("a.csv", "a;b\n1,5;2,5\n"), ["a", "b"], text=["a"]) == {"a": ["1,5"], "b": [2.5]}


def test_a_late_change_of_encoding_is_an_error(put):
    path = put("a.csv", f"{MANY}2,café\n".encode("cp1252"))
    with pytest.raises(RecError, match=r"(?s)line 25002.*encoding: cp1252"):
        read(path)
    assert read(path, encoding="cp1252")["pad"][-1] == "café"
    with pytest.raises(RecError, match=r"line 25002.*not CP1252"):
        read(put("b.csv", MANY.encode() + b"2,caf\x81\n"), encoding="cp1252")


def test_names_match_loosely_only_if_one_column_does(put):
    path = put("a.csv", " User_ID ,x,X,Y,y \n1,2,3,4,5\n")
    assert read(path, ["user_id", "User_ID", "X"], text=["User_ID"]) == {
        "user_id": [1],
        "User_ID": ["1"],
        "X": [3],
    }
    with pytest.raises(RecError, match="no column ' y'"):
        read(path, [" y"])


@pytest.mark.parametrize("keep", [["PRICE"], "ALL_COLUMNS"])
def test_features_read_numbers_by_the_files_rules(put, keep):
    path = put("a.csv", " ID ;Price;Age;Vec\n007;1,50;NA;1,2\nNA;\\N;2,5;3,4\n8;true;4;5,6\n")
    parser = DataParser.from_config(
        [
            {"type": "id", "name": "id", "vocab_list": ["007", "NA"], "embedding_dim": 4},
            {"type": "raw", "name": "price", "default_value": "9"},
            {"type": "expr", "name": "twice", "variables": ["age"], "expression": "2 * age"},
            {"type": "raw", "name": "vec", "value_dim": 2, "separator": ","},
        ]
    )
    assert parser.number_columns == {"price", "age"}
    dataset = BaseDataset(resolve_source(str(path), Plugins()), parser, batch_size=8, keep=keep)
    [rows] = dataset.reader.to_batches(8)
    tensors = dataset.parse(rows)
    assert tensors["price.values"].flatten().tolist() == [1.5, 9, 1]
    assert tensors["twice.values"].flatten().tolist() == pytest.approx([float("nan"), 5, 8], nan_ok=True)
    assert tensors["vec.values"].tolist() == [[1, 2], [3, 4], [5, 6]]
    assert rows["id"].to_pylist() == ["007", "NA", "8"]
    kept = {"PRICE": ["1,50", "\\N", "true"]} if keep == ["PRICE"] else {"price": ["1.50", "", "true"]}
    assert kept.items() <= dataset.to_batch(rows, tensors).kept_columns.to_pydict().items()


def test_what_is_detected_is_logged_once(put, tmp_path, caplog):
    caplog.set_level(logging.INFO, "rec.io.csv")
    read(put("plain.csv", CLEAN))
    for name in "ab":
        put(f"odd/{name}.csv", f"Sales\n{EUROPEAN}")
    read(tmp_path / "odd")
    read(tmp_path / "odd", ["price"])
    assert [message.partition(": ")[2] for message in caplog.messages] == [
        "delimiter ';', 1 title row.",
        "decimal commas.",
    ]


def test_skipped_rows_are_counted_across_a_resume(put, caplog):
    bad = {7: "1", 9000: "1,2,3", 24_000: "abc,x"}
    lines = [bad.get(n, f"{n},{'x' * 200}") for n in range(25_000)]
    path = put("a.csv.gz", gzip.compress("\n".join(["n,pad", *lines]).encode()))
    reader = reader_of(path, ["n"], on_bad_row="skip")
    [split] = reader.plan_splits(1)
    first = next(reader.read_split(split, None))
    rest = reader_of(path, ["n"], on_bad_row="skip").read_split(
        Split(**saved(asdict(split))), saved(first.cursor)
    )
    numbers = [n for chunk in [first, *rest] for n in chunk.rows["n"].to_pylist()]
    assert numbers == [n for n in range(25_000) if n not in bad]
    assert "line 9: the row has 1 cells" in caplog.messages[0]
    assert caplog.messages[-1].endswith("the end: 3")


@pytest.mark.parametrize(("delimiter", "encoding"), [("::", "utf-8"), (", ", "utf-8"), (";", "utf-16")])
def test_every_form_is_split_and_resumed_exactly(put, monkeypatch, delimiter, encoding):
    monkeypatch.setattr(CsvReader, "smallest_split", 1)
    rng = random.Random(0)
    values = ["x\n,,\n1::y", ' a, "b" ', "é", "😀", ";", "plain"]
    rows = [{"a": rng.choice(values), "b": rng.choice(values)} for _ in range(300)]
    lines = (delimiter.join('"{}"'.format(cell.replace('"', '""')) for cell in row.values()) for row in rows)
    text = f"Title\na{delimiter}b\n" + f"\r\n{delimiter}\r\n".join(lines) + "\nThe end"
    reader = reader_of(put("a.csv", text.encode(encoding)), ["a", "b"], footer_rows=1)
    splits = reader.plan_splits(300)
    assert len(splits) > 30
    assert table_of(reader, 300).to_pylist() == rows
    [whole], cursor = reader.plan_splits(1), next(reader.read_split(splits[0], None)).cursor
    rest = [row for chunk in reader.read_split(whole, saved(cursor)) for row in chunk.rows.to_pylist()]
    assert rest == rows[next(reader.read_split(splits[0], None)).rows.num_rows :]


def test_written_rows_are_not_taken_for_blank_or_padded(tmp_path):
    columns = {"a": ["x", "", "z"], "b": [" y", "", " w"]}
    write(tmp_path / "a.csv", pa.table(columns))
    assert read(tmp_path / "a.csv", ["a", "b"]) == columns


def test_written_text_can_be_made_safe_for_spreadsheets(tmp_path):
    formulas, others = ["=1+1", " @a", "-2+3", "+a,b", "\tx"], ["-2.5", "a=b"]
    write(tmp_path / "a.csv", pa.table({"=t": formulas + others, "n": [-1] * 7}), escape_formulas=True)
    texts, numbers = zip(*csv.reader(io.StringIO((tmp_path / "a.csv").read_text())), strict=True)
    assert list(texts) == [f"'{text}" for text in ["=t", *formulas]] + others
    assert set(numbers[1:]) == {"-1"}


def test_by_default_only_what_a_spreadsheet_could_run_is_escaped(tmp_path):
    formulas = [
        "=SUM(1,2)",
        " =1",
        "\t=A1",
        "\uff1d1",
        "+cmd|'x'!A1",
        "@SUM(A1)",
        "-2+\nf(1)",
        "-'file:///a'#$b.A1",
    ]
    others = ["-aB3_x", "+4712345678", "+1 (555) 123", "@name", "-2.5e3", "-1|2", "a=b(c)", "-"]
    cells = [*formulas, *others]
    table = pa.table({"=t": cells, "-v": [[-1e-9, 2.0]] * len(cells), "l": [["=1", "a"]] * len(cells)})
    write(tmp_path / "a.csv", table, separator="|")
    with (tmp_path / "a.csv").open(encoding="utf-8", newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["'=t", "-v", "l"]
    assert [row[0] for row in rows] == [f"'{text}" for text in formulas] + others
    assert rows[0][1:] == ["-1e-9|2", "'=1|a"]


def test_escaping_is_left_out_on_request_and_for_rows_that_rec_reads_back(tmp_path):
    table = pa.table({"=t": ["=1"]})
    write(tmp_path / "a.csv", table, escape_formulas=False)
    with open_writer(str(tmp_path / "b.csv"), table.schema, verbatim=True) as output:
        output.write(table)
    assert (tmp_path / "a.csv").read_text() == (tmp_path / "b.csv").read_text() == "=t\n=1\n"


@pytest.mark.parametrize("encoding", ["idna", "punycode", "unicode_escape", "base64", "rot13", "undefined"])
def test_a_codec_that_is_not_for_text_files_is_refused(put, encoding):
    with pytest.raises(RecError, match="not an encoding of text files"):
        read(put("a.csv", CLEAN), encoding=encoding)


def test_half_a_character_is_refused_with_its_line(put):
    with pytest.raises(RecError, match=r"line 3.*not UTF-7"):
        read(put("a.csv", b"id,name\n1,a\n2,+2AA-\n"), ["name"], encoding="utf-7")

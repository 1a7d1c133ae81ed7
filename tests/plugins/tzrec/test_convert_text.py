"""Reading protobuf's text format, and writing YAML."""

import pytest
from converting import Converted, config

import rec
from rec_tzrec.convert.block import Block
from rec_tzrec.convert.prototext import parse


def read(text):
    return Block(parse(text, "a.config"), "a.config", [])


@pytest.mark.parametrize(
    "text",
    [
        "a { n: 1 } a { n: 2 n: 3 }",
        "a: { n: 1 }, a: { n: [2, 3] };",
        "a < n: 1 > # a { n: 9 }\r\n a : <n:0x2;n:03>",
        "a [{n: 1}, {n: [2] n: [] n: 3}]",
    ],
)
def test_every_way_to_write_blocks_and_lists(text):
    assert [block.all("n", int) for block in read(text).blocks("a")] == [[1], [2, 3]]


@pytest.mark.parametrize(
    ("written", "value"),
    [
        (r'"\002\x1d\35"', "\x02\x1d\x1d"),
        (r"'it\'s' ' # \"so\"'", 'it\'s # "so"'),
        ('"\\344\\270"\n"\\xad文"', "中文"),
        (r'"\u00e9\t\\n \d"', "é\t\\n \\d"),
        ("FG_DAG", "FG_DAG"),
        ("-1.5e-3", -0.0015),
        ("[.5f]", 0.5),
        ("- inf", float("-inf")),
        ("010", 8),
        ("True", True),
        ("f", False),
    ],
)
def test_values(written, value):
    assert read(f"key: {written}").find("key", type(value)) == value


def test_the_last_value_counts_and_blocks_merge():
    root = read("a { x: 1 y: 2 }\na { x: 3 }")
    assert root.block("a").given({"x": int, "y": int}) == {"x": 3, "y": 2}
    assert [(note.key, note.line) for note in root.notes] == [("a.x", 1)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a {\n b { }\n", ":1: this { is never closed"),
        ("a { }\n}", ":2: expected a key, but found }"),
        ("a {\n>", ":2: expected a key, but found >"),
        ('\na: "hunter2\nb: 1', ":2: this string is not closed"),
        ('a "hunter2"', ":1: expected a colon or a block after the key, but found a string"),
        ("a: [1,\n2 3]", ":2: expected a comma"),
        ("a:", ":1: expected a value, but found the end"),
        ("\n\na = 1", ":3: '=' cannot stand here"),
        (r'a: "\377"', ":1: this string's escapes do not give UTF-8 text"),
        ("a {" * 100, ":1: blocks are nested more than 64 deep"),
        ("\nn: 1.5", ":2, n: this should be a whole number"),
        ('n: "hunter2"', ":1, n: this should be a whole number"),
        ("n { }", ":1, n: this should be a whole number"),
    ],
)
def test_a_mistake_gives_its_line_and_no_value(text, message):
    with pytest.raises(rec.RecError) as raised:
        read(text).find("n", int)
    assert f"a.config{message}" in str(raised.value)
    assert "hunter2" not in str(raised.value)


def test_users_text_stays_text(tmp_path):
    words = [
        "${HOME}",
        "$${x}",
        "${",
        "no",
        "null",
        "None",
        "007",
        "1e3",
        "a: b",
        "#",
        "*",
        "é\n\x85",
        "<<",
        "~",
    ]
    pairs = " ".join(f"vocab_dict {{ key: {word!r} value: {row} }}" for row, word in enumerate(words, 2))
    extra = f"""
        feature_configs {{ id_feature {{ feature_name: "true" vocab_list: {words} }} }}
        feature_configs {{ id_feature {{ feature_name: "d" {pairs} }} }}
    """.replace("\\x85", "\\u0085")
    *_, listed, mapped = Converted(config(extra=extra), tmp_path).loaded.features
    assert (listed.name, listed.vocab_list) == ("true", words)
    assert mapped.vocab_dict == {word: row for row, word in enumerate(words, 2)}

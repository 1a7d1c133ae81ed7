"""The `tokenize` feature and its text normalizer."""

import io
import sys

import pyarrow as pa
import pytest
import sentencepiece
import tokenizers
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import rec
from rec import DataParser, RecError
from rec.features.operators import text_normalizer
from rec.features.operators.text_normalizer import TextNormalizer, TextNormalizerConfig
from rec.parsing.recode import Recoder

VOCAB = {"?": 0, "[CLS]": 1, "a": 2, "b": 3, "c": 4, "ab": 5, "0": 6}


@pytest.fixture(scope="module")
def bpe(tmp_path_factory):
    """Its file asks for padding, a start mark and random merges, none of which may reach the ids."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(VOCAB, [("a", "b")], unk_token="?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing([{"ids": [1]}, {"seq": "A"}])
    tokenizer.padding = tokenizers.Padding(length=16)
    assert tokenizer.compile().encode("c").ids[:3] == [1, 4, 0]
    tokenizer.model = tokenizers.models.BPE(VOCAB, [("a", "b")], unk_token="?", dropout=0.9)
    path = str(tmp_path_factory.mktemp("bpe") / "tokenizer.json")
    tokenizer.save(path)
    return {"type": "tokenize", "vocab_file": path}


def test_text_becomes_its_tokens_and_nothing_else(parse, bpe):
    got = parse(["ab c", None, "bxa", " ", "ab c", "a\x1db"], **bpe)
    assert got == {"values": [5, 4, 3, 0, 2, 5, 4, 2, 3], "lengths": [2, 0, 3, 0, 2, 2]}
    assert parse([None], **bpe) == {"values": [], "lengths": [0]}
    assert parse([0], **bpe)["values"] == [6]


def test_the_default_is_tokenized_but_not_normalized(parse, bpe):
    cleaning = {"norm_options": ["TEXT_UPPER2LOWER"]}
    got = parse(["AB", None, " "], **bpe, default_value="c A", text_normalizer=cleaning)
    assert got == {"values": [5, 4, 0, 4, 0], "lengths": [1, 2, 2]}


def test_a_sequence_of_texts(parse, bpe):
    got = parse(["ab c;;b", None], **bpe, sequence_length=5, value_dim=0)
    assert got == {"values": [5, 4, 6, 3, 6], "key_lengths": [2, 1, 1, 1], "lengths": [3, 1]}


@pytest.mark.parametrize("value_dim", [0, 1])
def test_an_empty_text_in_a_sequence_has_a_row_that_no_token_has(parse, bpe, value_dim):
    options = bpe | {"sequence_length": 5, "value_dim": value_dim, "conventions": "rec"}
    got = parse(["a;;0; ", None], **options)
    assert (got["values"], got["lengths"]) == ([2, len(VOCAB), VOCAB["0"], len(VOCAB)], [4, 0])
    assert parse(["a;"], **options, default_value="c")["values"] == [2, 4]


@pytest.mark.parametrize("mode", ["none", "bucketize"])
def test_a_text_shares_its_table_with_a_history_that_has_gaps_even_when_encoded(bpe, mode):
    shared = bpe | {"embedding_name": "tokens"}
    features = [shared | {"name": "title"}, shared | {"name": "titles", "sequence_length": 5}]
    rows = pa.record_batch({"title": ["a b", None], "titles": ["a;;b", None]})
    parser, reader = (rec.DataParser.from_config(features, fg_mode=each) for each in ("dag", mode))
    encoded = Recoder(parser, mode, multival_sep="\x03", as_text=False).recode(rows)
    ids = reader.to_batch(reader.parse(encoded)).sparse_features[rec.BASE_DATA_GROUP]
    assert ids.values().tolist() == [2, 3, 2, len(VOCAB), 3]
    assert [spec.embedding.rows for spec in parser.specs] == [len(VOCAB) + 1] * 2


def test_tokens_as_the_items_of_a_sequence(parse, bpe):
    column, options = ["ab;c a", None, "b"], bpe | {"tokens_as_sequence": True}
    assert parse(column, **options) == {"values": [5, 0, 4, 2, 6, 3], "lengths": [4, 1, 1]}
    got = parse(column, **options, sequence_length=2, default_value="c b a")
    assert got == {"values": [5, 0, 4, 3, 3], "lengths": [2, 2, 1]}
    for fg_mode in ("bucketize", "none"):
        assert parse([[5, 4], [3]], **options, fg_mode=fg_mode) == {"values": [5, 4, 3], "lengths": [2, 1]}


def test_tokens_cannot_be_the_items_of_a_group(bpe):
    group = {"type": "sequence", "name": "s", "features": [bpe | {"name": "x", "tokens_as_sequence": True}]}
    with pytest.raises(RecError, match="cannot be in a group"):
        DataParser.from_config(features=[group], fg_mode="dag")


def test_the_table_is_as_large_as_the_vocabulary(parse, bpe):
    assert parse([[6]], **bpe, fg_mode="bucketize")["values"] == [6]
    with pytest.raises(RecError, match="7"):
        parse([[7]], **bpe, fg_mode="bucketize")


def test_a_sentencepiece_model(parse, tmp_path):
    texts, model = ["red shoes", "blue suede shoes", "red hat"], io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts), model_writer=model, vocab_size=18, num_threads=1, minloglevel=2
    )
    (path := tmp_path / "pieces.model").write_bytes(model.getvalue())
    want = [sentencepiece.SentencePieceProcessor(model_file=str(path)).encode(text) for text in texts]
    got = parse(texts, type="tokenize", vocab_file=path, tokenizer_type="sentencepiece")
    assert got == {"values": [token for ids in want for token in ids], "lengths": list(map(len, want))}
    with pytest.raises(RecError, match="set tokenizer_type: sentencepiece"):
        parse(texts, type="tokenize", vocab_file=path)


def clean(texts, *steps, **options):
    config = TextNormalizerConfig(**options, **({"norm_options": steps} if steps else {}))
    return TextNormalizer(config)(pa.array(texts, pa.large_string())).to_pylist()


@pytest.mark.parametrize(
    ("step", "text", "want"),
    [
        ("TEXT_LOWER2UPPER", "café", "CAFÉ"),
        ("TEXT_UPPER2LOWER", "CAFÉ", "café"),
        ("TEXT_SBC2DBC", "\uff21\u3000\uff01。", "A !。"),
        ("TEXT_CHT2CHS", "電腦\n\0軟體\n", "电脑\n\0软体\n"),
        ("TEXT_FILTER", "a-b, 《c》 5€", "ab c 5"),
        ("TEXT_REMOVE_SPACE", " a\tb\u3000c", "abc"),
        ("TEXT_SPLITCHRS", "电脑usb 线", "电 脑 usb 线"),
    ],
)
def test_each_step_of_the_normalizer(step, text, want):
    assert clean([text, "", "1", text], step) == [want, "", "1", want]
    assert clean([], step) == []


def test_the_usual_steps_leave_long_text_alone():
    assert clean(["\uff41電!", "\uff41電!!"], max_length=3) == ["A电", "\uff41電!!"]


def test_stop_characters_replace_the_usual_ones(tmp_path):
    (path := tmp_path / "stop.txt").write_text("^\n]\r\n\\的\n", encoding="utf-8")
    assert clean(["a^]\\的!\n"], "TEXT_FILTER", stop_char_file=path) == ["a!\n"]


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.text() | st.text("a\u3000\u3001\uff00\uff01\uff3f\uff40\uff5e\uff5f"), max_size=6))
def test_half_width_forms_agree_with_plain_python(texts):
    table = {0x3000: 0x20} | {point + 0xFEE0: point for point in range(0x21, 0x7F)}
    assert clean(texts, "TEXT_SBC2DBC") == [text.translate(table) for text in texts]


@pytest.mark.parametrize("package", ["tokenizers", "opencc"])
def test_a_missing_package_names_the_extra(parse, bpe, monkeypatch, package):
    text_normalizer._simplifier.cache_clear()
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(RecError, match=rf"(?s){package}.*pip install 'rec-core\[tokenize\]'"):
        parse(["a"], **bpe, text_normalizer={})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "not UTF-8"),
        ({"vocab_file": "absent.json"}, "absent.json: it cannot be read"),
        ({"tokenizer_type": "sentencepiece"}, "not a SentencePiece model"),
        ({"default_value": " "}, "has no tokens"),
        ({"default_bucketize_value": 7}, "below the table's 7 rows"),
        ({"tokens_as_sequence": True, "value_dim": 2}, "set sequence_length"),
        ({"text_normalizer": {"stop_char_file": "absent.txt"}}, "absent.txt: it cannot be read"),
        ({"text_normalizer": {"norm_options": ["TEXT_LOWER2UPPER", "TEXT_UPPER2LOWER"]}}, "only one of"),
        ({"text_normalizer": {"norm_options": ["TEXT_SBC2DBC"], "stop_char_file": "s"}}, "has no effect"),
    ],
)
def test_mistakes_are_refused(parse, bpe, options, message):
    with pytest.raises(RecError, match=message):
        parse([b"\xff"], **bpe | options)


@pytest.mark.parametrize("mode", ["none", "bucketize"])
@pytest.mark.parametrize("as_text", [False, True])
def test_tokens_as_a_sequence_survive_encoding(bpe, mode, as_text):
    features, rows = (
        [bpe | {"name": "x", "tokens_as_sequence": True}],
        pa.record_batch({"x": ["ab c a", None, "b"]}),
    )
    parser = rec.DataParser.from_config(features)
    encoded = Recoder(parser, mode, multival_sep="\x03", as_text=as_text).recode(rows)
    torch.testing.assert_close(
        rec.DataParser.from_config(features, fg_mode=mode).parse(encoded), parser.parse(rows)
    )

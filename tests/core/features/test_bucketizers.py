"""Hashes, given vocabularies and the expression normalizer."""

import pickle

import numpy as np
import pyarrow as pa
import pytest

from rec import RecError
from rec.columns.text import Text
from rec.features.bucketizers import Hash
from rec.features.fitting.fit import words_of
from rec.features.normalizers import parse_normalizer
from rec.features.spec import ZCH_HASH_SIZE
from rec.features.types.id import IdConfig, IdFeature

# Fingerprint64 of `pattern(size)` from Google's C++, on both sides of each change of method.
FINGERPRINTS = {
    0: 0x9AE16A3B2F90404F,
    1: 0x47A24C13B17E583E,
    2: 0x02FC9608BA44D8F4,
    3: 0x122FE5AB4ECFB1E6,
    4: 0xA287078F860B7E33,
    7: 0x9973B8199E43C7CC,
    8: 0xD3D2FD5846306608,
    16: 0x3C36C4E2D1FCEEF4,
    17: 0x26BC0468C6BB6BD5,
    32: 0xD8A8E27ED9BD6CE8,
    33: 0x204BAD37461D76D5,
    64: 0xF96C26FDFE6F54AF,
    65: 0xEBC047182C187656,
    127: 0xF093962A5A048B5C,
    128: 0xF795D5F230985ECE,
    129: 0x57C74EC6EF753E58,
    192: 0x73EEC7DDE3CBC9EC,
    1000: 0x6FC3E94085F7B4B3,
}


def pattern(size):
    return bytes((37 * at + size) % 256 for at in range(size))


def feature(**options):
    return IdFeature(IdConfig(name="x", **options))


@pytest.fixture
def vocab_file(tmp_path):
    def write(content):
        (path := tmp_path / "words.txt").write_bytes(
            content.encode() if isinstance(content, str) else content
        )
        return {"vocab_file": str(path), "default_bucketize_value": 1}

    return write


def test_farm_hash_of_every_kind_of_length_stays_within_its_text():
    farm = Hash(ZCH_HASH_SIZE, "farm")
    expected = [fingerprint % ZCH_HASH_SIZE for fingerprint in FINGERPRINTS.values()]
    texts = [pattern(size) for size in FINGERPRINTS]
    assert farm(Text.from_arrow(pa.array(texts))).tolist() == expected
    assert [farm(Text.from_arrow(pa.array([text])))[0] for text in texts] == expected


def test_farm_hash_gives_the_buckets_that_tensorflow_documents(parse):
    assert parse(["Hello", "TensorFlow", "2.x"], hash_bucket_size=3, hash="farm")["values"] == [0, 2, 2]


@pytest.mark.parametrize("function", ["std", "farm"])
def test_a_zero_collision_table_gets_whole_hashes(parse, function):
    options = {"zch": {"zch_size": 10}, "hash": function}
    assert feature(**options).spec.embedding.rows == 10
    ids = parse(["a", "b"], **options)["values"]
    assert ids == parse(["a", "b"], hash_bucket_size=2**63 - 1, hash=function)["values"]
    assert min(ids) > 10


def test_an_eviction_policy_may_be_written_as_a_block():
    zch = feature(zch={"zch_size": 10, "lru": {"decay_exponent": 2}}).spec.embedding.zch
    assert (zch.zch_size, zch.policy, zch.decay_exponent) == (10, "lru", 2)


@pytest.mark.parametrize(
    ("options", "ids", "rows"),
    [
        ({}, [2, 5, 2, 1], 6),
        ({"default_value": "b"}, [2, 0, 2, 1, 0], 6),
        ({"default_value": "b", "default_bucketize_value": 3}, [2, 5, 2, 3, 5], 6),
        ({"default_bucketize_value": 7}, [2, 5, 2, 7], 8),
    ],
)
def test_a_map_of_words(parse, options, ids, rows):
    options = {"vocab_dict": {"a": 2, "b": 5, 42.0: 2}, **options}
    assert parse(["a", "b", "42", "z", None], **options)["values"] == ids
    assert feature(**options).spec.embedding.rows == rows


@pytest.mark.parametrize(
    ("content", "ids", "rows"),
    [
        ("pad\nother\nnew york\n42.0\nphone 12\n", [2, 3, 4, 1], 5),
        ("\ufeffnew york\r\n\r\n\r\n42\r\nphone 12", [0, 3, 4, 1], 5),
        ("new york 7\n\n42\t2\nphone 12  2 \n", [7, 2, 2, 1], 8),
    ],
)
def test_a_file_of_words(parse, vocab_file, content, ids, rows):
    options = vocab_file(content)
    assert parse(["new york", "42", "phone 12", "z"], **options)["values"] == ids
    assert feature(**options).spec.embedding.rows == rows


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a\nb\n\na\n", "line 4: 'a' is listed twice"),
        ("a 2\nb\n", "line 2: 'b' has no id"),
        ("a 2\nb -3\n", "line 2: 'b -3' has no id"),
        ("\n\n", "no words"),
        ("", "no words"),
        (b"a\n\xff\n", "not UTF-8"),
    ],
)
def test_a_bad_file_of_words_is_refused(parse, vocab_file, content, message):
    with pytest.raises(RecError, match=f"words.txt.*{message}"):
        parse(["a"], **vocab_file(content))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"vocab_file": "absent.txt", "default_bucketize_value": 0}, "absent.txt: it cannot be read"),
        ({"vocab_file": "absent.txt"}, "needs default_bucketize_value"),
        ({"vocab_dict": {"42": 2, "42.0": 3}}, "the same value"),
        ({"vocab_dict": {"a": -1}}, "vocab_dict.a"),
        ({"vocab_list": ["a"], "hash": "farm"}, "hash has no effect"),
        ({"vocab": {}, "default_bucketize_value": 0}, "takes no default_bucketize_value"),
        ({"vocab": {}, "zch": {"zch_size": 4}}, "only one of zch and vocab"),
        ({"type": "raw", "boundaries": {"quantiles": 1}}, "boundaries.quantiles"),
        ({"type": "raw", "normalizer": "method=zscore,mean=1"}, "standard_deviation=NUMBER"),
        ({"type": "raw", "normalizer": "method=expression"}, "expr=FORMULA"),
        ({"type": "raw", "normalizer": "method=expression,expr=y+1"}, "'y'"),
    ],
)
def test_bad_options_are_refused(parse, options, message):
    with pytest.raises(RecError, match=message):
        parse(["1"], **options)


def test_ids_of_a_given_vocabulary_map_back():
    assert words_of(feature(vocab_dict={"a": 2, "b": 4, "c": 4})).to_pylist() == ["", None, "a", None, "b"]
    with pytest.raises(RecError, match="cannot be mapped back"):
        words_of(feature(hash_bucket_size=5))


@pytest.mark.parametrize(
    ("normalizer", "numbers"),
    [
        ("method=expression,expr=x>=2 ? max(x,3,1) : x==1", [1, 3, 5]),
        ("expr=min(x, 2)*2, method=expression", [2, 4, 4]),
        ("method=expression,expr=7", [7, 7, 7]),
    ],
)
def test_a_formula_normalizes_all_but_the_default(parse, normalizer, numbers):
    values = parse([1, 2, 5, None], type="raw", normalizer=normalizer, default_value="9")["values"]
    assert values == [[number] for number in [*numbers, 9]]
    in_a_worker = pickle.loads(pickle.dumps(parse_normalizer(normalizer)))
    assert in_a_worker(np.array([1.0, 2.0, 5.0])).tolist() == numbers

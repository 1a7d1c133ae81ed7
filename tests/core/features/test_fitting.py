"""Vocabularies, boundaries and constants learned from data."""

import os
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest

import rec
from rec import RecError
from rec.config.base import configure
from rec.features.fitting import learners
from rec.features.fitting.fit import dump_fitted, fit, load_fitted, needs_fitting, words_of
from rec.features.graph import build_features
from rec.plugins.registry import Plugins

CITY = {"name": "x", "type": "id", "vocab": {}}
PRICE = {"name": "x", "type": "raw"}


def configs(features):
    plugins = Plugins()
    return [configure(plugins.load("rec.features", one["type"]), one, plugins) for one in features]


def learn(features, columns, *, rows=3, fg_mode="dag", previous=None, passes=None):
    def read(names):
        if passes is not None:
            passes.append(names)
        return iter(pa.table(columns).select(names).to_batches(rows))

    fitted = fit(configs(features), read, fg_mode=fg_mode, conventions="pyfg", previous=previous)
    return load_fitted(dump_fitted(fitted))


def apply(features, fitted, columns, **options):
    parser = rec.DataParser.from_config(features=features, fitted=fitted, conventions="pyfg", **options)
    tensors = parser.parse({name: pa.array(column) for name, column in columns.items()})
    return {key: tensor.flatten().tolist() for key, tensor in tensors.items()}


def words(features, fitted):
    return words_of(build_features(configs(features), fitted)[0]).to_pylist()[2:]


@pytest.mark.parametrize(
    ("vocab", "expected"), [({}, "dbca"), ({"min_count": 2}, "dbc"), ({"max_size": 2}, "db")]
)
def test_words_are_ordered_by_count_and_then_by_text(vocab, expected):
    features = [CITY | {"vocab": vocab}]
    fitted = learn(features, {"x": [*"acdcbdbd", None, ""]})
    assert words(features, fitted) == list(expected)
    assert build_features(configs(features), fitted)[0].spec.embedding.rows == len(expected) + 2


def test_padding_null_unknown_and_known_are_told_apart():
    features = [CITY, {"name": "h", "type": "id", "vocab": {}, "sequence_length": 3}]
    fitted = learn(features, {"x": ["b", "d", None], "h": ["0;0;;9", "7", None]})
    got = apply(features, fitted, {"x": ["b", "c", "d", None], "h": ["0;;7", "9", "8", None]}, training=False)
    assert (got["x.values"], got["x.lengths"]) == ([2, 1, 3], [1, 1, 1, 0])
    assert (got["h.values"], got["h.lengths"]) == ([2, 0, 3, 1, 1, 0], [3, 1, 1, 1])


def test_the_default_has_row_zero_and_no_other():
    features = [CITY | {"default_value": "none"}]
    fitted = learn(features, {"x": ["none", "none", "a", None]})
    assert words(features, fitted) == ["a"]
    assert apply(features, fitted, {"x": [None, "none", "a"]})["x.values"] == [0, 0, 2]


def test_a_looked_up_zero_is_not_a_miss():
    features = [{"name": "x", "type": "lookup", "map": "m", "key": "k", "vocab": {}}]
    columns = {"m": ["a:0", "a:0"], "k": ["a", "b"]}
    assert apply(features, learn(features, columns), columns)["x.values"] == [2, 0]


def test_a_value_has_one_id_in_every_process_and_maps_back(tmp_path):
    ids = np.random.default_rng(0).zipf(1.3, 500) % 10**6
    fitted = learn([CITY], {"x": ids}, rows=500)
    for column, rows in ((ids[::-1], 7), (ids.astype(float), 64), (ids.astype(str), 1)):
        assert dump_fitted(learn([CITY], {"x": column}, rows=rows)) == dump_fitted(fitted)

    (saved := tmp_path / "fitted").write_bytes(dump_fitted(fitted))
    script = f"""
from pathlib import Path
import numpy as np
from rec.features.fitting.fit import apply_fitted, load_fitted
from rec.features.types.id import IdConfig, IdFeature
feature = IdFeature(IdConfig(name="x", vocab={{}}))
apply_fitted(feature, load_fitted(Path({str(saved)!r}).read_bytes())["x"])
print(*feature.bucketizer(np.array({ids.tolist()})))
"""
    printed = subprocess.check_output(
        [sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": "7"}
    )
    encoded = apply([CITY], fitted, {"x": ids})["x.values"]
    assert list(map(int, printed.split())) == encoded
    (feature,) = build_features(configs([CITY]), fitted)
    assert words_of(feature).take(encoded).to_pylist() == ids.astype(str).tolist()


def test_features_that_share_a_table_share_a_vocabulary():
    shared = {"type": "id", "vocab": {"min_count": 2}, "embedding_name": "items"}
    features = [
        {"name": "x", **shared},
        {"type": "sequence", "name": "s", "features": [{"name": "y", **shared}]},
    ]
    columns = {"x": ["apple", "b", "c"], "s__y": ["b;b", "apple", "d"]}
    fitted = learn(features, columns)
    got = apply(features, fitted, columns)
    assert (got["x.values"], got["s__y.values"]) == ([3, 2, 1], [2, 2, 3, 1])
    assert dump_fitted(fitted).count(b"apple") == 1


@pytest.mark.parametrize("other", [{"vocab": {"min_count": 2}}, {"hash_bucket_size": 2}])
def test_a_shared_table_must_be_fitted_alike(other):
    with pytest.raises(RecError, match="'x' and 'y' do not fit it alike"):
        learn([CITY, {"name": "y", "type": "id", "embedding_name": "x", **other}], {"x": ["a"], "y": ["b"]})


def test_too_many_words_keep_the_frequent_ones_and_say_so(monkeypatch, caplog):
    monkeypatch.setattr(learners, "EXACT_WORDS", 10)
    column = [word for i in range(100) for word in ("often", f"once{i}")]
    kept = words([CITY], learn([CITY], {"x": column}))
    assert (kept[0], len(kept)) == ("often", 10)
    assert "approximate" in caplog.text


@pytest.mark.parametrize(
    ("method", "column", "expected"),
    [
        ("zscore", [2, 4, 4, None, 4, 5, 5, 7, 9], [-1.5, 2.5, 0]),
        ("minmax", [4, 8, None, 6], [-0.5, 1.5, 0]),
        ("zscore", [0.1] * 7, [1.9, 9.9, 0]),
        ("minmax", [3, 3], [-1, 7, 0]),
        ("zscore", [None, None], [2, 10, 0]),
    ],
)
def test_constants_are_measured_without_the_defaults(method, column, expected):
    features = [PRICE | {"normalizer": f"method={method}"}]
    got = apply(features, learn(features, {"x": column}), {"x": [2, 10, None]})
    assert got["x.values"] == pytest.approx(expected)


@pytest.mark.parametrize("normalizer", [None, "method=zscore", "method=minmax", "method=expression,expr=-x"])
def test_quantiles_fill_buckets_evenly_after_any_normalizer_in_one_pass(normalizer):
    features, passes = [PRICE | {"boundaries": {"quantiles": 5}, "normalizer": normalizer}], []
    columns = {"x": np.random.default_rng(0).lognormal(size=200), "other": np.zeros(200)}
    fitted = learn(features, columns, rows=17, passes=passes)
    assert np.bincount(apply(features, fitted, columns)["x.values"]).tolist() == [40] * 5
    assert passes == [["x"]]
    assert fitted == learn(features, columns, rows=200)


def test_features_that_share_a_table_share_boundaries():
    shared = {"type": "raw", "boundaries": {"quantiles": 3}, "embedding_name": "price"}
    fitted = learn([{"name": "x", **shared}, {"name": "y", **shared}], {"x": [1, 2, 3], "y": [4, 5, 6]})
    assert fitted["x"].boundaries == fitted["y"].boundaries == (3, 5)


def test_a_fitted_feature_that_feeds_another_takes_a_second_pass():
    features = [
        {"name": "cross", "type": "combo", "expression": ["feature:band", "city"], "vocab": {}},
        {"name": "band", "type": "raw", "expression": "x", "boundaries": {"quantiles": 2}, "stub_type": True},
    ]
    passes = []
    fitted = learn(features, {"x": [1, 2, 3, 4], "city": [*"abbb"]}, passes=passes)
    assert words(features, fitted) == ["1_b", "0_a", "0_b"]
    assert len(passes) == 2
    with pytest.raises(RecError, match="whose table it shares"):
        learn([CITY, CITY | {"name": "y", "expression": "feature:x", "embedding_name": "x"}], {"x": ["a"]})


@pytest.mark.parametrize(("max_size", "expected"), [(None, "badc"), (3, "bad"), (1, "ba")])
def test_a_warm_start_keeps_ids_and_appends_words(max_size, expected):
    previous = learn([CITY], {"x": [*"abb"]})
    features = [CITY | {"vocab": {"max_size": max_size}}]
    assert words(features, learn(features, {"x": [*"cddaaa"]}, previous=previous)) == list(expected)


def test_a_warm_start_extends_a_shared_vocabulary_but_cannot_join_two():
    apart = [CITY, CITY | {"name": "y"}]
    shared = [feature | {"embedding_name": "x"} for feature in apart]
    columns = {"x": ["b"], "y": ["c"]}
    fitted = learn(shared, {"x": ["c"], "y": ["a"]}, previous=learn(shared, columns))
    assert words(shared, fitted) == words(shared[1:], fitted) == ["b", "c", "a"]
    with pytest.raises(RecError, match="fitted with different words"):
        learn(shared, columns, previous=learn(apart, columns))


def test_a_warm_start_keeps_boundaries_and_constants_without_reading():
    options, passes = {"boundaries": {"quantiles": 4}, "normalizer": "method=zscore"}, []
    previous = learn([PRICE | options], {"x": [1, 2, 3, 4]})
    assert learn([PRICE | options], {"x": [50, 90]}, previous=previous, passes=passes) == previous
    assert not passes
    for change in ({"normalizer": "method=minmax"}, {"boundaries": {"quantiles": 2}}):
        with pytest.raises(RecError, match="'x': it was fitted with"):
            learn([PRICE | options | change], {"x": [1]}, previous=previous)


def test_mode_bucketize_fits_on_the_operators_output():
    halved = {"normalizer": "method=expression,expr=x/2", "boundaries": {"quantiles": 2}}
    features = [CITY | {"expression": "raw"}, {"name": "y", "type": "raw", **halved}]
    fitted = learn(features, {"x": ["a", "b"], "y": [10, 20]}, fg_mode="bucketize")
    assert (words(features, fitted), fitted["y"].boundaries) == (["a", "b"], (20,))


@pytest.mark.parametrize(
    ("feature", "fg_mode"), [(CITY, "none"), (PRICE | {"normalizer": "method=zscore"}, "bucketize")]
)
def test_encoded_columns_cannot_be_fitted_on(feature, fg_mode):
    with pytest.raises(RecError, match=f"fg_mode {fg_mode}.*cannot"):
        learn([feature], {"x": [1]}, fg_mode=fg_mode)


@pytest.mark.parametrize(
    "feature",
    [
        CITY,
        CITY | {"sequence_length": 2},
        PRICE | {"boundaries": {"quantiles": 2}},
        PRICE | {"normalizer": "method=minmax"},
    ],
)
def test_an_unfitted_feature_has_a_spec_but_cannot_be_used(feature):
    features = build_features(configs([feature, {"name": "y", "type": "raw"}]))
    assert rec.DataParser.from_config(features=[feature]).specs == [features[0].spec]
    assert needs_fitting(features) == ["x"]
    assert needs_fitting(build_features(configs([feature]), learn([feature], {"x": [1]}))) == []
    with pytest.raises(RecError, match="must be fitted"):
        apply([feature], None, {"x": [1]})


def test_a_bad_value_is_named():
    with pytest.raises(RecError, match=r"feature 'x'.*'cheap' is not a number"):
        learn([PRICE | {"normalizer": "method=zscore"}], {"x": ["1", "cheap"]})


def test_saved_state_that_is_damaged_or_newer_is_refused():
    content = dump_fitted(learn([CITY], {"x": [b"\xff", b"a"]}))
    assert words([CITY], load_fitted(content)) == [b"a", b"\xff"]
    for damaged in (b"", content[:-20]):
        with pytest.raises(RecError, match="damaged"):
            load_fitted(damaged)
    sink = pa.BufferOutputStream()
    pa.ipc.new_file(sink, pa.schema([], {"rec.fitted": "2"})).close()
    with pytest.raises(RecError, match="format 2"):
        load_fitted(bytes(sink.getvalue()))

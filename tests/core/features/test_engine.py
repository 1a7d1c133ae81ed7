"""The graph of features: stubs, groups, weights, masks, threads, and components from outside."""

import multiprocessing
import sys
import textwrap
import threading
from typing import Annotated

import numpy as np
import pyarrow as pa
import pytest

from rec import RecError
from rec.columns.column import Column
from rec.config.base import Component, ComponentConfig, validate
from rec.features.engine.encoder import IdRange
from rec.features.graph import build_features
from rec.plugins.registry import Plugins

OUTSIDE = """
    import numpy as np
    import rec

    class LengthConfig(rec.OneInputOptions, rec.NumberOptions):
        pass

    class Length(rec.BaseFeature):
        Config = LengthConfig
        calls = 0

        @property
        def inputs(self):
            return [self.config.input]

        def compute(self, cells):
            self.calls += 1
            words = rec.as_text(cells.values).decoded()
            return rec.Ragged(words.ends - words.starts, cells.lengths)

    class Summing(rec.BaseEngine):
        def run(self, columns, mask=None):
            total = sum(np.asarray(columns[name], np.float32) for name in self.columns)
            return rec.Generated({spec.name: rec.DenseData(total[:, None]) for spec in self.specs}, {})

    @rec.hookimpl
    def rec_components():
        return {"rec.features": {"length": Length}, "rec.fg_engines": {"summing": Summing}}
"""
WEIGHTS = pa.map_(pa.string(), pa.float32())


@pytest.fixture(scope="module")
def engine_of(tmp_path_factory):
    file = tmp_path_factory.mktemp("outside") / "outside_features.py"
    file.write_text(textwrap.dedent(OUTSIDE))
    plugins = Plugins([str(file)])

    def build(*features, fg_mode="dag", threads=1, kind="builtin"):
        configs = validate(list[Annotated[ComponentConfig, Component("rec.features")]], features, plugins)
        config = validate(Annotated[ComponentConfig, Component("rec.fg_engines")], kind, plugins)
        options = {"fg_mode": fg_mode, "multival_sep": "|", "training": True, "threads": threads}
        return config.component(config, build_features(configs, conventions="pyfg"), **options)

    return build


def arrays(columns):
    return {name: pa.array(rows) if isinstance(rows, list) else rows for name, rows in columns.items()}


def run(engine, mask=None, **columns):
    generated = engine.run(arrays(columns), None if mask is None else np.array(mask, bool))
    return {
        f"{name}.{part}": array.tolist()
        for name, data in generated.features.items()
        for part, array in vars(data).items()
        if array is not None
    }


def ids(name, expression=None, **options):
    return {"name": name, "type": "id", "expression": expression, "num_buckets": 100, **options}


def raw(name, expression=None, **options):
    return {"name": name, "type": "raw", "expression": expression, **options}


def group(*features, **options):
    return {"name": "s", "type": "sequence", "features": features, **options}


def formula(name, expression, *variables, **options):
    return {"name": name, "type": "expr", "expression": expression, "variables": variables, **options}


@pytest.mark.parametrize("threads", [1, 3])
def test_a_shared_node_runs_once_and_outputs_keep_the_jobs_order(engine_of, threads):
    engine = engine_of(
        raw("halved", "feature:size", normalizer="method=minmax,min=0,max=2"),
        ids("row", "feature:size"),
        {"name": "size", "type": "length", "expression": "word", "stub_type": True},
        raw("bucket", "feature:size", boundaries=[2]),
        threads=threads,
    )
    assert list(run(engine, word=["abc", None, "a"]).items()) == [
        ("halved.values", [[1.5], [0], [0.5]]),
        ("row.values", [3, 0, 1]),
        ("row.lengths", [1, 1, 1]),
        ("bucket.values", [1, 0, 0]),
        ("bucket.lengths", [1, 1, 1]),
    ]
    assert engine.features[2].calls == 1
    assert engine.columns == ["word"]


@pytest.mark.parametrize("threads", [1, 3])
def test_a_shared_column_is_read_and_cut_once(engine_of, monkeypatch, threads):
    calls, read, cells = [], Column.read, Column.cells
    monkeypatch.setattr(Column, "read", lambda *args: calls.append("read") or read(*args))
    monkeypatch.setattr(
        Column, "cells", lambda *args, **options: calls.append("cut") or cells(*args, **options)
    )
    engine = engine_of(*(ids(f"first{n}", "x", value_dim=n) for n in (1, 2, 3)), threads=threads)
    assert run(engine, x=["1\x1d2\x1d3"])["first2.values"] == [1, 2]
    assert calls == ["read", "cut"]


def test_a_feature_reads_anothers_ids_after_its_bucketizer(engine_of):
    engine = engine_of(raw("age", boundaries=[18, 65]), raw("band", "feature:age"))
    assert run(engine, age=[70, 30])["band.values"] == [[2], [1]]


@pytest.mark.parametrize("column", [["7", None, "1,2"], [7, None, 12]])
def test_a_stub_passes_on_text_with_its_default_to_be_cut_again(engine_of, column):
    stub = {"name": "x", "type": "id", "stub_type": True, "default_value": "8,9"}
    got = run(engine_of(stub, ids("y", "feature:x", separator=",")), x=column)
    assert got["y.values"] == [7, 8, 9, *([12] if 12 in column else [1, 2])]


def test_a_stub_does_not_round_its_numbers(engine_of):
    engine = engine_of(raw("t", stub_type=True), formula("age", "t-1700000000", "feature:t"))
    assert run(engine, t=[1700000001, None]) == {"age.values": [[1], [-1700000000]]}


def test_constants_and_single_rows_are_broadcast_only_where_needed(engine_of):
    engine = engine_of(ids("u", "user:u"), ids("c", "const:7"), formula("sum", "u+i", "feature:u", "item:i"))
    assert run(engine, u=[10], i=[1, 2]) == {
        "u.values": [10],
        "u.lengths": [1],
        "c.values": [7],
        "c.lengths": [1],
        "sum.values": [[11], [12]],
    }
    assert run(engine, u=[10], i=pa.array([], pa.int64()))["sum.values"] == []
    with pytest.raises(RecError, match="2 and 3 rows"):
        run(engine, u=[1, 2, 3], i=[1, 2])


def test_a_single_row_of_items_meets_every_candidate(engine_of):
    engine = engine_of(group(formula("gap", "price-p", "price", "p", sequence_fields=["p"])))
    got = run(engine, s__p=["1;2"], price=[10, 20])
    assert got == {"s__gap.values": [[9], [8], [19], [18]], "s__gap.lengths": [2, 2]}


@pytest.mark.parametrize("fg_mode", ["dag", "bucketize", "none"])
def test_user_features_are_followed_through_the_graph(engine_of, fg_mode):
    engine = engine_of(
        raw("u", "user:u", stub_type=True),
        raw("from_user", "feature:u"),
        raw("i"),
        formula("mixed", "u+i", "feature:u", "feature:i"),
        group(ids("id"), formula("gap", "i-p", "i", "p", sequence_fields=["p"])),
        fg_mode=fg_mode,
    )
    assert [spec.name for spec in engine.specs if spec.is_user] == ["from_user", "s__id"]
    encoded = ["from_user", "i", "mixed", "s__id", "s__gap"]
    assert engine.columns == (["u", "i", "s__id", "s__p"] if fg_mode == "dag" else encoded)


def test_normal_mode_takes_features_and_constants_as_columns(engine_of):
    engine = engine_of(ids("a", "feature:b"), ids("c", "const:v"), fg_mode="normal")
    assert engine.columns == ["b", "v"]
    with pytest.raises(RecError, match="nothing can read a stub"):
        engine_of(raw("a", stub_type=True), fg_mode="normal")


@pytest.mark.parametrize(
    ("features", "message"),
    [
        ([raw("a", "feature:a")], "cycle: 'a' reads 'a'"),
        ([raw("a", "feature:b"), raw("b", "feature:c"), raw("c", "feature:a")], "'a' reads 'b'"),
        ([raw("price"), raw("b", "feature:prize")], "Did you mean 'price'"),
        ([group(raw("p"), raw("q", "feature:p"))], "Did you mean 's__p'"),
        ([raw("s__p"), group(raw("p"))], "2 features are named 's__p'"),
        ([group(group(raw("p")))], "cannot be a member"),
        ([group(raw("p", sequence_length=3))], "on the group"),
        ([group(ids("p", separator=";"))], "both ';'"),
        ([group(ids("p", weighted=True))], "cannot be weighted"),
        ([group(raw("p"), sequence_pk="usr:s")], "not a side"),
        ([group(raw("p", sequence_fields=["q"]))], "'q' is not one of its inputs"),
        ([raw("p", sequence_fields=["p"])], "has no effect"),
        ([ids("p", weighted=True, separator=":")], "cannot be ':'"),
    ],
)
def test_a_graph_that_cannot_run_is_refused_when_built(engine_of, features, message):
    with pytest.raises(RecError, match=message):
        engine_of(*features)


def test_members_read_columns_of_items_and_each_other(engine_of):
    engine = engine_of(
        group(
            raw("t", stub_type=True),
            formula("age", "now-s__t", "user:now", "feature:s__t"),
            ids("id", "user:clicked"),
            sequence_length=2,
            sequence_delim="|",
            sequence_pk="user:s",
        ),
        ids("bag", "feature:s__id"),
    )
    assert run(engine, s__t=["1|2|3", None], now=[10, 20], s__clicked=[[4, 5, 6], []]) == {
        "s__age.values": [[9], [8], [20]],
        "s__age.lengths": [2, 1],
        "s__id.values": [4, 5, 0],
        "s__id.lengths": [2, 1],
        "bag.values": [4, 5, 0],
        "bag.lengths": [2, 1],
    }
    assert engine.features[0].config.group == ("s", "user:s")


def test_a_sequence_takes_its_items_from_a_plain_feature(engine_of):
    stub = {"name": "x", "type": "id", "stub_type": True}
    engine = engine_of(stub, ids("y", "feature:x", sequence_length=3))
    assert run(engine, x=["1;;2;3", "4\x1d5", None]) == {
        "y.values": [1, 0, 2, 4, 5, 0],
        "y.lengths": [3, 2, 1],
    }


def test_a_missing_sequence_has_empty_items_but_a_short_one_is_refused(engine_of):
    engine = engine_of(group(formula("sum", "a+b", "a", "b", default_value=-1)))
    got = run(engine, s__a=["1;2", "3;4"], s__b=[None, "10;20"])
    assert got == {"s__sum.values": [[-1], [-1], [13], [24]], "s__sum.lengths": [2, 2]}
    with pytest.raises(RecError, match="one has 2 items, and another 1"):
        run(engine, s__a=["1;2"], s__b=["3"])


@pytest.mark.parametrize("fg_mode", ["dag", "normal", "bucketize", "none"])
@pytest.mark.parametrize(
    "column",
    [
        pa.array(["1:0.5|2:2", None, "3:1"]),
        pa.array([["1:0.5", "2:2"], None, ["3:1"]]),
        pa.array([{"9": 9}, {"1": 0.5, "2": 2}, None, {"3": 1}], WEIGHTS)[1:],
        pa.chunked_array([[{1: 0.5, 2: 2}], [None, {3: 1}]], pa.map_(pa.int32(), pa.float64())),
    ],
)
def test_weighted_ids_and_a_default_that_weighs_one(engine_of, fg_mode, column):
    feature = ids("x", weighted=True, separator="|", default_value=7, fg_encoded_default_value=7)
    engine = engine_of(feature, fg_mode=fg_mode)
    assert engine.specs[0].is_weighted
    assert run(engine, x=column) == {
        "x.values": [1, 2, 7, 3],
        "x.lengths": [2, 1, 1],
        "x.weights": [0.5, 2, 1, 1],
    }


def test_weights_follow_the_ids_that_are_kept(engine_of):
    column = pa.array([{"1": None, "2": 2, "3": 3}, {}], WEIGHTS)
    got = run(engine_of(ids("x", weighted=True, value_dim=1)), x=column)
    assert got == {"x.values": [2], "x.lengths": [1, 0], "x.weights": [2]}


def test_an_encoded_map_takes_the_fill_only_when_null_or_masked(engine_of):
    engine = engine_of(ids("x", weighted=True, fg_encoded_default_value=7, use_mask=True), fg_mode="none")
    assert run(engine, [0, 0, 1], x=pa.array([{}, None, {}], WEIGHTS))["x.lengths"] == [0, 1, 1]


@pytest.mark.parametrize("fg_mode", ["dag", "bucketize", "none"])
@pytest.mark.parametrize(
    ("feature", "column", "message"),
    [
        (ids("x", weighted=True), ["1"], "'1' has no weight"),
        (ids("x", weighted=True), [1], "1 has no weight"),
        (ids("x", weighted=True), [":1"], "':1' has no id"),
        (ids("x", weighted=True), ["1:heavy"], "'heavy' is not a number"),
        (ids("x", weighted=True), ["1:inf"], "not a finite"),
        (ids("x"), pa.array([{"1": 1}], WEIGHTS), "it is a map"),
        (raw("x"), pa.array([{"1": 1}], WEIGHTS), "it is a map"),
        (ids("x", sequence_length=2), pa.array([{"1": 1}], WEIGHTS), "not a sequence"),
    ],
)
def test_bad_weights_and_stray_maps_are_refused(engine_of, fg_mode, feature, column, message):
    with pytest.raises(RecError, match=f"feature 'x', column 'x': .*{message}"):
        run(engine_of(feature, fg_mode=fg_mode), x=column)


@pytest.mark.parametrize("fg_mode", ["dag", "normal", "bucketize", "none"])
def test_masked_rows_take_the_default(engine_of, fg_mode):
    engine = engine_of(
        ids("a", use_mask=True, default_value=9),
        ids("b", use_mask=True),
        raw("c", use_mask=True, default_value=-1),
        ids("d"),
        group(ids("e", use_mask=True)),
        fg_mode=fg_mode,
    )
    columns = {"a": [1], "b": [2, 3], "c": [4, 5], "d": [6, 7], "s__e": ["1;2"]}
    assert run(engine, [1, 0], **columns) == {
        "a.values": [9, 1],
        "a.lengths": [1, 1],
        "b.values": [3],
        "b.lengths": [0, 1],
        "c.values": [[-1], [5]],
        "d.values": [6, 7],
        "d.lengths": [1, 1],
        "s__e.values": [0, 1, 2],
        "s__e.lengths": [1, 2],
    }


def test_a_mask_reaches_a_features_readers_but_not_its_columns_other_readers(engine_of):
    engine = engine_of(raw("a", "x", use_mask=True), raw("b", "feature:a"), raw("c", "x"))
    assert run(engine, [0, 1], x=[1, 2]) == {
        "a.values": [[1], [0]],
        "b.values": [[1], [0]],
        "c.values": [[1], [2]],
    }


@pytest.mark.parametrize("fg_mode", ["dag", "bucketize", "none"])
def test_zero_collision_ids_may_exceed_the_tables_rows(engine_of, fg_mode):
    engine = engine_of({"name": "x", "type": "id", "zch": {"zch_size": 4}}, fg_mode=fg_mode)
    found = np.array(run(engine, x=[2**62])["x.values"])
    allowed = IdRange.of(engine.features[0], training=True)
    assert found[0] > 4
    assert allowed.confine(found, found)[1] == 0
    with pytest.raises(RecError, match="-1 is not an id"):
        allowed.confine(np.array([-1]), np.array([-1]))


def test_values_before_the_bucketizer_are_normalized_but_raw_ones_are_not(engine_of):
    engine = engine_of(
        raw("x", normalizer="method=minmax,min=0,max=10", boundaries=[0.3], sequence_length=2),
        {"name": "size", "type": "length", "expression": "word"},
    )
    cells, items = engine.operate(arrays({"x": ["5;1;9", None], "word": ["a", "b"]}))["x"]
    assert (cells.values.tolist(), cells.lengths.tolist(), items.tolist()) == ([0.5, 0.1], [1, 1, 0], [2, 1])
    assert engine.raw_values(arrays({"x": ["5;1;9", None]}), ["x"])["x"].values.tolist() == [5, 1]
    assert engine.features[1].calls == 1


def test_an_unfitted_feature_gives_raw_values_and_nothing_else(engine_of):
    engine = engine_of(raw("t", stub_type=True), raw("x", "feature:t", boundaries={"quantiles": 2}))
    assert engine.raw_values(arrays({"t": [3, 4]}), ["x"])["x"].values.tolist() == [3, 4]
    with pytest.raises(RecError, match="fitted"):
        run(engine, t=[3, 4])


def test_a_number_that_the_normalizer_leaves_undefined_takes_the_default(engine_of):
    engine = engine_of(raw("x", normalizer="method=expression,expr=sqrt(x)", boundaries=[1, 3]))
    assert run(engine, x=[4, -4])["x.values"] == [1, 0]


def test_threads_report_the_first_error_by_order(engine_of):
    with pytest.raises(RecError, match="feature 'a'"):
        run(engine_of(raw("a"), raw("b"), threads=2), a=["1"] * 9999 + ["bad"], b=["bad"])


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_threads_survive_a_fork(engine_of):
    engine = engine_of(raw("a"), raw("b"), threads=2)
    expected = {"a.values": [[1]], "b.values": [[2]]}
    assert run(engine, a=[1], b=[2]) == expected
    assert any(thread.name.startswith("rec-fg") for thread in threading.enumerate())
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(run(engine, a=[1], b=[2]) != expected)
    )
    child.start()
    child.join(30)
    exit_code = child.exitcode
    child.kill()
    assert exit_code == 0


def test_an_outside_feature_gets_sequences_defaults_and_bucketizers(engine_of):
    length = {"name": "n", "type": "length", "expression": "word", "default_value": 9}
    engine = engine_of(length, group({**length, "boundaries": [2, 5]}, sequence_length=3))
    assert run(engine, word=["four", None], s__word=["a;;abc;dropped", None]) == {
        "n.values": [[4], [9]],
        "s__n.values": [0, 2, 1, 2],
        "s__n.lengths": [3, 1],
    }


def test_an_outside_engine_writes_only_run(engine_of):
    engine = engine_of(formula("f", "a", "a", "feature:b"), raw("b", stub_type=True), kind="summing")
    assert run(engine, a=[1, 2], b=[10, 20]) == {"f.values": [[11], [22]]}

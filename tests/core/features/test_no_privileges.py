"""A plugin's feature or engine gets all that the built-in ones do, through the contract."""

from typing import Annotated

import numpy as np
import pyarrow as pa
import pytest

import rec
from rec.config.base import Component, validate
from rec.parsing.recode import Recoder
from rec.plugins.registry import Plugins

PLUGIN = """
import numpy as np
import rec

class Options(rec.OneInputOptions, rec.NumberOptions, rec.IdOptions):
    pass

class Plain(rec.BaseFeature):
    Config = Options
    passes_input_through = True
    calls = 0

    @property
    def inputs(self):
        return [self.config.input]

    def compute(self, cells):
        self.calls += 1
        return cells

class Uncut(Plain):
    separator = None

class Doubled(Plain):
    def compute(self, cells):
        return rec.Ragged(2 * cells.to_numbers().values, cells.lengths)

class DoubledNumber(Doubled):
    reads_single_numbers = True

class Thirds(rec.BaseEngine):
    def run(self, columns, mask=None):
        return rec.Generated({"x": rec.DenseData(np.asarray(columns["x"], np.float32)[:, None] / 3)}, {})

class FullThirds(Thirds):
    def operate(self, columns):
        return {"x": (rec.Ragged(np.asarray(columns["x"]) / 3, np.ones(len(columns["x"]), np.int32)), None)}

    def unscaled(self, columns, names):
        return self.operate(columns)

class Scaled(rec.BaseEngine):
    applies_default_scaling = True

    def run(self, columns, mask=None):
        numbers = self.features[0].default_scaling(np.asarray(columns["x"], np.float64))
        return rec.Generated({"x": rec.DenseData(numbers.astype(np.float32)[:, None])}, {})

@rec.hookimpl
def rec_components():
    return {
        "rec.features": {"plain": Plain, "uncut": Uncut, "doubled": Doubled, "doubled_number": DoubledNumber},
        "rec.fg_engines": {"thirds": Thirds, "full_thirds": FullThirds, "scaled": Scaled},
    }
"""


@pytest.fixture(scope="module")
def parser_of(tmp_path_factory):
    file = tmp_path_factory.mktemp("plugin") / "unprivileged.py"
    file.write_text(PLUGIN)
    plugins = Plugins([str(file)])

    def build(kind, engine="builtin", **options):
        feature = {"name": "x", "type": kind, **options}
        return rec.DataParser(
            [validate(Annotated[rec.ComponentConfig, Component("rec.features")], feature, plugins)],
            fg_engine=validate(Annotated[rec.ComponentConfig, Component("rec.fg_engines")], engine, plugins),
        )

    return build


@pytest.mark.parametrize(
    ("options", "column", "expected"),
    [({}, [1.5, 2.0], [[1.5], [2.0]]), ({"num_buckets": 9, "separator": "|"}, ["3|4", "5"], [3, 4, 5])],
)
def test_a_type_that_passes_its_input_through_takes_the_fast_path(parser_of, options, column, expected):
    parser = parser_of("plain", **options)
    assert parser.parse({"x": pa.array(column)})["x.values"].tolist() == expected
    assert parser.features[0].calls == 0


def test_the_fast_path_respects_what_a_subclass_changes(parser_of):
    assert parser_of("doubled").parse({"x": pa.array([1.5])})["x.values"].tolist() == [[3.0]]
    uncut = parser_of("uncut", vocab_list=["a", "a|b"], separator="|")
    assert uncut.parse({"x": pa.array(["a|b"])})["x.values"].tolist() == [3]


@pytest.mark.parametrize(
    ("kind", "expected"), [("plain", {"x"}), ("doubled", set()), ("doubled_number", {"x"})]
)
def test_a_type_says_whether_readers_parse_its_column_as_numbers(parser_of, kind, expected):
    assert parser_of(kind).number_columns == expected


def recoded(parser, target):
    recoder = Recoder(parser, target, multival_sep="|", as_text=False)
    return recoder.recode(pa.record_batch({"x": [1.0]}))["x"].to_pylist()


@pytest.mark.parametrize("target", ["none", "bucketize"])
def test_an_engine_can_encode_in_full_precision(parser_of, target):
    assert recoded(parser_of("raw", "full_thirds"), target) == [1 / 3]


def test_an_engine_that_only_runs_encodes_what_it_generates(parser_of):
    parser = parser_of("raw", "thirds")
    assert recoded(parser, "none") == [float(np.float32(1 / 3))]
    with pytest.raises(rec.RecError, match="cannot stop before the bucketizer"):
        recoded(parser, "bucketize")


def test_a_run_fits_the_default_scaling_for_an_engine_that_applies_it(project):
    (project.folder / "scaling_engine.py").write_text(PLUGIN)
    for part in ("train", "eval"):
        project.write(part, pa.table({"x": [1000.0, 3000.0, 5000.0] * 22, "label": [0, 1] * 33}))
    project.define(plugins=["scaling_engine.py"], features=[{"name": "x", "type": "raw"}], model="dcn")
    project.run("data.fg_engine=scaled", "train.num_steps=1")
    parser = rec.load_model(project.export, trust_plugins=True).parser
    scaled = parser.parse({"x": pa.array([3000.0, 5000.0])})["x.values"]
    np.testing.assert_allclose(scaled, np.arcsinh([[0], [1]]), rtol=1e-6)

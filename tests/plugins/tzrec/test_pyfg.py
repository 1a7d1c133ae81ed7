import importlib
import json
import pickle
import runpy
import sys
from functools import cache, partial
from types import ModuleType

import numpy as np
import pyarrow as pa
import pytest
import stand_in_pyfg

import rec
from rec.plugins.registry import Plugins

CITY = {"name": "city", "type": "id", "vocab_list": ["Oslo", "Rome"]}


@pytest.fixture
def pyfg(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyfg", stand_in_pyfg)
    return stand_in_pyfg


def parser_of(*features, **options):
    return rec.DataParser.from_config(features, fg_engine="pyfg", **options)


def parsed(parser, **columns):
    columns = {name: pa.array(c) if isinstance(c, list) else c for name, c in columns.items()}
    return {key: tensor.tolist() for key, tensor in parser.parse(columns).items()}


def failed_vectors(shared, monkeypatch):
    check = runpy.run_path(str(shared / "conformance/check.py"))["check"]
    monkeypatch.setattr("rec.parsing.parser.Plugins", cache(Plugins))  # Finding them is most of the work.
    monkeypatch.setattr(rec.DataParser, "from_config", partial(rec.DataParser.from_config, fg_engine="pyfg"))
    vectors = map(json.loads, (shared / "conformance/vectors.jsonl").read_text("utf-8").splitlines())
    failed, count = {}, 0
    for vector in vectors:
        if vector["fg_mode"] != "none":
            count += 1
            try:
                check(vector, vector["fg_mode"])
            except (AssertionError, rec.RecError) as error:
                failed[vector["id"]] = str(error)
    assert count > 100
    return failed


def test_the_conformance_vectors_hold_through_fg_json_and_the_stand_in(pyfg, shared, monkeypatch):
    assert failed_vectors(shared, monkeypatch) == {}


def test_the_conformance_vectors_hold_in_the_real_pyfg(shared, monkeypatch):
    if not hasattr(pytest.importorskip("pyfg"), "FgArrowHandler"):
        pytest.skip("this pyfg is not Alibaba's")
    assert failed_vectors(shared, monkeypatch) == {}


def test_a_missing_pyfg_is_explained(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyfg", None)
    with pytest.raises(rec.RecError, match=r"(?s)pyfg is not installed.*not on PyPI"):
        parser_of(CITY)


def test_a_pyfg_that_fails_to_import_is_not_called_missing(monkeypatch, tmp_path):
    (tmp_path / "pyfg.py").write_text("import a_module_that_it_needs")
    monkeypatch.delitem(sys.modules, "pyfg", raising=False)
    monkeypatch.syspath_prepend(tmp_path)
    importlib.invalidate_caches()
    with pytest.raises(rec.RecError, match=r"cannot be imported.*a_module_that_it_needs"):
        parser_of(CITY)


def test_the_unrelated_package_of_that_name_is_recognised(monkeypatch):
    namesake = ModuleType("pyfg")
    namesake.FortiOS = object
    monkeypatch.setitem(sys.modules, "pyfg", namesake)
    with pytest.raises(rec.RecError, match=r"(?s)unrelated client for FortiGate.*pip uninstall pyfg"):
        parser_of(CITY)


def test_columns_reach_pyfg_in_plain_forms(pyfg):
    paid = {"name": "paid", "type": "bool_mask", "expression": ["seen", "flags"], "num_buckets": 9}
    got = parsed(
        parser_of(CITY, paid, {"name": "new", "type": "raw"}),
        city=pa.chunked_array([["Rome"], ["Lima"]], pa.large_string()).dictionary_encode(),
        seen=[[4, 5], [6]],
        flags=[[False, True], [True]],
        new=[True, False],
    )
    assert (got["city.values"], got["paid.values"], got["new.values"]) == ([3, 1], [5, 6], [[1], [0]])


def test_each_parser_switches_pyfg_to_its_own_hash(pyfg):
    word = {"name": "word", "type": "id", "hash_bucket_size": 3}
    words = ["Hello", "TensorFlow", "2.x"]
    assert parsed(parser_of(word | {"hash": "farm"}), word=words)["word.values"] == [0, 2, 2]
    assert parsed(parser_of(word), word=words) == parsed(rec.DataParser.from_config([word]), word=words)
    assert pyfg.environment == {}


def test_an_id_outside_its_table_never_reaches_the_model(pyfg):
    user = {"name": "user", "type": "id", "num_buckets": 5, "default_bucketize_value": 4}
    with pytest.raises(rec.RecError, match="feature 'user': pyfg gave 7, which is not an id from 0 to 4"):
        parsed(parser_of(user), user=[1, 7])
    got = parsed(parser_of(user, training=False), user=[1, 7])
    assert (got["user.values"], got["user.out_of_range"]) == ([1, 4], 1)


def test_what_pyfg_cannot_do_is_refused(pyfg):
    with pytest.raises(rec.RecError, match=r"pyfg refused the batch.*cheap"):
        parsed(parser_of({"name": "price", "type": "raw"}), price=["cheap"])
    with pytest.raises(rec.RecError, match="no use for pyfg"):
        parser_of(CITY, fg_mode="none")
    with pytest.raises(rec.RecError, match="cannot mask"):
        parser_of(CITY | {"use_mask": True}).engine.run({"city": pa.array(["Oslo"])}, np.array([True]))


def test_a_copy_makes_its_own_handler_and_disposes_of_it(pyfg):
    parser = parser_of(CITY)
    parsed(parser, city=["Oslo"])
    copy = pickle.loads(pickle.dumps(parser.engine))
    assert copy.run({"city": pa.array(["Rome"])}).features["city"].values.tolist() == [3]
    before = len(pyfg.disposed)
    del copy
    assert len(pyfg.disposed) == before + 1


def test_a_job_fits_trains_and_scores_as_with_the_builtin_engine(pyfg, project):
    project.define(
        features=[
            {"name": "item", "type": "id", "vocab": {}, "embedding_dim": 4},
            {"name": "price", "type": "raw", "boundaries": {"quantiles": 4}, "embedding_dim": 4},
        ]
    )
    theirs = rec.load_model(project.run_in("pyfg", "data.fg_engine=pyfg", "train.num_steps=3").export_dir)
    ours = rec.load_model(project.run("data.conventions=pyfg", "train.num_steps=3").export_dir)
    assert type(theirs.parser.engine).__name__ == "PyfgEngine"
    assert theirs.predict(project.eval_rows) == ours.predict(project.eval_rows)

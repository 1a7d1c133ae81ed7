"""What a trained model makes of missing numbers, large numbers and values that it does not know."""

import logging

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from toy import JOB, Project, exported_weights

import rec

KNOWN = [f"i{number}" for number in range(30)]
ITEM = {"name": "item", "type": "id", "vocab_list": KNOWN, "embedding_dim": 4}
PRICE = {"name": "price", "type": "raw"}
SEQUENCE = {"sequence_length": 9}
EPOCH = 1_700_000_000_000


def scores(project, **columns):
    return rec.load_model(project.export).predict(pa.table(columns))["score"].to_numpy()


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize("model", [{"type": "deepfm"}, {"type": "dlrm", "dense_mlp": {"hidden_units": [8]}}])
def test_a_model_learns_that_a_missing_number_is_not_zero(project, model):
    prices = np.resize([np.nan, -1, 0, 1], 640)
    project.write("train", pa.table({"item": ["i0"] * 640, "price": prices, "label": ~np.isnan(prices)}))
    project.define(features=[ITEM, PRICE], model=model | {"hidden_units": [8]})
    project.run("data.eval=null", "train.num_epochs=4", "train.dense_optimizer.lr=0.03")

    missing, zero = scores(project, item=["i0", "i0"], price=[None, 0.0])
    assert missing < 0.2
    assert zero > 0.8


def test_a_default_of_zero_is_kept_apart_from_none_in_an_export(project):
    filled = PRICE | {"name": "filled", "expression": "price", "default_value": 0}
    project.define(features=[ITEM, PRICE, filled])
    project.run("train.num_steps=1")

    found = numbers_of(project.export, price=[None, 0.0, 1.0])
    np.testing.assert_equal([found["price"], found["filled"]], [[np.nan, 0, 1], [0, 0, 1]])


def test_a_vocabulary_that_was_fitted_under_other_conventions_is_refused(project, cli):
    project.define(features=[{"name": "item", "type": "id", "vocab": {}, "embedding_dim": 4}])
    files = ["--input", project.folder / "train.parquet", "--output", project.folder / "encoded.parquet"]
    assert cli("encode", project.job_file, "data.conventions=pyfg", *files)[0] == 0
    with pytest.raises(rec.RecError, match=r"Set data\.conventions: pyfg"):
        project.run(f"data.train={files[-1]}", "data.fg_mode=none", "data.eval=null")


def test_an_id_outside_a_pretrained_table_has_a_row_of_its_own(project):
    vectors = np.arange(80, dtype=np.float32).reshape(20, 4) / 80 + 1
    np.save(project.folder / "user.npy", vectors)
    project.define(features=[JOB["features"][0] | {"pretrained": "user.npy", "trainable": False}])
    project.run("train.num_steps=1")

    table = exported_weights(project.export)["tables.user"][:, :4]
    np.testing.assert_array_equal(table, np.vstack([vectors, np.zeros(4)]))
    zero, unknown, negative = scores(project, user=[0, 999, -1])
    assert zero != unknown == negative


def define_histories(project, table, **keys):
    for part in ("train", "eval"):
        histories = getattr(project, f"{part}_rows")["history"].to_pylist()
        project.replace(part, "prices", [history.replace("i", "0.") for history in histories])
    item = {"name": "item", "type": "id", "embedding_dim": 4, **table}
    history = item | SEQUENCE | {"name": "history", "expression": "user:history", "embedding_name": "item"}
    prices = PRICE | SEQUENCE | {"name": "prices", "expression": "user:prices"}
    sequence = {"history": ["prices", "history"], "query": ["item"], "max_length": 2}
    model = {"type": "din", "hidden_units": [8], "sequences": [sequence]}
    project.define(features=[item, history, prices], model=model, **keys)


HISTORIES = {
    "item": ["i1"] * 6,
    "history": ["i2;i3", "new;i2;other;i3", "", "new", "i2", "i2;new"],
    "prices": ["1;2", "7;1;8;2", "", "7", "", ";7"],
}


@pytest.mark.parametrize("table", [{"vocab": {}}, {"zch": {"zch_size": 99, "eviction_interval": 1}}])
def test_an_unknown_item_in_a_history_is_left_out_with_all_its_features(project, table):
    define_histories(project, table)
    project.run("train.num_steps=4")

    found = scores(project, **HISTORIES)
    np.testing.assert_allclose(found[1::2], found[::2], atol=1e-6)
    assert len(set(found[::2])) == 3
    user = {"history": HISTORIES["history"][1], "prices": HISTORIES["prices"][1]}
    tiled = rec.load_model(project.export).predict(pa.table({"item": ["i1", "i1"]}), user=user)
    np.testing.assert_allclose(tiled["score"], found[:2], atol=1e-6)


def test_a_portable_network_treats_missing_and_unknown_values_alike(project):
    define_histories(project, {"vocab_list": KNOWN}, export={"network": "pt2"})
    project.run("train.num_steps=2")

    tensors = rec.load_model(project.export).parser.parse(pa.table(HISTORIES))
    names = [
        "item.values",
        "item.lengths",
        "history.values",
        "history.lengths",
        "prices.values",
        "prices.lengths",
    ]
    portable = torch.export.load(project.export / "network.pt2").module()(
        {name: tensors[name] for name in names}
    )
    np.testing.assert_allclose(portable["score"], scores(project, **HISTORIES), atol=1e-6)


@pytest.fixture(scope="module")
def timed(tmp_path_factory):
    """The label turns on at a time that float32 cannot tell from its neighbours."""
    project = Project(tmp_path_factory.mktemp("timed"))
    for part, count in (("train", 640), ("eval", 200)):
        millis = np.random.default_rng(count).integers(1000, size=count)
        columns = {"item": ["i0"] * count, "time": EPOCH + millis, "price": millis, "label": millis > 500}
        project.write(part, pa.table(columns))
    age = {"name": "age", "type": "expr", "variables": ["feature:time"], "expression": f"time - {EPOCH}"}
    features = [
        ITEM,
        {"name": "time", "type": "raw"},
        PRICE,
        {"name": "kept", "type": "raw", "expression": "time", "normalizer": "none"},
        {"name": "filled", "type": "raw", "expression": "time", "default_value": EPOCH},
        age,
    ]
    project.define(features=features, feature_groups={"deep": ["item", "time"]})
    project.result = project.run("train.num_epochs=3")
    return project


def numbers_of(export, **columns):
    tensors = rec.load_model(export).parser.parse(
        pa.table({"item": ["i0"] * 3, "price": [999] * 3} | columns)
    )
    return {name.removesuffix(".values"): tensor.flatten().tolist() for name, tensor in tensors.items()}


def test_only_large_numbers_with_no_normalizer_are_scaled(timed):
    assert timed.result.metrics["auc"] > 0.95
    times = timed.train_rows["time"].to_numpy()
    distances = np.abs(times - np.median(times))
    expected = np.arcsinh(
        (EPOCH + np.array([0, 900]) - np.median(times)) / np.median(distances[distances > 0])
    )

    found = numbers_of(timed.export, time=[EPOCH, EPOCH + 900, None])
    np.testing.assert_allclose(found["time"], [*expected, np.nan], rtol=1e-6)
    np.testing.assert_allclose(found["filled"], [*expected, expected[0]], rtol=1e-6)
    assert found["age"][:2] == [0, 900]
    assert found["kept"][0] == np.float32(EPOCH)
    assert found["price"] == [999] * 3


def test_a_warm_start_keeps_the_earlier_scaling(timed):
    later = timed.train_rows.drop_columns(["time", "price"])
    later = later.append_column("time", [[2 * EPOCH] * 640]).append_column("price", [[5000] * 640])
    pq.write_table(later, timed.folder / "later.parquet")
    overrides = [f"data.train={timed.folder / 'later.parquet'}", f"train.warm_start={timed.export}"]
    result = timed.run_in("next", *overrides, "train.num_steps=1")

    times = [EPOCH, EPOCH + 1, EPOCH + 2]
    assert numbers_of(result.export_dir, time=times) == numbers_of(timed.export, time=times)


@pytest.mark.parametrize("mode", ["none", "bucketize"])
def test_encoded_rows_are_scaled_as_raw_ones_are_and_the_run_says_so(timed, cli, mode):
    encoded = timed.folder / f"{mode}.parquet"
    source = ["--input", timed.folder / "train.parquet"]
    assert cli("encode", timed.job_file, *source, "--output", encoded, "--to", mode)[0] == 0
    overrides = [f"data.train={encoded}", f"data.fg_mode={mode}", "data.eval=null", "train.num_steps=1"]
    status, printed = cli("run", timed.job_file, f"model_dir={timed.folder / mode}", *overrides)

    assert status == 0
    assert "time has values beyond ±1,000 and no normalizer, so it is scaled" in printed
    assert "price has" not in printed
    fitted = rec.load_model(timed.folder / mode / "export").fitted
    assert fitted["time"] == rec.load_model(timed.export).fitted["time"]


def test_unknown_values_are_counted_and_a_feature_with_mostly_those_is_pointed_out_once(project, cli, caplog):
    table = {"type": "id", "expression": "item", "embedding_dim": 4}
    features = [
        ITEM,
        table | {"name": "mapped", "zch": {"zch_size": 99, "eviction_interval": 1}},
        table | {"name": "shared", "vocab_list": KNOWN, "default_bucketize_value": 0},
        JOB["features"][0],
    ]
    project.define(features=features)
    project.replace("eval", "item", ["new"] * 150 + ["i0"] * 50)
    project.run("train.num_steps=4")
    assert "150 of 200 values of 'item' are unknown" in " ".join(warnings_in(caplog))

    model, calls = rec.load_model(project.export), []
    caplog.clear()
    model.predict(pa.table({"item": ["new"], "user": [1]}))
    assert not warnings_in(caplog)
    for _ in range(2):
        model.predict(project.eval_rows)
    assert sorted(warning.split("'")[1] for warning in warnings_in(caplog)) == ["item", "mapped", "shared"]
    model.on_unknown = calls.append
    model.predict(pa.table({"item": ["new", "i0", "i1"], "user": [1, 77, 88]}))
    assert calls == [{"item": (1, 3), "mapped": (1, 3), "shared": (1, 3), "user": (2, 3)}]

    files = ["--input", project.folder / "eval.parquet", "--output", project.folder / "scores.csv"]
    assert "150 of 200 values of 'mapped' are unknown" in cli("predict", project.export, *files)[1]

"""LightGBM as a ranking model."""

from pathlib import Path

import lightgbm
import numpy as np
import pyarrow as pa
import pytest
from plugins.serve.served import serving
from sklearn.metrics import roc_auc_score
from toy import HISTORY, JOB, Project

import rec
from rec.task import check, evaluate
from rec_recommender.trees import boosting
from rec_recommender.trees.columns import IdCounts

QUIET = {"report": False, "tensorboard": False}
PRICE = {"name": "price", "type": "raw"}


def define(project, features=(*JOB["features"], HISTORY), **keys):
    project.define(**{"model": "lightgbm", "train": QUIET, "features": list(features)} | keys)
    return project


def scores_of(project, table):
    return np.array(rec.load_model(project.export).predict(table)["score"].to_pylist())


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    project = define(Project(tmp_path_factory.mktemp("trees")), train={"tensorboard": False})
    project.result = project.run()
    return project


def test_the_metrics_are_those_of_the_export(trained):
    auc = roc_auc_score(trained.eval_rows["label"], scores_of(trained, trained.eval_rows))
    assert auc > 0.7
    assert trained.result.metrics["auc"] == pytest.approx(auc, abs=1e-3)
    assert evaluate(trained.job()).metrics == trained.result.metrics
    assert evaluate(rec.load_model(trained.export), trained.eval_rows).metrics == pytest.approx(
        trained.result.metrics
    )
    assert check(trained.job(), 100).rows.keys() == {"train", "eval"}


def test_the_export_is_only_data_and_the_report_analyses_it(trained):
    names = {"columns.npz", "export.json", "job.yaml", "measures.json", "statistics.json", "trees.txt"}
    assert {path.name for path in trained.export.iterdir()} == names
    page = (trained.model_dir / "report.html").read_text()
    assert "analysis failed" not in page
    assert "price" in page


def test_one_user_scores_as_whole_rows_do(trained):
    user, items = {"user": 3, "history": "i1;i2"}, trained.eval_rows.select(["item", "tags", "price"])[:9]
    whole = scores_of(trained, pa.Table.from_pylist([item | user for item in items.to_pylist()]))
    for tile in (2, 3):
        model = rec.load_model(trained.export, input_tile=tile)
        assert model.predict(items, user=user)["score"].to_pylist() == whole.tolist()
        encoded = model.encode_items(items.append_column("id", pa.array(range(9))), "id")
        assert model.predict({"id": [8, 0]}, user=user, items=encoded)["score"].to_pylist() == [
            *whole[[8, 0]]
        ]
    with serving(trained.export) as server:
        assert server.scores({"user": user, "items": items.to_pylist()})["score"] == pytest.approx(whole)


def test_features_become_these_columns():
    parser = rec.DataParser.from_config(
        [
            {"name": "number", "type": "raw"},
            {"name": "bucket", "type": "raw", "expression": "number", "boundaries": [0, 5]},
            {"name": "city", "type": "id", "zch": {"zch_size": 9}},
            {"name": "tags", "type": "id", "separator": "|", "hash_bucket_size": 10**12},
            {"name": "seen", "type": "id", "sequence_length": 3, "num_buckets": 9},
            {"name": "paid", "type": "raw", "sequence_length": 3},
        ]
    )

    def batch_of(*cells):
        table = pa.table(list(zip(*cells, strict=True)), ["number", "city", "tags", "seen", "paid"])
        return parser.to_batch(parser.parse(table))

    counts = IdCounts(parser)
    counts.add(batch_of((1.0, "rome", "a|b", "7;7;4", "1"), (1.0, "rome", "a", "7", "1")))
    counts.add(batch_of((1.0, "oslo", "", "", "1")))
    columns, nan = counts.columns(), np.nan
    found = columns(
        batch_of((0.0, "oslo", "b|a|c", "4;7;7", "2;4"), (None, None, "", "", ""), (9.0, "x", "c", "1", "3"))
    )
    expected = [
        # Tags and seen each give a category, a length and two counts. Paid gives first, mean and length.
        [0, 1, 1, 0, 3, 1, 1, 1, 3, 2, 1, 2, 3, 2],
        [nan, nan, nan, nan, 0, 0, 0, nan, 0, 0, 0, nan, nan, 0],
        [9, 2, 2, 2, 1, 0, 0, 2, 1, 0, 0, 3, 3, 1],
    ]
    np.testing.assert_array_equal(found, expected)
    assert columns.categories == [2, 3, 7]


@pytest.mark.parametrize(
    ("loss", "objective", "label"),
    [
        ("binary_cross_entropy", {"objective": "binary"}, lambda price: price.round()),
        ("binary_cross_entropy", {"objective": "cross_entropy"}, lambda price: price),
        ("l2", {"objective": "regression"}, lambda price: 1000 * price),
        (
            {"type": "softmax_cross_entropy", "num_classes": 3},
            {"objective": "multiclass", "num_class": 3},
            lambda price: (3 * price).astype(int),
        ),
    ],
)
def test_the_loss_the_weights_and_the_options_reach_lightgbm(project, loss, objective, label):
    table = project.train_rows
    labels, weights = label(table["price"].to_numpy()), table["weight"].to_numpy()
    project.replace("train", "label", labels)
    options = {"learning_rate": 0.3, "num_leaves": 4, "min_data_in_leaf": 90, "lambda_l2": 3}
    data = {"train": "train.parquet", "label_fields": ["label"], "sample_weight_fields": ["weight"]}
    define(
        project, [PRICE], loss=loss, data=data, model={"type": "lightgbm", "num_trees": 5, **options}
    ).run()
    prices = table["price"].to_numpy().astype(np.float32)[:, None]
    examples = lightgbm.Dataset(prices, labels, weight=weights / weights.mean())
    plain = lightgbm.train(objective | options | {"verbosity": -1, "num_threads": 1}, examples, 5)
    np.testing.assert_allclose(scores_of(project, table), plain.predict(prices, num_threads=1), rtol=1e-4)


def test_it_keeps_the_round_that_was_best_on_the_evaluation_rows(trained):
    def trees_in(result):
        return lightgbm.Booster(model_file=result.export_dir / "trees.txt").num_trees()

    best = trees_in(trained.result)
    longer = trained.run_in(
        "long", "model={type: lightgbm, patience: null}", f"model.num_trees={best + 30}", "train.report=false"
    )
    assert trees_in(longer) == best + 30
    assert longer.metrics["log_loss"] > trained.result.metrics["log_loss"]


@pytest.mark.parametrize("option", ["feature_fraction: 0.3", "cat_smooth: 500"])
def test_an_option_changes_the_trees(trained, option):
    other = trained.run_in(option[:3], f"model={{type: lightgbm, {option}}}", "train.report=false")
    assert other.metrics != trained.result.metrics


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.num_epochs=3", "train.num_epochs: this has no effect on lightgbm"),
        ("feature_groups={deep: [item]}", "feature_groups: this has no effect"),
        ("data.shuffle=true", "data.shuffle: this has no effect"),
        ("loss=focal", "cannot learn with focal"),
        ("loss.label_smoothing=0.1", "label_smoothing: this has no effect"),
        ("export.network=onnx", "export: this has no effect"),
    ],
)
def test_a_key_without_effect_is_refused(trained, override, message):
    with pytest.raises(rec.RecError, match=message):
        trained.job(override)


def test_the_job_of_a_network_runs_as_the_refusal_says(project):
    with pytest.raises(rec.RecError, match=r"train=\{\}"):
        project.job("model=lightgbm")
    assert project.job("model=lightgbm", "train={}").model.type == "lightgbm"


def test_rows_that_do_not_fit_in_memory_are_refused(project, monkeypatch):
    monkeypatch.setattr(boosting, "usable_memory", lambda: 20_000)
    with pytest.raises(rec.RecError, match="room for 185 rows of 1 columns, but there are at least 192"):
        define(project, [PRICE]).run()


def test_the_census_example_stops_on_other_rows_than_it_reports(tmp_path, monkeypatch):
    monkeypatch.setenv("DATA", str(tmp_path))
    data = rec.load_job(Path(__file__).resolve().parents[3] / "examples/census/lightgbm.yaml").data
    assert [Path(source.uri[0]).stem for source in (data.eval, data.test)] == ["train", "valid"]

"""The export of a retrieval model is measured as its job is."""

import numpy as np
import pyarrow as pa
import pytest
from plugins.models.retrieval.shop import ITEMS, ROWS, Shop
from sklearn.metrics import ndcg_score

import rec

METRICS = "metrics=[ndcg@5, {type: recall@3, slice_by: user}, coverage@2]"
LABELLED = ["data.label_fields=[label]", "data.sample_weight_fields=[weight]", "retrieval.exclude_seen=true"]
COUNTING = ["model=item_knn", "features=[]", "train={report: false, tensorboard: false}"]


@pytest.mark.parametrize(
    ("is_sequential", "overrides"),
    [
        (False, [*LABELLED, "retrieval.where={price: {max: 9}}"]),
        (False, ["retrieval.eval_negatives=6", "retrieval.exclude_seen=true"]),
        (True, []),
        (False, [*LABELLED, *COUNTING]),
    ],
)
def test_an_export_gives_the_numbers_of_its_run(tmp_path, is_sequential, overrides):
    shop = Shop(tmp_path)
    if is_sequential:
        shop.make_sequential()
    of_run = shop.run(METRICS, *overrides).eval
    found = rec.evaluate(rec.load_model(shop.export, trust_plugins=True), shop.eval_rows)
    assert found.metrics == pytest.approx(of_run.metrics)
    assert (found.rows, found.notes, found.baselines) == (8, of_run.notes, of_run.baselines)
    assert list(found.baselines) == ["popular"]


def test_the_lists_are_those_that_are_served(tmp_path, cli):
    shop = Shop(tmp_path)
    shop.run("export.tables=int8")
    model = rec.load_model(shop.export, trust_plugins=True)
    rows = pa.table(ROWS).filter([item in ITEMS for item in ROWS["item"]])
    scores = model.recommend(rows, 12).to_pandas().pivot(index="row", columns="item", values="score")
    truth = np.asarray(rows["item"])[:, None] == scores.columns.to_numpy()
    expected = ndcg_score(truth, scores, k=7)
    assert rec.evaluate(model, rows, metrics=["ndcg@7"]).metrics == pytest.approx({"ndcg@7": expected})
    # What a third party's export gets without defining `measuring`.
    default = rec.ExportedModel.measuring(model, ["ndcg@7"])
    assert default.evaluate(rows).metrics == pytest.approx({"ndcg@7": expected})

    arguments = "eval", shop.export, "--input", tmp_path / "eval.parquet"
    assert (cli(*arguments)[0], cli(*arguments, "--trust-plugins")[0]) == (2, 0)

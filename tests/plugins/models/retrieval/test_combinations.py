"""Retrieval together with the rest of a job: warm starts, resuming, encoders and encoded rows."""

import pytest
import torch
from plugins.models.retrieval.shop import HISTORY, ITEM, USER, Shop
from toy import exported_weights

import rec

STILL = ["train.sparse_optimizer.lr=1e-12", "train.dense_optimizer.lr=1e-12"]
DSSM = {"type": "dssm", "user_tower": {"hidden_units": [4]}, "item_tower": {"hidden_units": [4]}}
PRICE = {"name": "price", "type": "raw"}


@pytest.fixture
def shop(tmp_path):
    return Shop(tmp_path)


@pytest.mark.parametrize("added", [[], [HISTORY, PRICE]], ids=["same", "more_features"])
def test_a_warm_start_keeps_tables_and_towers(shop, added):
    shop.define(model=DSSM)
    first = shop.run_in("first")
    shop.define(model=DSSM, features=[USER, ITEM, *added])
    second = shop.run_in("second", f"train.warm_start={first.export_dir}", *STILL)
    before, after = (exported_weights(each.export_dir) for each in (first, second))
    for name, weights in before.items():
        torch.testing.assert_close(after[name][..., : weights.shape[-1]], weights)


def test_a_ranking_model_starts_from_the_tables_of_a_retrieval_model(shop):
    first = shop.run_in("first")
    shop.define(model="deepfm", retrieval=None)
    second = shop.run_in(
        "second", "data.label_fields=[label]", f"train.warm_start={first.export_dir}", *STILL
    )
    before, after = (exported_weights(each.export_dir)["tables.item"] for each in (first, second))
    torch.testing.assert_close(after[:, :4], before)


@pytest.mark.parametrize("change", ["item_id_field=other", "items=null", "seen_field=other"])
def test_a_run_does_not_resume_with_another_target_or_measure(shop, change):
    stopping = "train.early_stopping={metric: ndcg@10}"
    shop.run(stopping)
    with pytest.raises(rec.RecError, match=f"retrieval.{change.partition('=')[0]} was"):
        shop.run(stopping, "train.num_epochs=2", f"retrieval.{change}")


@pytest.mark.parametrize(
    ("model", "sequence", "message"),
    [
        (DSSM, {"encoder": "din", "query": ["price"]}, "'price' is not a feature of the user"),
        ({"type": "mind", "history": ["history"]}, {"encoder": "pooling"}, "no group for the user"),
    ],
)
def test_an_encoder_stays_in_one_tower(shop, model, sequence, message):
    sequences = [sequence | {"history": ["history"]}]
    shop.define(model=model | {"sequences": sequences}, features=[ITEM, HISTORY, PRICE])
    with pytest.raises(rec.RecError, match=message):
        shop.job()

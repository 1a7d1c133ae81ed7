"""Metrics against the whole catalogue, or a sample, recomputed by sorting."""

import json
import math

import numpy as np
import pyarrow as pa
import pytest
import torch
from plugins.models.retrieval.shop import ITEMS, Shop
from toy import exported_weights

ROWS = {
    "user": [0, 1, 2, 3, 4, 5, 0, 1, 2],
    "item": ["i4", "i0;i3;i0", "", "i5;gone", "gone", "i9", "i1", "i7", "i2"],
    "history": ["i1;i2;other", "i7", "", "i4;i9", "i3", "i10;i9", ";".join(ITEMS), "", "i0;i5;i6"],
    "label": [1, 1, 1, 1, 1, 1, 1, 0, 1],
}
METRICS = "metrics=[recall@3, ndcg@3, recall@50]"


@pytest.fixture
def shop(tmp_path):
    shop = Shop(tmp_path)
    shop.write("eval", pa.table(ROWS))
    return shop


def by_sorting(export, rows, *, exclude_seen, sample=ITEMS, scores=None):
    weights, values = exported_weights(export), []
    if scores is None:
        scores = weights["tables.user"] @ weights["tables.item"][2:].T * weights["model.scale"]
    for user, item, history, label in zip(*rows.values(), strict=True):
        if label and item:
            relevant, seen = set(item.split(";")), history.split(";") * exclude_seen
            ranked = [ITEMS[place] for place in scores[user].argsort(descending=True)]
            hits = [x in relevant for x in ranked if x not in seen and (x in sample or x in relevant)]
            gains = [1 / math.log2(rank + 2) for rank in range(3)]
            ndcg = sum(g for g, hit in zip(gains, hits, strict=False) if hit) / sum(gains[: len(relevant)])
            values.append([sum(hits[:3]) / len(relevant), ndcg, sum(hits) / len(relevant)])
    return pytest.approx(np.mean(values, axis=0).tolist())


@pytest.mark.parametrize(("exclude_seen", "batch_size"), [(False, 9), (True, 2)])
def test_every_item_is_ranked(shop, exclude_seen, batch_size):
    settings = [f"retrieval.exclude_seen={exclude_seen}", f"data.eval_batch_size={batch_size}"]
    result = shop.run(METRICS, "data.label_fields=[label]", *settings)
    assert list(result.metrics) == ["recall@3", "ndcg@3", "recall@50"]
    assert list(result.metrics.values()) == by_sorting(shop.export, ROWS, exclude_seen=exclude_seen)


@pytest.mark.parametrize("negatives", [None, 5])
def test_the_most_popular_items_are_measured_on_the_same_rows(shop, negatives):
    # Rows with a label of 0 make no item popular.
    counts = np.random.default_rng(1).permutation(len(ITEMS))
    items, labels = [*np.repeat(ITEMS, counts), *[ITEMS[counts.argmin()]] * 20], [1] * counts.sum() + [0] * 20
    shop.write("train", pa.table({"user": [0] * len(items), "item": items, "label": labels}))
    sampling = [f"retrieval.eval_negatives={negatives}"] if negatives else []
    result = shop.run(METRICS, "data.label_fields=[label]", "retrieval.exclude_seen=true", *sampling)
    sample = [ITEMS[index] for index in np.random.default_rng(0).choice(12, negatives or 12, replace=False)]
    popular, scores = result.eval.baselines["popular"], torch.tensor(counts).expand(6, -1)
    assert list(popular) == list(result.metrics)
    assert list(popular.values()) == by_sorting(
        shop.export, ROWS, exclude_seen=True, sample=sample, scores=scores
    )
    assert json.loads((shop.model_dir / "metrics.json").read_text())["baselines"] == {"popular": popular}


def test_sampled_metrics_are_named_so_and_use_one_sample(shop, cli):
    settings = [
        METRICS,
        "data.label_fields=[label]",
        "retrieval.exclude_seen=true",
        "retrieval.eval_negatives=5",
    ]
    result = shop.run(*settings, "train.num_epochs=2", "data.eval_batch_size=4")
    assert list(result.metrics) == ["sampled_recall@3", "sampled_ndcg@3", "sampled_recall@50"]
    sample = [ITEMS[place] for place in np.random.default_rng(0).choice(12, 5, replace=False)]
    assert list(result.metrics.values()) == by_sorting(shop.export, ROWS, exclude_seen=True, sample=sample)
    _, printed = cli("eval", shop.job_file, *settings)
    for note in [
        "ranked among a fixed sample of 5 of the 12 items, less the seen ones",
        "1 rows name no item",
        "2 items to find are not in the catalogue",
        "2 items to find were seen before",
    ]:
        assert note in printed


def test_test_rows_are_measured_with_the_kept_weights_and_head_the_results(shop, cli):
    rows = ROWS | {"user": ROWS["user"][::-1]}
    shop.write("test", pa.table(rows))
    settings = [METRICS, "data.label_fields=[label]", f"data.test={shop.folder}/test.parquet"]
    settings += ["train.num_epochs=3", "train.early_stopping={metric: recall@50, patience: 1}"]
    result = shop.run(*settings)
    assert result.step == 1
    assert list(result.metrics.values()) == by_sorting(shop.export, rows, exclude_seen=False)
    assert cli("export", shop.job_file, *settings)[0] == 0
    saved = json.loads((shop.model_dir / "metrics.json").read_text())
    assert saved["metrics"] == result.metrics
    assert list(saved["eval"]["metrics"].values()) == by_sorting(shop.export, ROWS, exclude_seen=False)
    assert "9 rows of data.test went through the model" in cli("check", shop.job_file, *settings)[1]

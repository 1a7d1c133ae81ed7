"""Metrics of rankings, against their definitions."""

import math
from typing import Annotated, Any

import numpy as np
import pyarrow as pa
import pytest

from rec import RecError, World
from rec.config.base import Component, validate
from rec.metrics.evaluator import MetricSet
from rec.metrics.ranking import as_ranking, as_truth
from rec.plugins.registry import Plugins

ITEMS = 400
KINDS = ["recall", "hit_rate", "ndcg", "mrr", "coverage"]


def metric_set(*metrics, plugins=None):
    return MetricSet(validate(list[Annotated[Any, Component("rec.metrics")]], metrics, plugins or Plugins()))


def draw(width, rows=60):
    random = np.random.default_rng(width)
    ranked = [random.permutation(ITEMS)[: random.integers(width + 1)].tolist() for _ in range(rows)]
    wanted = [
        {x for x in own if random.random() < 0.3} | set(range(-random.integers(3), 0)) for own in ranked
    ]
    return ranked, [own or {ITEMS} for own in wanted]


def measured(metrics, ranked, wanted, width, batch_size=1000):
    items = np.array([own + [-1] * (width - len(own)) for own in ranked])
    hits = np.array([[x >= 0 and x in own for x in row] for row, own in zip(items, wanted, strict=True)])
    ranking, truth = as_ranking(items, hits), as_truth(np.array(list(map(len, wanted))), ITEMS)
    columns = pa.record_batch({"half": np.arange(len(items)) % 2})
    for start in range(0, len(items), batch_size):
        rows = slice(start, start + batch_size)
        metrics.update(ranking[rows], truth[rows], columns[rows])
    return metrics.compute(World())[0]


def by_definition(ranked, wanted, k):
    rows = []
    for own, relevant in zip(ranked, wanted, strict=True):
        ranks = [rank for rank, item in enumerate(own[:k], 1) if item in relevant]
        ideal = sum(1 / math.log2(rank + 1) for rank in range(1, min(k, len(relevant)) + 1))
        gain = sum(1 / math.log2(rank + 1) for rank in ranks)
        rows.append([len(ranks) / len(relevant), bool(ranks), gain / ideal, 1 / ranks[0] if ranks else 0])
    values = [*np.mean(rows, axis=0), len({item for own in ranked for item in own[:k]}) / ITEMS]
    return {f"{kind}@{k}": value for kind, value in zip(KINDS, values, strict=True)}


@pytest.mark.parametrize(("width", "k"), [(12, 1), (12, 3), (12, 12), (4, 10**12), (1, 1), (1, 10)])
def test_values_follow_the_definitions_in_any_batches_and_order(width, k):
    names, (ranked, wanted) = [f"{kind}@{k}" for kind in KINDS], draw(width)
    values = measured(metric_set(*names), ranked, wanted, width)
    assert values == pytest.approx(by_definition(ranked, wanted, k), abs=1e-12)
    for batch_size in (1, 7):
        assert measured(metric_set(*names), ranked[::-1], wanted[::-1], width, batch_size) == values


def test_slices():
    ranked, wanted = draw(8)
    values = measured(
        metric_set(*({"type": f"{kind}@5", "slice_by": "half"} for kind in KINDS)), ranked, wanted, 8
    )
    for name, expected in by_definition(ranked[1::2], wanted[1::2], 5).items():
        assert values[f"{name}/half=1"] == pytest.approx(expected)


def test_names_and_depth():
    metrics = metric_set(
        "ndcg@5", "recall_at_k", {"type": "mrr_at_k", "k": 50}, {"type": "ndcg@5", "name": "n"}
    )
    assert (metrics.names, metrics.depth) == (["ndcg@5", "recall@10", "mrr@50", "n"], 50)


def test_a_third_party_has_the_shorthand_too(tmp_path):
    (tmp_path / "mine.py").write_text("""
import rec

class Hits(rec.BaseMetric):
    class Config(rec.MetricConfig):
        k: int
    higher_is_better, kinds = True, ("ranking",)
    def measure(self, predictions, labels, columns): return predictions["hit"][:, : self.config.k].sum()
    def merge(self, states): return sum(states)
    def finish(self, state): return rec.MetricValue(state)

@rec.hookimpl
def rec_components():
    return {"rec.metrics": {"hits_at_k": Hits}}
""")
    metrics = metric_set("hits@2", plugins=Plugins([str(tmp_path / "mine.py")]))
    assert metrics.depth == 2
    assert measured(metrics, [[4, 5, 6]], [{5, 6}], 3) == {"hits@2": 1}


@pytest.mark.parametrize(
    ("metrics", "kind", "message"),
    [
        (["ndcg@0"], "ranking", "whole number above 0"),
        (["ndcg@k"], "ranking", "Write ndcg@10"),
        (["hitrate@10"], "ranking", "Did you mean 'hit_rate_at_k'"),
        ([{"type": "ndcg@10", "k": 5}], "ranking", "already says what k is"),
        (["ndcg@10", "ndcg_at_k"], "ranking", "two metrics are named 'ndcg@10'"),
        (["auc"], "ranking", "(?s)predicts a ranking of items.*recall@10"),
        (["ndcg@10"], "probability", "'ndcg@10' needs a ranking of items"),
    ],
)
def test_mistakes(metrics, kind, message):
    with pytest.raises(RecError, match=message):
        metric_set(*metrics).check_kind(kind)

"""XAUC, against a count of every pair."""

import math

import numpy as np
import pyarrow as pa
import pytest
from plugins.models.metrics.measuring import evaluate, metric_set

from rec.runtime.world import World


def by_every_pair(scores, labels, weights, ties):
    pairs = np.triu(np.outer(weights, weights), 1)
    by_score, by_label = (np.sign(np.subtract.outer(each, each)) for each in (scores, labels))
    right = (by_score * by_label > 0).astype(float)
    if ties == "fair":
        pairs, right = pairs * (by_label != 0), right + (by_score == 0) / 2
    return (pairs * right).sum() / pairs.sum() if pairs.any() else math.nan


@pytest.mark.parametrize("ties", ["fair", "wrong"])
def test_it_counts_every_pair_by_weight(ties):
    random = np.random.default_rng(0)
    labels, users, weights = random.integers(-3, 6, 300), random.integers(0, 90, 300), random.random(300)
    scores = (labels + random.integers(0, 8, 300)).astype(np.float32)
    grouped = {"type": "grouped_xauc", "grouping_key": "user", "ties": ties}
    metrics = metric_set(
        {"type": "xauc", "ties": ties}, grouped, grouped | {"weighting": "equal", "name": "e"}
    )
    for rows in np.array_split(np.arange(300), 7):
        metrics.update(scores[rows], labels[rows], pa.record_batch({"user": users[rows]}), weights[rows])

    groups = [users == user for user in np.unique(users)]
    shares = np.array([by_every_pair(scores[rows], labels[rows], weights[rows], ties) for rows in groups])
    sizes, counts = np.array([weights[rows].sum() for rows in groups]), ~np.isnan(shares)
    values, notes = metrics.compute(World())
    assert values == pytest.approx(
        {
            "xauc": by_every_pair(scores, labels, weights, ties),
            "grouped_xauc": np.average(shares[counts], weights=sizes[counts]),
            "e": shares[counts].mean(),
        }
    )
    assert f"skipped {(~counts).sum()} of {len(groups)} groups" in notes[0]


def test_on_two_classes_it_is_the_auc():
    random = np.random.default_rng(1)
    values, _ = evaluate(["auc", "xauc"], random.integers(0, 9, 200) / 8, random.integers(0, 2, 200))
    assert values["xauc"] == pytest.approx(values["auc"])


def test_equal_labels_define_no_value():
    values, notes = evaluate(["xauc"], [0.1, 0.2], [3.0, 3.0])
    assert math.isnan(values["xauc"])
    assert "no two rows have different labels" in notes[0]

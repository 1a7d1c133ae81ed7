"""Every further metric against scikit-learn, whole and in slices, over batches and ranks."""

import math
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from plugins.models.metrics.measuring import evaluate, metric_set
from sklearn import metrics as sk

from rec import BaseMetric, MetricValue, RecError, World
from rec.config.base import configure
from rec.metrics.evaluator import MetricSet
from rec.plugins.registry import Plugins

NDCG = {"type": "ndcg", "grouping_key": "user"}
MAE_BY_USER = {"type": "mae", "slice_by": "user"}


def rows_of(kind, count=360):
    """Scores with many ties, labels and columns. The city "z" is in the last rows alone."""
    random = np.random.default_rng(0)
    if kind == "classes":
        votes = random.integers(1, 5, (count, 4))
        scores = votes / votes.sum(axis=1, keepdims=True)
        labels = random.choice(4, count, p=[0.4, 0.25, 0.2, 0.15])
    else:
        scores = random.integers(1, 10, count) / 10
        labels = random.binomial(1 if kind == "binary" else 3, scores**3).astype(np.float32)
    cities = np.append(random.choice(np.array(["a", None]), count - 60), ["z"] * 60)
    return scores, labels, pd.DataFrame({"user": random.integers(0, 4, count), "city": cities})


def ndcg(labels, scores, users, k):
    groups = [users == user for user in set(users)]
    return np.mean([sk.ndcg_score([labels[g]], [scores[g]], k=k) for g in groups if labels[g].any()])


CASES = [
    ("binary", {"type": "pr_auc"}, lambda y, p, _: sk.average_precision_score(y, p)),
    (
        "binary",
        {"type": "normalized_entropy"},
        lambda y, p, _: sk.log_loss(y, p) / sk.log_loss(y, np.full(len(y), y.mean(dtype=float))),
    ),
    ("binary", {"type": "calibration_ratio"}, lambda y, p, _: p.mean() / y.mean(dtype=float)),
    ("binary", {"type": "accuracy"}, lambda y, p, _: sk.accuracy_score(y, p > 0.5)),
    ("binary", {"type": "accuracy", "threshold": 0.2}, lambda y, p, _: sk.accuracy_score(y, p > 0.2)),
    ("classes", {"type": "accuracy"}, lambda y, p, _: sk.top_k_accuracy_score(y, p, k=1)),
    ("classes", {"type": "accuracy", "top_k": 2}, lambda y, p, _: sk.top_k_accuracy_score(y, p, k=2)),
    ("classes", {"type": "multiclass_auc"}, lambda y, p, _: sk.roc_auc_score(y, p, multi_class="ovr")),
    (
        "classes",
        {"type": "multiclass_auc", "average": "weighted"},
        lambda y, p, _: sk.roc_auc_score(y, p, multi_class="ovr", average="weighted"),
    ),
    ("graded", {"type": "mae"}, lambda y, p, _: sk.mean_absolute_error(y, p)),
    ("graded", {"type": "mse"}, lambda y, p, _: sk.mean_squared_error(y, p)),
    ("graded", NDCG, lambda y, p, users: ndcg(y, p, users, None)),
    ("graded", NDCG | {"k": 3}, lambda y, p, users: ndcg(y, p, users, 3)),
]


def measured(kind, options, batch_size, share=(0, 360), world=None):
    scores, labels, columns = rows_of(kind)
    tally, columns = metric_set(options | {"name": "m", "slice_by": "city"}), pa.record_batch(columns)
    tally.update(scores[:0], labels[:0], columns[:0])
    for start in range(*share, batch_size):
        rows = slice(start, min(start + batch_size, share[1]))
        tally.update(scores[rows], labels[rows], columns[rows])
    return tally.compute(world or World())[0]


def expected(kind, reference):
    scores, labels, columns = rows_of(kind)
    cities, users = columns.city.fillna("null").to_numpy(), columns.user.to_numpy()
    parts = {"m": slice(None)} | {f"m/city={city}": cities == city for city in set(cities)}
    return {name: reference(labels[rows], scores[rows], users[rows]) for name, rows in parts.items()}


@pytest.mark.parametrize(("kind", "options", "reference"), CASES, ids=[str(case[1]) for case in CASES])
def test_values_and_slices_equal_scikit_learns_at_any_batch_size(kind, options, reference):
    for batch_size in (1, 7, 360):
        assert measured(kind, options, batch_size) == pytest.approx(expected(kind, reference), abs=1e-12)


def measure_share(rank, rendezvous):
    import torch.distributed as dist

    dist.init_process_group("gloo", rendezvous, timedelta(seconds=60), world_size=3, rank=rank)
    world, share = World(rank, 3), [(0, 0), (0, 290), (290, 360)][rank]
    values = [list(measured(kind, options, 50, share, world).items()) for kind, options, _ in CASES]
    # Too many slices on one rank, and then only among them all.
    for users in (np.arange(101 if rank == 1 else 1), np.arange(40) + 40 * rank):
        with pytest.raises(RecError, match="more than 100 values"):
            evaluate([MAE_BY_USER], users / 1, users, users, world=world)
    dist.destroy_process_group()
    return values


def test_ranks_that_see_different_slices_agree_on_values_and_on_the_limit(tmp_path, monkeypatch):
    pytest.importorskip("torch.distributed")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with ProcessPoolExecutor(3, multiprocessing.get_context("fork")) as ranks:
        results = list(ranks.map(measure_share, range(3), [(tmp_path / "store").as_uri()] * 3))
    assert results[0] == results[1] == results[2]
    for values, (kind, _, reference) in zip(results[0], CASES, strict=True):
        assert dict(values) == pytest.approx(expected(kind, reference), abs=1e-12)


@pytest.mark.parametrize(
    ("metric", "scores", "labels", "reason"),
    [
        ("pr_auc", [0.1], [0], "every label is 0"),
        ("pr_auc", [0.1], [0.5], "1 labels are neither 0 nor 1"),
        ("normalized_entropy", [0.1], [1], "every label is 1"),
        ("normalized_entropy", [0.1], [2], "1 labels are outside the model's classes"),
        ("calibration_ratio", [0.1], [0], "the labels sum to 0"),
        ("accuracy", [0.1], [0.5], "1 labels are outside the model's classes"),
        ("multiclass_auc", [[0.1, 0.9]], [1], "every label is 1"),
        ("multiclass_auc", [[0.1, 0.9]], [2], "1 labels are outside the model's classes"),
        (NDCG, [0.1], [0], "none of the 1 groups has a label above 0"),
        (NDCG, [0.1], [-1], "1 labels are negative"),
    ],
)
def test_an_undefined_metric_is_nan_with_the_reason(metric, scores, labels, reason):
    values, notes = evaluate([metric], scores, labels, ["a"])
    [(name, value)] = values.items()
    assert math.isnan(value)
    assert notes == [f"{name}: undefined, as {reason}"]


def test_what_is_skipped_is_counted():
    assert evaluate([NDCG], [0.9, 0.1, 0.5, 0.5, 0.5], [0, 1, 1, 0, 1], ["a", "a", "b", "c", None]) == (
        {"ndcg": pytest.approx((1 / math.log2(3) + 1) / 2)},
        ["ndcg: skipped 1 of 3 groups whose labels are all 0; left out 1 rows with no 'user'"],
    )
    assert evaluate(["multiclass_auc"], [[0.6, 0.1, 0.3], [0.2, 0.1, 0.7]], [0, 2]) == (
        {"multiclass_auc": 1},
        ["multiclass_auc: skipped 1 of 3 classes that have no row"],
    )


def test_an_option_of_accuracy_that_would_have_no_effect_is_refused():
    with pytest.raises(RecError, match="needs a probability for each class"):
        metric_set({"type": "accuracy", "top_k": 2}).check_kind("probability")
    with pytest.raises(RecError, match="needs one probability"):
        metric_set({"type": "accuracy", "threshold": 0.2}).check_kind("classes")
    with pytest.raises(RecError, match="Remove one"):
        metric_set({"type": "accuracy", "threshold": 0.2, "top_k": 2})


def test_calibration_has_no_better_direction():
    assert metric_set("calibration_ratio").higher_is_better("calibration_ratio") is None


def test_slices_have_distinct_printable_names_in_reading_order():
    users = [None, b"", b"null", b"10", b"9", b"a\nb", b"\xff", "é/x".encode()]
    values, _ = evaluate([MAE_BY_USER], np.arange(8.0), np.zeros(8), users, batch_size=3)
    names = ["9", "10", r'"\udcff"', r'"a\nb"', '"null"', "é/x", "null"]
    assert list(values) == ["mae", *(f"mae/user={name}" for name in names)]
    assert list(values.values()) == [3.5, 4, 3, 6, 5, 2, 7, 0.5]


def test_a_hundred_slices_are_allowed_and_their_notes_are_cut_short():
    values, notes = evaluate(
        [{"type": "auc", "slice_by": "user"}], np.ones(100), np.ones(100), np.arange(100)
    )
    assert len(values) == 101
    assert notes[3:] == ["auc/user=2: undefined, as every label is 1", "auc: 97 more slices have notes"]


def test_a_missing_slice_column_or_a_name_like_a_slice_is_refused():
    with pytest.raises(RecError, match="no column 'user'"):
        evaluate([MAE_BY_USER], [0.5], [1])
    with pytest.raises(RecError, match="marks a slice"):
        metric_set({"type": "mae", "name": "a/b"})


def test_a_plugins_metric_is_sliced_without_knowing():
    class Rows(BaseMetric[int]):
        def measure(self, predictions, labels, columns):
            return len(labels)

        def merge(self, states):
            return sum(states)

        def finish(self, state):
            return MetricValue(state)

    tally = MetricSet([configure(Rows, {"type": "rows", "slice_by": "new"}, Plugins())])
    tally.update(np.zeros(3), np.zeros(3), pa.record_batch({"new": [True, False, True]}))
    assert tally.compute(World())[0] == {"rows": 3, "rows/new=false": 1, "rows/new=true": 2}

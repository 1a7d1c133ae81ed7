import math
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from plugins.models.metrics.measuring import evaluate, metric_set
from sklearn.metrics import log_loss, roc_auc_score

from rec import BaseMetric, MetricValue, RecError
from rec.config.base import configure
from rec.metrics.evaluator import MetricSet
from rec.plugins.registry import Plugins
from rec.runtime.world import World

BY_USER = {"type": "grouped_auc", "grouping_key": "user"}
BY_USER_ROWS = {**BY_USER, "weighting": "rows", "name": "weighted"}
ALL = ("auc", "log_loss", BY_USER, BY_USER_ROWS)


def clicks(rows=600):
    """Tied scores, and users of whom some have one class."""
    random = np.random.default_rng(0)
    scores = random.integers(1, 40, rows) / 40
    users = np.char.add("u", random.geometric(0.05, rows).astype(str))
    return scores, (random.random(rows) < scores).astype(np.float32), users


def reference(scores, labels, users):
    groups = pd.DataFrame({"score": scores, "label": labels}).groupby(users)
    mixed = [rows for _, rows in groups if rows.label.nunique() == 2]
    aucs = [roc_auc_score(rows.label, rows.score) for rows in mixed]
    values = {
        "auc": roc_auc_score(labels, scores),
        "log_loss": log_loss(labels, scores),
        "grouped_auc": np.mean(aucs),
        "weighted": np.average(aucs, weights=[len(rows) for rows in mixed]),
    }
    return values, f"skipped {len(groups) - len(mixed)} of {len(groups)} groups that hold one class"


@pytest.mark.parametrize("batch_size", [1, 7, 600])
def test_values_equal_scikit_learns_at_any_batch_size(batch_size):
    expected, skipped = reference(*clicks())
    values, notes = evaluate(ALL, *clicks(), batch_size=batch_size)
    assert values == pytest.approx(expected, abs=1e-12)
    assert notes == [f"grouped_auc: {skipped}", f"weighted: {skipped}"]


def evaluate_share(rank, rendezvous):
    import torch.distributed as dist

    dist.init_process_group("gloo", rendezvous, timedelta(seconds=60), world_size=3, rank=rank)
    share = [slice(0, 0), slice(0, 599), slice(599, 600)][rank]
    result = evaluate(ALL, *(column[share] for column in clicks()), batch_size=50, world=World(rank, 3))
    dist.destroy_process_group()
    return result


def test_ranks_with_no_rows_or_one_agree_with_a_single_process(tmp_path, monkeypatch):
    pytest.importorskip("torch.distributed")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with ProcessPoolExecutor(3, multiprocessing.get_context("fork")) as ranks:
        results = list(ranks.map(evaluate_share, range(3), [(tmp_path / "store").as_uri()] * 3))
    assert results[0] == results[1] == results[2]
    assert results[0][0] == pytest.approx(reference(*clicks())[0], abs=1e-12)


@settings(max_examples=40, deadline=None)
@given(st.lists(st.tuples(st.sampled_from([0.0, 0.25, 0.5, 1.0]), st.booleans(), st.integers(0, 3))))
def test_ties_and_certain_scores_match_scikit_learn(rows):
    scores, labels, users = map(np.array, zip(*rows, (0.5, True, 0), (0.5, False, 0), strict=True))
    values, _ = evaluate(ALL, scores, labels, users, batch_size=3)
    assert values == pytest.approx(reference(scores, labels, users)[0], abs=1e-9)


def test_auc_is_exact_when_scores_crowd_near_zero():
    random = np.random.default_rng(1)
    labels = random.random(50_000) < 0.002
    scores = np.exp(random.normal(-20 + labels, 1)).astype(np.float32)
    assert evaluate(["auc"], scores, labels)[0]["auc"] == pytest.approx(
        roc_auc_score(labels, scores), abs=1e-12
    )


def test_auc_is_over_all_rows_when_each_batch_holds_one_class():
    assert evaluate(["auc"], [0.1, 0.6, 0.4, 0.9], [0, 0, 1, 1], batch_size=2) == ({"auc": 0.75}, [])


def test_log_loss_of_classes():
    random = np.random.default_rng(2)
    chances, labels = random.dirichlet(np.ones(4), 100), random.integers(0, 4, 100)
    values, _ = evaluate(["log_loss"], chances, labels.astype(np.float32), batch_size=33)
    assert values["log_loss"] == pytest.approx(log_loss(labels, chances))


def test_log_loss_of_soft_labels():
    values, _ = evaluate(["log_loss"], [0.8], [0.25])
    assert values["log_loss"] == pytest.approx(-0.25 * math.log(0.8) - 0.75 * math.log(0.2))


def test_log_loss_of_a_saturated_float32_is_finite():
    scores, labels = np.float32([1, 0, 0.5]), [0, 1, 1]
    assert evaluate(["log_loss"], scores, labels)[0]["log_loss"] == pytest.approx(log_loss(labels, scores))


@pytest.mark.parametrize(
    ("metric", "scores", "labels", "users", "reason"),
    [
        ("auc", [0.1, 0.2], [1, 1], None, "every label is 1"),
        ("auc", [0.1, 0.2], [0, 0], None, "every label is 0"),
        ("auc", [0.1, 0.2, 0.3], [0, 1, 0.5], None, "1 labels are neither 0 nor 1"),
        ("auc", [0.1, math.nan], [0, 1], None, "some predictions are NaN or infinite"),
        ("log_loss", [], [], None, "there are no rows"),
        ("log_loss", [0.1, 0.2], [0, 2], None, "1 labels are outside the model's classes"),
        ("log_loss", [[0.1, 0.9]], [-1], None, "1 labels are outside the model's classes"),
        (BY_USER, [0.1, 0.2], [0, 1], ["a", "b"], "none of the 2 groups holds both classes"),
        (BY_USER, [0.1, 0.2], [0, 1], [None, None], "no row has a value for 'user'"),
        (BY_USER, [0.1, 0.2], [0, 0.5], ["a", "a"], "1 labels are neither 0 nor 1"),
    ],
)
def test_an_undefined_metric_is_nan_with_the_reason(metric, scores, labels, users, reason):
    values, notes = evaluate([metric], scores, labels, users, batch_size=1)
    [(name, value)] = values.items()
    assert math.isnan(value)
    assert notes == [f"{name}: undefined, as {reason}"]


@pytest.mark.parametrize(
    "keys",
    [
        pa.array(["007", "7", None]),
        pa.array(["a", "b", ""], pa.large_string()),
        pa.array(["a", "b", None]).dictionary_encode(),
        pa.array([2**63 - 1, 2**63 - 2, None]),
        pa.array([2**64 - 1, 2**64 - 2, None], pa.uint64()),
        pa.array([0.5, 1e30, math.nan]),
        pa.array([1, 2, None], pa.float32()),
        pa.array([True, False, None]),
        pa.array([b"\xff", b"\xfe", None]),
        pa.array([1, 2, None], pa.date32()),
        pa.array([[1, 23], [12, 3], []]),
    ],
    ids=lambda keys: str(keys.type),
)
def test_any_column_groups_rows_and_missing_keys_are_left_out(keys):
    scores, labels = [0.1, 0.3, 0.5, 0.2, 0.3, 0.6], [0, 0, 0, 1, 1, 1]
    values, notes = evaluate([BY_USER], scores, labels, pa.concat_arrays([keys, keys]), batch_size=2)
    assert values == {"grouped_auc": (1 + 0.5) / 2}
    assert notes == ["grouped_auc: left out 2 rows with no 'user'"]


def test_a_key_is_the_same_however_a_file_types_it():
    tally = metric_set(BY_USER)
    for score, label, key in [
        (0.2, 0, 10**15),
        (0.4, 0, 1e15),
        (0.3, 1, f"{10**15}.0"),
        (0.5, 1, f"{10**15}"),
    ]:
        tally.update(np.array([score]), np.array([label]), pa.record_batch({"user": [key]}))
    assert tally.compute(World()) == ({"grouped_auc": 0.75}, [])


def test_a_boolean_and_its_text_are_one_slice():
    tally = metric_set({"type": "mae", "slice_by": "user"})
    for score, key in [(0.1, True), (0.2, "True"), (0.6, "TRUE")]:
        tally.update(np.array([score]), np.array([0]), pa.record_batch({"user": [key]}))
    assert tally.compute(World())[0] == pytest.approx({"mae": 0.3, "mae/user=true": 0.3})


def test_the_caller_may_reuse_its_arrays():
    tally, scores, labels = metric_set(BY_USER), np.array([0.1, 0.9]), np.array([0, 1])
    tally.update(scores, labels, pa.record_batch({"user": [1, 1]}))
    scores[:] = 0
    assert tally.compute(World())[0] == {"grouped_auc": 1.0}


def test_names_columns_and_directions():
    tally = metric_set(*ALL)
    assert tally.names == ["auc", "log_loss", "grouped_auc", "weighted"]
    assert tally.columns == ["user"]
    assert [tally.higher_is_better(name) for name in tally.names] == [True, False, True, True]
    with pytest.raises(RecError, match="Did you mean 'log_loss'"):
        tally.higher_is_better("logloss")


def test_two_metrics_cannot_share_a_name():
    with pytest.raises(RecError, match="two metrics are named 'grouped_auc'"):
        metric_set(BY_USER, {**BY_USER, "grouping_key": "item"})


def test_a_metric_that_does_not_fit_the_predictions_is_refused():
    tally = metric_set("log_loss", "auc")
    tally.check_kind("probability")
    with pytest.raises(RecError, match="'auc' needs one probability"):
        tally.check_kind("classes")


def test_a_missing_or_nested_grouping_column_is_named():
    with pytest.raises(RecError, match="no column 'user'"):
        evaluate([BY_USER], [0.5], [1])
    with pytest.raises(RecError, match="column 'user': rows cannot be grouped by values of type struct"):
        evaluate([BY_USER], [0.5], [1], [{"id": 1}])


@pytest.mark.parametrize(("scores", "labels"), [((3, 1), (3,)), ((3,), (3, 1)), ((3,), (2,))])
def test_shapes_that_would_broadcast_are_refused(scores, labels):
    with pytest.raises(ValueError, match="do not fit"):
        metric_set("log_loss").update(np.zeros(scores), np.zeros(labels), None)


def test_a_metric_needs_only_public_names():
    class WorstError(BaseMetric[float]):
        higher_is_better = False
        kinds = ("value",)

        def measure(self, predictions, labels, columns):
            return abs(predictions - labels).max()

        def merge(self, states):
            return max(states)

        def finish(self, state):
            return MetricValue(state)

    tally = MetricSet([configure(WorstError, {"type": "worst"}, Plugins())])
    tally.update(np.array([1.0, 5.0]), np.array([1.5, 2.0]), None)
    tally.update(np.array([1.0]), np.array([2.0]), None)
    assert tally.compute(World()) == ({"worst": 3.0}, [])

import math

import numpy as np
import pyarrow as pa
import pytest
from scipy import stats
from sklearn.metrics import roc_auc_score

import rec
from rec.task import as_ranking, as_truth
from rec_models.metrics.at_k import CoverageAtK
from rec_models.metrics.auc import AUC
from rec_models.metrics.grouped import NDCG, GroupedAUC
from rec_models.metrics.summed import MSE, LogLoss, NormalizedEntropy
from rec_tools.bootstrap import Bootstrap, resampling


class MeanPrediction(rec.BaseMetric):
    """As a third party might write a metric, with no weights."""

    def measure(self, predictions, labels, columns):
        return np.array([predictions.sum(), len(labels)])

    def merge(self, states):
        return np.sum(states, axis=0)

    def finish(self, state):
        return rec.MetricValue(state[0] / state[1])


class Total(MeanPrediction):
    def finish(self, state):
        return rec.MetricValue(state[0])


def estimate(metric, predictions, labels=None, columns=None, weights=None, **options):
    bootstrap = Bootstrap({"it": metric(metric.Config()) if isinstance(metric, type) else metric}, **options)
    bootstrap.add(predictions, predictions if labels is None else labels, columns, weights)
    return bootstrap.estimates()["it", None]


def width(found):
    return found.interval().high - found.interval().low


@pytest.fixture(scope="module")
def clicks():
    random = np.random.default_rng(0)
    scores = random.random(3000)
    columns = {
        "user": random.integers(300, size=3000),
        "device": random.choice(["tv", "10", "9", None], 3000),
    }
    weights = random.integers(3, size=3000).astype(float)
    return scores, (random.random(3000) < scores).astype(float), pa.record_batch(columns), weights


def test_intervals_cover_the_true_difference_where_users_have_many_rows():
    random, covered, trials = np.random.default_rng(0), 0, 400
    for _ in range(trials):
        user = np.repeat(np.arange(40), np.ceil(random.lognormal(2, 0.7, 40)).astype(int))
        columns, shared = pa.record_batch({"user": user}), 5 * random.normal(size=40)[user]
        old, new = (
            estimate(MeanPrediction, shared + random.normal(mean, size=40)[user], columns=columns, by="user")
            for mean in (0, 0.3)
        )
        interval = (new - old).interval()
        covered += interval.low <= 0.3 <= interval.high
    assert 0.93 <= covered / trials <= 0.97


def test_the_interval_of_a_mean_is_close_to_students():
    values = np.random.default_rng(0).normal(size=5000)
    found = [width(estimate(MeanPrediction, values, seed=seed)) for seed in range(20)]
    assert np.mean(found) == pytest.approx(2 * 1.96 * stats.sem(values), rel=0.05)
    assert len(set(found)) == 20
    assert width(estimate(MeanPrediction, values, seed=3)) == found[3]


def test_the_error_of_few_users_is_not_overstated():
    values, ratios = np.random.default_rng(0).normal(size=12), []
    for seed in range(40):
        found = estimate(MeanPrediction, values, seed=seed)
        if found.block_rows.max() == 1:
            ratios.append(width(found) / (2 * stats.t.ppf(0.975, 11) * stats.sem(values)))
    assert np.mean(ratios) == pytest.approx(1, abs=0.02)


def test_copies_of_a_users_rows_add_no_certainty():
    values, users = np.random.default_rng(0).normal(size=500), np.arange(500)
    once = estimate(MeanPrediction, values, columns=pa.record_batch({"user": users}), by="user")
    copies = pa.record_batch({"user": np.tile(users, 9).astype(str)})
    assert width(estimate(MeanPrediction, np.tile(values, 9), columns=copies, by="user")) == pytest.approx(
        width(once)
    )


def test_rows_without_a_user_are_resampled_one_by_one():
    values, nobody = np.arange(200.0), pa.record_batch({"user": pa.nulls(200, pa.string())})
    found = estimate(MeanPrediction, values, columns=nobody, by="user")
    assert found.interval() == estimate(MeanPrediction, values).interval()


def test_values_and_slices_are_those_of_evaluation(clicks):
    configs = {"auc": AUC.Config(slice_by="device"), "mse": MSE.Config(weighted=False)}
    bootstrap = Bootstrap({"auc": AUC(configs["auc"]), "mse": MSE(configs["mse"])}, "user")
    bootstrap.add(*clicks)
    found = bootstrap.estimates()
    scores, labels, columns, weights = clicks
    slices = [None, "device=9", "device=10", "device=tv", "device=null"]
    assert list(found) == [*(("auc", each) for each in slices), ("mse", None)]
    tv = np.array(columns["device"].to_pylist()) == "tv"
    expected = roc_auc_score(labels[tv], scores[tv], sample_weight=weights[tv])
    assert found["auc", "device=tv"].value == pytest.approx(expected)
    assert found["mse", None].value == pytest.approx(np.mean((scores - labels) ** 2))
    assert width(found["auc", "device=tv"]) > 1.5 * width(found["auc", None])


@pytest.mark.parametrize("by", ["user", None])
def test_batches_do_not_change_an_interval(clicks, by, monkeypatch):
    whole = estimate(AUC, *clicks, by=by)
    monkeypatch.setattr(resampling, "_BUFFER_BYTES", 10_000)
    monkeypatch.setattr(resampling, "_STATES_PER_MERGE", 2)
    bootstrap = Bootstrap({"auc": AUC(AUC.Config())}, by)
    for start in range(0, 3000, 250):
        bootstrap.add(*(each[start : start + 250] for each in clicks))
    assert bootstrap.estimates()["auc", None].replicates == pytest.approx(whole.replicates)


@pytest.mark.parametrize("by", [None, "device"])
@pytest.mark.parametrize(
    ("kind", "options"), [(GroupedAUC, {}), (GroupedAUC, {"weighting": "rows"}), (NDCG, {})]
)
def test_the_quick_replicates_of_grouped_metrics_are_the_plain_ones(clicks, kind, options, by, monkeypatch):
    metric = kind(kind.Config(grouping_key="user", **options))
    quick = estimate(metric, *clicks, by=by)
    monkeypatch.setattr(kind, "finish_subsets", rec.BaseMetric.finish_subsets)
    assert estimate(metric, *clicks, by=by).replicates == pytest.approx(quick.replicates, nan_ok=True)


@pytest.mark.parametrize("kind", [AUC, LogLoss, NormalizedEntropy])
@pytest.mark.parametrize("rows", [12, 3000])
def test_the_quick_replicates_of_other_metrics_are_the_plain_ones(clicks, kind, rows, monkeypatch):
    scores, labels, columns, weights = (each[:rows] for each in clicks)
    cases = [(scores.round(1), labels, columns, weights), (scores.round(1), 1 - labels)]
    cases.append((scores, np.append(0.5, labels[1:])))
    quick = [estimate(kind, *case).replicates for case in cases]
    monkeypatch.setattr(kind, "finish_subsets", rec.BaseMetric.finish_subsets)
    np.testing.assert_allclose([estimate(kind, *case).replicates for case in cases], quick, atol=1e-12)


def test_a_model_does_not_differ_from_itself(clicks):
    interval = (estimate(AUC, *clicks) - estimate(AUC, *clicks)).interval()
    assert (interval.low, interval.high) == (0, 0)


def test_there_is_no_interval_where_resampling_cannot_give_one():
    random = np.random.default_rng(0)
    scores, items = random.random(500), random.integers(20, size=(500, 10))
    for found, reason in [
        (estimate(MeanPrediction, scores[:8]), "too few users or rows to resample"),
        (estimate(AUC, scores, np.arange(500) < 2), "rests on too few"),
        (estimate(AUC, scores, np.zeros(500)), "undefined"),
        (estimate(AUC, scores[:0]), "undefined"),
        (estimate(Total, scores), "number of rows"),
        (estimate(CoverageAtK, as_ranking(items, items < 0), as_truth(np.ones(500), 5000)), "number of rows"),
    ]:
        for interval in (found.interval(), (found - found).interval()):
            assert math.isnan(interval.low)
            assert reason in interval.note


def test_bad_input_is_refused(clicks):
    with pytest.raises(rec.RecError, match="different rows"):
        estimate(MeanPrediction, clicks[0]) - estimate(MeanPrediction, clicks[0][1:])
    with pytest.raises(rec.RecError, match="no column 'usr'"):
        estimate(AUC, *clicks, by="usr")
    with pytest.raises(rec.RecError, match="more than 100 values"):
        estimate(AUC, *clicks, slice_by=["user"])
    with pytest.raises(rec.RecError, match="NaN"):
        estimate(MeanPrediction, np.array([math.nan]))

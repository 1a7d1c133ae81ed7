"""Charts of a target's scores against its labels."""

import numpy as np

from rec_tools.report.charts import Chart, Series
from rec_tools.report.targets import Array, ScoredTarget

_ROC_POINTS = 200
_BINS = 10
_MOST_CLASSES = 5


def diagnostic_charts(target: ScoredTarget) -> list[Chart]:
    rows = target.weights > 0
    scores, labels, weights = (
        target.scores[rows].astype(np.float64),
        target.labels[rows],
        target.weights[rows],
    )
    if not len(labels):
        return []
    if target.kind == "classes":
        commonest = np.argsort(-np.bincount(labels.astype(np.intp), weights), kind="stable")[:_MOST_CLASSES]
        curves = [
            _roc(f"class {each}, ", scores[:, each], labels == each, weights) for each in np.sort(commonest)
        ]
        about = "Each of the commonest classes against all others."
        is_right = scores.argmax(axis=1) == labels
        calibration = _calibration(
            scores.max(axis=1), is_right, weights, "chance of the likeliest class", "accuracy"
        )
        return [*_roc_chart(curves, about), calibration]
    if target.kind == "probability":
        curves = [_roc("", scores, labels == 1, weights)] if np.isin(labels, (0, 1)).all() else []
        about = "The nearer the top left corner, the better the ranking."
        calibration = _calibration(scores, labels, weights, "predicted chance", "observed rate")
        return [*_roc_chart(curves, about), calibration]
    return [
        _calibration(scores, labels, weights, "prediction", "mean label"),
        _errors(scores - labels, weights),
    ]


def _roc(prefix: str, scores: Array, is_positive: Array, weights: Array) -> Series | None:
    if is_positive.all() or not is_positive.any():
        return None
    order = np.argsort(-scores)
    last_of_ties = np.flatnonzero(np.diff(scores[order], append=-np.inf))
    true, false = (
        np.append(0, np.cumsum(rows[order])[last_of_ties] / rows.sum())
        for rows in (weights * is_positive, weights * ~is_positive)
    )
    # Points are spaced along the curve, not by row, since with rare positives it climbs within few rows.
    drawn = np.unique(np.searchsorted(true + false, np.linspace(0, 2, _ROC_POINTS)))
    return Series(f"{prefix}AUC {np.trapezoid(true, false):.4f}", _points(false[drawn], true[drawn]))


def _roc_chart(curves: list[Series | None], about: str) -> list[Chart]:
    series = [curve for curve in curves if curve]
    if not series:
        return []
    return [Chart("ROC", about, "false positive rate", "true positive rate", series, diagonal="chance")]


def _calibration(scores: Array, labels: Array, weights: Array, x_label: str, y_label: str) -> Chart:
    bins = np.searchsorted(_quantiles(scores, weights, np.arange(1, _BINS) / _BINS), scores)
    rows = np.bincount(bins, weights)
    predicted, observed = (
        np.bincount(bins, weights * each)[rows > 0] / rows[rows > 0] for each in (scores, labels)
    )
    series = [Series("tenths of the rows, by score", _points(predicted, observed), has_dots=True)]
    given, shown = (np.average(each, weights=weights) for each in (scores, labels))
    about = f"On average the model gives {given:.4g}, and the rows show {shown:.4g}."
    return Chart("Calibration", about, x_label, y_label, series, diagonal="perfect")


def _errors(errors: Array, weights: Array) -> Chart:
    shares = np.linspace(0.01, 0.99, 99)
    series = [Series("", _points(_quantiles(errors, weights, shares), shares))]
    (median,) = _quantiles(np.abs(errors), weights, np.array([0.5]))
    about = f"Half of the predictions lie within {median:.4g} of their label."
    return Chart("Errors", about, "prediction minus label", "share of rows below", series)


def _quantiles(values: Array, weights: Array, shares: Array) -> Array:
    """Weighted quantiles, in which each value stands at the middle of its own weight."""
    order = np.argsort(values)
    middles = np.cumsum(weights[order]) - weights[order] / 2
    return np.asarray(np.interp(shares * weights.sum(), middles, values[order]))


def _points(xs: Array, ys: Array) -> list[tuple[float, float]]:
    return list(zip(xs.tolist(), ys.tolist(), strict=True))

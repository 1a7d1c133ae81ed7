"""Comparing new rows with the statistics that an export keeps from training."""

import math
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
from pydantic import BaseModel

from rec.errors import RecError
from rec.export.histograms import (
    SCORES,
    USER_COLUMN,
    Histogram,
    Inputs,
    Reference,
    Statistics,
    Users,
    concentration,
    rows_by_user,
)
from rec.export.load import ExportedModel
from rec.io.reader import ReaderConfig
from rec.job.encoded import require_encoded_alike

THRESHOLD = 0.15
_FALSE_ALARMS = 0.01
"""The most that chance alone may take any histogram of a comparison beyond its noise."""
_SIGNALS = {
    "nulls": "nulls",
    "unknown": "unknown",
    "values": "distance",
    "lengths": "spelling",
    "initials": "spelling",
}
_BATCH_ROWS = 8192


class DriftCounts(BaseModel):
    """The histograms of some rows. Counts that were made for the same export can be added together."""

    rows: int = 0
    weight: float = 0
    """The total weight of the rows. All the rows of one user in one request weigh 1 together."""
    users: list[float] = []
    """The same weight, divided among hashes of the users."""
    histograms: dict[str, dict[str, list[float]]] = {}
    """By feature and by kind."""
    unreadable: dict[str, str] = {}
    """By feature, why it refused a value."""

    def __add__(self, other: "DriftCounts") -> "DriftCounts":
        histograms = self.histograms | other.histograms
        for name in self.histograms.keys() & other.histograms.keys():
            own, added = self.histograms[name], other.histograms[name]
            histograms[name] = {kind: np.add(own[kind], added[kind]).tolist() for kind in own}
        return DriftCounts.model_construct(
            rows=self.rows + other.rows,
            weight=self.weight + other.weight,
            users=np.add(self.users or 0, other.users or 0).tolist() if self.users or other.users else [],
            histograms=histograms,
            unreadable=other.unreadable | self.unreadable,
        )


@dataclass(frozen=True)
class DriftSignal:
    """How one aspect of a feature, or of the scores, compares with training."""

    feature: str
    signal: str
    """`nulls`, `unknown`, `distance`, `spelling` or `unreadable`."""
    distance: float
    """The Hellinger distance from training, from 0 for the same to 1 for nothing in common."""
    limit: float
    """The distance that the threshold and the noise of both samples allow."""
    moved: bool
    share: float | None = None
    """Of null rows or of unknown values."""
    usual_share: float | None = None
    note: str | None = None
    """Why the signal is not judged, or why a value cannot be read."""


class Drift:
    """Compares new rows with the training statistics that an export keeps, as `rec drift` does."""

    def __init__(self, model: ExportedModel) -> None:
        """An export without statistics is a `RecError`."""
        if model._statistics is None:
            if model.item_id_field and not model.recommend_inputs:
                raise RecError(
                    "this export has no statistics, since its model reads no column that could drift"
                )
            raise RecError(
                "this export has no statistics of its training rows",
                remedy="Make a new one with rec export, while the job's data.train can be read.",
            )
        self._model, self._inputs = model, Inputs(model)
        self._statistics = Statistics.model_validate_json(model._statistics)
        self.names = list(self._statistics.features)
        """The features and the columns of scores that are compared."""
        self._users = self._statistics.users

    def count(self, rows: pa.Table, scores: pa.Table | None = None, *, one_user: bool = False) -> DriftCounts:
        """The histograms of one request's rows, in which each user counts once.

        `scores` is what `predict` gave for them, or `recommend` if the model recommends.
        """
        clumping = 1 if one_user else concentration(self._by_user(rows), len(rows))
        return self._count(rows, scores, 1 / (1 + (len(rows) - 1) * clumping))

    def count_source(self, source: ReaderConfig, by: str | None = None) -> DriftCounts:
        """Score and count all the rows of a source. `by` names another column of users than the usual one."""
        model, inputs, users, source = self._model, self._inputs, self._statistics.users, source.up_to_now()
        if not by and not users:
            present = inputs.reader(source, inputs.plain_columns).schema.names
            by = next(filter(USER_COLUMN.fullmatch, present), None)
        self._users = Users(column=by) if by and not (users and users.column == by) else users
        reader = inputs.reader(source, list(dict.fromkeys([*inputs.plain_columns, *filter(None, [by])])))
        require_encoded_alike(model.job, model.fitted, reader)
        counts = DriftCounts()
        with closing(reader.to_batches(_BATCH_ROWS)) as batches:
            for rows in map(pa.table, batches):
                counts += self._count(rows, None, 1)
                if not counts.unreadable:
                    counts += DriftCounts(histograms=self._histograms(inputs.score(rows), 1))
        if not counts.rows:
            raise RecError("there are no rows to compare", where="the input", remedy="Point it at data.")
        return counts

    def independent_rows(self, counts: DriftCounts) -> float:
        """The effective sample size of these rows, given that the rows of one user are correlated.

        It is below the number of rows only as far as they are more concentrated on few users than in
        training.
        """
        if not self._users:
            return counts.weight
        excess = max(concentration(np.array(counts.users), counts.weight) - self._users.concentration, 0)
        # An id with more rows than any user had in training is a placeholder, and must hide nothing.
        return counts.weight / min(1 + (counts.weight - 1) * excess, self._users.most_rows or math.inf)

    def _by_user(self, rows: pa.Table) -> Histogram:
        if self._users and self._users.column in rows.column_names:
            return rows_by_user(rows[self._users.column])
        return np.zeros(0)

    def _count(self, rows: pa.Table, scores: pa.Table | None, row_weight: float) -> DriftCounts:
        lists, errors = self._inputs.lists(rows)
        if scores is not None:
            lists |= self._inputs.score_lists(scores)
        return DriftCounts.model_construct(
            rows=len(rows),
            weight=len(rows) * row_weight,
            users=(self._by_user(rows) * row_weight).tolist(),
            histograms=self._histograms(lists, row_weight),
            unreadable={name: error.what for name, error in errors.items()},
        )

    def _histograms(self, lists: dict[str, pa.Array], scale: float) -> dict[str, dict[str, list[float]]]:
        return {
            name: {
                kind: (counts * scale).tolist()
                for kind, counts in self._inputs.histograms(name, lists[name], reference.edges).items()
            }
            for name, reference in self._statistics.features.items()
            if name in lists
        }

    def compare(self, counts: DriftCounts, threshold: float = THRESHOLD) -> list[DriftSignal]:
        """The signals of each feature that has been counted, and then those of the scores."""
        features = self._statistics.features
        surprise = math.log(max(sum(len(each.counts) for each in features.values()), 1) / _FALSE_ALARMS)
        independence = self.independent_rows(counts) / counts.weight if counts.weight else 1
        found: dict[tuple[str, str], DriftSignal] = {}
        for name, reference in features.items():
            if name in counts.unreadable:
                found[name, ""] = DriftSignal(name, "unreadable", 1, 0, True, note=counts.unreadable[name])
            elif name in counts.histograms:
                signals = _signals(
                    name, reference, counts.histograms[name], independence, threshold, surprise
                )
                # Of two histograms behind one signal, that which is further beyond its limit stands.
                ordered = sorted(signals, key=lambda each: each.distance - each.limit)
                worst = {each.signal: each for each in ordered}
                found |= {(name, signal): worst[signal] for signal in _SIGNALS.values() if signal in worst}
        return list(found.values())


def _signals(
    name: str,
    reference: Reference,
    own: dict[str, list[float]],
    independence: float,
    threshold: float,
    surprise: float,
) -> Iterator[DriftSignal]:
    is_score = name.startswith(SCORES)
    for kind, seen, samples in _pairs(reference, own):
        samples = samples[samples.any(axis=1)]
        if not sum(seen) or not len(samples) or (is_score and kind == "nulls"):
            continue
        sizes, now = samples.sum(axis=1), seen / sum(seen)
        shares = samples / sizes[:, None]
        if kind == "unknown":  # Fewer unknown values than usual are no fault.
            most = max(shares[:, 1].max(), reference.fresh)
            shares = np.array([[1, 0], [1 - most, most]])
        # Anything between the training rows and the held-out rows is usual.
        usual = now.clip(shares.min(axis=0), shares.max(axis=0))
        # Only held-out rows show what scores and unknown values to expect, so their noise counts there.
        size = sizes.min() if is_score or kind == "unknown" else sizes.max()
        variance = 1 / (sum(seen) * independence) + 1 / size
        noise = _noise(int(shares.any(axis=0).sum()), variance, surprise)
        # A column that was seldom filled is near to an empty one, however much is lost with it.
        is_emptied = kind == "nulls" and not seen[0]
        distance, limit = _hellinger(now, usual), math.hypot(0 if is_emptied else threshold, noise)
        note = reference.exempt.get("distance" if _SIGNALS[kind] == "spelling" else _SIGNALS[kind])
        signal = DriftSignal(
            name, _SIGNALS[kind], distance, limit, bool(distance > limit and not note), note=note
        )
        if kind in ("nulls", "unknown"):
            usual_share = shares[-1 if kind == "unknown" else 0, 1]
            signal = replace(signal, share=float(now[1]), usual_share=float(usual_share))
        yield signal


def _pairs(reference: Reference, own: dict[str, list[float]]) -> Iterator[tuple[str, Histogram, Histogram]]:
    """Each kind of histogram, with that of the new rows and those of the export's samples."""
    for kind, counts in own.items():
        seen, samples = np.array(counts), np.array(reference.counts[kind])
        yield kind, seen, samples
        # In an amount that is mostly 0, a change of the other numbers would be lost among the zeros.
        if kind == "values" and reference.edges and 2 * samples[0].max() > samples[0].sum():
            commonest = samples[0].argmax()
            yield kind, np.delete(seen, commonest), np.delete(samples, commonest, axis=1)


def _hellinger(first: Histogram, second: Histogram) -> float:
    return float(np.sqrt(np.square(np.sqrt(first) - np.sqrt(second)).sum() / 2))


def _noise(cells: int, variance: float, surprise: float) -> float:
    """The distance that two samples of the same rows exceed with a chance of about exp(-surprise) at most.

    Their G statistic follows a chi-squared law, whose tail Laurent and Massart (2000) bound. That statistic
    is at least four times the squared distance over `variance`, which is the sum of one over each size.
    """
    freedom = max(cells - 1, 1)
    return math.sqrt((freedom + 2 * math.sqrt(freedom * surprise) + 2 * surprise) * variance / 4)

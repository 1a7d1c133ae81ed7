"""The drift signals of recent requests. A request only leaves its rows here, and a few are counted later."""

import logging
import os
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

import rec
from rec_serve.request import Rows
from rec_serve.version import Version

logger = logging.getLogger("rec.serve")

_PERIOD_SECONDS = 1800
"""The signals cover the present period and the one before."""
_REQUESTS_AT_A_TIME, _ROWS_OF_A_REQUEST = 8, 256
_SHARE_OF_TIME = 0.02


class _Request(NamedTuple):
    version: Version
    rows: Rows
    scores: pa.Table | None
    items: rec.EncodedItems | None


class DriftWatch(Collector):
    def __init__(self, shared: Path | None) -> None:
        """Workers leave their counts in a `shared` folder, so that each can show the signals of all."""
        self._shared, self._lock = shared, threading.Lock()
        self._waiting = deque[_Request](maxlen=_REQUESTS_AT_A_TIME)
        self._timer: threading.Timer | None = None
        self._pause = 1.0
        self._export_id = ""
        self._drift: rec.Drift | None = None
        self._counts: dict[int, rec.DriftCounts] = {}

    def follow(self, model: rec.ExportedModel) -> None:
        """Another export has other statistics, so its counts start from nothing."""
        if model.export_id == self._export_id:
            return
        try:
            drift = rec.Drift(model)
        except rec.RecError as error:
            logger.info("/metrics shows no drift: %s.", error.what)
            drift = None
        with self._lock:
            self._export_id, self._drift, self._counts = model.export_id, drift, {}
            self._waiting.clear()

    def note(
        self,
        version: Version,
        rows: Rows,
        scores: pa.Table | None = None,
        items: rec.EncodedItems | None = None,
    ) -> None:
        if self._drift is None or not rows.count:
            return
        self._waiting.append(_Request(version, rows, scores, items))
        if not (self._timer and self._timer.is_alive()):
            self._timer = threading.Timer(self._pause, self._count_waiting)
            self._timer.daemon = True
            self._timer.start()

    def collect(self) -> Iterator[GaugeMetricFamily]:
        if self._pause <= 1:  # Where counting is slow, it must not hold up the event loop.
            self._count_waiting()
        with self._lock:
            drift, counts = self._drift, sum(self._recent(), rec.DriftCounts())
        yield GaugeMetricFamily("rec_drift_statistics", "1 if the export has statistics.", int(bool(drift)))
        if not drift:
            return
        yield GaugeMetricFamily("rec_drift_rows", "The recent rows that were compared.", counts.rows)
        signals = drift.compare(counts)
        for name, meaning in {
            "moved": "1 if recent rows differ from training beyond the limit.",
            "distance": "The Hellinger distance of recent rows from training.",
            "limit": "The distance that the threshold and sampling noise allow.",
            "share": "The share of nulls or of unknown values in recent rows.",
            "usual_share": "That share in training.",
        }.items():
            family = GaugeMetricFamily(f"rec_drift_{name}", meaning, labels=["feature", "signal"])
            for each in signals:
                if (value := getattr(each, name)) is not None:
                    family.add_metric([each.feature, each.signal], float(value))
            yield family

    def _count_waiting(self) -> None:
        with self._lock:
            started, period = time.thread_time(), _period()
            requests = [self._waiting.popleft() for _ in range(len(self._waiting))]
            requests = [each for each in requests if each.version.model.export_id == self._export_id]
            if not (requests and self._drift):
                return
            counts = self._counts.get(period, rec.DriftCounts())
            for request in requests:
                with suppress(rec.RecError, pa.ArrowException):  # One odd request must not cost a scrape.
                    counts += _counted(self._drift, request)
            self._counts = {key: each for key, each in self._counts.items() if key == period - 1}
            self._counts[period] = counts
            if self._shared:
                with suppress(OSError):  # The next count tries again.
                    file = self._shared / f"{period}-{self._export_id}-{os.getpid()}.drift"
                    rec.write_whole(file, counts.model_dump_json())
            self._pause = min(max((time.thread_time() - started) / _SHARE_OF_TIME, 1), 30)

    def _recent(self) -> Iterator[rec.DriftCounts]:
        first = _period() - 1
        if not self._shared:
            yield from (counts for period, counts in self._counts.items() if period >= first)
            return
        for file in self._shared.glob("[0-9]*.drift"):
            period, export_id, _ = file.name.split("-")
            with suppress(FileNotFoundError):  # Another worker has removed it.
                if int(period) < first:
                    file.unlink()
                elif export_id == self._export_id:
                    yield rec.DriftCounts.model_validate_json(file.read_bytes())


def _period() -> int:
    return int(time.time() // _PERIOD_SECONDS)


def _counted(drift: rec.Drift, request: _Request) -> rec.DriftCounts:
    rows, scores, items = request.rows, request.scores, request.items
    taken = np.random.default_rng().permutation(rows.count)[:_ROWS_OF_A_REQUEST]
    columns: Mapping[str, Any] = {name: column.take(taken) for name, column in rows.columns.items()}
    shared = {name: one.take(np.zeros_like(taken)) for name, one in rows.user.items()}
    of_items = items.take(columns[items.id_column]) if items is not None else {}
    table = pa.table({**of_items, **columns, **shared} or {"": pa.nulls(len(taken))})
    if scores is not None:
        recommends = request.version.model.item_id_field
        scores = scores.filter(pc.is_in(scores["row"], pa.array(taken))) if recommends else scores.take(taken)
    return drift.count(table, scores, one_user=bool(shared))

"""What `/metrics` shows. Every label comes from the server or the model, never from a request."""

import logging
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Literal

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    multiprocess,
    values,
)

from rec_serve.drift import DriftWatch

logger = logging.getLogger("rec.serve")

_SECONDS = (0.001, 0.002, 0.003, 0.005, 0.01, 0.02, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)


class Metrics:
    def __init__(self, shared: Path | None = None) -> None:
        """Workers keep their figures in a `shared` folder, so that each can show the sums of all."""
        self.registry = CollectorRegistry()
        registry = None if shared else self.registry
        if shared:
            os.environ["PROMETHEUS_MULTIPROC_DIR"] = str(shared)
            values.ValueClass = values.MultiProcessValue()  # type: ignore[no-untyped-call]
            multiprocess.MultiProcessCollector(self.registry)  # type: ignore[no-untyped-call]
        else:
            ProcessCollector(registry=registry)
        self.drift = DriftWatch(shared)
        self.registry.register(self.drift)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"rec_{name}", meaning, labels, registry=registry)

        def gauge(name: str, meaning: str, of_workers: Literal["livesum", "livemax"]) -> Gauge:
            return Gauge(f"rec_{name}", meaning, registry=registry, multiprocess_mode=of_workers)

        self.requests = counter("requests", "Requests answered.", "endpoint", "status")
        self.seconds = Histogram(
            "rec_request_seconds", "Time to answer.", ["endpoint"], buckets=_SECONDS, registry=registry
        )
        self.queue = gauge("queue_length", "Requests being received, waiting or being scored.", "livesum")
        self.step = gauge("model_step", "The training step of the model in service.", "livemax")
        self.rejected = gauge(
            "export_rejected", "1 while a new export or table of items cannot be used.", "livemax"
        )
        self.loads = counter("model_loads", "Exports tried.", "result")
        self.increments = counter("model_increments", "Exports that were taken by their increment.")
        self.item_loads = counter("item_loads", "Changed tables of items tried.", "result")
        self._unknown_items = counter("unknown_items", "Ids that the table of items lacks.")
        self._rows = counter("rows", "Rows, items or users scored.")
        self._absent = counter("absent_columns", "Requests that never named a column.", "column")
        self._out_of_range = counter("out_of_range_ids", "Ids outside their feature's table.", "feature")
        self._values = counter(
            "feature_values", "Values of the features that can tell an unknown one.", "feature"
        )
        self._unknown = counter("unknown_values", "Values that their feature does not know.", "feature")
        self._warned: set[str] = set()
        for result in ("ok", "failed"):
            self.loads.labels(result)

    @staticmethod
    def forget(worker: int | None, shared: Path) -> None:
        """Drop the gauges of a worker that has died. Its counts stay in the sums."""
        multiprocess.mark_process_dead(worker, str(shared))  # type: ignore[no-untyped-call]

    def count_rows(self, rows: int, absent: Iterable[str]) -> None:
        self._rows.inc(rows)
        for name in absent:
            self._absent.labels(name).inc()
            self._warn_once(f"A request lacked the column {name!r}, which was taken as missing.")

    def count_out_of_range(self, counts: Mapping[str, int]) -> None:
        for name, count in counts.items():
            self._out_of_range.labels(name).inc(count)
            self._warn_once(f"An id of {name!r} lay outside its table and counted as unknown.")

    def count_unknown_values(self, counts: Mapping[str, tuple[int, int]]) -> None:
        for name, (unknown, total) in counts.items():
            self._unknown.labels(name).inc(unknown)
            self._values.labels(name).inc(total)

    def count_unknown_items(self, count: int) -> None:
        self._unknown_items.inc(count)
        self._warn_once("An id was not in the table of items, so its other columns were taken as missing.")

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            logger.warning("%s From now on, /metrics counts these.", message)

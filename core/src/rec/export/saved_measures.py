"""How an export's job was evaluated. It lies apart from `job.yaml`, since serving needs none of it."""

import json
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from rec.errors import RecError
from rec.export.format import Export
from rec.io.endpoints import uri_or_options
from rec.io.reader import ReaderConfig
from rec.io.source import resolve_source
from rec.job.dump import job_options
from rec.job.schema import Job, ModelJob
from rec.job.targets import own_metrics, read_metrics
from rec.metrics.base import MetricConfig

MEASURES = "measures.json"


def save_measures(job: Job, folder: Path) -> None:
    options = job_options(job, without={"features"})
    (folder / MEASURES).write_text(json.dumps({"metrics": options["metrics"]}), encoding="utf-8")


class SavedMeasures:
    """An export of an earlier release has none, and is measured by the usual metrics."""

    def __init__(self, job: ModelJob, export: Export) -> None:
        self._job, self._content = job, export.content(MEASURES)

    @cached_property
    def _saved(self) -> dict[str, Any]:
        saved: dict[str, Any] = json.loads(self._content or "{}")
        return saved

    def metrics_of(self, target: str, usual: Sequence[str]) -> tuple[MetricConfig, ...]:
        """The metrics that the job asked of a target, or else the `usual` ones."""
        if own := own_metrics(self._job, target):
            return tuple(own[0])
        saved = self._saved.get("metrics")
        try:
            return tuple(read_metrics(usual if saved is None else saved, self._job.registry))
        except RecError as error:
            raise RecError(
                f"the metrics of the export's job cannot be used here: {error.what}",
                remedy="Install their plugin, or name others with --metric (metrics= in Python).",
            ) from None

    def source(self, rows: Any) -> ReaderConfig:
        return resolve_source(
            uri_or_options(rows, "--input") if isinstance(rows, str) else rows, self._job.registry
        )

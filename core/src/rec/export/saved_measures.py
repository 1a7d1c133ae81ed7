"""How an export's job was evaluated. It lies apart from `job.yaml`, since serving needs none of it."""

import json
import logging
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from rec.config.base import confined_to
from rec.errors import RecError
from rec.export.format import Export
from rec.io.endpoints import uri_or_options
from rec.io.reader import ReaderConfig, columns_among
from rec.io.source import resolve_source
from rec.job.dump import as_saved
from rec.job.schema import Job, ModelJob
from rec.job.targets import own_metrics, read_metrics
from rec.metrics.base import MetricConfig

logger = logging.getLogger(__name__)

MEASURES = "measures.json"


def save_measures(job: Job, folder: Path) -> None:
    """Keep the job's metrics, and the options that describe the format of its evaluation rows."""
    saved = as_saved(job.model_dump(by_alias=True, include={"metrics"}, context={"saving": True}))
    of_blocks = (value for block in job.blocks.values() for _, value in block)
    sources = (each for each in [job.data.eval, job.data.train, *of_blocks] if isinstance(each, ReaderConfig))
    if source := next(sources, None):
        options = source.model_dump(mode="json", include={*source.format_options}, exclude_defaults=True)
        saved["reader"] = {"type": source.type, "options": options}
    (folder / MEASURES).write_text(json.dumps(saved), encoding="utf-8")


class SavedMeasures:
    """An export of an earlier release has none, and is measured by the usual metrics."""

    def __init__(self, job: ModelJob, export: Export) -> None:
        self._job, self._export, self._content = job, export, export.content(MEASURES)

    @cached_property
    def _saved(self) -> dict[str, Any]:
        saved: dict[str, Any] = json.loads(self._content or "{}")
        return saved

    def metrics_of(self, target: str, usual: Sequence[str]) -> tuple[MetricConfig, ...]:
        """The metrics that the job asked of a target, or else the `usual` ones."""
        if own := own_metrics(self._job, target):
            return tuple(own[0])
        if self._content is None and usual:
            logger.info("This older export does not record its job's metrics, so it gets the usual ones.")
        saved = self._saved.get("metrics")
        try:
            with confined_to(self._export.folder, self._export.names):
                return tuple(read_metrics(usual if saved is None else saved, self._job.registry))
        except RecError as error:
            raise RecError(
                f"the metrics of the export's job cannot be used here: {error.what}",
                remedy="Install their plugin, or name others with --metric (metrics= in Python).",
            ) from None

    def source(self, rows: Any, known: Sequence[str]) -> ReaderConfig:
        """The source of `rows`, which must have the columns `known`.

        A bare URI in which they cannot be found, such as a file without a header, is read as the job's was.
        """
        registry, reader = self._job.registry, self._saved.get("reader", {})
        rows = uri_or_options(rows, "--input") if isinstance(rows, str) else rows
        source = resolve_source(rows, registry)
        options = {key: x for key, x in reader.get("options", {}).items() if key in source.format_options}
        if not (options and isinstance(rows, str | Path | list) and source.type == reader["type"]):
            return source
        if _has_columns(source, known):
            return source
        as_job = resolve_source(options | {"uri": rows, "type": source.type}, registry)
        if not _has_columns(as_job, known):
            return source
        logger.info("The input is read with the %s of the export's job.", " and ".join(options))
        return as_job


def _has_columns(source: ReaderConfig, names: Sequence[str]) -> bool:
    with suppress(RecError):
        return len(columns_among(source, names, names)) == len(names)
    return False

"""What the exported model shows on a sample of the evaluation rows."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa

import rec
from rec_tools.report.charts import Chart
from rec_tools.report.diagnostics import diagnostic_charts
from rec_tools.report.importance import Tensors, measure_importance
from rec_tools.report.sample import READ_WHOLE_ROWS, draw_sample
from rec_tools.report.slices import Slices, sampled_slices
from rec_tools.report.targets import Array, joined, score, scored_targets

_BATCH_ROWS = 1024


@dataclass(frozen=True)
class Findings:
    """What the report shows of one target."""

    name: str
    metric: str
    higher_is_better: bool
    weight_field: str | None
    charts: list[Chart]
    importance: dict[str, float]


@dataclass(frozen=True)
class Analysis:
    source: str
    source_rows: int
    is_read_whole: bool
    rows: int
    importance_rows: int
    has_feature_blocks: bool
    targets: list[Findings]
    slices: list[Slices]


def analyse(
    job: rec.Job, model: rec.ExportedModel, source: Literal["eval", "test"], source_rows: int
) -> Analysis:
    random = np.random.default_rng(job.seed)
    # The job's own dataset reads rows and labels as evaluation reads them.
    dataset = rec.create_dataloader(job, source).dataset
    sample = draw_sample(dataset.reader, source_rows, random)
    parts: list[pa.RecordBatch] = sample.to_batches(_BATCH_ROWS)
    batches = [dataset.parse(rows) for rows in parts]

    def score_part(index: int, tensors: Tensors) -> list[Array]:
        return score(model, dataset.to_batch(parts[index], dict(tensors)))

    columns = {
        name: np.concatenate([tensors[name].numpy() for tensors in batches])
        for name in (*job.data.label_fields, *dataset.parser.sample_weight_fields)
        if name in batches[0]
    }
    targets = scored_targets(job, model, joined([score_part(*each) for each in enumerate(batches)]), columns)
    importance = measure_importance(targets, dataset.parser.specs, batches, score_part, random)
    findings = [
        Findings(
            target.name,
            target.metric_name,
            bool(target.metric.higher_is_better),
            target.weight_field,
            diagnostic_charts(target),
            {name: loss for name, loss in losses.items() if math.isfinite(loss)},
        )
        for target, losses in zip(targets, importance.by_target, strict=True)
    ]
    slices = sampled_slices(sample.drop_columns(list({*job.data.label_fields, *columns})), targets)
    is_read_whole = source_rows <= READ_WHOLE_ROWS
    return Analysis(
        source,
        source_rows,
        is_read_whole,
        len(sample),
        importance.rows,
        importance.has_blocks,
        findings,
        slices,
    )

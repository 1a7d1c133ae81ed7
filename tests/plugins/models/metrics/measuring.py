"""Metrics of plain arrays."""

import numpy as np
import pyarrow as pa

from rec.config.base import configure
from rec.metrics.evaluator import MetricSet
from rec.plugins.registry import Plugins
from rec.runtime.world import World


def metric_set(*metrics):
    plugins = Plugins()
    options = [{"type": metric} if isinstance(metric, str) else metric for metric in metrics]
    return MetricSet(
        [configure(plugins.load("rec.metrics", each["type"]), each, plugins) for each in options]
    )


def evaluate(metrics, scores, labels, users=None, batch_size=1000, world=None):
    tally = metric_set(*metrics)
    scores, labels = np.asarray(scores), np.asarray(labels)
    columns = None if users is None else pa.record_batch({"user": users})
    for start in range(0, len(labels), batch_size):
        rows = slice(start, start + batch_size)
        tally.update(scores[rows], labels[rows], None if columns is None else columns[rows])
    return tally.compute(world or World())

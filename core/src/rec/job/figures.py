"""The rows on which `rec check` shows a job's features."""

from functools import partial

from rec.job.feature_rows import FeatureRows
from rec.job.first_rows import first_rows, first_training_rows
from rec.job.parsing import feature_parser, tower_parser
from rec.job.schema import EncodeJob, Job
from rec.job.towers import sides_of

Figures = dict[str, FeatureRows]


def feature_figures(job: Job | EncodeJob, limit: int) -> Figures:
    """At most `limit` rows of each source. The job must be fitted, and hold its catalogue."""
    features = of_rows = feature_parser(job).features
    evaluated = {}
    if isinstance(job, Job) and job.retrieval:
        towers = tower_parser(job)
        features, of_rows = towers.sides.needed_by(list(sides_of(job))), towers.users.features
        items = job.catalogue.rows.slice(0, limit)
        evaluated["the catalogue"] = FeatureRows(towers.items.features, lambda _: items.to_batches())
    if job.data.eval:
        read = partial(first_rows, job, job.data.eval, limit=limit)
        evaluated = {"data.eval": FeatureRows(of_rows, read)} | evaluated
    trained = FeatureRows(features, partial(first_training_rows, job, limit=limit), training=True)
    return {"data.train": trained} | evaluated

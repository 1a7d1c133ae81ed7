"""A job's parser."""

from typing import Any

from rec.data.parser import DataParser
from rec.job.schema import FeatureJob


def feature_parser(job: FeatureJob, **options: Any) -> DataParser:
    """The parser of the job's features, with `options` for all that depends on its use."""
    return DataParser(
        job.features,
        fg_mode=job.data.fg_mode,
        fg_engine=job.data.fg_engine,
        fg_threads=job.data.fg_threads,
        fg_encoded_multival_sep=job.data.fg_encoded_multival_sep,
        fitted=job.fitted,
        **options,
    )

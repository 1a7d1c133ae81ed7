"""A job's parser."""

from typing import Any

from rec.data.towers import TowerParser
from rec.job.schema import FeatureJob, ModelJob
from rec.job.towers import sides_of
from rec.parsing.parser import DataParser


def feature_parser(job: FeatureJob, **options: Any) -> DataParser:
    """The parser of the job's features, with `options` for all that depends on its use."""
    return DataParser(job.features, **_encoding(job), **options)


def tower_parser(job: ModelJob, **options: Any) -> TowerParser:
    """Likewise, for a retrieval job."""
    return TowerParser(job.features, sides_of(job), **_encoding(job), **options)


def _encoding(job: FeatureJob) -> dict[str, Any]:
    keys = ("conventions", "fg_mode", "fg_engine", "fg_threads", "fg_encoded_multival_sep")
    return {key: getattr(job.data, key) for key in keys} | {"fitted": job.fitted}

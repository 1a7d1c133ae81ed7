"""Giving a retrieval job its catalogue, and the catalogue its vectors."""

import logging
from typing import TypeVar

import pyarrow as pa
import torch

from rec.data.catalogue import load_catalogue
from rec.data.parser import DataParser
from rec.errors import RecError
from rec.job.parsing import tower_parser
from rec.job.schema import FeatureJob, Job
from rec.model.towers import MatchNetwork

logger = logging.getLogger(__name__)

JobT = TypeVar("JobT", bound=FeatureJob)

_ITEMS_AT_A_TIME = 16384


def with_catalogue(job: JobT) -> JobT:
    """A copy of a retrieval job that holds its items. Each rank reads them for itself."""
    if not isinstance(job, Job) or not job.retrieval or job._catalogue is not None:
        return job
    copy = job.model_copy()
    towers, train = tower_parser(job), job.data.train.up_to_now()
    copy._catalogue = load_catalogue(job.retrieval, towers.item_columns, train, towers.number_columns)
    return copy


@torch.no_grad()
def catalogue_vectors(
    network: MatchNetwork, parser: DataParser, items: pa.Table, device: torch.device
) -> torch.Tensor:
    """[items, dim]. With sharded tables, every rank must call this."""
    vectors = torch.empty(0)
    for start in range(0, len(items), _ITEMS_AT_A_TIME):
        try:
            batch = parser.to_batch(parser.parse(items.slice(start, _ITEMS_AT_A_TIME)))
        except RecError as error:
            raise error.within("retrieval.items") from None
        part = network.item_vectors(batch.to(device))
        vectors = vectors if start else part.new_empty(len(items), part.shape[1])
        vectors[start : start + len(part)] = part
    return vectors

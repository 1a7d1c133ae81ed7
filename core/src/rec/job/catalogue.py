"""Giving a retrieval job its catalogue, and the catalogue its vectors."""

from collections.abc import Callable
from typing import TypeVar

import pyarrow as pa
import torch

from rec.data.catalogue import ITEMS, load_catalogue, load_items
from rec.errors import RecError
from rec.job.parsing import tower_parser
from rec.job.schema import FeatureJob, Job
from rec.model.towers import MatchNetwork
from rec.parsing.parser import DataParser

JobT = TypeVar("JobT", bound=FeatureJob)

_ITEMS_AT_A_TIME = 16384


def with_catalogue(job: JobT, earlier: pa.Table | None = None) -> JobT:
    """A copy of a retrieval job that holds its items. Each rank reads them for itself.

    Unless the job lists its items, they are the `earlier` ones and those of its training rows.
    """
    if not isinstance(job, Job) or not job.retrieval or job._catalogue is not None:
        return job
    copy = job.model_copy()
    towers, train = tower_parser(job), job.data.train.up_to_now()
    copy._catalogue = load_catalogue(
        job.retrieval, towers.item_columns, train, towers.number_columns, earlier, towers.conventions
    )
    return copy


def with_saved_catalogue(job: Job, read: Callable[[str], bytes | None]) -> Job:
    """`job` with the items that a checkpoint of its run holds. `read` gives a file of that, if it has it."""
    if not job.retrieval or job.retrieval.items or job._catalogue is not None or not (saved := read(ITEMS)):
        return job
    return with_catalogue(job, load_items(saved))


def catalogue_file(job: Job) -> dict[str, bytes]:
    """What a checkpoint must carry, by file name."""
    return {ITEMS: job.catalogue.dump()} if job.retrieval else {}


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

"""Preparing the training rows of a retrieval job: what they hold, and what its sampler may see."""

import logging
import math
import os
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rec.data.negatives import SamplingParser
from rec.data.seen import find_seen
from rec.data.towers import TowerParser
from rec.errors import RecError
from rec.io.files.reader import FileReader
from rec.io.files.scanner import DatasetScanner
from rec.io.reader import ReaderConfig, with_part
from rec.io.whole_tables import in_column, name_of, read_batches, schema_of
from rec.job.histories import item_histories
from rec.job.schema import Job
from rec.model.match import SequentialModel
from rec.parsing.labels import named_labels, read_labels
from rec.samplers.edges import Edges
from rec.samplers.hard import HardNegativeSampler
from rec.samplers.unseen import UnseenNegativeSampler

logger = logging.getLogger(__name__)

_ROWS_OF_AN_ENDLESS_SOURCE = 1_000_000
_FEWEST_PAIRS_TO_JUDGE = 10


class _Survey(NamedTuple):
    """What one pass over the training rows found."""

    positives: int = 0
    lacking: int = 0
    """How many of the positives have an item that is not in the catalogue."""
    example: Any = None
    has_negatives: bool = False


def sampling_parser(job: Job, towers: TowerParser) -> SamplingParser:
    """The parser of the training rows. Every rank reads the same rows here, and so decides alike."""
    config = job.retrieval
    assert config is not None
    _require_cut_histories(job)
    # A catalogue from the log has all its items, so there only labels need a pass.
    survey = _survey(job) if config.items or job.data.label_fields else _Survey()
    _report_lacking_items(job, survey)
    sampler = None
    if config.sampler:
        sampler = config.sampler.component(_without_held_out_rows(config.sampler, job), job.catalogue)
        if isinstance(sampler, UnseenNegativeSampler):
            _require_training_users(job, sampler.positives, "positive_edges")
            _require_no_held_out_pairs(job, sampler.positives)
        if isinstance(sampler, HardNegativeSampler):
            _require_training_users(job, sampler.hard_edges, "hard_edges")
    # An endless source may bring a label of 0 at any time.
    has_negatives = survey.has_negatives or bool(job.data.label_fields and job.data.train.is_endless)
    learns_history = config.positive_histories or not has_negatives
    if issubclass(job.model.component, SequentialModel) and not learns_history:
        logger.info(
            "Labels can be 0, so the model learns only each row's own item, not the steps of its history. "
            "If the histories hold only positives, set retrieval.positive_histories."
        )
    return SamplingParser(
        towers, config, job.catalogue, sampler, learns_history=learns_history, warns=not survey.lacking
    )


def _require_cut_histories(job: Job) -> None:
    if job.data.fg_mode not in ("dag", "normal") or not (histories := item_histories(job)):
        return
    source = job.data.train.up_to_now()
    with closing(read_batches(source, list(histories))) as batches:
        rows = next(batches, None)
    if rows is None:
        return
    for name, delimiter in histories.items():
        if not pa.types.is_nested(rows[name].type):
            with in_column(name_of(source), name):
                find_seen(job.catalogue.index, rows[name][:1024], delimiter)


def _survey(job: Job) -> _Survey:
    catalogue, source = job.catalogue, job.data.train.up_to_now()
    limit = _ROWS_OF_AN_ENDLESS_SOURCE if job.data.train.is_endless else math.inf
    counts, total, positives, lacking, example = np.zeros(len(catalogue)), 0, 0, 0, None
    labels = job.data.label_fields[:1]
    numbers = [] if job.data.fg_encoded_multival_sep == "," else labels - job.data.label_values.keys()
    with closing(read_batches(source, [catalogue.id_field, *labels], numbers)) as batches:
        for rows in batches:
            with in_column(name_of(source), catalogue.id_field):
                places = catalogue.index.find(rows[catalogue.id_field])
            is_positive = _are_positive(job, source, rows)
            if len(unknown := np.flatnonzero(is_positive & (places < 0))) and not lacking:
                example = rows[catalogue.id_field][int(unknown[0])].as_py()
            np.add.at(counts, places[places >= 0], 1.0)
            total, positives, lacking = (
                total + len(rows),
                positives + is_positive.sum(),
                lacking + len(unknown),
            )
            if total >= limit:
                break
        else:
            catalogue.counts = counts  # This saves the catalogue a pass of its own.
    return _Survey(int(positives), lacking, example, bool(positives < total))


def _are_positive(job: Job, source: ReaderConfig, rows: pa.RecordBatch) -> NDArray[np.bool_]:
    if not job.data.label_fields:
        return np.ones(len(rows), bool)
    name, conventions = job.data.label_fields[0], job.catalogue.index.conventions
    with in_column(name_of(source), name):
        values = job.data.label_values.get(name)
        column = named_labels(rows[name], values, conventions) if values else rows[name]
        labels, lengths = read_labels(column, job.data.fg_encoded_multival_sep, conventions)
        if lengths is not None:
            remedy = "Name another column in data.label_fields."
            raise RecError("the labels are lists, and this model takes one per row", remedy=remedy)
    return np.asarray(labels > 0)


def _report_lacking_items(job: Job, survey: _Survey) -> None:
    what = (
        f"the items of {survey.lacking:,} of {survey.positives:,} training rows are not in the catalogue, "
        f"such as {survey.example!r}"
    )
    if 2 * survey.lacking > survey.positives:
        remedy = f"List every item, with the id that it has in data.train's {job.catalogue.id_field!r}."
        raise RecError(what, where="retrieval.items", remedy=remedy)
    if survey.lacking:
        logger.warning("%s%s. Those rows are left out of the loss.", what[0].upper(), what[1:])


def _without_held_out_rows(sampler: Any, job: Job) -> Any:
    """The sampler's options, in which a source that shares files with `data.train` shares its holdout."""
    if not (part := job.data.train._part):
        return sampler
    training = _files_of(job.data.train)
    return sampler.model_copy(
        update={
            key: with_part(source, part)
            for key, source in sampler
            if isinstance(source, ReaderConfig) and training & _files_of(source)
        }
    )


def _files_of(source: ReaderConfig) -> set[str]:
    if not issubclass(source.component, FileReader):
        return {uri.partition("?")[0] for uri in source.uri}
    uris = (file.uri.removeprefix("file://") for file in DatasetScanner(source.uri).scan())
    return {uri if "://" in uri else os.path.realpath(uri) for uri in uris}


def _require_training_users(job: Job, edges: Edges, key: str) -> None:
    """Refuse edges that could have no effect. An endless source may still bring their users."""
    source, user, example = job.data.train, job.catalogue.user_id_field or "", None
    if source.is_endless or user not in schema_of(source, [user]).names:
        return
    with closing(read_batches(source, [user])) as batches:
        for rows in batches:
            with in_column(name_of(source), user):
                if (edges.users.find(rows[user]) >= 0).any():
                    return
            example = rows[user][0].as_py() if len(rows) else example
    if example is not None:
        raise RecError(
            f"no user of data.train, such as {example!r}, has one of these edges",
            where=f"retrieval.sampler.{key}",
            remedy=f"Give the edges' users the ids that they have in data.train's {user!r}.",
        )


def _require_no_held_out_pairs(job: Job, edges: Edges) -> None:
    """An item that is never a negative for its user scores high, so such edges give the answers away."""
    measured = {key: rows for key in ("eval", "test") if (rows := getattr(job.data, key))}
    pairs = {key: _pairs(job, rows, edges) for key, rows in measured.items()}
    if not any(np.isin(each, edges.keys).any() for each in pairs.values()):
        return
    trained = _pairs(job, job.data.train.up_to_now(), edges)
    for key, each in pairs.items():
        # The edges of a user who has no training row are never used.
        new = each[~np.isin(each, trained) & np.isin(each // edges.item_count, trained // edges.item_count)]
        # Users do come back to items, but not nearly all of the time.
        if (known := int(np.isin(new, edges.keys).sum())) >= max(_FEWEST_PAIRS_TO_JUDGE, 0.9 * len(new)):
            raise RecError(
                f"these edges hold {known:,} of the {len(new):,} pairs of user and item that only data.{key} "
                "has, so training would know the answers",
                where="retrieval.sampler.positive_edges",
                remedy="Make the edges from the training rows alone, or give the source of data.train here.",
            )


def _pairs(job: Job, source: ReaderConfig, edges: Edges) -> NDArray[np.int64]:
    """The distinct positive pairs of a source whose users have edges, numbered as the edges are."""
    catalogue, found = job.catalogue, [np.empty(0, np.int64)]
    user, item = catalogue.user_id_field or "", catalogue.id_field
    assert job.retrieval is not None
    if user not in schema_of(source, [user, item]).names:
        return found[0]
    for rows in read_batches(source, [user, item, *job.data.label_fields[:1]]):
        rows = rows.filter(_are_positive(job, source, rows))
        with in_column(name_of(source), item):
            items = catalogue.index.find_lists(rows[item], job.retrieval.item_id_delim)
        with in_column(name_of(source), user):
            users = edges.users.find(rows[user]).repeat(items.lengths)
        found.append(np.unique((users * edges.item_count + items.values)[(users >= 0) & (items.values >= 0)]))
    return np.unique(np.concatenate(found))

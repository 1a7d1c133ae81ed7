"""Preparing the training rows of a retrieval job: what they hold, and what its sampler may see."""

import logging
from contextlib import closing
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rec import Catalogue, ReaderConfig, RecError
from rec.task import (
    in_column,
    name_of,
    parser_options,
    read_batches,
    schema_of,
)
from rec_models.retrieval.parsers import SamplingParser
from rec_models.retrieval.samplers.edges import Edges
from rec_models.retrieval.samplers.hard import HardNegativeSampler
from rec_models.retrieval.samplers.unseen import UnseenNegativeSampler
from rec_models.retrieval.seen import find_seen
from rec_models.retrieval.sides import item_histories
from rec_models.retrieval.survey import Survey, are_positive

if TYPE_CHECKING:
    from rec_models.retrieval.towers import RetrievalTask

logger = logging.getLogger(__name__)

_FEWEST_PAIRS_TO_JUDGE = 10


def sampling_parser(task: "RetrievalTask") -> SamplingParser:
    """The parser of the training rows. Every rank reads the same rows here, and so decides alike."""
    job, config, catalogue, survey = task.job, task.config, task.catalogue, task.survey
    if config.own_item_features == "catalogue":
        report_lacking_items(catalogue, survey)
    sampler = None
    if config.sampler:
        sources = {
            key: task.without_held_out_rows(each)
            for key, each in config.sampler
            if isinstance(each, ReaderConfig)
        }
        sampler = config.sampler.component(config.sampler.model_copy(update=sources), catalogue)
        if isinstance(sampler, UnseenNegativeSampler):
            _require_training_users(job, catalogue, sampler.positives, "positive_edges")
            _require_no_held_out_pairs(job, catalogue, sampler.positives)
        if isinstance(sampler, HardNegativeSampler):
            _require_training_users(job, catalogue, sampler.hard_edges, "hard_edges")
    # An endless source may bring a label of 0 at any time.
    has_negatives = survey.has_negatives or bool(job.data.label_fields and job.data.train.is_endless)
    learns_history = config.positive_histories or not has_negatives
    if task.learned_history and not learns_history:
        logger.info(
            "Labels can be 0, so the model learns only each row's own item, not the steps of its history. "
            "If the histories hold only positives, set retrieval.positive_histories."
        )
    options = parser_options(job, task.fitted) | task.options_for("train")
    return SamplingParser(
        job.features,
        task.sides,
        config,
        catalogue,
        sampler,
        learns_history=learns_history,
        warns=not survey.lacking,
        **options,
    )


def require_cut_histories(task: "RetrievalTask") -> None:
    """Refuse histories in the first training rows whose items are separated by another character."""
    if task.job.data.fg_mode not in ("dag", "normal") or not (
        histories := item_histories(task.job, task.sides)
    ):
        return
    source = task.job.data.train.up_to_now()
    with closing(read_batches(source, list(histories))) as batches:
        rows = next(batches, None)
    if rows is None:
        return
    for name, delimiter in histories.items():
        if not pa.types.is_nested(rows[name].type):
            with in_column(name_of(source), name):
                find_seen(task.catalogue.index, rows[name][:1024], delimiter)


def report_lacking_items(catalogue: Catalogue, survey: Survey) -> None:
    what = (
        f"the items of {survey.lacking:,} of {survey.positives:,} training rows are not in the catalogue, "
        f"such as {survey.example!r}"
    )
    if 2 * survey.lacking > survey.positives:
        remedy = f"List every item, with the id that it has in data.train's {catalogue.id_field!r}."
        raise RecError(what, where="retrieval.items", remedy=remedy)
    if survey.lacking:
        logger.warning("%s%s. Those rows are left out of the loss.", what[0].upper(), what[1:])


def _require_training_users(job: Any, catalogue: Catalogue, edges: Edges, key: str) -> None:
    """Refuse edges that could have no effect. An endless source may still bring their users."""
    source, user, example = job.data.train, catalogue.user_id_field or "", None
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


def _require_no_held_out_pairs(job: Any, catalogue: Catalogue, edges: Edges) -> None:
    """An item that is never a negative for its user scores high, so such edges give the answers away."""
    measured = {key: rows for key in ("eval", "test") if (rows := getattr(job.data, key))}
    pairs = {key: _pairs(job, catalogue, rows, edges) for key, rows in measured.items()}
    if not any(np.isin(each, edges.keys).any() for each in pairs.values()):
        return
    trained = _pairs(job, catalogue, job.data.train.up_to_now(), edges)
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


def _pairs(job: Any, catalogue: Catalogue, source: ReaderConfig, edges: Edges) -> NDArray[np.int64]:
    """The distinct positive pairs of a source whose users have edges, numbered as the edges are."""
    found, delimiter = [np.empty(0, np.int64)], job.retrieval.item_id_delim
    user, item = catalogue.user_id_field or "", catalogue.id_field
    if user not in schema_of(source, [user, item]).names:
        return found[0]
    for rows in read_batches(source, [user, item, *job.data.label_fields[:1]]):
        rows = rows.filter(are_positive(job, source, rows))
        with in_column(name_of(source), item):
            items = catalogue.index.find_lists(rows[item], delimiter)
        with in_column(name_of(source), user):
            users = edges.users.find(rows[user]).repeat(items.lengths)
        found.append(np.unique((users * edges.item_count + items.values)[(users >= 0) & (items.values >= 0)]))
    return np.unique(np.concatenate(found))

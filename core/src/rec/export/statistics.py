"""Taking the statistics that an export keeps, from samples of the training rows and the held-out rows."""

import logging
import re
from collections import Counter
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from numpy.typing import NDArray

from rec.errors import RecError, Stopped
from rec.export.format import JOB, MANIFEST, STATISTICS, Export, Manifest, checksum_of
from rec.export.histograms import (
    SCORES,
    USER_COLUMN,
    Inputs,
    Lists,
    Reference,
    Statistics,
    Users,
    concentration,
    rows_by_user,
)
from rec.export.load import ExportedModel
from rec.export.saved_measures import MEASURES
from rec.features.types.time import TimeFeature
from rec.io.files.reader import FileReader
from rec.io.reader import BaseReader, ReaderConfig
from rec.job.schema import Job
from rec.runtime.stopping import interruptible

if TYPE_CHECKING:
    from rec.task.base import BaseTask

logger = logging.getLogger(__name__)

_SAMPLE_ROWS, _SCORED_ROWS = 8192, 2048
_SAMPLE_BYTES, _READ_BYTES = 4 << 20, 48 << 20
_STRETCHES, _STRETCHES_OF_SERVICE = 64, 8

_CLOCK_COLUMN = re.compile(
    r"(?i)((event|request|log)_?)?(time|ts|dt|date|datetime|hour|day|weekday|dow|week|month|year)(_of_\w+)?"
    r"|.*(timestamp|_date|_ts|_at)"
)
_UNIX_TIMES = [(6e8 * unit, 4e9 * unit) for unit in (1, 1e3, 1e6, 1e9)]
"""From 1989 to 2096, in seconds and in the smaller units."""


class _Sample(NamedTuple):
    rows: pa.Table
    """In random order."""
    source_rows: float
    """About how many rows it stands for."""


def statistics_of(
    task: "BaseTask", export: Export, replaced: Path, source_changes: Callable[[], list[str]]
) -> bytes | None:
    """The statistics for a new export. It has none if its rows cannot be read, or have changed."""
    if kept := _statistics_of_same_model(export.manifest, replaced):
        return kept
    if not (source := task.training_source):
        return None
    try:
        if changes := source_changes():
            raise RecError(f"The rows are no longer those of the training ({changes[0]}).")
        with torch.random.fork_rng(devices=[]):  # A run may go on training.
            opener = task.job.task_class(task.job)
            opener.restore(export.content)
            model = opener.open(export)
            statistics = interruptible(lambda: _measure(model, task.job, source))
    except (RecError, OSError) as error:
        logger.warning("The export has no statistics for rec drift. %s", " ".join(str(error).split()))
        return None
    if isinstance(statistics, Stopped):  # A source that does not answer must not hold up a stop.
        logger.warning("The export has no statistics for rec drift, since the run was asked to stop.")
        return None
    return statistics.model_dump_json(exclude_defaults=True).encode() if statistics else None


def _statistics_of_same_model(new: Manifest, folder: Path) -> bytes | None:
    """Those of an earlier export of the same weights, as the rows may have changed or gone since."""

    def model_of(manifest: Manifest) -> tuple[int, dict[str, str]]:
        others = {JOB, MEASURES, STATISTICS, *(table.file for table in manifest.tables.values())}
        others |= {manifest.network.file} if manifest.network else set()
        return manifest.step, {name: each for name, each in manifest.checksums.items() if name not in others}

    with suppress(OSError, ValueError):
        old = Manifest.model_validate_json((folder / MANIFEST).read_bytes())
        if model_of(old) == model_of(new) and old.checksums.get(STATISTICS) == checksum_of(
            folder / STATISTICS
        ):
            return (folder / STATISTICS).read_bytes()
    return None


def _measure(model: ExportedModel, job: Job, source: ReaderConfig) -> Statistics | None:
    if not (model.schema.names or model.item_id_field):
        return None
    model.on_unknown, model.on_out_of_range = lambda counts: None, lambda counts: None
    inputs = Inputs(model)
    trained, held_out = _samples(inputs, source.already_read()), _samples(inputs, job.data.eval)
    if not (samples := [*trained, *held_out]):
        logger.info("The export has no statistics for rec drift: the sources gave no rows that it reads.")
        return None
    found = [_lists(inputs, sample.rows) for sample in samples]
    features = {}
    for name in dict.fromkeys(name for lists in found for name in lists):
        own = [lists[name] for lists in found if name in lists]
        features[name] = reference = _reference(inputs, name, own, _follows_clock(inputs, job, name))
        if name.startswith(SCORES) and not (held_out and name in found[-1]):
            reference.exempt = {"distance": "the job had no held-out rows to score"}
        elif not held_out and "unknown" in reference.counts:
            # An id that a sample holds once is as likely as one that it lacks (Good, 1953).
            counts = np.asarray(pc.value_counts(own[0].flatten()).field("counts"))
            reference.fresh = float(np.count_nonzero(counts == 1) / max(counts.sum(), 1))
    return Statistics(features=features, users=_users(model, inputs, samples[: len(trained) or None]))


def _lists(inputs: Inputs, rows: pa.Table) -> Lists:
    lists, errors = inputs.lists(rows)
    for error in errors.values():
        raise error
    return lists | inputs.score(rows[:_SCORED_ROWS])


def _reference(inputs: Inputs, name: str, samples: list[pa.LargeListArray], follows_clock: bool) -> Reference:
    reference = Reference()
    if pa.types.is_floating(samples[0].type.value_type):
        numbers = np.concatenate([np.asarray(lists.flatten(), np.float64) for lists in samples])
        reference.edges = _edges(numbers[np.isfinite(numbers)])
    if follows_clock and len(reference.edges or ()) != 2:
        reference.exempt = dict.fromkeys(["unknown", "distance"], "it follows the clock")
    for lists in samples:
        for kind, counts in inputs.histograms(name, lists, reference.edges).items():
            reference.counts.setdefault(kind, []).append(counts.round(2).tolist())
    return reference


def _edges(numbers: NDArray[Any]) -> list[float]:
    """Cuts near the deciles, and beyond both ends. They lie between the numbers, and so quote none."""
    if not len(numbers):
        return []
    low, high = np.quantile(numbers, [0.01, 0.99])
    for earliest, latest in _UNIX_TIMES:
        if earliest < low and high < latest:  # Later times are expected, but another unit is not.
            return [earliest, latest]
    distinct = np.unique(numbers)
    # Where most rows have one value, the deciles alone would say nothing of the others.
    marks = np.append(np.quantile(numbers, np.arange(1, 10) / 10), np.quantile(distinct, [0.25, 0.5, 0.75]))
    above = np.unique(np.searchsorted(distinct, marks, side="right").clip(max=len(distinct) - 1))
    above = above[above > 0]
    margin = (high - low or abs(high) or 1) * 0.618
    cuts = [low - margin, *(0.618 * distinct[above - 1] + 0.382 * distinct[above]), high + margin]
    return sorted({float(np.float32(cut)) for cut in cuts})


def _follows_clock(inputs: Inputs, job: Job, name: str) -> bool:
    """Whether new rows are bound to differ in this feature, as one day's rows do in their weekday."""
    feature, holdout = inputs.features.get(name), job.data.holdout
    columns = [source.column for source in feature.inputs] if feature else [name]
    times = holdout.by if holdout and not (holdout.fraction or holdout.test_fraction) else []
    return isinstance(feature, TimeFeature) or any(
        column in times or _CLOCK_COLUMN.fullmatch(column) for column in columns
    )


def _users(model: ExportedModel, inputs: Inputs, samples: list[_Sample]) -> Users | None:
    """The users' column is known by the model or by its name, or else is their id with the most values."""
    present = samples[0].rows.column_names
    named = [name for name in present if name == model.user_id_field or USER_COLUMN.fullmatch(name)]
    ids = [
        feature.inputs[0].column
        for feature in inputs.features.values()
        if feature.spec.is_user and feature.passes_input_through and not feature.gives_numbers
        if not feature.spec.is_sequence and not feature.is_weighted
    ]
    rows, found = sum(len(sample.rows) for sample in samples), []
    scale = sum(sample.source_rows for sample in samples) / rows
    for name in named or [name for name in ids if name in present]:
        counts = np.sum([rows_by_user(sample.rows[name]) for sample in samples], axis=0)
        if np.count_nonzero(counts) > (0 if named else 100):
            most_rows = counts.max() * scale
            found.append(Users(column=name, concentration=concentration(counts, rows), most_rows=most_rows))
    return min(found, key=lambda users: users.concentration, default=None)


def _samples(inputs: Inputs, source: ReaderConfig | None) -> list[_Sample]:
    if source is None or not inputs.columns or (source := source.up_to_now()).is_endless:
        return []
    plain = inputs.plain_columns
    if plain:  # A model may learn from pairs, and yet recommend from histories.
        present = source.component(source, columns=inputs.parser.columns, text_columns=plain).schema.names
        plain = [name for name in plain if name in present]
    return _draw(inputs.reader(source, plain)) if plain or inputs.parser.columns else []


def _draw(reader: BaseReader) -> list[_Sample]:
    """A fair sample, for which a large source is read only in evenly spaced stretches.

    Such stretches of a sorted source are a rough picture of it, so alternate ones make two samples, whose
    difference shows how rough.
    """
    # Each split of a service costs a connection.
    parts = _STRETCHES if isinstance(reader, FileReader) else _STRETCHES_OF_SERVICE
    splits, random = reader.make_plan(parts).splits, np.random.default_rng(0)
    if not splits:
        return []
    sizes = np.array([max(split.size, 1) for split in splits])
    shares = dict(enumerate(sizes / sizes.sum()))
    if len(splits) > _STRETCHES:
        marks = np.searchsorted(sizes.cumsum(), (np.arange(_STRETCHES) + 0.5) / _STRETCHES * sizes.sum())
        shares = {index: count / _STRETCHES for index, count in Counter(marks.tolist()).items()}
    is_whole, stretches = len(shares) == len(splits), []
    for index, share in shares.items():
        batches, room = [], _READ_BYTES * share
        with closing(reader.read_chunks(splits[index], None)) as chunks:
            for chunk in filter(None, chunks):
                if room < 0:
                    is_whole = False
                    break
                batches.append(chunk.rows)
                room -= chunk.rows.nbytes
        if len(rows := pa.Table.from_batches(batches, reader.selected_schema)):
            # The sizes of splits say little of how many rows a holdout leaves in each.
            stands_for = max(len(rows), splits[index].rows or 0) if room < 0 else len(rows)
            most = min(_SAMPLE_ROWS, _SAMPLE_BYTES * len(rows) // max(rows.nbytes, 1) + 1, len(rows))
            drawn = random.choice(len(rows), min(most, int(8 * most * share) + 1), replace=False)
            stretches.append(_Sample(rows.take(drawn), stands_for * share * sizes.sum() / sizes[index]))
    groups = [stretches] if is_whole else [stretches[::2], stretches[1::2]]
    return [_merged(group, random) for group in groups if group]


def _merged(stretches: list[_Sample], random: np.random.Generator) -> _Sample:
    """Each stretch gives rows in proportion to those that it stands for."""
    total = sum(each.source_rows for each in stretches)
    row_bytes = sum(each.rows.nbytes for each in stretches) / sum(len(each.rows) for each in stretches)
    rate = min(_SAMPLE_ROWS, _SAMPLE_BYTES / max(row_bytes, 1)) / total
    rate = min(rate, *(len(each.rows) / each.source_rows for each in stretches))
    rows = pa.concat_tables(each.rows[: max(round(rate * each.source_rows), 1)] for each in stretches)
    return _Sample(rows.take(random.permutation(len(rows))), total)

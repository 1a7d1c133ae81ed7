"""Keeping rows that saved weights were trained on out of their measurement."""

from collections.abc import Collection
from contextlib import closing
from functools import partial

from rec.checkpoint.checkpoint import Checkpoint
from rec.checkpoint.sources import EVAL, TEST, TRAIN, Sources
from rec.errors import RecError
from rec.io.files.reader import FileReader
from rec.io.holdout import Holdout, Part
from rec.io.reader import ReaderConfig
from rec.job.schema import Job
from rec.runtime.world import World


def require_unlearned(
    job: Job, earlier: Checkpoint, world: World, keys: Collection[str] = (EVAL, TEST)
) -> None:
    """Refuse sources among `keys` that hold training rows of `earlier`, unless that is plainly meant."""
    if not (trained := earlier.state.files.get(TRAIN)):
        return
    options = earlier.job["data"]["holdout"]
    holdout = Holdout.model_validate(options) if options else None
    learned = set(trained.fingerprints.values())

    def check(key: str, source: ReaderConfig) -> None:
        if file := _file_with_learned_rows(source, learned, holdout):
            raise RecError(
                f"the weights in {earlier.where} were trained on rows of {file}, so the metrics would "
                "describe rows that the model has seen",
                where=key,
                remedy="Measure on later files, or on rows that the earlier run held out too.",
            )

    for key, source in {EVAL: job.data.eval, TEST: job.data.test}.items():
        if key not in keys or not source or (source._part and source._part.holdout == holdout):
            continue
        if not source._part:
            files = Sources(job, world).files(key)[key]
            if learned.isdisjoint(files.fingerprints.values()):
                continue
            # To name the very same source for training and for measuring is a choice, now or then.
            then = earlier.state.files.get(key)
            if then and not holdout and files.has_content_of(then) and then.has_content_of(trained):
                continue
            if files.has_content_of(Sources(job, world).files(TRAIN)[TRAIN]):
                continue
        world.from_leader(partial(check, key, source))


def _file_with_learned_rows(source: ReaderConfig, learned: set[str], holdout: Holdout | None) -> str | None:
    """`learned` has the fingerprints of the training files, of which `holdout` set some rows aside."""
    if source.component.has_snapshots:
        return _table_file_with_learned_rows(source, learned, holdout)
    if source.is_endless or not issubclass(source.component, FileReader):
        return None
    whole = source.component(source)
    contents = whole.contents()
    columns = holdout.by if holdout else whole.schema.names[:1]
    for file in (file for file in whole.files if contents[file.uri] in learned):
        reader = source.component(source, columns=columns, text_columns=columns)
        reader.files = [file]
        with closing(reader.to_batches(65536)) as batches:
            if any(len(Part(holdout, "train").of(rows) if holdout else rows) for rows in batches):
                return str(file.uri)
    return None


def _table_file_with_learned_rows(
    source: ReaderConfig, learned: set[str], holdout: Holdout | None
) -> str | None:
    columns = holdout.by if holdout else source.component(source).schema.names[:1]
    reader = source.component(source, columns=columns, text_columns=columns)
    contents = reader.contents()
    for split in (split for split in reader.make_plan(1).splits if contents.get(split.origin) in learned):
        with closing(reader.read_chunks(split, None)) as chunks:
            if any(len(Part(holdout, "train").of(rows) if holdout else rows) for rows, _ in chunks):
                return str(split.origin)
    return None

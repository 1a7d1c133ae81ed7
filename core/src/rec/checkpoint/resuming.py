"""Whether a job may go on from, or make use of, the checkpoints that it finds."""

import logging
from contextlib import ExitStack, suppress
from pathlib import Path

from rec.checkpoint.checkpoint import Checkpoint
from rec.checkpoint.model_dir import ModelDir
from rec.checkpoint.snapshots import pinning
from rec.checkpoint.sources import EVAL, TEST, TRAIN, Sources
from rec.checkpoint.state import RunState
from rec.checkpoint.store import CheckpointStore
from rec.errors import RecError
from rec.export.format import read_manifest
from rec.io.frames import is_stored_frame
from rec.job.compare import PLUGIN_CODE, job_record, plugin_checksums, require_resumable, require_same_job
from rec.job.schema import Job
from rec.plugins.classes import stored_class_name
from rec.runtime.world import World

logger = logging.getLogger(__name__)

_FILES_SHOWN = 10


def find_start(store: CheckpointStore, world: World, held: ExitStack) -> Checkpoint | None:
    """The checkpoint that a run of `store.job` goes on from, if any. `held` keeps the run's tables pinned."""
    is_mended = False
    while (start := store.newest()) and start.state.met_bad_row and not _can_go_on(start, store.job, world):
        # Mending the row moves the rows after it, and the mended run should be as if it had never failed.
        logger.warning(
            "Step %d was saved when a training row could not be read. The job or its files have changed "
            "since, so the run goes back to the save before it, or to its start.",
            start.state.step,
        )
        store.pass_over(start)
        is_mended = True
    if start:
        store.require_own(start)
    held.enter_context(pinning(store.job, start.state if start and not is_mended else None, world))
    if start:
        _require_resumable(start, store.job, world)
    return start


def require_same_code(checkpoint: Checkpoint, job: Job) -> None:
    """Refuse weights whose model, features or loss come from a local plugin that was edited since."""
    needed, trained_with = plugin_checksums(job), checkpoint.job.get(PLUGIN_CODE)
    if needed and trained_with is None:
        trained_with = _exported_code(ModelDir(job).export)
    for file, checksum in needed.items():
        if trained_with and checksum not in trained_with:
            if name := stored_class_name(file):
                raise RecError(
                    f"these weights were not trained by the class {name} as it is now",
                    where=job.model_dir,
                    remedy="Undo the change to the class or to what it uses, or train in another model_dir.",
                )
            raise RecError(
                f"this plugin has been edited since it trained the weights in {job.model_dir}",
                where=file,
                remedy="Put it back as it was (an export holds a copy under plugins/). To train the edited "
                "code, use another model_dir, with this one as train.warm_start.",
            )


def require_same_files(state: RunState, job: Job, world: World) -> None:
    """Refuse a run whose weights or metrics come from files that are no longer the job's."""
    sources = Sources(job, world)
    keys = sources.training_keys
    if job.data.eval and not state.is_measured:
        # Its last evaluation failed, so its rows may have been mended. A holdout's lie in data.train.
        keys = [key for key in keys if key != TRAIN or state.parts or job.data.eval.uri != job.data.train.uri]
    else:
        keys.append(EVAL)
        if job.data.test and TEST in state.files and state.files[TEST].uri == sources.uri_of(TEST):
            keys.append(TEST)
    if changes := sources.changes(state.files, keys):
        more = [f"and {len(changes) - _FILES_SHOWN:,} more"] if len(changes) > _FILES_SHOWN else []
        limit = "num_steps" if state.step >= (job.train.num_steps or state.step + 1) else "num_epochs"
        limit = "early_stopping.patience" if state.should_stop_early(job.train) else limit
        # A run that ended within an epoch can go on only through the files of that epoch.
        longer = f"raise train.{limit}, or " if state.position is None else ""
        how = f"{longer}train in another model_dir with this one as train.warm_start"
        how = "train in another model_dir" if state.parts else how
        what = "has finished" if state.is_finished(job.train) else "was begun"
        raise RecError(
            "\n    ".join([f"this run {what}, on other files:", *changes[:_FILES_SHOWN], *more]),
            where=job.model_dir,
            remedy=f"To learn from the present files, {how}. To measure these weights on them, use rec eval.",
        )


def _require_resumable(start: Checkpoint, job: Job, world: World) -> None:
    moved = Sources(job, world).moved(start.state.files)
    _require_same_frames(start.state, Sources(job, world), moved, job.model_dir)
    require_resumable(start.job, job, moved=moved, has_evaluated=start.state.latest is not None)
    require_same_code(start, job)
    if start.state.parts:
        require_same_job(start.job, job, moved=moved)
        if not start.state.is_complete:
            require_same_files(start.state, job, world)


def _require_same_frames(state: RunState, sources: Sources, moved: list[str], model_dir: str) -> None:
    """A job names another file on purpose, but a frame may have changed without its user's knowledge."""
    for key in sources.training_keys:
        then, now = state.files[key].uri if key in state.files else [], sources.uri_of(key)
        are_frames = any(map(is_stored_frame, then)) and any(map(is_stored_frame, now))
        if are_frames and then != now and key not in moved:
            raise RecError(
                f"this run has learned from other rows than those of the frame in {key}",
                where=model_dir,
                remedy="Load the job with the earlier rows, or train in another model_dir.",
            )


def _can_go_on(start: Checkpoint, job: Job, world: World) -> bool:
    try:
        _require_resumable(start, job, world)
    except RecError:
        return False
    then, now = (record["data"]["train"] | {"uri": None} for record in (start.job, job_record(job)))
    return bool(then == now) and not Sources(job, world).changes(start.state.files, [TRAIN])


def _exported_code(export: Path) -> list[str]:
    """A checkpoint may hold no record of its plugins, but the run's export has copies of them."""
    with suppress(RecError):
        manifest = read_manifest(export)
        return [manifest.checksums[file] for file in manifest.plugins]
    return []

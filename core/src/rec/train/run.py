"""What the commands do with a whole job: train, evaluate, export."""

import gc
import logging
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import torch

from rec.checkpoint.checkpoint import Checkpoint
from rec.checkpoint.model_dir import ModelDir
from rec.checkpoint.resuming import find_start, require_same_code, require_same_files
from rec.checkpoint.sources import EVAL, TEST, TRAIN, Sources
from rec.checkpoint.state import RunState
from rec.checkpoint.store import CheckpointStore
from rec.errors import RecError, explaining_failed_allocations
from rec.export.format import holds_step
from rec.export.portable import try_portable
from rec.export.write import repair_export, write_export
from rec.io.overlap import require_unseen
from rec.job.assemble import Rows
from rec.job.catalogue import with_catalogue
from rec.job.compare import has_same_warm_start, require_same_model, require_same_result
from rec.job.encode import encode
from rec.job.fitting import with_fitted
from rec.job.histories import require_sound_holdout
from rec.job.schema import EncodeJob, Job
from rec.plugins.hooks import Evaluation, RunResult
from rec.plugins.registry import empty_manager
from rec.runtime.ranks import joined_world
from rec.runtime.world import World
from rec.train.check import check_placement
from rec.train.earlier_items import with_earlier_catalogue
from rec.train.evaluator import Evaluator
from rec.train.learned_rows import require_unlearned
from rec.train.profiling import Profiling
from rec.train.trainer import Trainer
from rec.train.training_state import TrainingState
from rec.train.warm_start.start import WarmStart

logger = logging.getLogger(__name__)


@explaining_failed_allocations()
def run(job: Job | EncodeJob, *, profile: bool = False) -> RunResult:
    """Train, evaluate and export, picking up from the newest checkpoint in `model_dir`.

    A job with no model encodes `data.train` into its `output`. With `profile`, rank 0 traces some steps.
    """
    if isinstance(job, EncodeJob):
        if profile:
            raise RecError("this job only encodes, so it has no steps to trace", where="--profile")
        if job.data.train is None or job.output is None:
            raise RecError("encoding needs data.train and output", remedy="Set both, or use rec encode.")
        logger.info("Encoded %s rows.", f"{encode(job, job.data.train, job.output):,}")
        return RunResult(0, {}, None)
    if not isinstance(job, Job):
        raise TypeError(f"rec.run takes a Job, not {type(job).__name__}: get one from rec.load_job")
    with joined_world() as world, torch.random.fork_rng(devices=[]), ExitStack() as held:
        check_placement(job, world)
        world.from_leader(lambda: require_unseen(job.data))
        world.from_leader(lambda: _claim(ModelDir(job), held, profile))
        store = CheckpointStore(job, world)
        store.require_shared()
        start = find_start(store, world)
        if not start or not start.state.is_finished(job.train):
            store.require_room(after=start.state.step if start else -1)
        elif store.job.data.eval and not start.state.is_measured:
            require_same_files(start.state, store.job, world)
        else:
            if profile:
                logger.warning("--profile has no step to trace. Give the run another model_dir.")
            return _confirm(store.job, store, start, world)
        return _train(store.job, world, store, start, profile)


def _claim(folder: ModelDir, held: ExitStack, profile: bool) -> None:
    folder.check(profile=profile)
    held.enter_context(folder.locked())
    with folder.exporting():
        repair_export(folder.export)


def _confirm(job: Job, store: CheckpointStore, finished: Checkpoint, world: World) -> RunResult:
    """The result of a run that has finished, if it is still true of the job and its files."""
    sources, state = Sources(job, world), replace(finished.state)
    require_same_result(finished.job, job, moved=sources.moved(state.files))
    require_same_files(state, job, world)
    logger.info("This run has already finished, at step %d.", state.step)
    if TRAIN not in state.files:
        logger.warning(
            "Its checkpoint does not say which files it was trained on, so the present ones are taken to be "
            "those. If they are newer, train in another model_dir."
        )
        state.files = sources.files(*sources.training_keys, EVAL)
        store.amend(state)
    evaluation = state.kept_evaluation
    if job.data.eval:
        basis = sources.evaluation_basis(state.files | sources.files(EVAL))
        if basis is None or basis != state.evaluation_basis:
            evaluation = _measure(job, store.at(state.kept_step), "eval", world)
    return _conclude(job, store, state, evaluation, world)


def _train(
    job: Job, world: World, store: CheckpointStore, start: Checkpoint | None, profile: bool
) -> RunResult:
    if start:
        logger.info("Resuming after step %d.", start.state.step)
        if job.train.warm_start and not has_same_warm_start(start.job, job):
            logger.warning("train.warm_start has no effect, since this model_dir already holds a run.")
        job = start.knowing_job(job)
    world.from_leader(lambda: try_portable(job))
    sources = Sources(job, world)
    files = sources.files(*sources.training_keys)
    require_sound_holdout(job)
    warm = WarmStart(job.train.warm_start, world) if job.train.warm_start and not start else None
    if earlier := warm.source.checkpoint if warm else start:
        require_unlearned(job, earlier, world)
    job = with_earlier_catalogue(job, warm.source) if warm else with_catalogue(job)
    # Encoded rows go with what was fitted when they were encoded. Raw ones may have changed since.
    is_raw = job.data.fg_mode in ("dag", "normal")
    job = with_fitted(job, world, save=True, anew=is_raw, previous=warm.fitted if warm else None)
    state = store.state_to_resume(start) if start else RunState()
    state.files = {key: each for key, each in state.files.items() if key != TEST}
    hooks = job.registry.hooks() if world.is_leader else empty_manager().hook
    profiling = Profiling(wanted=profile and world.is_leader)
    trainer = Trainer(
        job, world, store, state, hooks, lambda: _export_so_far(job, store, state, world), profiling, files
    )
    if start:
        trainer.training.restore(start)
    else:
        trainer.training.initialize()
    if warm:
        warm.load_into(trainer.training, job)
        trainer.training.average.restart()
    plan, result = trainer.training.plan, None
    world.from_leader(lambda: ModelDir(job).save_job(plan))
    world.from_leader(ModelDir(job).export_due.touch)
    if world.size > 1:
        logger.info("%s", plan.rstrip())
    hooks.rec_run_start(job=job, step=state.step)
    try:
        trainer.fit()
        # The tables' memory is needed for the export.
        del trainer
        gc.collect()
        result = _conclude(job, store, state, state.kept_evaluation, world)
    finally:
        hooks.rec_run_end(job=job, result=result)
    return result


def evaluate(job: Job) -> Evaluation:
    """Measure the weights that the run would export, on the job's `data.eval`."""
    with joined_world() as world:
        store = CheckpointStore(job, world)
        checkpoint = _kept(store)
        require_unlearned(store.job, checkpoint, world, [EVAL])
        return _measure(store.job, checkpoint, "eval", world)


def _measure(job: Job, checkpoint: Checkpoint, rows: Rows, world: World) -> Evaluation:
    job = with_catalogue(checkpoint.knowing_job(job))
    evaluator, training = Evaluator(job, world, rows), TrainingState(job, world)
    training.load_weights(checkpoint)
    return evaluator.evaluate(training, checkpoint.state.step)


def export(job: Job) -> Path:
    """Export the best weights so far, or without early stopping the newest."""
    folder, store = ModelDir(job), CheckpointStore(job, World())
    if not store.has_any():
        raise _no_checkpoint(store)
    folder.check_export()
    # Held from the choice onward, so that a live run neither prunes it nor is overwritten by older weights.
    with folder.exporting():
        checkpoint = _kept(store)
        _export(store.job, checkpoint)
        if not folder.holds_test_of(checkpoint.state.step):
            folder.save_metrics(checkpoint.state.kept_evaluation)
    return folder.export


def _kept(store: CheckpointStore) -> Checkpoint:
    if newest := store.newest():
        require_same_model(newest.job, store.job)
        require_same_code(newest, store.job)
        return store.at(newest.state.kept_step)
    raise _no_checkpoint(store)


def _no_checkpoint(store: CheckpointStore) -> RecError:
    return RecError("there is no checkpoint", where=store.place, remedy="Train first, or set model_dir.")


def _conclude(
    job: Job, store: CheckpointStore, state: RunState, evaluation: Evaluation | None, world: World
) -> RunResult:
    folder, step = ModelDir(job), state.kept_step
    if state.should_stop_early(job.train):
        logger.info(
            "Stopped early: %d evaluation(s) did not beat step %d.", state.evaluations_since_best, step
        )
    with ExitStack() as held:
        world.from_leader(lambda: held.enter_context(folder.exporting()))
        # An export of the same step may be left from an earlier training in this folder.
        if world.from_leader(
            lambda: folder.export_due.exists() or not holds_step(folder.export, step, job.export)
        ):
            checkpoint = store.at(step)
            world.from_leader(lambda: _export(job, checkpoint))
            world.from_leader(lambda: folder.export_due.unlink(missing_ok=True))
        # If the test fails, the file must not go on describing the weights of an earlier export.
        world.from_leader(lambda: folder.save_metrics(evaluation))
        files = state.files | Sources(job, world).files(TEST)
        test = _measure(job, store.at(step), "test", world) if job.data.test else None
        if files != state.files:
            store.amend(replace(state, files=files))
        world.from_leader(lambda: folder.save_metrics(evaluation, test))
    if test:
        logger.info("Measured on data.test%s", "".join(f"; {note}" for note in test.notes))
    headline = test or evaluation
    return RunResult(step, headline.metrics if headline else {}, folder.export, evaluation, test)


def _export_so_far(job: Job, store: CheckpointStore, state: RunState, world: World) -> None:
    folder, checkpoint = ModelDir(job), store.at(state.kept_step)

    def write() -> None:
        with folder.exporting():
            _export(job, checkpoint)
            folder.save_metrics(state.kept_evaluation)

    world.from_leader(write)


def _export(job: Job, checkpoint: Checkpoint) -> None:
    folder, step = ModelDir(job).export, checkpoint.state.step
    write_export(checkpoint.knowing_job(job), folder, step, checkpoint.read)
    logger.info("Exported the weights of step %d to %s", step, folder)

"""What the commands do with a whole job: run, check, evaluate and export it, whatever its task."""

import gc
import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from rec.checkpoint.checkpoint import Checkpoint
from rec.checkpoint.model_dir import ModelDir
from rec.checkpoint.resuming import find_start, require_same_code, require_same_files
from rec.checkpoint.sources import EVAL, TEST, TRAIN, Sources, sources_of
from rec.checkpoint.state import RunState
from rec.checkpoint.store import CheckpointStore
from rec.errors import RecError, explaining_failed_allocations
from rec.export.format import holds_step
from rec.export.load import ExportedModel
from rec.export.publish import check_destination, note_destination, publish
from rec.export.write import export_checkpoint, repair_export
from rec.io.overlap import check_overlaps
from rec.job.compare import require_same_model, require_same_result
from rec.job.encode import encode
from rec.job.schema import EncodeJob, Job
from rec.plugins.hooks import Evaluation, RunResult
from rec.runtime.openmp import sharing_cores
from rec.runtime.ranks import joined_world
from rec.runtime.resources import release_freed_memory
from rec.runtime.world import World
from rec.task.base import BaseTask, Checked, Measured, Run, create_task
from rec.train.learned_rows import require_unlearned
from rec.train.notebook import showing_in_notebook

logger = logging.getLogger(__name__)


@showing_in_notebook()
@explaining_failed_allocations()
@sharing_cores()
def run(job: Job | EncodeJob, *, profile: bool = False) -> RunResult:
    """Train, evaluate and export a job, as `rec run` does.

    The run resumes from the newest checkpoint in `model_dir`, if there is one. A job with no model encodes
    `data.train` into its `output`. With `profile`, rank 0 traces some steps. The example uses the `job` from
    the example of `load_job`.

    Examples:
        >>> result = rec.run(job)
        >>> result.step, result.export_dir.name
        (30, 'export')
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
        task = create_task(job)
        _check_machine(task, world)
        world.from_leader(lambda: _check_overlaps(task))
        world.from_leader(lambda: _claim(ModelDir(job), held, profile))
        world.from_leader(lambda: check_destination(job, try_writing=True))
        store = CheckpointStore(job, world)
        store.require_shared()
        start = find_start(store, world, held)
        if not start or not start.state.is_finished(job.train):
            store.require_room(after=start.state.step if start else -1)
        elif task.is_measured and not start.state.is_measured:
            require_same_files(start.state, store.job, world)
        else:
            if profile:
                logger.warning("--profile has no step to trace. Give the run another model_dir.")
            result = _confirm(store.job, store, start, world)
            world.from_leader(lambda: job.registry.hooks().rec_run_confirmed(job=store.job, result=result))
            return _published(result, job, world)
        world.from_leader(lambda: note_destination(job))
        return _published(_fit(store, start, world, profile), job, world)


def _published(result: RunResult, job: Job, world: World) -> RunResult:
    """Publishing comes last, so that its failure costs a run neither its metrics nor its report."""
    folder = ModelDir(job)

    def send() -> None:
        with folder.exporting():
            publish(folder.export, job.export.uri, by_run=True, most_increments=job.most_increments)

    if job.export.uri:
        world.from_leader(send)
    return result


def _check_machine(task: BaseTask, world: World) -> None:
    if task.job.train.tensorboard and not task.job.registry.has_listener("tensorboard"):
        remedy = "Run `pip install rec-tools`, or remove this key."
        raise RecError("nothing installed writes these events", where="train.tensorboard", remedy=remedy)
    task.check_machine(world)


def _claim(folder: ModelDir, held: ExitStack, profile: bool) -> None:
    folder.check(profile=profile)
    held.enter_context(folder.locked())
    with folder.exporting():
        repair_export(folder.export)


def _confirm(job: Job, store: CheckpointStore, finished: Checkpoint, world: World) -> RunResult:
    """The result of a run that has finished, if it is still true of the job and its files."""
    task, sources, state = create_task(job), Sources(job, world), replace(finished.state)
    require_same_result(finished.job, job, moved=sources.moved(state.files))
    require_same_files(state, job, world)
    logger.info("This run has already finished, at step %d.", state.step)
    if job.data.train and TRAIN not in state.files:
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
            evaluation = _measure(task, store.at(state.kept_step), "eval", world)
    return _conclude(task, store, state, evaluation, world)


def _fit(store: CheckpointStore, start: Checkpoint | None, world: World, profile: bool) -> RunResult:
    task = create_task(store.job)
    if start:
        logger.info("Resuming after step %d.", start.step)
        require_unlearned(task.job, start, world)
        task.restore(start.content)
    running, result = Run(task, store, start, world, profile), None
    try:
        task.fit(running)
        gc.collect()  # The export needs the memory that fitting held.
        _complete(running)
        result = _conclude(task, store, running.state, running.state.kept_evaluation, world)
        release_freed_memory()  # Listeners may score rows for a report, on top of what the export has freed.
    finally:
        if running.has_begun:
            running.hooks.rec_run_end(job=task.job, result=result)
    return result


def _complete(run: Run) -> None:
    """Mark a run that saved parts as finished, and measure it. The gradient loop has done both itself."""
    job, state, store = run.job, run.state, run.store
    if not state.is_finished(job.train):
        if not state.parts:
            remedy = "Save the model with run.part."
            raise RecError("its fit saved nothing", where=type(run.task).__name__, remedy=remedy)
        state.is_complete = True
        store.amend(state)
    if run.task.is_measured and not state.is_measured:
        sources = Sources(job, run.world)
        files = state.files | sources.files(EVAL)
        run.hooks.rec_evaluation_start(job=job, step=state.step)
        state.latest = run.task.evaluate(store.at(state.step), "eval", run.world)
        state.files, state.evaluation_basis = (
            files,
            sources.evaluation_basis(files) if job.data.eval else None,
        )
        store.save(state, {}, {})
        run.hooks.rec_evaluation(job=job, evaluation=state.latest)


def check(job: Job, limit: int) -> Checked:
    """Try a job on the first `limit` rows of its sources, and write nothing."""
    world, task = World(), create_task(job)
    _check_machine(task, world)
    _check_overlaps(task)
    ModelDir(job).check()
    check_destination(job, try_writing=False)
    store = CheckpointStore(job, world)
    with ExitStack() as held:
        start, task = find_start(store, world, held), create_task(store.job)
        if start:
            task.restore(start.content)
        return task.check(limit)


def _check_overlaps(task: BaseTask) -> None:
    if task.job.data.train:
        check_overlaps(task.job.data, task.job.model_dir, eval_steers=task.learns_from_eval)


def evaluate(
    job: Job | ExportedModel, rows: Any = None, *, metrics: Sequence[Any] | None = None
) -> Evaluation:
    """Measure an exported model on `rows`, or a trained job on its `data.eval`.

    For a model, `rows` is a DataFrame, an Arrow table or a source, and `metrics` replaces the metrics of its
    job. For a job, the weights that its run would export are measured. The example uses the `model` from the
    example of `load_model`.

    Examples:
        >>> fresh = pa.table({"user": [200, 200], "item": ["hat", "mug"], "clicked": [1, 0]})
        >>> rec.evaluate(model, fresh, metrics=["auc"]).metrics
        {'auc': 1.0}
    """
    if isinstance(job, ExportedModel):
        if rows is None:
            raise RecError("an export has no rows of its own", remedy="Call rec.evaluate(model, rows).")
        measuring = job.measuring(metrics)
        with joined_world() as world:
            return measuring.evaluate(rows, world)
    if not isinstance(job, Job):
        remedy = "Give what rec.load_model or rec.load_job returns, for a job with a model."
        raise RecError(f"a {type(job).__name__} cannot be evaluated", remedy=remedy)
    if rows is not None or metrics is not None:
        remedy = "Override its data.eval and metrics, or measure its export from rec.load_model."
        raise RecError("a job names its own rows and metrics", remedy=remedy)
    with joined_world() as world:
        store = CheckpointStore(job, world)
        checkpoint = _kept(store)
        require_unlearned(store.job, checkpoint, world, [EVAL])
        return _measure(create_task(store.job), checkpoint, "eval", world)


def _measure(task: BaseTask, checkpoint: Checkpoint, rows: Measured, world: World) -> Evaluation:
    task.restore(checkpoint.content)
    return task.evaluate(checkpoint, rows, world)


def export(job: Job) -> Path:
    """Export the best weights so far, or without early stopping the newest, and publish them."""
    folder, store = ModelDir(job), CheckpointStore(job, World())
    if not store.has_any():
        raise _no_checkpoint(store)
    folder.check_export()
    check_destination(job, try_writing=False)
    # Held from the choice onward, so that a live run neither prunes it nor is overwritten by older weights.
    with folder.exporting():
        checkpoint, task = _kept(store), create_task(store.job)
        sampled = (task.training_source, task.job.data.eval)
        keys = [key for key, source in sources_of(task.job).items() if source in sampled]
        sources = Sources(task.job, World())
        export_checkpoint(
            task, checkpoint, folder.export, lambda: sources.changes(checkpoint.state.files, keys)
        )
        if not folder.holds_test_of(checkpoint.state.step):
            folder.save_metrics(checkpoint.state.kept_evaluation)
        publish(folder.export, job.export.uri)
    return folder.export


def _kept(store: CheckpointStore) -> Checkpoint:
    if newest := store.newest():
        if newest.state.parts and not newest.state.is_complete:
            raise RecError(
                "this run has not saved all its parts", where=store.where, remedy="Finish it with rec run."
            )
        require_same_model(newest.job, store.job)
        require_same_code(newest, store.job)
        return store.at(newest.state.kept_step)
    raise _no_checkpoint(store)


def _no_checkpoint(store: CheckpointStore) -> RecError:
    return RecError("there is no checkpoint", where=store.where, remedy="Train first, or set model_dir.")


def _conclude(
    task: BaseTask, store: CheckpointStore, state: RunState, evaluation: Evaluation | None, world: World
) -> RunResult:
    job, step = task.job, state.kept_step
    folder = ModelDir(job)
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
            world.from_leader(lambda: export_checkpoint(task, checkpoint, folder.export))
            world.from_leader(lambda: folder.export_due.unlink(missing_ok=True))
        # If the test fails, the file must not go on describing the weights of an earlier export.
        world.from_leader(lambda: folder.save_metrics(evaluation))
        files = state.files | Sources(job, world).files(TEST)
        test = _measure(task, store.at(step), "test", world) if job.data.test else None
        if (concluded := replace(state, files=files, is_concluded=bool(state.snapshots))) != state:
            store.amend(concluded)
        world.from_leader(lambda: folder.save_metrics(evaluation, test))
    if test:
        logger.info("Measured on data.test%s", "".join(f"; {note}" for note in test.notes))
        for rule, metrics in test.baselines.items():
            logger.info(
                "For comparison, %s:%s", rule, "".join(f"  {name} {x:.4f}" for name, x in metrics.items())
            )
    headline = test or evaluation
    return RunResult(step, headline.metrics if headline else {}, folder.export, evaluation, test)

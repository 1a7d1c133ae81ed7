"""What the commands do with a whole job: train, evaluate, export."""

import json
import logging
import math
from pathlib import Path

import pluggy

from rec.errors import RecError
from rec.export.write import write_export
from rec.job.compare import require_same_model
from rec.job.dump import dump_job
from rec.job.schema import Job
from rec.plugins import hookspecs
from rec.plugins.events import Evaluation, RunResult
from rec.ranks import joined_world
from rec.storage import write_whole
from rec.train.checkpoint import Checkpoint
from rec.train.evaluator import Evaluator
from rec.train.learner import Learner
from rec.train.state import RunState
from rec.train.store import CheckpointStore
from rec.train.trainer import Trainer
from rec.world import World

logger = logging.getLogger(__name__)


def run(job: Job) -> RunResult:
    """Train, evaluate and export, picking up from the newest checkpoint in `model_dir`."""
    with joined_world() as world:
        store = CheckpointStore(job, world)
        start = _newest(job, store)
        if start and start.state.is_finished(job.train):
            logger.info("This run has already finished, at step %d.", start.state.step)
            return _conclude(job, store, start.state, world)

        hooks = job.registry.hooks() if world.is_leader else _no_hooks()
        trainer = Trainer(job, world, store, start, hooks)
        world.from_leader(lambda: _save_job(job))
        if start:
            logger.info("Resuming after step %d.", start.state.step)
        result = None
        hooks.rec_run_start(job=job, step=trainer.state.step)
        try:
            trainer.fit()
            state = trainer.state
            # The tables' memory is needed for the export.
            del trainer
            result = _conclude(job, store, state, world)
        finally:
            hooks.rec_run_end(job=job, result=result)
        return result


def evaluate(job: Job) -> Evaluation:
    """Measure the weights that the run would export, on the job's `data.eval`."""
    with joined_world() as world:
        checkpoint = _kept(job, CheckpointStore(job, world))
        evaluator, learner = Evaluator(job, world), Learner(job, world)
        checkpoint.load(learner.weights())
        return evaluator.evaluate(learner, checkpoint.state.step)


def export(job: Job) -> Path:
    """Export the best weights so far, or without early stopping the newest."""
    world = World()
    store = CheckpointStore(job, world)
    _conclude(job, store, _kept(job, store).state, world)
    return _export_dir(job)


def evaluation_json(evaluation: Evaluation) -> str:
    """JSON has no NaN, so an undefined metric is null."""
    metrics = {name: value if math.isfinite(value) else None for name, value in evaluation.metrics.items()}
    return json.dumps({"step": evaluation.step, "rows": evaluation.rows, "metrics": metrics}, indent=2) + "\n"


def _newest(job: Job, store: CheckpointStore) -> Checkpoint | None:
    if checkpoint := store.newest():
        require_same_model(checkpoint.job, job, job.model_dir)
    return checkpoint


def _kept(job: Job, store: CheckpointStore) -> Checkpoint:
    if newest := _newest(job, store):
        return store.at(newest.state.kept_step)
    raise RecError(
        "there is no checkpoint", where=store.uri, remedy="Train first with rec run, or set model_dir."
    )


def _conclude(job: Job, store: CheckpointStore, state: RunState, world: World) -> RunResult:
    checkpoint, evaluation = store.at(state.kept_step), state.kept_evaluation

    def write() -> None:
        write_export(
            job,
            _export_dir(job),
            state.kept_step,
            lambda keep: checkpoint.load(checkpoint.placeholders(keep)),
        )
        metrics_file = Path(job.model_dir, "metrics.json")
        if evaluation:
            write_whole(metrics_file, evaluation_json(evaluation))
        else:
            metrics_file.unlink(missing_ok=True)

    world.from_leader(write)
    logger.info("Exported the weights of step %d to %s", state.kept_step, _export_dir(job))
    return RunResult(state.kept_step, evaluation.metrics if evaluation else {}, _export_dir(job))


def _save_job(job: Job) -> None:
    try:
        Path(job.model_dir).mkdir(parents=True, exist_ok=True)
    except (FileExistsError, NotADirectoryError, PermissionError) as error:
        raise RecError(
            f"cannot make the folder {job.model_dir}: {error.strerror}",
            where="model_dir",
            remedy="Choose another.",
        ) from error
    write_whole(Path(job.model_dir, "job.yaml"), dump_job(job))


def _export_dir(job: Job) -> Path:
    return Path(job.model_dir, "export")


def _no_hooks() -> pluggy.HookRelay:
    manager = pluggy.PluginManager("rec")
    manager.add_hookspecs(hookspecs)
    return manager.hook

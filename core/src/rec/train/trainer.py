"""The loop: step, evaluate, save."""

import logging
import math
import time
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Any

from rec.checkpoint.checkpoint import Checkpoint
from rec.checkpoint.model_dir import ModelDir
from rec.checkpoint.saver import Saver
from rec.checkpoint.sources import EVAL, TRAIN, Sources
from rec.checkpoint.state import require_defined
from rec.errors import OutageError, RecError, Stopped
from rec.export.publish import publish
from rec.export.write import export_checkpoint
from rec.parsing.batch import Batch
from rec.plugins.hooks import Evaluation, Step
from rec.runtime.resources import release_freed_memory
from rec.runtime.stopping import noting_signals
from rec.train.evaluator import Evaluator
from rec.train.feed import Feed
from rec.train.interruptions import HeldFailure, check_stop
from rec.train.lockstep import lockstep, sum_over_ranks
from rec.train.measurement import diverged
from rec.train.optimizers import learning_rate
from rec.train.profiling import Profiling
from rec.train.stepper import Stepper
from rec.train.timers import TimedAction, Timers
from rec.train.training_metrics import TrainingMetrics
from rec.train.training_state import TrainingState

if TYPE_CHECKING:
    from rec.task.base import Run
    from rec.task.network import NetworkTask

logger = logging.getLogger(__name__)

_IDLE_SECONDS = 0.05
_STEPS_PER_RELEASE = 32
"""Jagged tensors change size at every step, which leaves holes in the heap."""


class Trainer:
    def __init__(self, task: "NetworkTask", run: "Run") -> None:
        job, world, store, state, hooks, files = (
            run.job,
            run.world,
            run.store,
            run.state,
            run.hooks,
            run.files,
        )
        self._task = task
        self._job, self._train, self._world, self._store, self._hooks = job, job.train, world, store, hooks
        self._directions = {name: bool(higher) for name, higher in task.metric_directions.items()}
        # Sources are checked before tables are built and loaded, which takes long.
        self._sources, self._first_files, self._training_files = Sources(job, world), files, files
        self._feed = Feed(task.loader("train", world), world, store, state)
        self._evaluation_files = self._sources.files(EVAL)
        self._evaluator = Evaluator(task, world) if job.data.eval else None
        if job.data.test:
            task.loader("test", world)
        self._blank = task.blank_batch()
        self.training = TrainingState(task, world)
        self._stepper = Stepper(job, self.training, world)
        self._metrics = TrainingMetrics(job, self.training.network.head, world) if job.train.metrics else None
        self._failure, self._saver = HeldFailure(world), Saver(store, world)
        self._state, self._timers = state, Timers(job)
        self._profiling = Profiling(wanted=run.profile and world.is_leader)
        self._saved_step, self._exported_step = state.step, 0
        self._is_published = True
        self._has_learned = self._has_later_splits = False

    def fit(self) -> None:
        state = self._state
        with noting_signals(), self._saver.running():
            try:
                self._begin()
                while not state.is_finished(self._train):
                    self._begin_epoch()
                    if self._job.data.train.is_endless:
                        self._follow()
                    else:
                        self._run_epoch()
            except Stopped:
                if state.step:
                    self._save()
                logger.info("Stopped after step %d. Run the same command to go on.", state.step)
                raise
            finally:
                self._profiling.write(self._job.model_dir)

    def _begin(self) -> None:
        state = self._state
        if state.latest:
            self._renew_evaluations(may_be_new=True)
        # A stop may have cut this step's evaluation short. A warm start may be the best that the run has.
        if state.step or (self._train.warm_start and self._train.early_stopping):
            self._pause(set())

    def _begin_epoch(self) -> None:
        training = self.training
        self._task.begin_epoch(self._state.epochs_done, training.network, training.device, training.set_rows)

    def _run_epoch(self) -> None:
        self._has_learned = self._feed.position is not None
        if self._feed.position and self._feed.splits_keep_rows and TRAIN in self._state.files:
            files = {TRAIN: self._state.files[TRAIN]}  # The epoch goes on in the rows that it began with.
        else:
            files = self._sources.files(TRAIN)
        self._training_files = self._training_files | files
        self._before_loading()
        with self._feed.batches() as batches:
            if not self._learn(batches):
                return
        self._raise_held_failure()
        check_stop(self._world)
        if not self._has_learned:
            raise RecError(
                "the source gave nothing to learn from",
                where="data.train",
                remedy="It has no rows, no weight above 0, or too few rows for a batch with drop_remainder.",
            )
        self._feed.end_epoch()
        self._pause({"save"} if _due(self._state.epochs_done, self._train.checkpoint.every_epochs) else set())

    def _follow(self) -> None:
        """Learn from an endless source as its rows come."""
        self._has_later_splits = False
        self._before_loading()
        with self._feed.batches() as batches:
            while not self._is_interrupted and self._learn(batches):
                time.sleep(_IDLE_SECONDS)
                self._pause(self._timers.due(sum_over_ranks(self._timers.readings(), self._world)), idle=True)

    def _before_loading(self) -> None:
        if self._job.data.num_workers:
            self._saver.before_fork()

    @property
    def _is_interrupted(self) -> bool:
        return self._has_later_splits or self._state.is_finished(self._train)

    def _learn(self, batches: Iterator[Batch]) -> bool:
        """Whether it went on until no rank had a batch."""
        position, loss = self._feed.position, 0.0
        assert position is not None
        self._set_rates()
        micro_batches = lockstep(
            self._failure.guard(batches),
            self._blank,
            self._world,
            targets=self.training.network.targets,
            first_step=self._state.step,
            batches_per_step=self._train.gradient_accumulation_steps,
        )
        with closing(self._stepper.learn(micro_batches)) as learned:
            for micro_batch, share in learned:
                self._has_learned |= any(micro_batch.total_weights)
                loss += share
                if self._metrics:
                    self._metrics.add(micro_batch)
                if not micro_batch.is_blank:
                    position.advance(micro_batch.batch.checkpoint_meta)
                if not micro_batch.left_in_step:
                    self._end_step(loss, micro_batch.rows, position.fraction)
                    loss = 0.0
                    if self._is_interrupted:
                        return False
                    self._set_rates()
        return True

    def _set_rates(self) -> None:
        optimizers, configs = self.training.optimizers, self._train.optimizers
        rates = {
            name: learning_rate(config, self._state, self._directions) for name, config in configs.items()
        }
        if rates != optimizers.learning_rates:
            optimizers.set_rates(rates)

    def _end_step(self, own_loss: float, rows: int, fraction: float | None) -> None:
        state = self._state
        own = [own_loss, self._feed.take_seconds_waited() / self._world.size, *self._timers.readings()]
        loss, waited, *timers = sum_over_ranks(own, self._world)
        state.step += 1
        state.files, state.met_bad_row = state.files | self._training_files, False
        terms = self._stepper.take_loss_terms()
        if not math.isfinite(loss):
            culprits = [
                f", and its term {name!r} is {x}" for name, x in terms.items() if not math.isfinite(x)
            ]
            raise diverged(f"the loss is {loss}{''.join(culprits)}", state.step)
        self.training.average.update(state.step)
        rates = dict(self.training.optimizers.learning_rates)
        metrics = self._metrics.end_step(state.step) if self._metrics else {}
        step = Step(state.step, state.epochs_done + 1, rows, loss, rates, fraction, waited, terms, metrics)
        with self._failure.holding():
            self._hooks.rec_step(job=self._job, step=step)
        self._profiling.end_step()
        if _due(state.step, _STEPS_PER_RELEASE):
            release_freed_memory()
        due = self._timers.due(timers)
        if _due(state.step, self._train.checkpoint.every_steps):
            due.add("save")
        if _due(state.step, self._train.export_every_steps):
            due.add("export")
        self._pause(due)
        self._saver.expect(self._timers.seconds_to_save(state, fraction), self.training.state)

    def _pause(self, due: Collection[TimedAction], *, idle: bool = False) -> None:
        """Evaluate, save and export, where those are due. Idling repeats nothing."""
        state, train = self._state, self._train
        self._saver.poll()
        exports = "export" in due and state.step > self._exported_step
        saves = exports or ("save" in due and not (idle and state.step == self._saved_step))
        is_best = (state.step > 0 or not idle) and self._evaluate(
            is_timed=exports or "evaluate" in due, saves=saves or state.is_finished(train)
        )
        if saves or is_best or state.is_finished(train):
            self._save(in_background=not exports)
        if exports and not state.is_finished(train):
            self._export()
            self._exported_step = state.step
        if (exports or ("export" in due and not self._is_published)) and not state.is_finished(train):
            self._saver.finish()  # Pruning must not take and drop this process's lock on exports meanwhile.
            self._is_published = self._world.from_leader(self._publish)
            self._timers.restart("export")
        if "save" in due or exports:
            self._has_later_splits |= self._feed.find_later_splits()
            self._timers.restart("save")
        self._raise_held_failure()
        check_stop(self._world)

    def _raise_held_failure(self) -> None:
        if (error := self._failure.shared()) is None:
            return
        self._saver.finish()
        if self._state.step > self._saved_step:
            # A stream or a snapshot goes on from any checkpoint, but mending a file moves its rows.
            is_of_files = bool(self._training_files[TRAIN].fingerprints) and not self._feed.splits_keep_rows
            self._state.met_bad_row = self._failure.is_of_input and is_of_files
            self._write()
            logger.info("Saved step %d before stopping.", self._state.step)
        raise error

    def _evaluate(self, *, is_timed: bool, saves: bool) -> bool:
        """Evaluate if that is due. Gives whether these weights have become the best."""
        state, train, is_best = self._state, self._train, False
        ends_epoch = self._feed.position is None
        is_due = is_timed or (
            _due(state.step, train.eval_every_steps) if train.eval_every_steps else ends_epoch
        )
        if self._evaluator and not state.is_measured and (is_due or state.is_finished(train)):
            with self._keeping_weights(saves=saves):
                with self._failure.holding():
                    self._hooks.rec_evaluation_start(job=self._job, step=state.step)
                is_endless = self._job.data.train.is_endless
                if is_endless:  # Its evaluation rows are likely to be renewed too.
                    self._evaluator = Evaluator(self._task, self._world)
                self._renew_evaluations(may_be_new=is_endless or self._evaluator.is_outdated())
                with self.training.average.in_use():
                    evaluation = self._measure(state.step)
                for metric, where in train.scheduling_metrics.items() if is_due else ():
                    require_defined(evaluation, metric, where)
            state.latest = evaluation
            self._timers.restart("evaluate")
            if stopping := train.early_stopping:
                state.rank_latest(stopping.metric, self._directions[stopping.metric])
                is_best = state.best is state.latest
            if not (saves or is_best) and 0 < state.step == self._saved_step:
                self._write(in_background=True, prunes=True)  # The checkpoint of this step gains the verdict.
            with self._failure.holding():
                self._hooks.rec_evaluation(job=self._job, evaluation=evaluation)
        # An evaluation that is made only because the run ends must not steer a longer run.
        if is_due and state.is_measured:
            for metric, where in train.scheduling_metrics.items():
                state.record_latest(metric, state.epochs_done + (not ends_epoch), where)
        return is_best

    @contextmanager
    def _keeping_weights(self, *, saves: bool) -> Iterator[None]:
        """Whatever becomes of the evaluation in this block, what has been trained is saved."""
        # A save that is due anyway only gains the verdict later. One rank cannot save once it has failed.
        if (saves or self._world.size > 1) and self._state.step > self._saved_step:
            self._write(in_background=True)
        try:
            yield
        except Exception:
            if self._state.step > self._saved_step:
                self._write()
            raise

    def _measure(self, step: int) -> Evaluation:
        assert self._evaluator is not None
        self._profiling.stop()
        self._stepper.pause()
        release_freed_memory()
        self._before_loading()
        evaluation = self._evaluator.evaluate(self.training, step)
        if stopping := self._train.early_stopping:
            require_defined(evaluation, stopping.metric, "train.early_stopping.metric")
        return evaluation

    def _renew_evaluations(self, *, may_be_new: bool) -> None:
        """Make what the run has measured so far comparable with a measurement on the present rows.

        `may_be_new` is what to assume of rows whose reader cannot tell whether they have changed.
        """
        state = self._state
        if not self._evaluator:
            return
        if (files := self._sources.files(EVAL)) != self._evaluation_files:
            self._evaluator, self._evaluation_files = Evaluator(self._task, self._world), files
        basis = self._sources.evaluation_basis(self._first_files | files)
        if basis != state.evaluation_basis or (basis is None and may_be_new):
            if state.kept_evaluation:
                state.replace_kept_evaluation(self._measure_kept())
            elif basis and state.evaluation_basis:
                state.readings = {}
        state.evaluation_basis, state.files = basis, state.files | files

    def _measure_kept(self) -> Evaluation:
        state, training = self._state, self.training
        logger.info("Measuring step %d again, on the present evaluation rows.", state.kept_step)
        if state.kept_step == state.step:
            with training.average.in_use():
                return self._measure(state.step)
        # The tables may fill the memory, so the kept weights take the place of the present ones for a while.
        if state.step > self._saved_step:
            self._write()
        self._saver.finish()
        self._stepper.pause()
        kept, present = self._store.at(state.kept_step), self._store.at(state.step)
        self._task.restore(kept.content)
        training.load_weights(kept)
        evaluation = self._measure(state.kept_step)
        self._task.restore(present.content)
        training.restore(present)
        return evaluation

    def _export(self) -> None:
        folder, checkpoint = ModelDir(self._job), self._store.at(self._state.kept_step)

        def write() -> None:
            with folder.exporting():
                export_checkpoint(self._task, checkpoint, folder.export)
                folder.save_metrics(self._state.kept_evaluation)

        self._world.from_leader(write)

    def _publish(self) -> bool:
        """An outage of the store may pass, and learning need not end with it."""
        job, folder = self._job, ModelDir(self._job)
        try:
            with folder.exporting():
                publish(folder.export, job.export.uri, by_run=True, most_increments=job.most_increments)
        except OutageError as error:
            logger.warning(
                "The export is not published, and will be tried again. %s: %s", error.where, error.what
            )
            return False
        return True

    def _save(self, *, in_background: bool = False) -> None:
        self._write(in_background=in_background, prunes=True, announces=True)

    def _write(self, *, in_background: bool = False, prunes: bool = False, announces: bool = False) -> None:
        self._profiling.stop()
        state = self._state
        state.position, tell_reader = self._feed.position_to_save()

        def when_whole(checkpoint: Checkpoint) -> None:
            self._timers.restart("save")
            tell_reader()
            if announces:
                with self._failure.holding():
                    self._hooks.rec_checkpoint(job=self._job, step=checkpoint.step, path=checkpoint.where)

        # A run that has finished has no steps to go on with, so a copy would only cost memory.
        in_background &= not state.is_finished(self._train)
        self._saver.save(state, self._contents, when_whole, prunes=prunes, in_background=in_background)
        self._saved_step = state.step
        self._timers.restart("save")

    def _contents(self) -> tuple[dict[str, Any], dict[str, bytes]]:
        self.training.sync_buffers()
        if not self.training.has_finite_layers():
            raise diverged("some weights are NaN or infinite", self._state.step)
        return self.training.state(), self._task.prepared_files()


def _due(count: int, interval: int | None) -> bool:
    return interval is not None and count % interval == 0

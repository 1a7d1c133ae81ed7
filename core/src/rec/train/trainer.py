"""The loop: step, evaluate, save."""

import logging
import math
import time
from contextlib import closing

import pluggy

from rec.data.position import Position
from rec.errors import RecError, Stopped
from rec.job.assemble import create_blank, create_dataloader
from rec.job.fitting import fitted_file
from rec.job.schema import Job
from rec.job.tasks import metric_directions
from rec.plugins.events import Step
from rec.train.evaluator import Evaluator
from rec.train.learner import Learner, diverged
from rec.train.lockstep import lockstep, sum_over_ranks
from rec.train.rates import learning_rate
from rec.train.state import RunState
from rec.train.stepper import Stepper
from rec.train.stop import StopRequest
from rec.train.store import CheckpointStore
from rec.world import World

logger = logging.getLogger(__name__)


class Trainer:
    def __init__(
        self, job: Job, world: World, store: CheckpointStore, state: RunState, hooks: pluggy.HookRelay
    ) -> None:
        self._job, self._train, self._world, self._store, self._hooks = job, job.train, world, store, hooks
        self._directions = {name: bool(higher) for name, higher in metric_directions(job).items()}
        self._loader = create_dataloader(job, "train", world=world)
        self._position = state.position and Position.from_json(state.position)
        if self._position:
            self._loader.check(self._position)  # Before tables are built and loaded, which takes long.
        self._evaluator = Evaluator(job, world) if job.data.eval else None
        if job.data.test:
            create_dataloader(job, "test", world=world)  # A fault in it should not wait for the end.
        self._blank = create_blank(job)
        self.learner = Learner(job, world)
        self._stepper = Stepper(job, self.learner, world)
        self._stop = StopRequest(world)
        self._state = state
        self._saved_at = time.monotonic()

    def fit(self) -> None:
        with self._stop:
            try:
                if self._state.step:
                    self._pause(save=False)  # A stop may have cut this step's evaluation short.
                while not self._state.is_finished(self._train):
                    self._run_epoch()
            except Stopped:
                self._save()
                logger.info("Stopped after step %d. Run the same command to go on.", self._state.step)
                raise

    def _run_epoch(self) -> None:
        state, train = self._state, self._train
        has_learned, loss = self._position is not None, 0.0
        position = self._position = self._position or self._loader.start()
        self._set_rates()
        with closing(self._loader.batches(state.epochs_done, position)) as batches:
            turns = lockstep(
                batches,
                self._blank,
                self._world,
                tasks=self.learner.network.tasks,
                first_step=state.step,
                turns_per_step=train.gradient_accumulation_steps,
            )
            with closing(self._stepper.learn(turns)) as learned:
                for turn, share in learned:
                    has_learned, loss = has_learned or any(turn.total_weights), loss + share.item()
                    if not turn.is_blank:
                        position.advance(turn.batch.checkpoint_meta)
                    if not turn.turns_left:
                        self._end_step(loss, turn.rows, position.fraction)
                        loss = 0.0
                        if state.is_finished(train):
                            return
                        self._set_rates()
        if not has_learned:
            raise RecError(
                "the source gave nothing to learn from",
                where="data.train",
                remedy="It has no rows, no weight above 0, or too few rows for a batch with drop_remainder.",
            )
        state.epochs_done += 1
        self._position = None
        self._pause(save=_due(state.epochs_done, train.checkpoint.every_epochs))

    def _set_rates(self) -> None:
        optimizers, configs = self.learner.optimizers, self._train.optimizers
        rates = {
            name: learning_rate(config, self._state, self._directions) for name, config in configs.items()
        }
        if rates != optimizers.learning_rates:
            optimizers.set_rates(rates)

    def _end_step(self, own_loss: float, rows: int, fraction: float | None) -> None:
        state, saving = self._state, self._train.checkpoint
        is_late = time.monotonic() - self._saved_at >= 60 * (saving.every_minutes or math.inf)
        loss, late_ranks = sum_over_ranks([own_loss, is_late], self._world)
        state.step += 1
        if not math.isfinite(loss):
            raise diverged(f"the loss is {loss}", state.step)
        self.learner.average.update(state.step)
        rates = dict(self.learner.optimizers.learning_rates)
        self._hooks.rec_step(
            job=self._job, step=Step(state.step, state.epochs_done + 1, rows, loss, rates, fraction)
        )
        self._pause(save=bool(late_ranks) or _due(state.step, saving.every_steps))

    def _pause(self, *, save: bool) -> None:
        """Evaluation comes first, so that a checkpoint holds its verdict."""
        state, train = self._state, self._train
        is_due = (
            _due(state.step, train.eval_every_steps) if train.eval_every_steps else self._position is None
        )
        if self._evaluator and not state.is_measured and (is_due or state.is_finished(train)):
            self._stepper.pause()
            with self.learner.average.in_use():
                state.latest = self._evaluator.evaluate(self.learner, state.step, self._stop.check)
            if stopping := train.early_stopping:
                state.rank_latest(stopping.metric, self._directions[stopping.metric])
                save = save or state.best is state.latest
            self._hooks.rec_evaluation(job=self._job, evaluation=state.latest)
        # An evaluation that is made only because the run ends must not steer a longer run.
        if is_due and state.is_measured:
            for metric, where in train.scheduling_metrics.items():
                state.record_latest(metric, state.epochs_done + (self._position is not None), where)
        if save or state.is_finished(train):
            self._save()
        self._stop.check()

    def _save(self) -> None:
        position = self._position and Position.merge(self._world.gather(self._position))
        self._state.position = position and position.to_json()
        self.learner.settle()
        if not self.learner.has_finite_layers():
            raise diverged("some weights are NaN or infinite", self._state.step)
        checkpoint = self._store.save(self._state, self.learner.state, fitted_file(self._job))
        self._saved_at = time.monotonic()
        if position:
            self._loader.on_checkpoint(position)
        self._hooks.rec_checkpoint(job=self._job, step=self._state.step, path=checkpoint.place)


def _due(count: int, interval: int | None) -> bool:
    return interval is not None and count % interval == 0

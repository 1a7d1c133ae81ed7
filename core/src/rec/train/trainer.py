"""The loop: step, evaluate, save."""

import math
from contextlib import closing

import pluggy

from rec.data.blank import blank_batch
from rec.data.position import Position
from rec.errors import RecError
from rec.job.assemble import create_dataloader, create_parser
from rec.job.fitting import fitted_file
from rec.job.schema import Job
from rec.job.tasks import metric_directions
from rec.plugins.events import Step
from rec.train.checkpoint import Checkpoint
from rec.train.evaluator import Evaluator
from rec.train.learner import Learner, diverged
from rec.train.lockstep import Turn, lockstep
from rec.train.state import RunState
from rec.train.store import CheckpointStore
from rec.world import World


class Trainer:
    def __init__(
        self,
        job: Job,
        world: World,
        store: CheckpointStore,
        start: Checkpoint | None,
        hooks: pluggy.HookRelay,
    ) -> None:
        self._job, self._train, self._world, self._store, self._hooks = job, job.train, world, store, hooks
        self._loader = create_dataloader(job, "train", world=world)
        self._evaluator = Evaluator(job, world) if job.data.eval else None
        self._blank = blank_batch(create_parser(job, "predict"))
        self._learner = Learner(job, world)
        self._position: Position | None = None
        self.state = RunState()
        if start:
            self._learner.restore(start)
            self.state = RunState(**vars(start.state))
        else:
            self._learner.initialize()

    def fit(self) -> None:
        while not self.state.is_finished(self._train):
            self._run_epoch()

    def _run_epoch(self) -> None:
        state, train = self.state, self._train
        had_steps = state.position is not None
        position = self._position = Position.from_json(state.position) if had_steps else self._loader.start()
        with closing(self._loader.batches(state.epochs_done, position)) as batches:
            for turn in lockstep(batches, self._blank, self._learner.network.tasks, self._world):
                had_steps = had_steps or any(turn.total_weights)
                self._step(turn, position)
                self._pause(
                    _due(state.step, train.eval_every_steps), _due(state.step, train.checkpoint.every_steps)
                )
                if state.is_finished(train):
                    return
        if not had_steps:
            raise RecError(
                "the source gave nothing to learn from",
                where="data.train",
                remedy="It has no rows, no weight above 0, or too few rows for a batch with drop_remainder.",
            )
        state.epochs_done += 1
        state.position = self._position = None
        self._pause(not train.eval_every_steps, _due(state.epochs_done, train.checkpoint.every_epochs))

    def _step(self, turn: Turn, position: Position) -> None:
        state = self.state
        loss = self._learner.step(turn, state.step)
        state.step += 1
        if not math.isfinite(loss):
            raise diverged(f"the loss is {loss}", state.step)
        if not turn.is_blank:
            position.advance(turn.batch.checkpoint_meta)
        rates = self._learner.optimizers.learning_rates
        step = Step(state.step, state.epochs_done + 1, turn.rows, loss, rates, position.fraction)
        self._hooks.rec_step(job=self._job, step=step)

    def _pause(self, evaluate: bool, save: bool) -> None:
        """Evaluation comes first, so that a checkpoint holds its verdict."""
        state = self.state
        is_measured = state.latest is not None and state.latest.step == state.step
        if self._evaluator and not is_measured and (evaluate or state.is_finished(self._train)):
            state.latest = self._evaluator.evaluate(self._learner, state.step)
            if stopping := self._train.early_stopping:
                state.rank_latest(stopping.metric, metric_directions(self._job)[stopping.metric])
                save = save or state.best is state.latest
            self._hooks.rec_evaluation(job=self._job, evaluation=state.latest)
        if save or state.is_finished(self._train):
            self._save()

    def _save(self) -> None:
        position = self._position and Position.merge(self._world.gather(self._position))
        self.state.position = position and position.to_json()
        self._learner.settle()
        if not self._learner.has_finite_layers():
            raise diverged("some weights are NaN or infinite", self.state.step)
        checkpoint = self._store.save(self.state, self._learner.state, fitted_file(self._job))
        if position:
            self._loader.on_checkpoint(position)
        self._hooks.rec_checkpoint(job=self._job, step=self.state.step, path=checkpoint.uri)


def _due(count: int, interval: int | None) -> bool:
    return interval is not None and count % interval == 0

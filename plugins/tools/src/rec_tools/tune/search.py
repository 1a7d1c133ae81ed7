"""The course of a search: trials, repeats of the leaders over seeds, and the winner's full run."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState

from rec import RecError
from rec.task import JobFile, trial_basis
from rec_tools.tune.page import write_page
from rec_tools.tune.plan import Plan
from rec_tools.tune.space import choose_metric, distributions_of, label, space_of
from rec_tools.tune.study import AS_WRITTEN, Study, opened_storage
from rec_tools.tune.workers import Outcome, Running, Workers

logger = logging.getLogger("rec.tune")

_MOST_FAILURES = 10
"""If this many trials fail and none succeeds, the fault is not in their settings."""
_SHARE_FOR_REPEATS = 0.3
_STATES = {"complete": TrialState.COMPLETE, "pruned": TrialState.PRUNED}


@dataclass(frozen=True)
class Options:
    """Those of the command, which describes them."""

    trials: int | None
    minutes: float | None
    jobs: int
    metric: str | None
    direction: str | None
    leaders: int
    seeds: int
    prune: bool
    study: str
    storage: str | None = field(repr=False)


def run_search(path: Path, overrides: Sequence[str], options: Options, since: float) -> list[str]:
    """Tune a job from the time `since`, and give the lines that say what came of it."""
    file = JobFile.read(path, overrides)
    job = file.load()
    metric, higher_is_better = choose_metric(job, options.metric, options.direction)
    plan = Plan(file, job, space_of(file, job), metric, Path(job.model_dir, options.study))
    basis = trial_basis(job) | {
        "tune": {key: repr(each) for key, each in distributions_of(plan.space).items()},
        "--metric": metric,
        "--direction": higher_is_better,
    }
    plan.claim_folder()
    with ExitStack() as held:
        storage = held.enter_context(opened_storage(options.storage or plan.folder / "study.db"))
        study = Study(storage, options.study, basis, higher_is_better=higher_is_better, seed=job.seed)
        scratch = held.enter_context(study.joined(plan.folder / ".scratch", since))
        workers = held.enter_context(closing(Workers(options.jobs)))
        return Search(plan, options, study, workers, scratch).run()


class Search:
    def __init__(self, plan: Plan, options: Options, study: Study, workers: Workers, scratch: Path) -> None:
        self._plan, self._options, self._study, self._workers = plan, options, study, workers
        self._folders = (scratch / str(number) for number in count())
        study.beat()
        self._seconds = 60 * (options.minutes or math.inf)
        # The margin is for writing the page, and for the interpreter's exit.
        self._end = time.monotonic() + self._seconds - study.seconds_spent() - min(self._seconds / 50, 5)

    def run(self) -> list[str]:
        study, options = self._study, self._options
        budget = [options.trials, options.minutes, options.leaders, options.seeds]
        if (result := study.notes.get("result")) is None or result["budget"] != budget:
            logger.info("Tuning %s by %s.", ", ".join(self._plan.space), self._plan.metric)
            self._search()
            if host := study.claim_conclusion():
                self._write_page()
                return [f"The command on {host} will pick the winner."]
            result = self._conclude() | {"budget": budget}
            study.note("result", result)
        else:
            logger.info("This search has finished. To go on with it, raise --trials or --minutes.")
        self._write_page(result)
        return list(self._summary(result))

    def _search(self) -> None:
        study = self._study
        self._work(self._trials(), lambda: self._end - self._reserved_seconds())
        study.end_search()
        patience = self._end - self._reserved_seconds() + min(self._seconds / 50, 30)
        while study.searching_hosts() and time.monotonic() < patience:
            time.sleep(0.5)
            study.beat()

    def _work(self, runs: Iterator[Running], deadline: Callable[[], float]) -> None:
        """Keep the workers busy until the runs or the time are used up."""
        workers, has_more = self._workers, True
        while (has_more or workers.busy) and (left := deadline() - time.monotonic()) > 0:
            if has_more and workers.busy < workers.size:
                if has_more := (running := next(runs, None)) is not None:
                    workers.start(running)
            else:
                workers.listen(min(left, 1))
            self._study.beat()
        workers.stop_running()

    def _reserved_seconds(self) -> float:
        """The time that the repeats and the final run are likely to need."""
        if not self._options.minutes or not (contenders := self._contenders()):
            return 0
        seconds = [trial.user_attrs["seconds"] for trial in contenders]
        runs = (self._options.seeds - 1) * len(seconds)
        repeats = math.ceil(runs / self._workers.size) * sum(seconds) / len(seconds)
        return min(1.2 * repeats, _SHARE_FOR_REPEATS * self._seconds) + self._final_seconds(contenders)

    def _final_seconds(self, contenders: Sequence[FrozenTrial]) -> float:
        """Besides training, the final run exports, tests and reports."""
        slowest: float = max(trial.user_attrs["seconds"] for trial in contenders)
        return 1.5 * slowest + min(self._seconds / 10, 30)

    def _trials(self) -> Iterator[Running]:
        study, distributions = self._study, distributions_of(self._plan.space)
        while len(counted := study.counted) < (self._options.trials or math.inf):
            if (
                sum(trial.state == TrialState.FAIL for trial in counted) >= _MOST_FAILURES
                and not study.ranked
            ):
                return
            if (trial := study.ask(distributions)) is None:
                logger.info("Every combination has been tried.")
                return
            yield self._trial(trial)

    def _trial(self, trial: optuna.Trial) -> Running:
        plan, steps = self._plan, count(1)
        # The job as written is what all others are compared with, so it always runs to its end.
        may_prune = self._options.prune and not trial.user_attrs.get(AS_WRITTEN)

        def should_prune(metrics: dict[str, float]) -> bool:
            if plan.metric not in metrics:
                return False
            return self._study.report(trial, metrics[plan.metric], next(steps)) and may_prune

        def on_end(outcome: Outcome, seconds: float) -> None:
            value, error = self._value_of(outcome)
            state = TrialState.FAIL if error else _STATES.get(outcome.state, TrialState.FAIL)
            facts = {"seconds": seconds, "error": error, "stopped": outcome.state == "stopped"}
            self._study.tell(trial, state, value, **facts)
            logger.info("Trial %d (%s): %s", trial.number, plan.shown(trial.params), self._said(outcome))
            if outcome.state != "stopped":
                self._write_page()

        return Running(plan.trial(trial.params, next(self._folders)), on_end, should_prune)

    def _value_of(self, outcome: Outcome) -> tuple[float | None, str]:
        """A run's metric, or why it has none."""
        if outcome.state != "complete":
            return None, outcome.error[:2000]
        metric, metrics = self._plan.metric, outcome.evaluations["eval"]["metrics"]
        if metric not in metrics:
            return None, f"{metric} is not among its metrics, which are {', '.join(metrics)}"
        return (metrics[metric], "") if math.isfinite(metrics[metric]) else (None, f"{metric} is undefined")

    def _said(self, outcome: Outcome) -> str:
        value, error = self._value_of(outcome)
        if error:
            return f"failed: {error.splitlines()[0]}"
        return outcome.state if value is None else f"{self._plan.metric} {value:.6f}"

    def _contenders(self) -> list[FrozenTrial]:
        """The leaders, and the job as written, which comes first so that it wins a tie."""
        ranked = self._study.ranked
        written = [trial for trial in ranked if trial.user_attrs.get(AS_WRITTEN)][:1]
        # Time that is set aside for a slow runner-up is taken from the trials, and is most likely wasted.
        limit = max([self._seconds / 10, *(trial.user_attrs["seconds"] for trial in ranked[:1])])
        leaders = [trial for trial in ranked if trial.user_attrs["seconds"] <= limit][: self._options.leaders]
        return [*written, *(trial for trial in leaders if trial.params)]

    def _conclude(self) -> dict[str, Any]:
        study = self._study
        if not (contenders := self._contenders()):
            raise self._nothing_succeeded()
        seeds = [self._plan.job.seed + offset for offset in range(1, self._options.seeds)]
        if len(contenders) > 1:
            deadline = self._end - self._final_seconds(contenders)
            self._work(self._repeats(contenders, seeds), lambda: deadline)
        values = self._values_by_seed(contenders, seeds)
        sign = 1 if study.higher_is_better else -1
        means = {number: sum(each) / len(each) for number, each in values.items()}
        winner = max(
            (trial for trial in contenders if trial.number in means),
            key=lambda each: sign * means[each.number],
        )
        result = {"winner": winner.number, "values": list(values.items())}
        self._plan.write_winner(winner.params, winner.number)
        self._write_page(result)
        return result | self._final_run(winner)

    def _repeats(self, contenders: Sequence[FrozenTrial], seeds: Sequence[int]) -> Iterator[Running]:
        for seed in seeds:
            for trial in contenders:
                if _repeat_key(trial, seed) not in self._study.notes:
                    yield self._repeat(trial, seed)

    def _repeat(self, trial: FrozenTrial, seed: int) -> Running:
        def on_end(outcome: Outcome, seconds: float) -> None:
            if outcome.state != "stopped":
                self._study.note(_repeat_key(trial, seed), self._value_of(outcome)[0])
            logger.info("Trial %d with seed %d: %s", trial.number, seed, self._said(outcome))

        return Running(self._plan.trial(trial.params, next(self._folders), seed), on_end)

    def _values_by_seed(self, trials: Sequence[FrozenTrial], seeds: Sequence[int]) -> dict[int, list[float]]:
        """Each trial's values on the seeds that all have had. One that failed on any seed is out."""
        notes = self._study.notes
        sound = [
            each for each in trials if all(notes.get(_repeat_key(each, x), 0) is not None for x in seeds)
        ]
        shared = [seed for seed in seeds if sound and all(_repeat_key(each, seed) in notes for each in sound)]
        if len(trials) > 1 and len(shared) < len(seeds):
            logger.warning("the leaders were judged on %d of %d seeds.", len(shared) + 1, len(seeds) + 1)
        return {
            trial.number: [trial.values[0], *(notes[_repeat_key(trial, seed)] for seed in shared)]
            for trial in sound or trials
        }

    def _final_run(self, winner: FrozenTrial) -> dict[str, Any]:
        """The evaluations of the winner's full run. They are kept, so that `data.test` is measured once."""
        key, plan = f"run of trial {winner.number}", self._plan
        if key not in self._study.notes:
            logger.info("Trial %d has won. Running it in full.", winner.number)
            outcomes: list[Outcome] = []
            running = Running(plan.final(winner.params, winner.number), lambda end, _: outcomes.append(end))
            self._work(iter([running]), lambda: self._end)
            if not outcomes or outcomes[0].state != "complete":
                why = outcomes[0].error if outcomes else ""
                raise RecError(
                    f"the winner's run did not finish: {why or 'the time ran out'}",
                    remedy=f"Finish it with `rec run {plan.winner_file}`.",
                )
            self._study.note(key, {rows: each["metrics"] for rows, each in outcomes[0].evaluations.items()})
        return dict(self._study.notes[key])

    def _nothing_succeeded(self) -> RecError:
        errors = [error for trial in self._study.counted if (error := trial.user_attrs.get("error"))]
        self._write_page()
        self._study.discard()
        if errors:
            return RecError(f"every trial failed, and the first for this reason:\n{errors[0]}")
        return RecError("the time ran out before any trial ended", where="--minutes", remedy="Raise it.")

    def _write_page(self, result: dict[str, Any] | None = None) -> None:
        write_page(self._plan, self._study.trials, self._study.higher_is_better, result)

    def _summary(self, result: dict[str, Any]) -> Iterator[str]:
        plan, trials = self._plan, {trial.number: trial for trial in self._study.trials}
        winner = trials[result["winner"]]
        if not plan.has_winner(winner.number):  # Another machine has concluded the study.
            plan.write_winner(winner.params, winner.number)
        for number, values in result["values"]:
            mean, seeds = sum(values) / len(values), f"{len(values)} seed{'s' * (len(values) > 1)}"
            note = "" if trials[number].params else ", as written"
            yield f"trial {number}{note}: {plan.metric} {mean:.6f} over {seeds}"
        yield f"winner: trial {winner.number}"
        yield from (f"  {key}: {label(value)}" for key, value in plan.settings(winner.params).items())
        if "test" in result:
            yield from (f"test {name}: {value:.6f}" for name, value in result["test"].items())
        else:
            logger.info("These figures chose the winner, so they are optimistic. The job has no data.test.")
        yield f"job: {plan.winner_file}"
        yield f"page: {plan.page_file}"


def _repeat_key(trial: FrozenTrial, seed: int) -> str:
    return f"trial {trial.number} with seed {seed}"

"""The record of a search in Optuna's storage, and the commands that share it."""

import fcntl
import math
import random
import shutil
import socket
import time
import uuid
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import product
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.exceptions import (
    DuplicatedStudyError,
    ExperimentalWarning,
    StorageInternalError,
    UpdateFinishedTrialError,
)
from optuna.samplers import BaseSampler, PartialFixedSampler, RandomSampler, TPESampler
from optuna.trial import FrozenTrial, TrialState
from sqlalchemy.engine import make_url
from sqlalchemy.exc import SQLAlchemyError

from rec import RecError

AS_WRITTEN = "as_written"
STOPPED = "stopped"
"""Marks a trial that was cut short through no fault of its own. It does not count against the budget."""

_FEW_COMBINATIONS = 64
_BEAT_SECONDS = 10
_SILENT_SECONDS = 180
"""A command on another machine that has been silent for this long is taken to be dead."""


@contextmanager
def opened_storage(place: str | Path) -> Iterator[optuna.storages.RDBStorage]:
    """Within the block, a failure of the storage is a `RecError` that does not show its password."""
    url = place if isinstance(place, str) else f"sqlite:///{quote(str(place))}"
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        try:
            storage = _connect(url)
        except (ImportError, ValueError, RuntimeError, TypeError) as error:
            raise _failure(url, error) from None
        try:
            yield storage
        finally:
            storage.remove_session()
            storage.engine.dispose()
    except (SQLAlchemyError, StorageInternalError) as error:
        raise _failure(url, error) from None
    finally:
        optuna.logging.set_verbosity(verbosity)


def _connect(url: str) -> optuna.storages.RDBStorage:
    options = {"connect_args": {"timeout": 60}} if url.startswith("sqlite") else {"pool_pre_ping": True}
    url = url.replace("{", "{{").replace("}", "}}")  # Optuna takes it for a template.
    for _ in range(3):  # Commands that start together all try to create the tables.
        try:
            return optuna.storages.RDBStorage(url, dict(options))
        except SQLAlchemyError as error:
            if not any(sign in str(error).lower() for sign in ("already exists", "unique")):
                raise
            time.sleep(1)
    return optuna.storages.RDBStorage(url, dict(options))


def _failure(url: str, error: BaseException) -> RecError:
    cause = str(error.__cause__ or error).partition("\n")[0]
    # An unescaped @ makes the driver take part of the password for the host, and quote it.
    user_info = url.partition("://")[2].rpartition("@")[0]
    secrets = user_info.partition(":")[2].split("@")
    try:
        secrets += [str(value) for key, value in make_url(url).query.items() if "pass" in key or "pwd" in key]
    except (SQLAlchemyError, ValueError):
        cause = "this is not a database URL"
    for secret in filter(None, secrets):
        for spelling in (secret, quote(secret, safe=""), unquote(secret)):
            cause = cause.replace(spelling, "***")
    remedy = "Give a URL such as postgresql://user:password@host/db, and install the database's driver."
    return RecError(f"the study's storage cannot be used: {cause}", where="--storage", remedy=remedy)


class Study:
    """The trials, and beside them a second study in which each command that works on them has an entry."""

    def __init__(
        self,
        storage: optuna.storages.RDBStorage,
        name: str,
        basis: Mapping[str, Any],
        *,
        higher_is_better: bool,
        seed: int,
    ) -> None:
        """`basis` is what must stay the same for the trials to be comparable."""
        self._storage, self._name, self._basis = storage, name, dict(basis)
        self.higher_is_better = higher_is_better
        self._commands = optuna.create_study(
            storage=storage,
            study_name=f"{name}.commands",
            sampler=RandomSampler(),
            load_if_exists=True,
        )
        with suppress(DuplicatedStudyError):
            optuna.create_study(
                storage=storage, study_name=name, direction="maximize" if higher_is_better else "minimize"
            )
        self._trials = optuna.load_study(
            study_name=name,
            storage=storage,
            pruner=optuna.pruners.MedianPruner(n_startup_trials=5, n_warmup_steps=3, n_min_trials=3),
        )
        self._seed, self._last_beat = seed, 0.0
        earlier = self.notes.get("basis", {} if self.trials else self._basis)
        if changed := [key for key in earlier | self._basis if earlier.get(key) != self._basis.get(key)]:
            raise RecError(
                f"the study {name!r} was begun with other values for {', '.join(changed)}",
                remedy="Undo the change, or begin another study with --study NAME.",
            )
        self.note("basis", self._basis)

    @property
    def notes(self) -> dict[str, Any]:
        return self._trials.user_attrs

    def note(self, key: str, value: Any) -> None:
        self._trials.set_user_attr(key, value)

    @property
    def trials(self) -> list[FrozenTrial]:
        return self._trials.get_trials(deepcopy=False)

    @property
    def counted(self) -> list[FrozenTrial]:
        """The trials that count against the budget."""
        return [trial for trial in self.trials if not trial.user_attrs.get(STOPPED)]

    @property
    def ranked(self) -> list[FrozenTrial]:
        """The complete trials, the best first."""
        complete = [trial for trial in self.trials if trial.state == TrialState.COMPLETE]
        return sorted(complete, key=lambda trial: trial.value or 0, reverse=self.higher_is_better)

    def ask(self, distributions: dict[str, BaseDistribution]) -> optuna.Trial | None:
        """A new trial, unless all have been made. The first has no values, for it is the job as written."""
        earlier = self.counted
        is_first = not any(trial.user_attrs.get(AS_WRITTEN) for trial in earlier)
        # A sampler that is seeded only once would repeat its draws after a resume, and on each machine.
        seed = (self._seed * 1_000_003 + len(self.trials)) % 2**32
        if not is_first:
            if (sampler := _sampler(distributions, [trial.params for trial in earlier], seed)) is None:
                return None
            self._trials.sampler = sampler
        trial = self._trials.ask({} if is_first else distributions)
        trial.set_user_attr("command", self._entry.number)
        trial.set_user_attr(AS_WRITTEN, is_first)
        return trial

    def report(self, trial: optuna.Trial, value: float, step: int) -> bool:
        """Record an evaluation during training, and give whether the trial has fallen behind."""
        try:
            trial.report(value, step)
        except UpdateFinishedTrialError:
            return True
        return trial.should_prune()

    def tell(self, trial: optuna.Trial, state: TrialState, value: float | None, **facts: Any) -> None:
        with suppress(UpdateFinishedTrialError):  # Another command took this one for dead.
            for key, fact in facts.items():
                trial.set_user_attr(key, fact)
            self._trials.tell(trial, value, state, skip_if_finished=True)

    def discard(self) -> None:
        """Forget a study in which nothing has succeeded, so that the mended job starts afresh."""
        if not self._others():
            for name in (self._name, f"{self._name}.commands"):
                optuna.delete_study(study_name=name, storage=self._storage)
            del self._entry

    @contextmanager
    def joined(self, folder: Path, since: float) -> Iterator[Path]:
        """Take part in the study from the time `since`. Gives a scratch folder within `folder`."""
        self._scratch = folder / uuid.uuid4().hex
        self._scratch.mkdir(parents=True)
        try:
            with (self._scratch / "lock").open("w") as lock:
                fcntl.lockf(lock, fcntl.LOCK_EX)  # The system lets go of it however this process ends.
                self._enter("searching", since)
                try:
                    yield self._scratch
                finally:
                    self._leave()
        finally:
            shutil.rmtree(self._scratch, ignore_errors=True)

    def seconds_spent(self) -> float:
        """For how long at least one command has worked on the study, this one included."""
        spent, end = 0.0, 0.0
        for entry in sorted(self._entries(), key=lambda entry: entry["since"]):
            spent += max(entry["seen"] - max(entry["since"], end), 0)
            end = max(end, entry["seen"])
        return spent

    def beat(self) -> None:
        """Show that this command lives, and clear up after those that do not."""
        if time.monotonic() - self._last_beat < _BEAT_SECONDS:
            return
        self._last_beat = time.monotonic()
        try:
            self._entry.set_user_attr("entry", self._facts | {"seen": time.time()})
        except UpdateFinishedTrialError:  # It was silent for too long, as when its machine sleeps.
            self._enter(self._facts["stage"], time.time())
        running = [trial for trial in self.trials if trial.state == TrialState.RUNNING]
        for entry in self._others():
            scratch = self._scratch.with_name(Path(entry["scratch"]).name)
            if _is_abandoned(scratch) or time.time() - entry["seen"] > _SILENT_SECONDS:
                self._commands.tell(entry["number"], state=TrialState.FAIL, skip_if_finished=True)
                shutil.rmtree(scratch, ignore_errors=True)
        alive = {self._entry.number, *(entry["number"] for entry in self._others())}
        for trial in running:
            # A trial lacks its command only for a moment, unless that command has died.
            if trial.user_attrs.get("command", max(alive) if len(alive) > 1 else None) not in alive:
                study_id = self._storage.get_study_id_from_name(self._name)
                trial_id = self._storage.get_trial_id_from_study_id_trial_number(study_id, trial.number)
                self.tell(optuna.Trial(self._trials, trial_id), TrialState.FAIL, None, stopped=True)

    def end_search(self) -> None:
        self._move_to("waiting")

    def searching_hosts(self) -> list[str]:
        return [entry["host"] for entry in self._others() if entry["stage"] == "searching"]

    def claim_conclusion(self) -> str | None:
        """None if this command is to pick and run the winner, and otherwise the host that will."""
        if hosts := self.searching_hosts():
            return hosts[0]
        self._move_to("concluding")
        # The storage numbers the entries, so all commands agree on which came first.
        rivals = [entry for entry in self._others() if entry["stage"] == "concluding"]
        return next((entry["host"] for entry in rivals if entry["number"] < self._entry.number), None)

    def _move_to(self, stage: str) -> None:
        self._leave()
        self._enter(stage, time.time())

    def _enter(self, stage: str, since: float) -> None:
        host, scratch = socket.gethostname(), self._scratch.name
        self._facts: dict[str, Any] = {"stage": stage, "host": host, "scratch": scratch, "since": since}
        # An entry is added whole, so that nobody sees it without its stage.
        entry = {"entry": self._facts | {"seen": time.time()}}
        template = optuna.trial.create_trial(state=TrialState.RUNNING, user_attrs=entry)
        study_id = self._storage.get_study_id_from_name(self._commands.study_name)
        self._entry: optuna.Trial = optuna.Trial(
            self._commands, self._storage.create_new_trial(study_id, template)
        )

    def _leave(self) -> None:
        if hasattr(self, "_entry"):
            with suppress(UpdateFinishedTrialError):
                self._entry.set_user_attr("entry", self._facts | {"seen": time.time()})
                self._commands.tell(self._entry, 0, skip_if_finished=True)

    def _entries(self) -> list[dict[str, Any]]:
        return [
            each.user_attrs["entry"] | {"number": each.number, "is_open": each.state == TrialState.RUNNING}
            for each in self._commands.get_trials(deepcopy=False)
        ]

    def _others(self) -> list[dict[str, Any]]:
        return [each for each in self._entries() if each["is_open"] and each["scratch"] != self._scratch.name]


def _sampler(distributions: dict[str, BaseDistribution], tried: list[Any], seed: int) -> BaseSampler | None:
    """TPE, except among few combinations, where it would propose its favourite again and again."""
    choices = {key: _choices_of(each) for key, each in distributions.items()}
    with warnings.catch_warnings(action="ignore", category=ExperimentalWarning):
        if not 0 < math.prod(map(len, choices.values())) <= _FEW_COMBINATIONS:
            # Without `group`, TPE models jointly only the keys that all trials have, and the first has none.
            return TPESampler(seed=seed, multivariate=True, group=True)
        combinations = (dict(zip(choices, each, strict=True)) for each in product(*choices.values()))
        untried = [params for params in combinations if params not in tried]
        return PartialFixedSampler(random.Random(seed).choice(untried), RandomSampler()) if untried else None


def _choices_of(distribution: BaseDistribution) -> Sequence[Any]:
    if isinstance(distribution, IntDistribution):
        return range(distribution.low, distribution.high + 1)
    return distribution.choices if isinstance(distribution, CategoricalDistribution) else ()


def _is_abandoned(scratch: Path) -> bool:
    """Whether a command's folder is on this machine, and nobody holds its lock."""
    try:
        with (scratch / "lock").open("r+") as lock:
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True

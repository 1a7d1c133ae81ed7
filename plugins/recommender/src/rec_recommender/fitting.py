"""A recommender's run, as a series of saved parts. A resumed run goes on after the last one.

The stage `early` knows the events before the last two periods, and `later` those before the last one. The
stage `final` knows them all.
"""

import json
import logging
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from rec import RecError, Run
from rec_models.retrieval.filters import Selection
from rec_models.retrieval.history import Measure, TopK
from rec_recommender.config import LogBlock
from rec_recommender.dataset import Dataset, event_arrays, load_arrays, save_arrays
from rec_recommender.histories import Histories, Period, shows_interest
from rec_recommender.jobs import PartJob
from rec_recommender.measures import K, is_clearly_better, ndcg
from rec_recommender.parts import Parts
from rec_recommender.rankers import NETWORK, TREES, WEIGHTS, Examples, Fusion, Network, Trees
from rec_recommender.results import RESULTS, measure
from rec_recommender.sources import Counting, is_counting
from rec_recommender.stage import NEW, Stage
from rec_recommender.trees import LightGBM
from rec_tools.logs import CounterState, Events, read_log

logger = logging.getLogger("rec.recommender")

LOG, RANKER, MEASURED, COUNTERS, FINAL_RANKER = "log", "ranker", "measured", "counters", "final-ranker"
EVENTS, NEW_ITEMS = "events", "new_items.npy"

_VERDICT = "verdict.json"
_VALIDATION_SHARE = 0.25
_USERS_TO_CHOOSE_ON = 2000
_NEGATIVES = 800_000
"""About the most candidates of one period, among those that were not had, that the ranker learns from."""


def source_part(stage: str, name: str) -> str:
    return f"{stage}-{name}"


class Fitting:
    def __init__(self, run: Run) -> None:
        self._run, self._job, self._options = run, run.job, run.job.model
        folder = run.part(LOG, self._read_log)
        self._dataset, self._events = Dataset.load(folder), Events(**load_arrays(folder / EVENTS))
        self._parts, self._moments = Parts(run.job, self._dataset), self._dataset.settings.moments
        self._folders: dict[str, Path] = {}

    def fit(self) -> None:
        self._fit_sources("early")
        self._save(RANKER, self._learn_to_rank)
        self._fit_sources("later")
        self._save(MEASURED, self._measure)
        self._save(FINAL_RANKER, self._learn_again)
        self._fit_sources("final")
        self._save(COUNTERS, self._count_all)

    def _save(self, name: str, write: Callable[[Path], None]) -> None:
        self._folders[name] = self._run.part(name, write)
        PartJob(self._job, None, name).clear()

    def _read_log(self, folder: Path) -> None:
        source = self._job.block(LogBlock)
        assert source
        try:
            log = read_log(source)
        except RecError as error:
            raise error.within("log") from None
        if log.without_user:
            logger.warning("%s row(s) of the log have no user, and are left out.", f"{log.without_user:,}")
        sizes = (f"{len(each):,}" for each in (log.events, log.users, log.items))
        logger.info("The log has %s events, %s users and %s items.", *sizes)
        dataset = Dataset.of(log, source, self._options)
        Selection.of(dataset.item_table(), self._options)
        sources = ", ".join(source.type for source in Parts(self._job, dataset).sources)
        seen = "left out" if dataset.settings.exclude_seen else "recommended too"
        logger.info("The sources are %s. Items that a user has had are %s.", sources, seen)
        dataset.save(folder)
        save_arrays(folder / EVENTS, event_arrays(log.events))

    def _fit_sources(self, stage: str) -> None:
        for name, config in self._parts.fitted(stage).items():
            self._save(source_part(stage, name), partial(self._fit_source, stage, config))

    def _fit_source(self, stage: str, config: Any, folder: Path) -> None:
        dataset, moment = self._dataset, self._moments[stage]
        span = (
            "all events" if stage == "final" else f"the events before {dataset.settings.clock.show(moment)}"
        )
        logger.info("Fitting %s on %s.", config.type, span)
        known = self._events.before(moment)
        events = known if (chosen := shows_interest(known, dataset.settings.profile)).all() else known[chosen]
        if not is_counting(config):
            job = PartJob(self._job, config, source_part(stage, config.type))
            job.train_source(dataset, events, np.flatnonzero(self._parts.existing(known)), folder)
            return
        if config.reads_history and not (np.diff(events.item) != 0)[np.diff(events.user) == 0].any():
            what = f"no user has two items in {span}, so {config.type} has nothing to learn from"
            raise RecError(what, where="log", remedy="Check log.user, or give a longer log.")
        measure = self._measure_of_sources(known) if stage == "early" else None
        Counting.fit(
            config, dataset, events, measure, self._folders.get(source_part("early", config.type)), folder
        )

    def _measure_of_sources(self, known: Events) -> Measure:
        """Judges a source by some of the users that the ranker learns from."""
        period, settings = self._ranker_periods()[0][:_USERS_TO_CHOOSE_ON], self._dataset.settings
        users, existing = Histories.of(known, period.users, settings.profile), self._parts.existing(known)

        def quality(top_k: TopK) -> float:
            lists = top_k(users.items, K, users.seen if settings.exclude_seen else None)[0]
            return float(ndcg(period.hits(lists) & existing[lists], period.counts).mean())

        return quality

    def _period(self, stage: str) -> Period:
        """The period that begins at a stage."""
        end = self._moments["later" if stage == "early" else "final"]
        return Period.of(self._events, self._moments[stage], end, self._options.max_users, self._job.seed)

    def _ranker_periods(self) -> tuple[Period, Period]:
        """The users that the ranker learns from, and those that validate it."""
        period = self._period("early")
        held_out = int(_VALIDATION_SHARE * len(period))
        return period[held_out:], period[:held_out]

    def _counters(self, stage: str) -> CounterState:
        dataset = self._dataset
        return CounterState.as_of(
            dataset.settings.counters,
            self._events,
            self._moments[stage],
            items=len(dataset.items),
            attributes=dataset.attribute_codes,
        )

    def _stage(self, stage: str) -> Stage:
        parts, counters = self._parts, self._counters(stage)
        models = parts.models(stage, lambda name: self._folders[source_part(stage, name)])
        return parts.stage(
            counters, models, parts.existing(counters.events), parts.without_interest(counters.events)
        )

    def _examples(self, stage: Stage, period: Period) -> list[Examples]:
        return list(Examples.of(stage, period, self._options.candidates))

    def _lessons(self, stage: Stage, period: Period) -> list[Examples]:
        """Examples for the ranker to learn from, in bounded memory."""
        random, batches = (
            np.random.default_rng(self._job.seed),
            Examples.of(stage, period, self._options.candidates),
        )
        return [batch.thinned(_NEGATIVES / len(period), random) for batch in batches]

    def _learn_to_rank(self, folder: Path) -> None:
        """Keep the ranker if it beats the best source on the validation users, and otherwise fuse by rank."""
        stage, config = self._stage("early"), self._options.ranker
        learning, validating = self._ranker_periods()
        examples, validation = (
            self._lessons(stage, learning) if config else [],
            self._examples(stage, validating),
        )
        quality = {
            name: np.concatenate([[], *(x.quality(x.lists_of_source(stage, number)) for x in validation)])
            for number, name in enumerate(stage.sources)
            if name != NEW
        }
        best, notes = max(quality, key=lambda name: quality[name].sum()), []
        if config and validation and any(each.labels.any() for each in examples):
            logger.info("Fitting %s on the candidates of %s users.", config.type, f"{_users(examples):,}")
            self._fit_ranker(RANKER, stage, examples, validation, None, folder)
            own = quality[config.type] = self._parts.ranker(folder).quality(stage, validation)
            is_kept = is_clearly_better(own, quality[best])
            notes.append(
                f"{config.type} {'beat' if is_kept else 'did not clearly beat'} its best source, {best}, on "
                f"{len(own):,} validation users "
                f"(NDCG@{K} {own.mean():.4f} against {quality[best].mean():.4f})"
                + ("" if is_kept else ", so it is left out and the sources are fused by rank")
            )
        else:
            is_kept = False
            notes += [f"{config.type} has too few users to learn from, so it is left out"] if config else []
        if not is_kept:
            shutil.rmtree(folder / NETWORK, ignore_errors=True)
            (folder / TREES).unlink(missing_ok=True)
            sample = self._examples(stage, self._period("early")[:_USERS_TO_CHOOSE_ON])
            np.save(folder / WEIGHTS, Fusion.fit(stage, sample).weights)
        verdict = {
            "ranker": config.type if is_kept else None,
            "validation": {name: float(each.mean()) for name, each in quality.items() if len(each)},
            "notes": notes,
        }
        (folder / _VERDICT).write_text(json.dumps(verdict))

    def _fit_ranker(
        self,
        part: str,
        stage: Stage,
        examples: list[Examples],
        validation: list[Examples],
        trees: int | None,
        folder: Path,
    ) -> None:
        config, kinds = self._options.ranker, stage.are_categories
        if config.component is LightGBM:
            Trees.fit(config, examples, validation, kinds, trees, self._job.seed, folder / TREES)
        else:
            Network.fit(PartJob(self._job, config, part), examples, kinds, folder / NETWORK)

    def _measure(self, folder: Path) -> None:
        settings, ranker = self._dataset.settings, self._folders[RANKER]
        early, later, final = map(settings.clock.show, self._moments.values())
        logger.info("Measuring the chain on the events from %s on.", later)
        verdict = json.loads((ranker / _VERDICT).read_text())
        verdict["notes"].append(
            f"the metrics are for the events from {later} on, and were measured before the last fit, "
            "which made the export from all events"
        )
        if self._options.is_filtered:
            verdict["notes"].append(
                "the job's filters describe the items as they are now, so they were not applied"
            )
        results = measure(
            self._stage("later"), self._parts.ranker(ranker), self._period("later"), self._options.candidates
        )
        periods = {"ranker": [early, later], "measured": [later, final]}
        results |= verdict | {"exclude_seen": settings.exclude_seen, "periods": periods}
        (folder / RESULTS).write_text(json.dumps(results, indent=2, ensure_ascii=False), "utf-8")

    def _learn_again(self, folder: Path) -> None:
        """Fit what was chosen on the last period, and on the one before as far as `max_users` allows."""
        chosen, stage = self._parts.ranker(self._folders[RANKER]), self._stage("later")
        if isinstance(chosen, Fusion):
            examples = self._examples(stage, self._period("later")[:_USERS_TO_CHOOSE_ON])
            np.save(folder / WEIGHTS, chosen.improved(stage, examples).weights)
            return
        logger.info("Fitting %s again, with the last period.", self._options.ranker.type)
        examples = self._lessons(stage, self._period("later"))
        if room := self._options.max_users - _users(examples):
            del stage
            stage = self._stage("early")
            examples += self._lessons(stage, self._period("early")[:room])
        if not any(each.labels.any() for each in examples):
            shutil.copytree(self._folders[RANKER], folder, dirs_exist_ok=True)
            return
        trees = chosen.count if isinstance(chosen, Trees) else None
        self._fit_ranker(FINAL_RANKER, stage, examples, [], trees, folder)

    def _count_all(self, folder: Path) -> None:
        save_arrays(folder, self._counters("final").arrays())
        np.save(folder / NEW_ITEMS, self._parts.without_interest(self._events))


def _users(examples: list[Examples]) -> int:
    return sum(len(each.users) for each in examples)

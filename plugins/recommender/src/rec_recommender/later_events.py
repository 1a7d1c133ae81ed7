"""Measuring an exported recommender on events that came after all those it learned from."""

import json
from collections import defaultdict
from collections.abc import Generator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from rec import Evaluation, MeasuredTarget, Measuring, Outcome, ReaderConfig, RecError, World
from rec.task import Int64s, MetricSet, as_ranking, as_truth, schema_of, suggest
from rec_recommender.histories import Period, pair_keys
from rec_recommender.measures import K
from rec_recommender.results import surprise_of
from rec_recommender.stage import NEW
from rec_tools.logs import Log, LogConfig, read_log

if TYPE_CHECKING:
    from rec_recommender.exported import RecommenderExport

_METRICS = tuple(f"{name}@{K}" for name in ("ndcg", "recall", "hit_rate", "coverage"))
_CHAIN = ""


class LaterEvents(Measuring):
    """A row is a user with positive events in the input, whose items are the relevant ones.

    Users come in the order of their ids. None of the input reaches their lists.
    """

    model: "RecommenderExport"
    user_id_field: str

    def __init__(self, model: "RecommenderExport", metrics: Sequence[Any] | None) -> None:
        positive = model.dataset.settings.model_dump(mode="json")["positive"]
        target = MeasuredTarget(
            "",
            "ranking",
            model.item_id_field,
            rule=f"each user's events, where they meet {json.dumps(positive, sort_keys=True)}",
            metrics=model.saved_measures.metrics_of("", _METRICS),
        )
        super().__init__(model, [target], metrics)
        self.user_id_field, self._has_own_metrics = model.user_id_field, metrics is None
        self._sums: dict[tuple[str, str], np.ndarray[Any, Any]] = {}
        """For each list and each of the run's other metrics, the sum of its values and their number."""

    def read(
        self, source: ReaderConfig, keep: Sequence[str], world: World
    ) -> Generator[list[Outcome], None, None]:
        model, described = self.model, self.model.dataset.users
        for name in (name for name in keep if name not in described.column_names):
            raise RecError(
                f"a recommender is measured for each user, and its users have no column {name!r}",
                remedy=suggest(name, described.column_names) or "Use the user's id or a column of log.users.",
            )
        log = self._read_later(source)
        period, allowed = self._period(log), model.selection.allowed
        depth = min(MetricSet(self.targets[0].metrics).depth, len(model.item_ids))
        self._sums, surprise = defaultdict(lambda: np.zeros(2)), surprise_of(model.stage)
        surprise = np.pad(surprise, (0, len(model.item_ids) - len(surprise)), "maximum")
        first = 0
        for number, part in enumerate(period.batches()):
            rows, first = first + np.arange(len(part)), first + len(part)
            if number % world.size != world.rank:
                continue
            ids = log.user_ids.take(part.users)
            users, candidates, best = model.lists_for(ids, depth)
            lists = {_CHAIN: best} | {
                name: model.stage.lists_of_source(users, candidates, position, depth, allowed)
                for position, name in enumerate(model.stage.sources)
                if name != NEW
            }
            found = np.bincount(candidates.rows, part.had(candidates.rows, candidates.items), len(part))
            self._sums[_CHAIN, "candidate_recall"] += (found / part.counts).sum(), len(part)
            for name, each in lists.items():
                shown = each[:, :K][each[:, :K] >= 0]
                self._sums[name, f"novelty@{K}"] += surprise[shown].sum(), len(shown)
            rankings = {name: as_ranking(each, part.hits(each)) for name, each in lists.items()}
            at = pa.array(users.users, mask=users.users < 0)
            columns = {x: ids if x == self.user_id_field else described[x].chunk(0).take(at) for x in keep}
            truth = as_truth(part.counts, len(model.item_ids))
            self.rows += len(part)
            yield [Outcome(rows, rankings.pop(_CHAIN), truth, pa.record_batch(columns), baselines=rankings)]

    def evaluate(self, rows: Any, world: World = World()) -> Evaluation:  # noqa: B008
        """It adds the novelty and the recall of the candidates, which the run also reports."""
        evaluation = super().evaluate(rows, world)
        if not self._has_own_metrics:
            return evaluation
        values = {_CHAIN: dict(evaluation.metrics)} | {x: dict(y) for x, y in evaluation.baselines.items()}
        gathered = world.gather(dict(self._sums))
        for name, metric in sorted({key for sums in gathered for key in sums}, reverse=True):
            total, count = np.sum([sums[name, metric] for sums in gathered if sums], axis=0)
            values[name][metric] = float(total / max(1, count))
        return replace(evaluation, metrics=values.pop(_CHAIN), baselines=values)

    def _read_later(self, source: ReaderConfig) -> Log:
        settings, user, item = self.model.dataset.settings, self.user_id_field, self.model.item_id_field
        schema = schema_of(source, [user, item, settings.time])
        is_typed = settings.time in schema.names and pa.types.is_temporal(schema.field(settings.time).type)
        log = read_log(
            LogConfig(
                events=source,
                user=user,
                item=item,
                time=settings.time,
                time_format=None if is_typed else settings.time_format,
                positive=settings.positive,
            )
        )
        where, end = f"column {settings.time!r}", settings.moments["final"]
        if log.clock != settings.clock:
            what = f"its times are {'not ' * settings.clock.dated}dates, unlike those of the export's log"
            raise RecError(what, where=where, remedy="Write them as that log did.")
        if early := np.count_nonzero(log.events.time < end):
            last = settings.clock.show(np.nextafter(end, -np.inf))
            raise RecError(
                f"{early:,} of the {len(log.events):,} events are not later than {last}, and the export has "
                "learned from the log up to then",
                where=where,
                remedy="Give only later events.",
            )
        if log.without_user:
            self.notes.append(f"{log.without_user:,} rows have no user, and are left out")
        return log

    def _period(self, log: Log) -> Period:
        """An item that the export does not know gets an index beyond its own, and so counts as a miss."""
        events, size = log.events[log.events.positive], len(self.model.item_ids)
        known = self.model.selection.table.index.find(log.item_ids)
        items: Int64s = np.where(known < 0, size + np.arange(len(known)), known)
        users, positions = np.unique(events.user, return_inverse=True)
        keys = np.unique(pair_keys(positions, items[events.item]))
        if unknown := np.count_nonzero((keys & 0xFFFFFFFF) >= size):
            self.notes.append(f"{unknown:,} items to find are not in the catalogue, and count as misses")
        return Period(users.astype(np.int64), keys)

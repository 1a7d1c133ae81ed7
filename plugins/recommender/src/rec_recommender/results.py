"""The measurement of the whole chain on the last period, as `chain.json` holds it for the report."""

from typing import Any

import numpy as np

from rec.task import Floats, Int64s, id_keys
from rec_recommender.histories import Period, pair_keys
from rec_recommender.measures import K, list_intervals, list_metrics
from rec_recommender.rankers import Examples, Ranker
from rec_recommender.stage import NEW, Stage

RESULTS = "chain.json"
CHAIN = "chain"

_SAMPLES = 5


def measure(stage: Stage, ranker: Ranker, period: Period, candidates: int) -> dict[str, Any]:
    """The chain's lists and each source's own, for all the period's users, the known ones and the new."""
    parts: dict[str, list[Int64s]] = {name: [] for name in (CHAIN, *stage.sources) if name != NEW}
    found, known, samples = [], [], dict[str, Any]()
    for batch in Examples.of(stage, period, candidates):
        scores = ranker.score(batch.users, batch.candidates, batch.features)
        parts[CHAIN].append(
            batch.lists(stage, stage.with_room_for_new(batch.users, batch.candidates, scores))
        )
        for number, name in enumerate(stage.sources):
            if name != NEW:
                parts[name].append(batch.lists_of_source(stage, number))
        found.append(np.bincount(batch.candidates.rows, batch.labels, len(batch.users)))
        known.append(np.bincount(batch.users.events.user, minlength=len(batch.users)) > 0)
        samples = samples or _samples(stage, batch, parts[CHAIN][0])

    is_known, counts, surprise = np.concatenate(known), period.counts, surprise_of(stage)
    groups = {"all": np.ones_like(is_known), "known": is_known, "new": ~is_known}
    items = len(surprise) if stage.existing is None else int(stage.existing.sum())
    metrics = {}
    for name, lists in ((name, np.vstack(each)) for name, each in parts.items()):
        hits = period.hits(lists)
        metrics[name] = {
            group: list_metrics(lists[own], hits[own], counts[own], surprise, items)
            for group, own in groups.items()
        }
    chain, proposed = np.vstack(parts[CHAIN]), np.concatenate(found)
    return {
        "k": K,
        "users": {group: int(own.sum()) for group, own in groups.items()},
        "candidate_recall": float((proposed / counts).mean()),
        "intervals": list_intervals(chain, period.hits(chain), counts, surprise, proposed),
        "lists": metrics,
        **samples,
    }


def surprise_of(stage: Stage) -> Floats:
    """Minus the binary logarithm of the share of users who had each item, with one more user who had all."""
    events = stage.counters.events
    events = events[events.positive]
    had = np.bincount(
        np.unique(pair_keys(events.user, events.item)) & 0xFFFFFFFF, minlength=len(stage.dataset.items)
    )
    return np.asarray(np.log2((np.count_nonzero(np.bincount(events.user)) + 1) / (had + 1)))


def _samples(stage: Stage, batch: Examples, lists: Int64s) -> dict[str, Any]:
    """A few users who have a history, each with their list and what they went on to have."""
    dataset, histories, hits = stage.dataset, batch.users.items, batch.period.hits(lists)
    text_fields, samples, titles = dataset.settings.text_fields, [], dict[str, str]()

    def named(items: Int64s) -> list[str]:
        rows = dataset.items.take(items[:K])
        names: list[str] = id_keys(rows.column(0)).cast("string").to_pylist()
        if text_fields:
            texts = zip(names, rows[text_fields[0]].to_pylist(), strict=True)
            titles.update({name: str(title) for name, title in texts if title})
        return names

    for row in np.flatnonzero(histories.lengths)[:_SAMPLES]:
        items = lists[row][lists[row] >= 0]
        sources = stage.proposers(batch.candidates, np.full(len(items), row), items).to_pylist()
        entries = zip(named(items), sources, hits[row].tolist(), strict=False)
        samples.append(
            {
                "user": id_keys(dataset.users.column(0).take([batch.users.users[row]]))
                .cast("string")[0]
                .as_py(),
                "history": named(histories.take(np.array([row])).values),
                "later": named(batch.period[row : row + 1].keys),
                "list": [{"item": item, "source": source, "hit": hit} for item, source, hit in entries],
            }
        )
    return {"samples": samples, "titles": titles}

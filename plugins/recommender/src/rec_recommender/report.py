"""The recommender's sections of a run's report, made from the `chain.json` of its export."""

import json
from itertools import zip_longest
from typing import Any

import rec
from rec_tools.report.sections import Cell, Section, Table

_GROUPS = {
    "all": ("All users", ""),
    "known": ("Known users", "They had events before the period. "),
    "new": ("New users", "They had no event before the period. "),
}


def sections(job: rec.Job, result: rec.RunResult) -> list[Section]:
    """The chain beside each of its sources, and a few users' lists."""
    if not result.export_dir:
        return []
    chain = json.loads((result.export_dir / "chain.json").read_bytes())
    start, end = chain["periods"]["measured"]
    measured = (
        f"Measured on the events from {start} to {end}, with lists made from earlier events alone. "
        "Coverage is the share of the items that are in some list. Novelty is higher for less popular items."
    )
    groups = [_group(chain, name) for name in _GROUPS if chain["users"][name]]
    samples = [_sample(each, chain["titles"]) for each in chain["samples"]]
    about_samples = (
        f"What a few users had before {start}, the list that they would have got, and what they had next."
    )
    return [
        Section("Chain and sources", measured, [*groups, *_validation(chain)], chain.get("intervals", {})),
        *([Section("Some users", about_samples, samples)] if samples else []),
    ]


def _group(chain: dict[str, Any], group: str) -> Table:
    title, about = _GROUPS[group]
    metrics = list(chain["lists"]["chain"][group])
    rows = [[name, *map(scores[group].get, metrics)] for name, scores in chain["lists"].items()]
    return Table(title, ["list", *metrics], rows, f"{about}Users: {chain['users'][group]:,}.", has_bars=True)


def _validation(chain: dict[str, Any]) -> list[Table]:
    if not chain["validation"]:
        return []
    start, end = chain["periods"]["ranker"]
    about = f"Users from {start} to {end} who were kept from the ranker, to decide whether it is used."
    rows = list(chain["validation"].items())
    return [Table("Validation", ["list", f"ndcg@{chain['k']}"], rows, about, has_bars=True)]


def _sample(sample: dict[str, Any], titles: dict[str, str]) -> Table:
    def named(item: str) -> str:
        return f"{titles[item]} ({item})" if titles.get(item) else item

    listed = sample["list"]
    rows: list[tuple[Cell, ...]] = list(
        zip_longest(
            map(named, sample["history"]),
            (("✓ " if each["hit"] else "") + named(each["item"]) for each in listed),
            (each["source"].replace(";", ", ") for each in listed),
            map(named, sample["later"]),
            fillvalue="",
        )
    )
    hits = sum(each["hit"] for each in listed)
    about = f"They went on to have {hits} of the {len(listed)} listed items."
    return Table(
        f"User {sample['user']}", ["history, newest first", "list", "proposed by", "next"], rows, about
    )

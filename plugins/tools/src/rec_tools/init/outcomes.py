"""The columns of a log which suggest that some events are worth more than others, or nothing."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from rec_tools.init.names import words_of
from rec_tools.init.profile import Column
from rec_tools.init.source import Source
from rec_tools.init.spelling import shown

_QUANTITIES = {"quantity", "qty", "units", "amount", "count", "plays"}
_RATINGS = {"rating", "ratings", "stars", "score", "overall"}
_FLAGS = {"label", "click", "clicked", "like", "liked", "bought", "purchased", "converted"}
_TYPES = {"event", "eventtype", "type", "action", "behavior", "behaviour", "interaction", "activity"}
_UNWANTED = r"(?i)remove|return|refund|cancel|dislike|skip|hide|impression|^un(like|follow|fav|sub)"
_MOST_TYPES = 12


def suggestions(events: Source, names: Sequence[str]) -> list[tuple[str, dict[str, Any]]]:
    """Keys of the `log:` block that the user may want, each after a sentence that says why.

    They stay comments in the job, since only the user knows what a column means.
    """
    wanted = [name for name in names if words_of(name) & (_QUANTITIES | _RATINGS | _FLAGS | _TYPES)]
    columns = events.profile(wanted, wanted).columns.values() if wanted else ()
    found: list[tuple[str, dict[str, Any]]] = []
    if conditions := {column.name: each for column in columns if (each := _condition(column))}:
        reasons = " ".join(reason for reason, _ in conditions.values())
        why = f"{reasons} Every event counts as a sign of interest until `positive` is set."
        found.append((why, {"positive": {name: condition for name, (_, condition) in conditions.items()}}))
    for column in columns:
        types = _types(column)
        if len(valued := [each for each in types if not _is_unwanted(each)]) > 1:
            # A rarer type of event, such as a purchase among views, usually says more.
            weights = dict.fromkeys(types, 0) | {each: 2 * rank + 1 for rank, each in enumerate(valued)}
            why = f"The types of event in {shown(column.name)} weigh the same until `weight` is set."
            return [*found, (why, {"weight": {column.name: weights}})]
    return found


def _condition(column: Column) -> tuple[str, object] | None:
    """Why some of the column's events may show no interest, and the condition that the others meet."""
    name, words = shown(column.name), words_of(column.name)
    if types := _types(column):
        unwanted = [each for each in types if _is_unwanted(each)]
        if 0 < len(unwanted) < len(types):
            return f"{name} has events such as {shown(unwanted[0])}.", {"not": unwanted}
        return (f"{name} is {shown(types[0])} in most events.", types[1:]) if not unwanted else None
    numbers = column.numbers[np.isfinite(column.numbers)]
    if column.word is not None or not len(numbers) or not np.ptp(numbers):
        return None
    least, most = float(numbers.min()), float(numbers.max())
    if words & (_QUANTITIES | _FLAGS) and least <= 0 < most:
        condition = {"min": 1} if (numbers % 1 == 0).all() else {"above": 0}
        return f"{name} is 0 or less in {np.mean(numbers <= 0):.1%} of the rows.", condition
    if words & _RATINGS:
        good = float(numbers[numbers >= least + 0.7 * (most - least)].min())
        return f"{name} runs from {least:g} to {most:g}.", {"min": int(good) if good.is_integer() else good}
    return None


def _types(column: Column) -> list[str]:
    """The types of event that the column names, the commonest first. Empty for any other column."""
    is_named = words_of(column.name) <= _TYPES | {"name"}
    if is_named and column.word is not None and column.counts and 1 < len(column.counts) <= _MOST_TYPES:
        return [value for value, _ in column.counts.most_common()]
    return []


def _is_unwanted(kind: str) -> bool:
    return bool(re.search(_UNWANTED, kind))

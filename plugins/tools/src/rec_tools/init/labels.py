"""What a label column holds, and so how it is learned."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import rec
from rec_tools.init import cells
from rec_tools.init.evidence import Target
from rec_tools.init.names import words_of
from rec_tools.init.profile import MOST_COUNTED, Column, Profile
from rec_tools.init.spelling import quoted, rounded

_NO_LABEL = set(cells.NULL_MARKS) - {"None"}
_READ_AS_IS = {"0": 0, "1": 1, "false": 0, "true": 1, "no": 0, "yes": 1}
_POSITIVE = {"1", "true", "t", "yes", "y", "ja", "oui", "si", "sí", "是", "positive", "pos", "+", "success"}
_NEGATIVE = {"0", "false", "no", "n", "nein", "non", "否", "negative", "neg", "-", "none", "not", "failure"}
_AMOUNTS = {"rating", "ratings", "score", "stars", "quality", "count", "num", "amount", "quantity", "age"}
_MOST_NUMBERED_CLASSES = 20
_FEW_ROWS = 25


@dataclass(frozen=True)
class Label:
    column: str
    remark: str
    target: Target
    """Its values in the sampled rows."""
    classes: int = 0
    """How many classes it has, or 0 if it is a number."""
    values: Mapping[str, int] = field(default_factory=dict)
    """Its `label_values`, if it needs any."""
    rarest: int = 0
    """How many rows the smallest class has."""


def read_label(name: str, positives: Sequence[str], profiles: Sequence[Profile]) -> Label:
    """`profiles` are those of the training rows and, if there are any, of the evaluation rows."""
    columns = [each.columns[name] for each in profiles]
    column, where = columns[0], f"label {name!r}"
    counts = sum((each.counts or Counter() for each in columns), Counter[str]())
    is_counted = all(each.counts is not None for each in columns)
    empty = sum(each.rows - each.columns[name].filled for each in profiles)
    if positives and not is_counted:
        remedy = "Leave out =VALUE to predict a number."
        raise rec.RecError(f"it has over {MOST_COUNTED:,} values", where=where, remedy=remedy)
    chosen = {_meaning(value) for value in positives}
    meanings = {value: _meaning(value) for value in counts}
    if absent := [value for value in positives if _meaning(value) not in meanings.values()]:
        remedy = f"Choose from: {_listed([value for value, _ in counts.most_common()])}."
        raise rec.RecError(f"no row holds {absent[0]!r}", where=where, remedy=remedy)
    if empty and chosen and chosen == set(meanings.values()):  # A cell is either marked or empty.
        return _classes(column, {**dict.fromkeys(counts, 1), "": 0}, counts + Counter({"": empty}))
    _refuse_missing(where, columns, counts, empty)
    if is_counted and len(set(meanings.values())) <= max(1, len(chosen)):
        remedy = "A model learns from rows that differ in it."
        raise rec.RecError(f"every row holds {_listed(list(counts))}", where=where, remedy=remedy)
    if chosen:
        ones = {value: 1 for value in counts if meanings[value] in chosen}
        return _classes(column, {**ones, "*": 0}, counts)
    are_numbers = all(each.word is None for each in columns)
    if are_numbers and not (is_counted and _are_classes(name, set(meanings.values()))):
        return _number(column, where)
    if not is_counted or len(counts) > max(2, profiles[0].rows // 2):
        word = next(each.word for each in columns if each.word is not None) if not are_numbers else ""
        raise rec.RecError(
            f"it has too many values for classes, and {word[:80]!r} is not a number",
            where=where,
            remedy="Choose another --label, or mend the column.",
        )
    order = _in_order(counts, meanings, are_numbers)
    return _classes(column, {value: order.index(meanings[value]) for value in sorted(counts)}, counts)


def _meaning(value: str) -> str:
    """A key that is the same for `Yes` and `yes`, for `>50K` and `>50K.`, and for `1` and `1.0`."""
    number = cells.as_numbers(pa.array([value.strip()]))[0]
    return value.strip().casefold().removesuffix(".") if np.isnan(number) else f"{number:.17g}"


def _refuse_missing(where: str, columns: Sequence[Column], counts: Counter[str], empty: int) -> None:
    missing = empty + sum(counts[mark] for mark in _NO_LABEL)
    if missing or any(each.word is None and each.null_mark for each in columns):
        raise rec.RecError(
            f"it is missing in {f'{missing:,}' if missing else 'some'} of the rows",
            where=where,
            remedy="Fill in or remove those rows; `rec predict` can score them later. "
            "If a column holds one value or nothing, and nothing means no, write --label COLUMN=VALUE.",
        )


def _are_classes(name: str, meanings: set[str]) -> bool:
    numbers = sorted(map(float, meanings))
    count_up = any(numbers == list(range(first, first + len(numbers))) for first in (-1, 0, 1))
    is_amount = bool(words_of(name) & _AMOUNTS)
    return len(numbers) == 2 or (count_up and len(numbers) <= _MOST_NUMBERED_CLASSES and not is_amount)


def _in_order(counts: Counter[str], meanings: Mapping[str, str], are_numbers: bool) -> list[str]:
    """The classes in order. Of two words, class 1 is the one that means yes, or else the rarer one."""
    rows = Counter[str]()
    for value, count in counts.items():
        rows[meanings[value]] += count
    if are_numbers:
        return sorted(rows, key=float)
    if len(rows) > 2:
        return sorted(rows)
    return sorted(rows, key=lambda word: ((word in _POSITIVE) - (word in _NEGATIVE), -rows[word], word))


def _classes(column: Column, values: dict[str, int], counts: Counter[str]) -> Label:
    spellings = list(counts)
    codes = np.array([values.get(value, 0) for value in spellings])
    rows = np.bincount(codes, list(counts.values()))
    indices = pc.index_in(column.sample.fill_null(""), pa.array(spellings, pa.large_string()))
    target = Target(codes[np.asarray(indices)], has_classes=True)
    remark = f"{len(rows)} classes"
    if len(rows) == 2:
        ones = _listed([value for value, code in values.items() if code])
        remark = f"the chance of {ones}, which {rounded(100 * rows[1] / rows.sum()):g}% of the rows hold"
    if rows.min() < _FEW_ROWS:
        remark += f". With only {rows.min():.0f} in a class, metrics say little and may be undefined"
    is_plain = all(
        value == str(code) or _READ_AS_IS.get(value.lower()) == code for value, code in values.items()
    )
    is_text = any(not value.isdigit() for value in values)
    # A reader may take words for numbers, or true for a boolean, if the first rows hold no other spelling.
    is_mixed = is_text and len(values) > len(rows)
    values = {} if is_plain and not is_mixed else dict(sorted(values.items(), key=lambda item: item[1]))
    return Label(column.name, remark, target, len(rows), values, int(rows.min()))


def _number(column: Column, where: str) -> Label:
    if not column.is_finite:
        raise rec.RecError("it holds an infinite number", where=where, remedy="Mend or remove those rows.")
    mean, deviation = float(column.numbers.mean()), float(column.numbers.std()) or 1.0
    remark = f"a number, with mean {rounded(mean):g} and standard deviation {rounded(deviation):g}"
    return Label(column.name, remark, Target.of_numbers(column.numbers))


def _listed(values: Sequence[str]) -> str:
    return ", ".join(quoted(value[:80]) for value in values[:20]) + (", ..." if len(values) > 20 else "")

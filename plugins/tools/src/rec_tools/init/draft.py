"""Every decision about a job, before it is written out."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import pyarrow as pa

import rec
from rec_tools.init import cells
from rec_tools.init.evidence import judge_leak
from rec_tools.init.features import NESTED, Feature, Reading, read_column
from rec_tools.init.holdout import Holdout, choose_holdout
from rec_tools.init.labels import Label, read_label
from rec_tools.init.names import excluded_in, is_frame_index, is_time_name, labels_in
from rec_tools.init.profile import Column, Profile
from rec_tools.init.recipe import Recipe, choose_recipe
from rec_tools.init.source import Source
from rec_tools.init.spelling import shown

_FRAME_INDEX = "the index of a pandas frame"


@dataclass(frozen=True)
class Draft:
    train: Source
    eval: Source | None
    test: Source | None
    rows: int
    labels: list[Label]
    features: list[Feature]
    left_out: dict[str, str]
    suspects: dict[str, str]
    declared: list[str]
    """Columns to declare as numbers. They are also read as ids, which would keep `NA` or `1,5` as text."""
    holdout: Holdout | None
    recipe: Recipe


def draft_job(train: Source, valid: Source | None, label: Sequence[str], exclude: Sequence[str]) -> Draft:
    names = train.schema.names
    positives = labels_in(label, names)
    left_out = _unread(train, valid, excluded_in(exclude, names) - positives.keys())
    for name in positives:
        if reason := left_out.get(name) or (
            cells.is_list(train.schema.field(name).type) and "it holds lists"
        ):
            raise rec.RecError(f"this cannot be a label: {reason}", where=f"column {name!r}")
    # A time that is no feature may still say which rows are the latest.
    wanted = [name for name in names if name not in left_out or _may_be_a_time(train, name)]
    profile = train.profile(wanted, positives)
    profiles = [profile, valid.profile(list(positives), positives)] if valid else [profile]
    labels = [read_label(name, values, profiles) for name, values in positives.items()]

    # A named index may be data, such as a user's id. It is left out only if it just numbers the rows.
    for name in train.frame_index():
        if name in wanted and name not in positives and _is_row_number(profile.columns[name], profile):
            left_out.setdefault(name, _FRAME_INDEX)

    readings: dict[str, Reading] = {}
    suspects: dict[str, str] = {}
    for name, column in profile.columns.items():
        if name not in positives and name not in left_out:
            readings[name], remark = _without_leak(column, profile, labels)
            suspects |= {name: remark} if remark else {}
    left_out |= {name: reading.left_out for name, reading in readings.items() if reading.left_out}
    features = [feature for reading in readings.values() for feature in reading.features]
    if not features:
        reasons = "; ".join(f"{shown(name)}: {reason}" for name, reason in left_out.items())
        raise rec.RecError("no column is left to learn from", remedy=reasons or "Add some beside the label.")

    holdout = choose_holdout(profile, readings, labels, with_test=not valid)
    if holdout and "since" in holdout.options:
        features = _without_new_months(features, holdout.options["by"], readings)
    recipe, test = choose_recipe(profile.rows, holdout.share if holdout else 0, features, labels), None
    if valid and "early_stopping" in recipe.train:
        valid, test = None, valid  # The rows that give the result must not choose the epoch.
    elif valid:
        holdout = None
    as_ids = {feature.column for feature in features if feature.options["type"] == "id"}
    as_ids |= {label.column for label in labels if label.values}
    as_ids |= set(holdout.options["by"] if holdout and "fraction" in holdout.options else ())
    declared = [
        name
        for name, column in profile.columns.items()
        if name in as_ids
        and (name in positives or readings[name].is_number)
        and _needs_declaring(column, train)
    ]
    return Draft(
        train, valid, test, profile.rows, labels, features, left_out, suspects, declared, holdout, recipe
    )


def _without_new_months(features: list[Feature], name: str, readings: dict[str, Reading]) -> list[Feature]:
    """Drop the month of a log shorter than a year, since the model is used in months that it never saw."""
    times = readings[name].times if name in readings else None
    if not times or times.spans_a_year:
        return features
    others = [each for each in features if (each.column, each.options.get("part")) != (name, "month")]
    return others or features


def _may_be_a_time(source: Source, name: str) -> bool:
    if source.schema.names.count(name) > 1:
        return False
    kind = source.schema.field(name).type
    is_text = pa.types.is_string(kind) or pa.types.is_large_string(kind)
    return bool(is_text or pa.types.is_temporal(kind) or (pa.types.is_primitive(kind) and is_time_name(name)))


def _is_row_number(column: Column, profile: Profile) -> bool:
    return bool(pa.types.is_integer(column.type) and column.distinct > 0.95 * profile.rows)


def _unread(train: Source, valid: Source | None, excluded: set[str]) -> dict[str, str]:
    """The columns that are left out whatever they hold, and why."""
    reasons, uses = {}, Counter(train.schema.names)
    for column in train.schema:
        if not column.name:
            reasons[""] = "it has no name"
        elif column.name in excluded:
            reasons[column.name] = "named by --exclude"
        elif is_frame_index(column.name, train.schema.names):
            reasons[column.name] = _FRAME_INDEX
        elif uses[column.name] > 1:
            reasons[column.name] = "several columns have this name"
        elif not cells.is_usable(column.type):
            reasons[column.name] = NESTED
        elif valid and column.name not in valid.schema.names:
            reasons[column.name] = "the evaluation rows lack it"
    return reasons


def _without_leak(column: Column, profile: Profile, labels: Sequence[Label]) -> tuple[Reading, str]:
    reading = read_column(column, profile, labels)
    is_leak, remark = judge_leak(column, labels) if reading.features else (False, "")
    return (
        (replace(reading, features=[], left_out=remark, is_number=False), "")
        if is_leak
        else (reading, remark)
    )


def _needs_declaring(column: Column, source: Source) -> bool:
    return column.word is None and bool(column.null_mark or column.name in source.with_commas)

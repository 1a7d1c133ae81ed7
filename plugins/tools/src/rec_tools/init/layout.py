"""A draft as the text of a job file."""

import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from rec_tools.init.draft import Draft
from rec_tools.init.spelling import flow, new_name, shown

_REMARKS = {"early_stopping": "The best weights are kept."}


def job_text(draft: Draft, output: Path) -> str:
    folder, recipe = output.parent.resolve(), draft.recipe
    run = f"{draft.train.name}_{draft.labels[0].column}" if output.stem == "job" else output.stem
    model_dir = "runs/" + new_name(run, ())[:60]
    blocks = [
        [
            f"# Written by `rec init` from {draft.rows:,} rows.",
            *_how_to_score(draft, folder, model_dir),
            f"model_dir: {flow(model_dir)}",
        ],
        ["data:", *_data(draft, folder)],
        [*(f"# {line}" for line in _left_out(draft)), "features:", *_features(draft)],
        [
            "model:",
            *_block(recipe.model),
            *(f"{key}: {flow(value)}" for key, value in recipe.objective.items()),
        ],
        ["train:", *_block(recipe.train)],
    ]
    return "\n\n".join("\n".join(lines) for lines in blocks) + "\n"


def summary(draft: Draft) -> str:
    lines = [f"Read {draft.rows:,} rows, and chose {len(draft.features):,} features.", *_predicts(draft)]
    lines += [*_held_out(draft), *_left_out(draft)]
    lines += [f"Kept {shown(name)}. {remark}" for name, remark in draft.suspects.items()]
    return "\n".join(lines)


def _how_to_score(draft: Draft, folder: Path, model_dir: str) -> Iterator[str]:
    source = draft.train.for_job(folder, ())
    if isinstance(source, dict):
        yield "# To score a file like this one, give it the same options:"
        yield f"#   rec predict {model_dir}/export --input {shlex.quote(flow(source))} --output scores.csv"


def _predicts(draft: Draft) -> list[str]:
    return [f"Predicts {shown(label.column)}: {label.remark}." for label in draft.labels]


def _held_out(draft: Draft) -> list[str]:
    if not draft.holdout:
        return [] if draft.eval else ["Too few rows differ to hold any out. Set `eval` to measure the model."]
    if draft.test:
        return [draft.holdout.remark, "They choose the epoch, and the rows of --eval give the result."]
    return [draft.holdout.remark, "Training is steered by the eval rows, and the test rows give the result."]


def _left_out(draft: Draft) -> list[str]:
    by_reason: dict[str, list[str]] = {}
    for name, reason in draft.left_out.items():
        by_reason.setdefault(reason, []).append(shown(name))
    return [f"Left out {', '.join(names)} ({reason})." for reason, names in by_reason.items()]


def _data(draft: Draft, folder: Path) -> Iterator[str]:
    for key, source in (("train", draft.train), ("eval", draft.eval), ("test", draft.test)):
        if source:
            if source.has_credentials:
                yield f"  # Credentials are left out. Give them in the environment, or override data.{key}."
            yield f"  {key}: {flow(source.for_job(folder, draft.declared))}"
    yield from (f"  # {line}" for line in _held_out(draft))
    if draft.holdout:
        yield f"  holdout: {flow(draft.holdout.options)}"
    yield from (f"  # {line}" for line in _predicts(draft))
    yield f"  label_fields: {flow([label.column for label in draft.labels])}"
    if worded := [label for label in draft.labels if label.values]:
        yield "  label_values:"
        yield from (f"    {flow({label.column: label.values})[1:-1]}" for label in worded)
    yield f"  batch_size: {draft.recipe.batch_size}"


def _features(draft: Draft) -> Iterator[str]:
    taken = {label.column for label in draft.labels}
    for feature in draft.features:
        name = new_name(f"{feature.column}_{feature.suffix}", taken)
        taken.add(name)
        column = f"item:{feature.column}" if ":" in feature.column else feature.column
        options = {"name": name, "type": None} | ({} if name == column else {"expression": column})
        remark = ". ".join(filter(None, [feature.remark, draft.suspects.get(feature.column)]))
        yield f"  - {flow(options | feature.options)}" + (f"  # {remark}" if remark else "")


def _block(options: Mapping[str, Any]) -> Iterator[str]:
    for key, value in options.items():
        remark = f"  # {_REMARKS[key]}" if key in _REMARKS else ""
        if isinstance(value, list) and isinstance(value[0], dict):
            yield f"  {key}:{remark}"
            yield from (f"    - {flow(item)}" for item in value)
        else:
            yield f"  {key}: {flow(value)}{remark}"

"""The table of finished runs: what each has measured, and the keys in which their jobs differ."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import typer

import rec
from rec.task import FinishedRun, finished_run
from rec_tools.compare.table import number, print_table, printable

_PARTS = ("eval", "test")
_LONGEST_VALUE = 60


def compare_runs(paths: Sequence[str]) -> dict[str, Any]:
    """What `--json` prints."""
    for path in paths:
        if "://" in path:
            remedy = "To compare exports, give the rows to measure them on with --input."
            raise rec.RecError("a run is on a disk", where=rec.without_credentials(path), remedy=remedy)
    found = {path: finished_run(Path(path).expanduser()) for path in paths}
    runs = {name: run for name, run in found.items() if run}
    if not runs:
        raise rec.RecError("no run has finished", where=", ".join(found), remedy="Finish one with rec run.")
    notes = [f"{name} has not finished, and is left out." for name in found if name not in runs]
    return {
        "runs": [{"run": name} | run.evaluations for name, run in runs.items()],
        "differences": dict(_differences({name: _comparable(run.options) for name, run in runs.items()})),
        "notes": [*notes, *(note for part in _PARTS for note in _notes_on_rows(runs, part))],
    }


def print_runs(result: Mapping[str, Any]) -> None:
    runs = result["runs"]
    measured = [(run["run"], part, run[part]) for part in _PARTS for run in runs if part in run]
    # A slice's name holds a slash. There may be hundreds, so only the JSON has them.
    metrics = list(
        dict.fromkeys(name for *_, each in measured for name in each["metrics"] if "/" not in name)
    )
    rows = [
        [name, part, f"{each['step']:,}", f"{each['rows']:,}"]
        + [number(each["metrics"][metric]) if metric in each["metrics"] else "-" for metric in metrics]
        for name, part, each in measured
    ]
    rows += [[run["run"], "nothing"] for run in runs if not run.keys() & _PARTS]
    print_table(["run", "measured on", "step", "rows", *metrics], rows, right=range(2, 4 + len(metrics)))
    names = [run["run"] for run in runs]
    if differences := result["differences"]:
        typer.echo()
        rows = [
            [key, *(_brief(values[name]) if name in values else "-" for name in names)]
            for key, values in differences.items()
        ]
        print_table(["key", *names], rows)
    elif len(runs) > 1:
        typer.echo("\nThe jobs differ only in model_dir.")
    if result["notes"]:
        typer.echo("\n".join(["", *map(printable, result["notes"])]))


def _comparable(options: Mapping[str, Any]) -> dict[str, Any]:
    """Features go by name, so that adding one does not make all those after it differ."""
    features = {feature["name"]: feature for feature in options.get("features", ())}
    return {key: value for key, value in options.items() if key != "model_dir"} | {"features": features}


def _differences(values: Mapping[str, Any], key: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
    """Each dotted key whose value is not the same in all runs, with the value in each run that has it."""
    first, *others = values.values()
    if all(isinstance(each, list) and each and isinstance(each[0], dict) for each in values.values()):
        values = {run: dict(enumerate(each)) for run, each in values.items()}
    if not all(isinstance(each, dict) for each in values.values()):
        if any(other != first for other in others):
            yield key, dict(values)
            # The runs in which this is a block may also differ within it.
            if blocks := {run: each for run, each in values.items() if isinstance(each, dict)}:
                yield from _differences(blocks, key)
        return
    orders = {run: list(each) for run, each in values.items()}
    names = list(dict.fromkeys(name for order in orders.values() for name in order))
    if key == "features":
        shared = set(names).intersection(*orders.values())
        orders = {run: [name for name in order if name in shared] for run, order in orders.items()}
        yield from _differences(orders, "features (order)")
    for name in names:
        inner = {run: each[name] for run, each in values.items() if name in each}
        path = f"{key}.{name}" if key else name
        if len(inner) < len(values):
            yield path, inner
        if len(inner) == len(values) or all(isinstance(each, dict) for each in inner.values()):
            yield from _differences(inner, path)


def _brief(value: Any) -> str:
    """A component shows as its type, and a source as its URI. The middle of a long value is left out."""
    if isinstance(value, dict):
        value = value.get("uri", value.get("type", value))
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], str):
        (value,) = value
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    half = _LONGEST_VALUE // 2
    return text if len(text) <= _LONGEST_VALUE else f"{text[: half - 3]}...{text[-half:]}"


def _notes_on_rows(runs: Mapping[str, FinishedRun], part: str) -> Iterator[str]:
    measured = {name: run for name, run in runs.items() if part in run.evaluations}
    if len(measured) < 2:
        return
    known = all(_fingerprints(run, part) for run in measured.values())
    groups: dict[str, list[str]] = {}
    for name, run in measured.items():
        data = run.options["data"]
        # An unset source is a part that is held out of the training rows.
        source = dict(data.get(part) or (data.get("train") or {}) | {"holdout": data.get("holdout")})
        if known:  # The same files may lie in another place.
            source["uri"] = _fingerprints(run, part)
        groups.setdefault(json.dumps([run.evaluations[part]["rows"], source], sort_keys=True), []).append(
            name
        )
    remedy = "Use --input to measure the exports on the same rows."
    if len(groups) > 1:
        listed = " | ".join(", ".join(names) for names in groups.values())
        yield f"The {part} metrics were measured on different rows, and do not compare: {listed}. {remedy}"
    elif not known:
        yield f"The runs do not record whether their {part} source held the same rows each time. {remedy}"


def _fingerprints(run: FinishedRun, part: str) -> list[str]:
    """Those of the files that were measured. A task without `data.eval` measures on its own sources."""
    own = sorted(each for source in run.fingerprints.values() for each in source)
    return run.fingerprints.get(f"data.{part}", own)

"""The job of a recommender, from an event log. The package that has the model chooses the model's options."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

import rec
from rec_tools.init.names import is_frame_index, is_id_name, unknown_column, words_of
from rec_tools.init.outcomes import suggestions
from rec_tools.init.profile import Column
from rec_tools.init.source import Source
from rec_tools.init.spelling import flow, new_name, shown
from rec_tools.logs import Log, LogConfig, read_log

Choices = Mapping[str, tuple[object, str]]
"""Options of the model, each with its value and a sentence that says why."""

_MODEL = "recommender"


@dataclass(frozen=True)
class LogDraft:
    sources: dict[str, Source]
    """The events and any tables, by their keys in the `log:` block."""
    options: dict[str, str]
    """The block's other keys."""
    findings: list[str]
    suggestions: list[tuple[str, dict[str, Any]]]
    choices: Choices

    def job_text(self, output: Path) -> str:
        run = self.sources["events"].name if output.stem == "job" else output.stem
        lines = [
            "# Written by `rec init`.",
            *(f"# {line}" for line in self.findings),
            f"model_dir: {flow('runs/' + new_name(run, ())[:60])}",
            "",
            "log:",
            *self._log_block(output.parent.resolve()),
            "",
            "# Delete an option, and each run chooses it anew from the log.",
            "model:",
            f"  type: {_MODEL}",
            *(f"  {key}: {flow(value)}  # {why}" for key, (value, why) in self.choices.items()),
        ]
        return "\n".join(lines) + "\n"

    def summary(self) -> str:
        chosen = [f"{key}: {flow(value)}. {why}" for key, (value, why) in self.choices.items()]
        return "\n".join([*self.findings, *chosen, *(why for why, _ in self.suggestions)])

    def _log_block(self, folder: Path) -> Iterator[str]:
        for key, source in self.sources.items():
            if source.has_credentials:
                yield f"  # Credentials are left out. Give them in the environment, or override log.{key}."
            yield f"  {key}: {flow(source.for_job(folder, ()))}"
        yield from (f"  {key}: {flow(value)}" for key, value in self.options.items())
        for why, options in self.suggestions:
            yield f"  # {why}"
            yield from (f"  # {key}: {flow(value)}" for key, value in options.items())


def draft_recommender(sources: dict[str, Source], given: dict[str, str]) -> LogDraft:
    """`given` holds the keys of the `log:` block that the command line sets."""
    choose_options = _chooser()
    events, options = sources["events"], dict(given)
    for role in ("user", "item", "time"):
        if options[role] not in events.schema.names:
            raise unknown_column(options[role], events.schema.names, f"--{role}")
    roles = {options[role] for role in ("user", "item", "time")}
    if len(roles) < 3:
        raise rec.RecError("--user, --item and --time must name three different columns")
    for role in ("user", "item"):
        if table := sources.get(f"{role}s"):
            key = options.pop(f"{role}_key", None) or _id_column(table, events, options[role], role)
            if key not in table.schema.names:
                raise unknown_column(key, table.schema.names, f"--{role}-key")
            options |= {} if key == options[role] else {f"{role}_key": key}

    others = [name for name in _plain_columns(events) if name not in roles]
    suggested = suggestions(events, others)
    config = LogConfig.model_validate({key: source.options for key, source in sources.items()} | options)
    log = read_log(config)
    return LogDraft(sources, options, _findings(log), suggested, choose_options(log))


def _chooser() -> Callable[[Log], Choices]:
    for entry in entry_points(group="rec_tools.init", name=_MODEL):
        choose_options: Callable[[Log], Choices] = entry.load()
        return choose_options
    raise rec.RecError(
        "a job from an event log needs the package rec-recommender",
        remedy="Run `pip install rec-recommender`.",
    )


def _findings(log: Log) -> list[str]:
    events = log.events
    users, items = (pc.count_distinct(pa.array(ids)).as_py() for ids in (events.user, events.item))
    first, last = (log.clock.show(float(time)) for time in (events.time.min(), events.time.max()))
    found = [f"Read {len(events):,} events of {users:,} users and {items:,} items, from {first} to {last}."]
    if not log.clock.dated:
        found.append("The times are taken as plain numbers, since they are neither dates nor Unix times.")
    if log.without_user:
        found.append(f"Left out {log.without_user:,} rows that have no user.")
    return found


def _plain_columns(source: Source) -> list[str]:
    """The columns that have a name of their own, and one value in each cell."""
    names = source.schema.names
    return [
        each.name
        for each in source.schema
        if each.name
        and names.count(each.name) == 1
        and not pa.types.is_nested(each.type)
        and not is_frame_index(each.name, names)
    ]


def _id_column(table: Source, events: Source, name: str, role: str) -> str:
    """The column of `table` that holds the ids which the log has under `name`."""
    if name in table.schema.names:
        return name
    wanted = _ids(events.profile([name], ()).columns[name])
    columns = table.profile(_plain_columns(table), ()).columns
    shared = {each: pc.is_in(_ids(column), wanted).true_count for each, column in columns.items()}
    # Small numbers, such as ages, are among the ids by chance. So the name or the count must speak for it.
    found = [
        each
        for each, count in shared.items()
        if count >= max(1, 0.9 * max(shared.values())) and (is_id_name(each) or count > len(wanted) / 2)
    ]
    found = [each for each in found if words_of(each) <= words_of(name) | {"id", role}] or found
    if len(found) == 1:
        return found[0]
    raise rec.RecError(
        f"the table has no column {name!r}, and "
        + (
            f"its ids may be in {' or '.join(map(shown, found))}"
            if found
            else "none other holds the log's ids"
        ),
        where=f"--{role}s",
        remedy=f"Name its column of ids with --{role}-key.",
    )


def _ids(column: Column) -> pa.Array:
    """The distinct ids of the sample. Pandas writes 7 as 7.0 in a column that has empty cells."""
    text = column.sample.drop_null()
    return pc.replace_substring_regex(text, r"^(\d+)\.0$", r"\1").unique()

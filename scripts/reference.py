"""Write docs/reference from the source of this repository's packages: `python scripts/reference.py`."""

import functools
import html
import importlib
import inspect
import re
import tomllib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import griffe
import typer
from pydantic import BaseModel

from rec.cli.main import build_app
from rec.cli.options import Option, options_of
from rec.config.base import config_class
from rec.io.source import DATASETS
from rec.job.schema import EncodeJob, Job
from rec.plugins.registry import BLOCKS, GROUPS, Offer, Plugins

ROOT = Path(__file__).resolve().parents[1]
FOLDER = ROOT / "docs" / "reference"
NOTICE = "<!-- Written from the source by `make docs`. Change that, not this. -->"

# For each public module, its page and what the page opens with.
MODULES = {
    "rec": (
        "api",
        "These names run jobs, load exports and define the contracts of plugins. Import each from `rec`. "
        "[Notebooks](../notebooks.md) and [Plugins](../plugins.md) show them at work.",
    ),
    "rec.nn": ("api-nn", "These are the layers and tensor types that models share."),
    "rec.task": ("api-task", "A plugin builds a new kind of [task](../tasks.md) from these parts."),
    "rec.testing": (
        "api-testing",
        "Each function tests a component against its contract, and raises at the first fault. None needs "
        "pytest. Give the component as a job would name it. Its `type` may also be the class itself.",
    ),
}
# The sections of an API page in order, each with the parts of `rec` that define its names.
TOPICS = {
    "Jobs and runs": ("job", "task.commands", "errors"),
    "Exports": ("export",),
    "Options": ("config",),
    "Reading and writing": ("io", "loading"),
    "Columns": ("columns",),
    "Features": ("features",),
    "Batches": ("parsing",),
    "Models and their parts": ("model", "embedding"),
    "Metrics": ("metrics",),
    "Tasks and checkpoints": ("task", "train", "checkpoint"),
    "Plugins and hooks": ("plugins",),
    "Processes and files": ("runtime",),
    "Layers": ("nn",),
    "Contract tests": ("testing",),
}


def pages() -> dict[str, str]:
    """By file name. A dataset has no options of its own, and stands with its reader."""
    projects = [ROOT / "core/pyproject.toml", *ROOT.glob("plugins/*/pyproject.toml")]
    packages = {tomllib.loads(path.read_text("utf-8"))["project"]["name"] for path in projects}
    groups: dict[str, dict[type[Any], list[Offer]]] = {group: defaultdict(list) for group in GROUPS}
    offers = [offer for offer in Plugins().offers() if offer.origin in packages]
    for offer in sorted(offers, key=lambda offer: (offer.group == DATASETS, offer.name)):
        if offer.group == DATASETS:
            groups["rec.readers"][offer.load().reader_cls].append(offer)
        else:
            groups[offer.group][offer.load()].append(offer)
    blocks = {offer.name: block for block, claims in groups.pop(BLOCKS).items() for offer in claims}
    parts = {"job": _job(blocks)} | {
        group[4:]: _group(group, found) for group, found in groups.items() if found
    }
    parts["commands"] = _commands()
    parts |= {page: _api(module, opening) for module, (page, opening) in MODULES.items()}
    return {f"{name}.md": "\n\n".join([*page, NOTICE]) + "\n" for name, page in parts.items()}


@functools.cache
def _source() -> Any:
    """The core as mkdocstrings sees it: parsed, and not imported."""
    return griffe.load("rec", search_paths=[ROOT / "core/src"], allow_inspection=False)


def public_names(module: str) -> dict[str, Any]:
    """The definition of each public name of a module, by that name."""
    source = _source().modules_collection[module]
    names = sorted(importlib.import_module(module).__all__, key=str.lower)
    return {name: source[name].final_target for name in names}


def _api(module: str, opening: str) -> Iterator[str]:
    yield f"# Python API: {module}"
    yield opening
    sections: dict[str, list[str]] = {topic: [] for topic in TOPICS}
    for name, definition in public_names(module).items():
        sections[_topic(definition.path)].append(name)
    for topic, names in sections.items():
        if names:
            yield f"## {topic}"
            yield from (f"::: {module}.{name}" for name in names)


def _topic(path: str) -> str:
    for topic, parts in TOPICS.items():
        if path.startswith(tuple(f"rec.{part}." for part in parts)):
            return topic
    raise LookupError(f"{path} belongs to no section of TOPICS")


def _commands() -> Iterator[str]:
    yield "# Commands"
    yield (
        "These are the commands of rec and its own plugins. `rec COMMAND --help` prints the same text. "
        "Brackets after a description give the default, and the range of values as in `x>=1`."
    )
    ours = {path.name for path in (*ROOT.glob("core/src/*"), *ROOT.glob("plugins/*/src/*"))}
    root: Any = typer.main.get_command(build_app())
    for name, command in sorted(_leaves(root, "rec")):
        if command.callback.__module__.split(".")[0] in ours:
            yield from _command(name, command)


def _leaves(command: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Each command that can be run, with the words that run it."""
    if not hasattr(command, "commands") or (command.invoke_without_command and name != "rec"):
        yield name, command
    for word, inner in getattr(command, "commands", {}).items():
        if not inner.hidden:
            yield from _leaves(inner, f"{name} {word}")


def _command(name: str, command: Any) -> Iterator[str]:
    context = typer.Context(command, info_name=name)
    usage, lines = [name], []
    for parameter in command.params:
        if not (record := parameter.get_help_record(context)):
            continue
        spelling, description = record
        if parameter.param_type_name == "argument":
            spelling = spelling.partition(" <")[0]  # What follows is its Python type.
            usage.append(spelling if parameter.required or "[" in spelling else f"[{spelling}]")
        elif parameter.required:
            usage.append(spelling)
        spelling = spelling.replace(" range>", ">")
        lines.append(f"| {_text(f'`{spelling}`')} | {_text(' '.join(description.split()))} |")
    yield f"## {name}"
    yield f"```text\n{' '.join(usage)} [OPTIONS]\n```"
    yield _text(inspect.cleandoc(command.help))
    if lines:
        yield "\n".join(["| Argument or option | Description |", "|---|---|", *lines])


def _job(blocks: dict[str, type[Any]]) -> Iterator[str]:
    yield "# Job keys"
    yield "Every key of a [job](../jobs.md). The pages that follow have the options of components."
    options = list(options_of(Job))
    for key, block in blocks.items():
        options.append(Option(key, "block | null", "null", " ".join((block.__doc__ or "").split()), [block]))
    yield _table(options)
    yield from _blocks(options)
    yield "## A job that only encodes"
    yield "It has an `output` and no `model`. `plugins`, `data` and `features` are as above."
    options = [
        option for option in options_of(EncodeJob) if option.key not in ("plugins", "data", "features")
    ]
    yield _table(_with_inner(options))


def _blocks(options: list[Option]) -> Iterator[str]:
    for option in options:
        # A block whose keys the user chooses has no options to list.
        for block in (block for block in option.blocks if block.model_fields):
            yield f"## {option.key}"
            yield _table(_with_inner(options_of(block)))


def _group(group: str, components: dict[type[Any], list[Offer]]) -> Iterator[str]:
    yield f"# {group[4:].replace('fg_', 'feature ').capitalize()}"
    for component, (first, *others) in components.items():
        aliases = f" Also named {', '.join(f'`{offer.name}`' for offer in others)}." if others else ""
        yield f"## {first.name}"
        if component.__doc__:
            yield _text(inspect.cleandoc(component.__doc__))
        yield f"From `{first.origin}`.{aliases}"
        yield _table(_with_inner(options_of(config_class(component))))


def _with_inner(options: Iterable[Option], outer: tuple[type[BaseModel], ...] = ()) -> Iterator[Option]:
    """Each option, then those of the blocks that it holds."""
    for option in options:
        yield option
        for block in dict.fromkeys(option.blocks):
            for inner in _with_inner(options_of(block), (*outer, block)) if block not in outer else ():
                yield inner._replace(key=f"{option.key}.{inner.key}")


def _table(options: Iterable[Option]) -> str:
    rows = [
        (
            f"`{option.key}`",
            re.sub(r"\{[^}]*\}", "block", option.takes).replace(" | ", " or "),
            option.default if option.default == "required" else f"`{option.default}`",
            option.description,
        )
        for option in options
    ]
    lines = [f"| {' | '.join(map(_text, row))} |" for row in rows]
    header = ["| Option | Type | Default | Description |", "|---|---|---|---|"]
    return "\n".join(header + lines) if lines else "It takes no options."


def _text(text: str) -> str:
    """Only backticks are markup. GitHub and MkDocs agree on no escape for a bar within them."""
    parts = re.split(r"(`[^`]*`)", text)
    parts[::2] = [_escaped(part) for part in parts[::2]]
    parts[1::2] = [f"<code>{_escaped(part[1:-1])}</code>" if "|" in part else part for part in parts[1::2]]
    return "".join(parts)


def _escaped(text: str) -> str:
    return html.escape(text, quote=False).replace("*", r"\*").replace("|", "&#124;")


if __name__ == "__main__":
    fresh = pages()
    FOLDER.mkdir(exist_ok=True)
    for stale in FOLDER.glob("*.md"):
        stale.unlink()
    for name, page in fresh.items():
        (FOLDER / name).write_text(page, "utf-8")

"""Write docs/reference from the configs of this repository's packages: `python scripts/reference.py`."""

import html
import inspect
import re
import tomllib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from rec.cli.options import Option, options_of
from rec.config.base import config_class
from rec.io.source import DATASETS
from rec.job.schema import EncodeJob, Job
from rec.plugins.registry import BLOCKS, GROUPS, Offer, Plugins

ROOT = Path(__file__).resolve().parents[1]
FOLDER = ROOT / "docs" / "reference"
NOTICE = "<!-- Written from the configs by `make docs`. Change those, not this. -->"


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
    return {f"{name}.md": "\n\n".join([*page, NOTICE]) + "\n" for name, page in parts.items()}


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

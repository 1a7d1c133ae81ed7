"""From a kind and a name to a package on disk."""

import json
import re
import shutil
from importlib.metadata import distributions, entry_points
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from string import Template

import rec
from rec_tools.scaffold.kinds import KINDS

_NAME = re.compile(r"[a-z][a-z0-9]*(_[a-z0-9]+)*")
_LONGEST_NAME = 30
_OURS = ("core", "csv", "kafka", "models", "odps", "parquet", "serve", "tools", "tzrec")
"""Taken whether or not they are installed."""


def write_package(kind: str, name: str, parent: Path) -> Path:
    """Give the new folder. Nothing is left of it after a failure."""
    if kind not in KINDS:
        raise rec.RecError(f"there is no kind of plugin {kind!r}", remedy=f"Choose from: {', '.join(KINDS)}.")
    if not _NAME.fullmatch(name) or len(name) > _LONGEST_NAME:
        raise rec.RecError(
            f"{name!r} cannot name a plugin",
            remedy=f"Use up to {_LONGEST_NAME} small letters, digits and single underscores, as in my_idea.",
        )
    package, module = f"rec-{name.replace('_', '-')}", f"rec_{name}"
    _require_free(kind, name, package, module)
    words = {
        "kind": kind,
        "name": name,
        "package": package,
        "module": module,
        "Class": name.title().replace("_", "") + kind.title(),
        "group": KINDS[kind].group,
        "usage": Template(KINDS[kind].usage).substitute(name=name),
        "test_needs": json.dumps(["pytest", *KINDS[kind].test_needs]),
    }
    words["more_entry_points"] = Template(KINDS[kind].more_entry_points).substitute(words)
    templates = {
        "pyproject.toml": "pyproject",
        "README.md": "readme",
        f"src/{module}/__init__.py": kind,
        f"tests/test_{module}.py": f"test_{kind}",
    }
    _create(parent / package, {path: _filled(template, words) for path, template in templates.items()})
    return parent / package


def _require_free(kind: str, name: str, package: str, module: str) -> None:
    remedy = "Choose another name."
    for taken in (kind, "model") if kind == "task" else (kind,):  # A task comes with a model of its name.
        for entry in entry_points(group=KINDS[taken].group, name=name):
            owner = entry.dist.name if entry.dist else entry.module
            raise rec.RecError(f"{owner} already has a {taken} named {name!r}", remedy=remedy)
    if name in _OURS or find_spec(module) or any(distributions(name=package)):
        raise rec.RecError(f"the name of the package, {package}, is taken", remedy=remedy)


def _filled(template: str, words: dict[str, str]) -> str:
    text = (files("rec_tools.scaffold") / "templates" / f"{template}.txt").read_text(encoding="utf-8")
    return Template(text).substitute(words)


def _create(folder: Path, contents: dict[str, str]) -> None:
    is_ours = False
    try:
        folder.mkdir()
        is_ours = True
        for path, text in contents.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_text(text, encoding="utf-8")
    except FileExistsError:
        raise rec.RecError(f"{folder} already exists", remedy="Choose another name, or move it.") from None
    except OSError as error:
        if is_ours:
            shutil.rmtree(folder, ignore_errors=True)
        raise rec.RecError(
            f"cannot be written: {error.strerror}", where=str(folder), remedy="Run this in another folder."
        ) from None

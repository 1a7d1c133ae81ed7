"""A job file as it was written, which a tool may change, load and write out again."""

import logging
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import yaml

from rec.config.base import Written
from rec.config.document import Node
from rec.config.mistakes import Mistake, split_key_path
from rec.config.overrides import set_value
from rec.config.scalars import escape_variables
from rec.errors import RecError
from rec.job.dump import SECRETS, JobDumper
from rec.job.load import _load, _read, _takes_uri
from rec.job.saved import relocating_overrides
from rec.job.schema import Job
from rec.runtime.secrets import without_credentials

logger = logging.getLogger(__name__)

_VARIABLE = re.compile(r"(?<!\$)\$\{\w+\}")
_EMPTY_CREDENTIAL = re.compile(r"(?<=://)([^/:@]*:)?@|(?<=[?&])[^=&]*=(&|$)")


@dataclass(frozen=True)
class JobFile:
    """The values of a job file with its overrides. Unlike a `Job`, it keeps `${NAME}` and has no defaults."""

    _root: Node
    _mistakes: tuple[Mistake, ...] = ()

    @classmethod
    def read(cls, path: Path, overrides: Iterable[str] = ()) -> Self:
        """Read a job file, and apply the overrides."""
        root, mistakes = _read(path, [*relocating_overrides(path), *overrides])
        return cls(root, tuple(mistakes))

    def load(self) -> Job:
        if "output" in self._root.value and "model" not in self._root.value:
            raise RecError("this job has no model, and only encodes", where=self._root.source)
        return _load(Job, self._root, list(self._mistakes))

    def changed(self, settings: Mapping[str, Any]) -> Self:
        """With new values for some dotted keys. A `*` stands for each item that sets the rest of its key."""
        root = self._root
        for key, value in settings.items():
            paths = list(_expanded(root, split_key_path(key)))
            if not paths:
                raise RecError("the job sets no such key", where=key, remedy="Set it where it should apply.")
            for path in paths:
                root = set_value(root, ".".join(path), value, partial(_takes_uri, root))
        return replace(self, _root=root)

    def without(self, key: str) -> Self:
        """Without a top-level key."""
        kept = {name: node for name, node in self._root.value.items() if name != key}
        return replace(self, _root=replace(self._root, value=kept))

    def text(self) -> str:
        """YAML that means the same job in any folder, and holds no secret and no variable's value."""
        secrets = set(_secrets_in(self.load().model_dump()))  # Loading also finds out which values are paths.
        options = _as_written(self._root.plain(), (), secrets)
        return yaml.dump(options, Dumper=JobDumper, sort_keys=False, allow_unicode=True, width=110)


def _expanded(node: Node, steps: tuple[str, ...], must_exist: bool = False) -> Iterator[tuple[str, ...]]:
    """The paths that `steps` stands for."""
    if not steps or not (must_exist or "*" in steps):
        yield steps
        return
    step, children = steps[0], {}
    if isinstance(node.value, list):
        positions = range(len(node.value)) if step == "*" else node.positions(step)
        children = {str(position): node.value[position] for position in positions}
    elif isinstance(node.value, dict):
        children = {key: child for key, child in node.value.items() if step in ("*", key)}
    for key, child in children.items():
        yield from ((key, *rest) for rest in _expanded(child, steps[1:], must_exist or step == "*"))
        if step == "*" and isinstance(child.child("features"), list):  # A sequence groups features.
            yield from ((key, *rest) for rest in _expanded(child, ("features", *steps)))


def _secrets_in(value: Any) -> Iterator[str]:
    if isinstance(value, SECRETS):
        yield str(value.get_secret_value())
    elif isinstance(value, dict | list | tuple):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _secrets_in(inner)


def _as_written(value: Any, path: tuple[str, ...], secrets: Collection[str]) -> Any:
    if isinstance(value, dict):
        return {key: _as_written(inner, (*path, key), secrets) for key, inner in value.items()}
    if isinstance(value, list):
        return [_as_written(inner, (*path, str(index)), secrets) for index, inner in enumerate(value)]
    if not isinstance(value, Written):
        return escape_variables(value) if isinstance(value, str) else value
    written, is_data = value.spelling, path[0] == "features" and not value.is_location
    typed = _VARIABLE.sub("", written)
    address = _EMPTY_CREDENTIAL.sub("", typed)
    if not is_data and ((typed and str(value) in secrets) or without_credentials(address) != address):
        name = re.sub(r"\W", "_", "_".join(path), flags=re.ASCII).upper()
        logger.warning("%s holds a secret, so the new job takes it from ${%s}.", ".".join(path), name)
        return f"${{{name}}}"
    if value.is_location and not (str(value).startswith(("/", "~")) or "://" in str(value)):
        return f"{escape_variables(str(value.folder))}/{written}"
    if isinstance(value, str):
        return written
    number = int(written) if isinstance(value, int) else float(value)  # type: ignore[arg-type]
    # A field of text tells 1.10 from 1.1.
    return number if str(number) == written else _Spelt(written)


class _Spelt(str):
    """A number, to be written as it was typed."""


JobDumper.add_representer(
    _Spelt,
    lambda dumper, text: dumper.represent_scalar(
        dumper.resolve(yaml.ScalarNode, text, (True, False)),  # type: ignore[no-untyped-call]
        str(text),
    ),
)

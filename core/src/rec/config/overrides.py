"""`key=value` changes to a job."""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from rec.config.document import MAX_DEPTH, Node, Parser, scalar
from rec.config.mistakes import Mistake, Mistakes, shown, split_key_path
from rec.config.values import node_of
from rec.errors import RecError, suggest

TakesUri = Callable[[tuple[str, ...]], bool]
"""Whether a key holds a source or a sink, where a bare word is a path and not a component's name."""


def apply_override(root: Node, override: str, takes_uri: TakesUri) -> Node:
    """The tree with one value set."""
    key, equals, written = override.partition("=")
    steps = split_key_path(key.strip())
    if not equals or not all(steps) or len(steps) > MAX_DEPTH:
        raise RecError(
            f"the override {shown(override)} is not key=value", remedy="Write it like train.num_epochs=3."
        )
    if written.startswith(("[", "{", '"', "'")):
        parser = Parser("override", Path.cwd(), numbered=False)
        try:
            value = parser.parse(written)
        except RecError as error:
            raise Mistakes([Mistake(steps, error.what, error.remedy, "override")]) from None
        if parser.repeats:
            raise Mistakes(replace(repeat, path=(*steps, *repeat.path)) for repeat in parser.repeats)
    else:
        # YAML would misread `*.csv`, `|` and `a #b`.
        value = scalar(written, "override", Path.cwd())
    return _set(root, steps, 0, value, takes_uri)


def set_value(root: Node, key: str, value: Any, takes_uri: TakesUri) -> Node:
    """The tree with a Python value at a dotted key."""
    if not all(steps := split_key_path(str(key))) or len(steps) > MAX_DEPTH:
        raise RecError(f"the override {shown(key)} is not a key", remedy="Write it like train.num_epochs.")
    return _set(root, steps, 0, node_of(value, "override"), takes_uri)


def _set(node: Node, steps: tuple[str, ...], depth: int, value: Node, takes_uri: TakesUri) -> Node:
    if depth == len(steps):
        return value
    path, step = steps[:depth], steps[depth]
    if isinstance(node.value, list) and (step.lstrip("-").isdigit() or not takes_uri(path)):
        items = list(node.value)
        position = _position(node, path, step)
        items[position] = _set(items[position], steps, depth + 1, value, takes_uri)
        return replace(node, value=items)
    options = _long_form(node, path, takes_uri)
    options[step] = _set(options.get(step, Node(None, "override")), steps, depth + 1, value, takes_uri)
    return replace(node, value=options, error=None)


def _position(node: Node, path: tuple[str, ...], step: str) -> int:
    positions = node.positions(step)
    if len(positions) == 1:
        return positions[0]
    what = f"{len(positions)} items match {step!r}" if positions else f"there is no item {step!r}"
    labels = [] if positions or step.isdigit() else [item.label for item in node.value if item.label]
    remedy = suggest(step, labels) or f"The list holds {len(node.value)}, counted from 0."
    raise Mistakes([Mistake(path, what, remedy, "override")])


def _long_form(node: Node, path: tuple[str, ...], takes_uri: TakesUri) -> dict[str, Node]:
    """A node as a mapping: `deepfm` is `{type: deepfm}`, and `a.csv` is `{uri: a.csv}`."""
    if isinstance(node.value, dict):
        return dict(node.value)
    if node.value is None and not node.error:
        return {}
    if takes_uri(path):
        return {"uri": node}
    if isinstance(node.value, type):
        return {"type": node}
    if node.error or isinstance(node.value, str):
        return {"type" if node.error or re.fullmatch(r"[\w-]+", node.value) else "uri": node}
    raise Mistakes(
        [Mistake(path, f"this is {shown(node.value, path)}, which has no keys", origin="override")]
    )

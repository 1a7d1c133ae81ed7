"""A job that is given as Python values, in place of YAML."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from rec.config.document import MAX_DEPTH, Node
from rec.errors import RecError


def node_of(value: Any, source: str = "", depth: int = 0) -> Node:
    """A copy as a tree. Text is taken as it is, and a frame or a class stays one value."""
    if depth > MAX_DEPTH:
        raise RecError(f"the job is nested more than {MAX_DEPTH} levels deep, or contains itself")
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    elif hasattr(type(value), "tolist"):  # numpy's numbers and arrays, and pandas's columns.
        value = value.tolist()
    if isinstance(value, Mapping):
        keys = [key.tolist() if hasattr(key, "tolist") else key for key in value]
        value = dict(zip(keys, (node_of(item, source, depth + 1) for item in value.values()), strict=True))
    elif isinstance(value, list | tuple | range):
        value = [node_of(item, source, depth + 1) for item in value]
    elif isinstance(value, set | frozenset):
        return Node(None, source, error=RecError("a set has no fixed order", remedy="Give a sorted list."))
    return Node(value, source)


def with_classes_named(node: Node, name_of: Callable[[type[Any]], str]) -> Node:
    """The tree with a component's name in place of each class."""
    if isinstance(node.value, dict):
        return replace(
            node, value={key: with_classes_named(item, name_of) for key, item in node.value.items()}
        )
    if isinstance(node.value, list):
        return replace(node, value=[with_classes_named(item, name_of) for item in node.value])
    if not isinstance(node.value, type):
        return node
    try:
        return replace(node, value=name_of(node.value))
    except RecError as error:
        return replace(node, value=None, error=error)

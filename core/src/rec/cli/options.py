"""A block's options in words, for `rec plugins NAME` and the manual's reference."""

import json
import typing
from collections.abc import Iterator
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from rec.config.base import Component, Config
from rec.plugins.registry import kind_of

# These classes are known by name, since importing them would load the data path.
_ENDPOINTS = {"ReaderConfig": "source", "WriterConfig": "sink"}


class Option(NamedTuple):
    key: str
    takes: str
    default: str
    description: str
    blocks: list[type[BaseModel]]
    """The blocks of options that its value may hold."""


def options_of(block: type[BaseModel]) -> Iterator[Option]:
    """The options of a block, except the `type` that names a component."""
    block.model_rebuild()
    described = block.field_descriptions() if issubclass(block, Config) else {}
    for name, field in block.model_fields.items():
        if name != "type" or not hasattr(block, "component"):
            description = " ".join((described.get(name) or field.description or "").split())
            blocks = list[type[BaseModel]]()
            kind = _type_name(field.rebuild_annotation(), blocks)
            yield Option(field.alias or name, kind, _default(field), description, blocks)


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    default = field.get_default(call_default_factory=True)
    if isinstance(default, BaseModel):
        default = default.model_dump(exclude_defaults=True)
    return json.dumps(to_jsonable_python(default, fallback=str))


def _type_name(annotation: Any, blocks: list[type[BaseModel]]) -> str:
    """An annotation in words. Each block of options within it is added to `blocks`."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Annotated:
        groups = [marker.group for marker in arguments if isinstance(marker, Component)]
        return kind_of(groups[0]) if groups else _type_name(arguments[0], blocks)
    if origin is Literal:
        return " | ".join(
            value if isinstance(value, str) and value.isidentifier() else json.dumps(value)
            for value in arguments
        )
    inner = [_type_name(argument, blocks) for argument in arguments]
    if origin in (typing.Union, UnionType):
        return " | ".join(inner)
    if origin is not None:
        return f"{_type_name(origin, blocks)}[{', '.join(inner)}]"
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        if annotation.__name__ in _ENDPOINTS:
            return _ENDPOINTS[annotation.__name__]
        blocks.append(annotation)
        return f"{{{', '.join(annotation.model_fields)}}}"
    return "null" if annotation is NoneType else getattr(annotation, "__name__", "...")

"""`rec plugins`: what is installed, and the options of one component."""

import inspect
import json
import typing
from collections.abc import Iterator
from types import NoneType, UnionType
from typing import Annotated, Any, Literal

import typer
from pydantic import BaseModel
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python
from rich.console import Console
from rich.table import Table

from rec.errors import RecError, suggest
from rec.plugins.config import Component, config_class
from rec.plugins.installed import absent_package
from rec.plugins.registry import GROUPS, Offer, Plugins, kind_of


def plugins(
    name: Annotated[str | None, typer.Argument(help="A component whose options to show.")] = None,
) -> None:
    """List the installed components, or show the options of one."""
    console = Console(markup=False, highlight=False, emoji=False)
    registry = Plugins()
    if name is None:
        console.print(_listing(registry))
        return
    groups = [group for group in GROUPS if name in registry.names(group)]
    if not groups:
        package = absent_package("rec.readers", name)
        nearest = suggest(name, {offer.name for offer in registry.offers()})
        raise RecError(
            f"there is no component named {name!r}",
            remedy=f"Run `pip install {package}`." if package else nearest,
        )
    for group in groups:
        _describe(registry.find(group, name), console)


def _table(*headers: str) -> Table:
    table = Table(box=None, pad_edge=False)
    for header in headers:
        table.add_column(header, overflow="fold", no_wrap=header == headers[0])
    return table


def _listing(registry: Plugins) -> Table:
    table = _table("Kind", "Name", "Package")
    for group in GROUPS:
        for offer in sorted(registry.offers(group), key=lambda offer: (offer.name, offer.origin)):
            table.add_row(kind_of(group), offer.name, offer.origin)
    return table


def _describe(offer: Offer, console: Console) -> None:
    component = offer.load()
    console.print(f"{offer.name} ({kind_of(offer.group)}, {offer.origin})", style="bold")
    if component.__doc__:
        console.print(f"{inspect.cleandoc(component.__doc__)}\n")
    table = _table("Option", "Type", "Default", "Description")
    for row in _options(config_class(component)):
        table.add_row(*row)
    console.print(table if table.rows else "It takes no options.")
    console.print()


def _options(block: type[BaseModel]) -> Iterator[tuple[str, str, str, str]]:
    block.model_rebuild()
    for name, field in block.model_fields.items():
        if name != "type":
            description = " ".join((field.description or "").split())
            yield field.alias or name, _type_name(field.rebuild_annotation()), _default(field), description


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    return json.dumps(to_jsonable_python(field.get_default(call_default_factory=True), fallback=str))


def _type_name(annotation: Any) -> str:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Annotated:
        groups = [marker.group for marker in arguments if isinstance(marker, Component)]
        return kind_of(groups[0]) if groups else _type_name(arguments[0])
    if origin is Literal:
        return " | ".join(value if isinstance(value, str) else json.dumps(value) for value in arguments)
    if origin in (typing.Union, UnionType):
        return " | ".join(map(_type_name, arguments))
    if origin is not None:
        return f"{_type_name(origin)}[{', '.join(map(_type_name, arguments))}]"
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return f"{{{', '.join(annotation.model_fields)}}}"
    return "null" if annotation is NoneType else getattr(annotation, "__name__", "...")

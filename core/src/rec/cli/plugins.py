"""`rec plugins`: what is installed, and the options that it takes."""

import inspect
from typing import TYPE_CHECKING, Annotated

import typer

from rec.cli.options import options_of
from rec.config.base import config_class
from rec.config.blocks import JobBlock
from rec.errors import RecError, suggest
from rec.plugins.installed import absent_package
from rec.plugins.registry import GROUPS, Offer, Plugins, kind_of

if TYPE_CHECKING:  # Every command would wait for rich.
    from rich.console import Console
    from rich.table import Table


def plugins(
    name: Annotated[str | None, typer.Argument(help="A component whose options to show.")] = None,
) -> None:
    """List the installed components, or show the options of one."""
    from rich.console import Console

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


def _table(*headers: str) -> "Table":
    from rich.table import Table

    table = Table(box=None, pad_edge=False)
    for header in headers:
        table.add_column(header, overflow="fold", no_wrap=header == headers[0])
    return table


def _listing(registry: Plugins) -> "Table":
    table = _table("Kind", "Name", "Package")
    for group in GROUPS:
        for offer in sorted(registry.offers(group), key=lambda offer: (offer.name, offer.origin)):
            table.add_row(kind_of(group), offer.name, offer.origin)
    return table


def _describe(offer: Offer, console: "Console") -> None:
    component = offer.load()
    console.print(f"{offer.name} ({kind_of(offer.group)}, {offer.origin})", style="bold")
    if component.__doc__:
        console.print(f"{inspect.cleandoc(component.__doc__)}\n")
    table = _table("Option", "Type", "Default", "Description")
    for option in options_of(component if issubclass(component, JobBlock) else config_class(component)):
        table.add_row(option.key, option.takes, option.default, option.description)
    console.print(table if table.rows else "It takes no options.")
    console.print()

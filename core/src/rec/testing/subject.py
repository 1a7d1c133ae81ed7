"""The component under test, and how a fault of its is told."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any, TypeAlias

from rec.config.base import Component, configure, validate
from rec.errors import RecError
from rec.plugins.registry import Offer, Plugins

Subject: TypeAlias = str | os.PathLike[str] | type[Any] | Mapping[str, Any]
"""A name, a URI or a class, or a block of options whose `type` is a name or a class."""


class Fault(AssertionError):
    """A component has broken its contract."""


def require(holds: object, fault: str, remedy: str) -> None:
    if not holds:
        raise Fault(f"{fault}\n  {remedy}")


@contextmanager
def surviving(trial: str, remedy: str) -> Iterator[None]:
    """Say what was being tried when the component raised."""
    try:
        yield
    except Fault:
        raise
    except Exception as error:
        raise Fault(f"{trial} raised {type(error).__name__}: {error}\n  {remedy}") from error


def configured(group: str, subject: Subject, resolve: Callable[[Any, Plugins], Any] | None = None) -> Any:
    """Its options, which must also read back from a saved job. `resolve` reads a source or a sink."""
    key = "uri" if resolve else "type"
    options = dict(subject) if isinstance(subject, Mapping) else {key: subject}
    plugins = Plugins()
    if isinstance(component := options.get("type"), type):
        options["type"] = component.__name__
        plugins._offers.append(Offer(group, component.__name__, component.__module__, component))
    if resolve:
        config = resolve(options, plugins)
    else:
        config = validate(Annotated[Any, Component(group)], options, plugins)
    remedy = "A saved job spells out every option, so the Config must accept its own values unchanged."
    saved = config.model_dump(by_alias=True, round_trip=True)
    try:
        again = configure(config.component, saved, plugins).model_dump(by_alias=True, round_trip=True)
    except RecError as error:
        raise Fault(f"the saved options are refused: {error}\n  {remedy}") from error
    changed = [name for name in saved if saved[name] != again[name]]
    require(not changed, f"{', '.join(changed)} changed when the saved options were read", remedy)
    return config

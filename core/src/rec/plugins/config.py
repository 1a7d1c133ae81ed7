"""The base of every block of options, and the field types that job files share."""

import builtins
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, GetCoreSchemaHandler, PrivateAttr, ValidationInfo
from pydantic_core import core_schema

from rec.errors import RecError
from rec.plugins.registry import Plugins


class Config(BaseModel):
    """Options that cannot change once read. A docstring under a field describes it."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, validate_default=True, defer_build=True
    )


class ComponentConfig(Config):
    """The options of one component, which remember the class that they are for."""

    type: str = ""
    """The name under which the component is registered."""

    _component: builtins.type[Any] = PrivateAttr()

    @property
    def component(self) -> builtins.type[Any]:
        return self._component


def plugins_of(info: ValidationInfo) -> Plugins:
    """The plugins that a validation may name: those in its context, else the installed ones."""
    return (info.context or {}).get("plugins") or Plugins()


def configure(component: type[Any], options: dict[str, Any], plugins: Plugins) -> Any:
    """Validate `options` as the `Config` of `component`."""
    config = component.Config.model_validate(options, context={"plugins": plugins})
    config._component = component
    return config


@dataclass(frozen=True)
class Component:
    """Marks a field that takes `name` or `{type: name, ...}`, a component of an entry-point group."""

    group: str

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> Any:
        return core_schema.with_info_plain_validator_function(
            self._validate, serialization=core_schema.simple_ser_schema("any")
        )

    def _validate(self, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, ComponentConfig):
            return value
        options = {"type": value} if isinstance(value, str) else value
        plugins = plugins_of(info)
        try:
            return configure(plugins.load(self.group, options["type"]), options, plugins)
        except RecError as error:
            raise ValueError(str(error)) from error


def _absolute(location: Any) -> Any:
    if not isinstance(location, str | Path) or "://" in str(location):
        return location
    return str(Path(location).expanduser().absolute())


Location = Annotated[str, BeforeValidator(_absolute)]
"""A URI or a path. A relative path starts at the file that it was written in, else at the working directory."""

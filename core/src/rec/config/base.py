"""The base of every block of options, and the field types that job files share."""

import ast
import builtins
import difflib
import inspect
import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    GetCoreSchemaHandler,
    PlainSerializer,
    PrivateAttr,
    SerializationInfo,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    model_validator,
)
from pydantic_core import core_schema

from rec.config.guards import guard
from rec.config.mistakes import Mistake, Mistakes, mistakes_in, mistakes_of, shown
from rec.errors import RecError, suggest
from rec.plugins.registry import Plugins
from rec.runtime.secrets import without_credentials

AT_K = "_at_k"
"""Ends the name of a metric that a job may write as `x@10`, for `{type: x_at_k, k: 10}`."""
GROUP_KEYWORD = "x-rec-group"
"""In a block's own JSON Schema, names the entry-point group whose components a field takes."""


class Config(BaseModel):
    """The base class of all options: an immutable pydantic model. A docstring under a field describes it."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        validate_default=True,
        coerce_numbers_to_str=True,
        hide_input_in_errors=True,
        defer_build=True,
    )

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler) -> Any:
        schema = handler(source)
        # The reference of a block that contains itself cannot be resolved yet.
        with suppress(LookupError):
            guard(handler.resolve_ref_schema(schema))
        return schema

    @classmethod
    def field_descriptions(cls) -> dict[str, str]:
        """By field, its description. pydantic would read each class's source on import, which is slow."""
        docstrings: dict[str, str] = {}
        for base in reversed(cls.__mro__):
            if base is not BaseModel and (names := inspect.get_annotations(base)):
                docstrings |= dict.fromkeys(names, "") | _docstrings_of(base)
        return {name: each.description or docstrings.get(name, "") for name, each in cls.model_fields.items()}

    @model_validator(mode="wrap")
    @classmethod
    def _read(cls, options: Any, handler: ValidatorFunctionWrapHandler, info: ValidationInfo) -> Any:
        if not isinstance(options, Mapping):
            return handler(options)
        try:
            config = handler(_with_default_types(cls, options))
        except ValidationError as error:
            # Only here are both the errors and the keys on offer known, which a suggestion needs.
            raise Mistakes(mistakes_in(error, options, _keys_of(cls))) from None
        # A block that keeps its plugins has them before its own checks across keys run.
        if "_registry" in cls.__private_attributes__:
            config._registry = plugins_of(info)
        return config


@cache
def _docstrings_of(block: type[Any]) -> dict[str, str]:
    """The text under each annotated name of a class, if its source can be found."""
    try:
        source = inspect.getsource(block)
    except (OSError, TypeError):
        return {}
    # An inner class is indented, so it needs a block around it.
    tree = ast.parse(f"if True:\n{source}" if source[0].isspace() else source)
    body = next(node.body for node in ast.walk(tree) if isinstance(node, ast.ClassDef))
    docstrings = {}
    for pair in pairwise(body):
        match pair:
            case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                docstrings[name] = inspect.cleandoc(text)
    return docstrings


class ComponentConfig(Config):
    """The base class of a component's options. An instance knows the component's class as `component`."""

    type: str = ""
    """The name under which the component is registered."""

    _component: builtins.type[Any] = PrivateAttr()

    @property
    def component(self) -> builtins.type[Any]:
        return self._component


def plugins_of(info: ValidationInfo) -> Plugins:
    """The plugins that a validation may name: those in its context, else the installed ones."""
    return (info.context or {}).get("plugins") or Plugins()


def validate(kind: Any, data: Any, plugins: Plugins, *, where: str = "") -> Any:
    """Read `data` as `kind`, a `Config` class or any annotation. All mistakes come in one `RecError`."""
    is_block = isinstance(kind, type) and issubclass(kind, BaseModel)
    read = kind.model_validate if is_block else TypeAdapter(kind).validate_python
    keys = _keys_of(kind) if is_block else []
    try:
        return read(data, context={"plugins": plugins})
    except ValidationError as error:
        mistakes = mistakes_in(error, data, keys)
    except RecError as error:
        mistakes = mistakes_of(error, keys=keys)
    refusal = Mistakes(mistakes)
    raise refusal.within(where) if where else refusal


def configure(component: type[Any], options: Mapping[str, Any], plugins: Plugins) -> Any:
    """Validate `options` as the `Config` of `component`."""
    config = validate(config_class(component), options, plugins)
    config._component = component
    return config


def config_class(component: type[Any]) -> type[ComponentConfig]:
    """The class of a component's options. One without a `Config` takes none."""
    options = getattr(component, "Config", ComponentConfig)
    # The core reads the options of the contract, which is the outermost base that has any.
    contract = next(
        (vars(base)["Config"] for base in reversed(component.__mro__[1:]) if "Config" in vars(base)),
        ComponentConfig,
    )
    if not (
        isinstance(options, type) and issubclass(options, ComponentConfig) and issubclass(options, contract)
    ):
        raise RecError(
            f"the Config of {component.__qualname__} is not a rec.{contract.__qualname__}",
            remedy="Derive it from the Config of the component's base class.",
        )
    return options


@dataclass(frozen=True)
class Component:
    """Marks a field that takes `name` or `{type: name, ...}`, a component of an entry-point group.

    Write the field's type as `Annotated[Any, Component("rec.losses")]`. Its value is then the component's
    validated `Config`, whose `component` is the class. Its JSON Schema names the group under `x-rec-group`.
    """

    group: str

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> Any:
        schema = core_schema.with_info_plain_validator_function(
            self._validate, serialization=core_schema.simple_ser_schema("any")
        )
        guard(schema)
        return schema

    def __get_pydantic_json_schema__(self, schema: Any, handler: Any) -> dict[str, Any]:
        return {GROUP_KEYWORD: self.group}

    def _validate(self, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, ComponentConfig):
            if hasattr(value, "_component"):
                return value
            value = value.model_dump()
        options = {"type": value} if isinstance(value, str) else value
        if not isinstance(options, Mapping):
            raise RecError(f"should be a name or {{type: name, ...}}, not {shown(value)}")
        plugins = plugins_of(info)
        name = options.get("type")
        if not isinstance(name, str):
            raise Mistakes([self._without_type(options, plugins)])
        if self.group == "rec.metrics" and "@" in name and name not in plugins.names(self.group):
            options = _spelt_out(name, options)
        return configure(plugins.load(self.group, options["type"]), options, plugins)

    def _without_type(self, options: Mapping[str, Any], plugins: Plugins) -> Mistake:
        choices = suggest("", plugins.names(self.group))
        if "type" in options:
            return Mistake(("type",), f"should be a name, not {shown(options['type'])}", choices)
        for key in map(str, options):
            if difflib.get_close_matches(key.lower(), ["type"], cutoff=0.7):
                return Mistake((key,), "unknown key", "Did you mean 'type'?", kind="unknown")
        return Mistake(("type",), "this key is required", choices, kind="missing")


def _spelt_out(name: str, options: Mapping[str, Any]) -> dict[str, Any]:
    stem, _, k = name.rpartition("@")
    if not (k.isdecimal() and int(k)):
        raise RecError(f"{name!r} needs a whole number above 0 after the @", remedy=f"Write {stem}@10.")
    if "k" in options:
        raise RecError(f"{name!r} already says what k is", remedy=f"Remove k, or use the type {stem}{AT_K}.")
    return {**options, "type": stem + AT_K, "k": int(k)}


def _keys_of(block: type[BaseModel]) -> list[str]:
    return [field.alias or name for name, field in block.model_fields.items()]


def _with_default_types(block: type[BaseModel], options: Mapping[str, Any]) -> dict[str, Any]:
    """Options without a `type`, as in `dense_optimizer: {lr: 0.1}`, adjust the field's default component."""
    completed = dict(options)
    for name, field in block.model_fields.items():
        given = options.get(name)
        takes_component = any(isinstance(marker, Component) for marker in field.metadata)
        if takes_component and isinstance(given, Mapping) and "type" not in given:
            default = {"type": field.default} if isinstance(field.default, str) else field.default
            if isinstance(default, Mapping):
                completed[name] = {**default, **given}
    return completed


class Written:
    """A mixin for a value from a job file. If the value is a relative path, it starts at `folder`."""

    folder: Path
    spelling: str
    """The value as it was typed, before any `${NAME}` was replaced."""
    is_location = False
    """Whether a field has read it as a path."""

    def at(self, folder: Path, spelling: str) -> Self:
        self.folder, self.spelling = folder, spelling
        return self


_export: ContextVar[tuple[Path, Collection[str]] | None] = ContextVar("export", default=None)


@contextmanager
def confined_to(folder: Path, files: Collection[str]) -> Iterator[None]:
    """Within the block, options may locate nothing but these `files` of an export's `folder`."""
    token = _export.set((folder.resolve(), files))
    try:
        yield
    finally:
        _export.reset(token)


def _absolute(location: Any) -> Any:
    is_number = isinstance(location, int | float) and not isinstance(location, bool)
    if not (is_number or isinstance(location, str | os.PathLike)) or "://" in str(location):
        return location
    if location == "":
        raise RecError("the path is empty")
    folder = Path.cwd()
    if isinstance(location, Written):
        folder, location.is_location = location.folder, True
    return os.path.normpath(folder / os.path.expanduser(str(location)))  # noqa: PTH111 (Path's can raise)


def _is_exported(location: str, folder: Path, files: Collection[str]) -> bool:
    return location.startswith(f"{folder}/") and location.removeprefix(f"{folder}/") in files


def _confined(location: str) -> str:
    """An export's job still names files that only training read. Point those at a path that cannot exist."""
    if (export := _export.get()) and not _is_exported(location, *export):
        return str(export[0] / "export.json" / "not-exported")
    return location


def _carried(location: str) -> str:
    if (export := _export.get()) and not _is_exported(location, *export):
        raise RecError(
            "this is not one of the export's own files", remedy="Make a new export with rec export."
        )
    return location


def _as_saved(location: str, info: SerializationInfo) -> str:
    context = info.context or {}
    if "locations" in context:
        context["locations"].append(location)
    return without_credentials(location) if context.get("saving") else location


Location = Annotated[str, BeforeValidator(_absolute), AfterValidator(_confined), PlainSerializer(_as_saved)]
"""The type of an option that takes a URI or a path.

A relative path starts at the job file's folder, or at the working directory if there is no job file.
"""


def _relocated(location: str, info: SerializationInfo) -> str:
    relocate = (info.context or {}).get("assets")
    return relocate(location) if relocate else _as_saved(location, info)


Asset = Annotated[str, BeforeValidator(_absolute), AfterValidator(_carried), PlainSerializer(_relocated)]
"""The type of an option that names a file which the model needs. The export carries a copy of the file."""


def locations_in(config: Config, *, without: Collection[str] = ()) -> list[str]:
    """Every `Location` and `Asset` in a block, outside the keys in `without`."""
    found: list[str] = []
    config.model_dump(exclude=set(without), context={"locations": found})
    return found

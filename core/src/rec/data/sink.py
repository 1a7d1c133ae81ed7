"""From what a job says about an output to the options of the writer that will write it."""

from pathlib import Path, PurePosixPath
from typing import Annotated, Any

from pydantic import GetCoreSchemaHandler, ValidationError, ValidationInfo
from pydantic_core import core_schema

from rec.data.storage import format_suffix, is_file_system, without_secrets
from rec.data.writer import WriterConfig
from rec.errors import RecError
from rec.plugins.config import configure, plugins_of
from rec.plugins.registry import Plugins

WRITERS = "rec.writers"


def resolve_sink(value: Any, plugins: Plugins) -> WriterConfig:
    """The writer's options for a URI or `{uri, type, <writer options>}`."""
    try:
        return _configure_writer(value, plugins)
    except ValidationError as error:
        mistakes = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
        raise RecError("; ".join(mistakes), where="output") from None


def _configure_writer(value: Any, plugins: Plugins) -> WriterConfig:
    if isinstance(value, WriterConfig):
        return value
    options = dict(value) if isinstance(value, dict) else {"uri": value}
    uri = options.get("uri")
    if not isinstance(uri, str | Path) or not uri:
        raise RecError("an output needs one path or URI", remedy="Give one, or `{uri: ..., type: ...}`.")
    name = options["type"] = options.get("type") or _writer_name(str(uri), plugins)
    if not isinstance(name, str):
        raise RecError(f"`type` must be the name of a writer, not {name!r}")
    config: WriterConfig = configure(plugins.load(WRITERS, name), options, plugins)
    return config


def _writer_name(uri: str, plugins: Plugins) -> str:
    writers = plugins.names(WRITERS)
    scheme = uri.partition("://")[0].lower() if "://" in uri else ""
    if scheme and (scheme in writers or not is_file_system(scheme)):
        return scheme
    if suffix := format_suffix(PurePosixPath(without_secrets(uri)).name):
        return suffix.split(".")[1].lower()
    raise RecError(
        "no file extension tells the format",
        where=without_secrets(uri),
        remedy=f"End the name in one of: {', '.join('.' + name for name in writers)}.",
    )


class _SinkField:
    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> Any:
        return core_schema.with_info_plain_validator_function(
            self._validate, serialization=core_schema.simple_ser_schema("any")
        )

    def _validate(self, value: Any, info: ValidationInfo) -> WriterConfig:
        try:
            return _configure_writer(value, plugins_of(info))
        except RecError as error:
            raise ValueError(str(error)) from error


Sink = Annotated[WriterConfig, _SinkField()]
"""A field that takes a URI or `{uri, type, <writer options>}`."""

"""Reading --input, --output and --keep."""

from typing import Any, Literal

import yaml

from rec.data.reader import ALL_COLUMNS, ReaderConfig
from rec.data.source import resolve_source
from rec.data.writer import WriterConfig, resolve_sink
from rec.errors import RecError
from rec.plugins.registry import Plugins


def read_endpoints(source: str, sink: str, plugins: Plugins) -> tuple[ReaderConfig, WriterConfig]:
    reader = resolve_source(_uri_or_options(source, "--input"), plugins)
    return reader, resolve_sink(_uri_or_options(sink, "--output"), plugins)


def read_keep(names: str) -> list[str] | Literal["ALL_COLUMNS"]:
    if names == ALL_COLUMNS:
        return ALL_COLUMNS
    return list(dict.fromkeys(name.strip() for name in names.split(",") if name.strip()))


def _uri_or_options(text: str, flag: str) -> Any:
    if not text.startswith(("{", "[")):
        return text
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise RecError(
            "this is neither a URI nor valid YAML",
            where=flag,
            remedy='Write options as {uri: a.csv, delimiter: ";"}.',
        ) from error

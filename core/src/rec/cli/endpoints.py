"""Reading --input, --output and --keep."""

from typing import Literal

from rec.data.endpoints import uri_or_options
from rec.data.reader import ALL_COLUMNS, ReaderConfig
from rec.data.source import resolve_source
from rec.data.writer import WriterConfig, resolve_sink
from rec.plugins.registry import Plugins


def read_endpoints(source: str, sink: str, plugins: Plugins) -> tuple[ReaderConfig, WriterConfig]:
    reader = resolve_source(uri_or_options(source, "--input"), plugins)
    return reader, resolve_sink(uri_or_options(sink, "--output"), plugins)


def read_keep(names: str) -> list[str] | Literal["ALL_COLUMNS"]:
    if names == ALL_COLUMNS:
        return ALL_COLUMNS
    return list(dict.fromkeys(name.strip() for name in names.split(",") if name.strip()))

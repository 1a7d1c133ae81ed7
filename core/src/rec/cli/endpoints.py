"""Reading --input, --output and --keep."""

import os
from typing import Literal

from rec.export.format import export_files
from rec.io.endpoints import uri_or_options
from rec.io.overlap import refuse_replacing
from rec.io.reader import ALL_COLUMNS, ReaderConfig
from rec.io.source import resolve_source
from rec.io.writer import WriterConfig, resolve_sink
from rec.plugins.registry import Plugins


def read_endpoints(source: str, sink: str, plugins: Plugins) -> tuple[ReaderConfig, WriterConfig]:
    reader = resolve_source(uri_or_options(source, "--input"), plugins)
    return reader, resolve_sink(uri_or_options(sink, "--output"), plugins)


def require_export_kept(export: str, sink: WriterConfig) -> None:
    """Refuse an output that would replace a file of the export that is being read."""
    folder = os.path.expanduser(export).rstrip("/")  # noqa: PTH111 (Path mangles a URI)
    refuse_replacing(sink.uri, [f"{folder}/{name}" for name in export_files(folder)])


def read_keep(names: str) -> list[str] | Literal["ALL_COLUMNS"]:
    if names == ALL_COLUMNS:
        return ALL_COLUMNS
    return list(dict.fromkeys(name.strip() for name in names.split(",") if name.strip()))

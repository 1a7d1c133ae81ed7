"""Reading --input, --output and --keep."""

import glob
from pathlib import Path
from typing import Any, Literal

import yaml

from rec.data.reader import ALL_COLUMNS, ReaderConfig
from rec.data.source import resolve_source
from rec.data.writer import WriterConfig, resolve_sink
from rec.errors import RecError
from rec.plugins.registry import Plugins


def read_endpoints(source: str, sink: str, plugins: Plugins) -> tuple[ReaderConfig, WriterConfig]:
    reader = resolve_source(_uri_or_options(source, "--input"), plugins)
    writer = resolve_sink(_uri_or_options(sink, "--output"), plugins)
    if _overlaps(writer.uri, reader.uri):
        raise RecError(
            "this would replace the input, or become part of it",
            where="--output",
            remedy="Write somewhere else.",
        )
    return reader, writer


def read_keep(names: str) -> list[str] | Literal["ALL_COLUMNS"]:
    if names == ALL_COLUMNS:
        return ALL_COLUMNS
    return list(dict.fromkeys(name.strip() for name in names.split(",") if name.strip()))


def _overlaps(sink: str, sources: list[str]) -> bool:
    if "://" in sink:
        return sink in sources
    target = Path(sink).resolve()
    for source in (uri for uri in sources if "://" not in uri):
        for path in {source, *glob.glob(source, recursive=True)}:  # noqa: PTH207
            place = Path(path).resolve()
            if target.is_relative_to(place) or place.is_relative_to(target):
                return True
    return False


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

"""Opening a source or a sink as a command line names it: a URI, or `{uri: ..., option: ...}`."""

from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal

import pyarrow as pa
import yaml

from rec.errors import RecError
from rec.io import writer
from rec.io.overlap import require_apart
from rec.io.reader import ALL_COLUMNS, BaseReader, ReaderConfig
from rec.io.source import resolve_source
from rec.plugins.registry import Plugins


def open_reader(
    source: str,
    *,
    columns: Sequence[str] | Literal["ALL_COLUMNS"] = ALL_COLUMNS,
    text_columns: Collection[str] = (),
) -> BaseReader:
    """The installed reader that `source` calls for."""
    config = resolve_source(uri_or_options(source, "the input"), Plugins())
    reader: BaseReader = config.component(config, columns=columns, text_columns=text_columns)
    return reader


def sink_config(sink: str) -> writer.WriterConfig:
    """The options of the installed writer that `sink` calls for. Their `component` is its class."""
    return writer.resolve_sink(uri_or_options(sink, "the output"), Plugins())


def open_writer(
    sink: str, schema: pa.Schema, *, apart_from: ReaderConfig | None = None, verbatim: bool = False
) -> AbstractContextManager[writer.Output]:
    """A block that gives something with `write(rows)`. The output appears if the block ends without an error.

    A sink that would replace a part of the source `apart_from` is refused. `verbatim` is for rows that rec
    will read back: their cells are not escaped for spreadsheets.
    """
    config = sink_config(sink)
    if apart_from:
        require_apart(apart_from, config)
    return writer.open_writer(config.verbatim() if verbatim else config, schema)


def uri_or_options(text: str, where: str) -> Any:
    if not text.startswith(("{", "[")):
        return text
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise RecError(
            "this is neither a URI nor valid YAML",
            where=where,
            remedy='Write options as {uri: a.csv, delimiter: ";"}.',
        ) from error

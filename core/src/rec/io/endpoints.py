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
    """Create the installed reader that handles `source`."""
    config = resolve_source(uri_or_options(source, "the input"), Plugins())
    reader: BaseReader = config.component(config, columns=columns, text_columns=text_columns)
    return reader


def sink_config(sink: str) -> writer.WriterConfig:
    """Return the options of the installed writer that handles `sink`. Their `component` is its class."""
    return writer.resolve_sink(uri_or_options(sink, "the output"), Plugins())


def open_writer(
    sink: str, schema: pa.Schema, *, apart_from: ReaderConfig | None = None, verbatim: bool = False
) -> AbstractContextManager[writer.Output]:
    """Open an output as a context manager, whose value has the method `write(rows)`.

    The output appears only if the `with` block ends without an error. A sink that would replace part of the
    source `apart_from` is refused. Set `verbatim` for rows that rec will read back, so that their cells are
    not escaped for spreadsheets.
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

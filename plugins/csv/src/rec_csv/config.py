"""What a job may say about a CSV source."""

from typing import Annotated, Literal

from pydantic import AfterValidator, NonNegativeInt

from rec import ReaderConfig
from rec_csv.dialect import checked_delimiter, checked_encoding


class CsvReaderConfig(ReaderConfig):
    """The options of a CSV source."""

    format_options = (
        *ReaderConfig.format_options,
        *("delimiter", "encoding", "with_header", "trim_spaces", "decimal", "quoting"),
    )

    delimiter: Annotated[str, AfterValidator(checked_delimiter)] | None = None
    """What separates cells, such as `;` or `::`. By default, it is detected."""
    encoding: Annotated[str, AfterValidator(checked_encoding)] | None = None
    """The text encoding, such as `cp1252`, `cp1250` or `gbk`. By default, UTF-8. A file's byte-order mark
    overrides this option."""
    with_header: bool | None = None
    """Whether the file has a header row. Without one, the columns are named by `input_fields`, or else `c0`,
    `c1` and so on."""
    skip_lines: NonNegativeInt | None = None
    """How many lines to skip before the table. By default, title lines above a header are detected and
    skipped."""
    footer_rows: NonNegativeInt | None = None
    """How many rows to skip at the end of the file. By default, a last row that starts with `Total` is an
    error."""
    trim_spaces: bool | None = None
    """Whether to remove spaces around cells. By default, they are removed if the file's delimiters are
    followed by spaces."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark. By default, it is detected. If you set it, the other mark may be used as a thousands
    separator."""
    quoting: bool = True
    """Whether a `"` at the start of a cell opens a quoted value. If false, quotes are ordinary characters."""
    on_bad_row: Literal["error", "skip"] = "error"
    """Whether a malformed row stops the run, or is skipped and counted."""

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
    """Such as `cp1252`, `cp1250` or `gbk`. By default, UTF-8. A file's byte-order mark comes first."""
    with_header: bool | None = None
    """Whether a row names the columns. If not, `input_fields` does, or they are `c0`, `c1`, ..."""
    skip_lines: NonNegativeInt | None = None
    """How many lines stand above the table. By default, titles above a header are detected."""
    footer_rows: NonNegativeInt | None = None
    """How many rows at the end are not data. By default, a last row that starts with `Total` is an error."""
    trim_spaces: bool | None = None
    """Whether spaces around cells are dropped. By default, they are if delimiters are followed by spaces."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark. By default, it is detected. If set, the other mark may group thousands."""
    quoting: bool = True
    """Whether a cell that starts with `"` is quoted. If not, quotes are plain text."""
    on_bad_row: Literal["error", "skip"] = "error"
    """Whether a malformed row stops the run, or is skipped and counted."""

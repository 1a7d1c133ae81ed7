"""The options of MaxCompute sources and sinks."""

import os
from typing import Literal

from pydantic import NonNegativeFloat, PositiveInt, field_validator

from rec import Config, ReaderConfig, RecError, WriterConfig
from rec_odps.address import addresses


class _Transport(Config):
    quota_name: str | None = None
    """The MaxCompute quota that carries the data transfer. By default, `pay-as-you-go` with the Storage API,
    and the project's own quota with the tunnel."""
    compression: Literal["lz4", "zstd", "none"] = "lz4"
    """How rows are compressed in transit."""
    retry_seconds: NonNegativeFloat = 300
    """How long to keep retrying while the service is busy or unreachable."""


class OdpsReaderConfig(_Transport, ReaderConfig):
    """The options of a MaxCompute source."""

    ordered: bool = False
    """Make all ranks read the tables and partitions together, in the order in which they are listed."""

    @property
    def is_ordered(self) -> bool:
        return self.ordered

    @field_validator("uri")
    @classmethod
    def _one_address_each(cls, uris: list[str]) -> list[str]:
        """In one spelling, so that the core sees an output that is also an input."""
        return [str(address) for uri in uris for address in addresses(uri)]


class OdpsWriterConfig(_Transport, WriterConfig):
    """The options of a MaxCompute output."""

    mode: Literal["new", "append", "overwrite"] = "new"
    """What to do if the table or partition already has rows. `new` refuses to write, `append` adds to them,
    and `overwrite` replaces them."""
    lifecycle: PositiveInt | None = None
    """If rec creates the table, for how many days MaxCompute keeps its unchanged data. By default, the
    environment variable `ODPS_TABLE_LIFECYCLE`."""

    @property
    def lifecycle_days(self) -> int | None:
        if self.lifecycle or not (text := os.environ.get("ODPS_TABLE_LIFECYCLE", "").strip()):
            return self.lifecycle
        if not (text.isdecimal() and int(text)):
            remedy = "Set it to a whole number above 0, or unset it."
            raise RecError(f"{text!r} is not a number of days", where="ODPS_TABLE_LIFECYCLE", remedy=remedy)
        return int(text)

    @field_validator("uri")
    @classmethod
    def _one_address(cls, uri: str) -> str:
        first, *others = addresses(uri)
        if others:
            raise RecError("an output is one table or partition", remedy="Name only one.")
        return str(first)

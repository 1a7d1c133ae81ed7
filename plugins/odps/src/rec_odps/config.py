"""The options of MaxCompute sources and sinks."""

from typing import Literal

from pydantic import NonNegativeFloat, field_validator

from rec import Config, ReaderConfig, RecError, WriterConfig
from rec_odps.address import addresses


class _Transport(Config):
    quota_name: str | None = None
    """What carries the data. Unset: `pay-as-you-go` on the Storage API, the project's own on the tunnel."""
    compression: Literal["lz4", "zstd", "none"] = "lz4"
    """How rows travel."""
    retry_seconds: NonNegativeFloat = 300
    """How long to go on trying while the service is busy or out of reach."""


class OdpsReaderConfig(_Transport, ReaderConfig):
    """The options of a MaxCompute source."""

    ordered: bool = False
    """Have all ranks go through the tables and partitions together, in the order given."""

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
    """What to do about rows that the table or partition already has. `new` refuses to write."""

    @field_validator("uri")
    @classmethod
    def _one_address(cls, uri: str) -> str:
        first, *others = addresses(uri)
        if others:
            raise RecError("an output is one table or partition", remedy="Name only one.")
        return str(first)

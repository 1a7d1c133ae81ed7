"""The contract for a sink of rows, how a job names one, and how its output appears whole or not at all."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, ClassVar, Self, TypeVar

import pyarrow as pa
from pydantic import BeforeValidator, SerializeAsAny, WithJsonSchema

from rec.config.base import GROUP_KEYWORD, ComponentConfig, Location, configure, plugins_of
from rec.errors import RecError, portable
from rec.io.file_systems import format_suffix, is_file_system
from rec.io.table_formats import refuse_writing_into_table
from rec.plugins.registry import Plugins
from rec.runtime.secrets import without_credentials
from rec.runtime.world import World

T = TypeVar("T")

WRITERS = "rec.writers"


class WriterConfig(ComponentConfig):
    """The options that every sink has."""

    uri: Location
    """The path or URI to write to."""

    def verbatim(self) -> Self:
        """The same sink for rows that rec will read back. A writer that escapes cells overrides this."""
        return self


class BaseWriter(ABC):
    """The base class of writers. A subclass implements `write`, `commit` and `abort`.

    Each rank has a writer for its own part of the output. rec calls `begin` on rank 0, then `open`, `write`
    and `finish` on each rank, and then `commit` on rank 0.
    """

    Config: ClassVar[type[WriterConfig]] = WriterConfig
    has_lists: ClassVar[bool] = True
    """Whether list columns are read back as lists."""
    keeps_metadata: ClassVar[bool] = False
    """Whether the metadata of the schema is stored in the output, and read back with it."""

    def __init__(self, config: WriterConfig, schema: pa.Schema, world: World) -> None:
        """A subclass raises `RecError` here for a schema that it cannot write."""
        self.config = config
        self.schema = schema
        self.world = world

    def begin(self) -> Any:  # noqa: B027
        """Check the destination and prepare it. The result, such as an upload's id, goes to every `open`."""

    def open(self, shared: Any) -> None:  # noqa: B027
        """Start this rank's part."""

    @abstractmethod
    def write(self, rows: pa.RecordBatch) -> None:
        """Add rows, which must stay invisible to readers until `commit`.

        They have `self.schema` and are never empty.
        """

    def finish(self) -> Any:  # noqa: B027
        """End this rank's part. The result goes to `commit`."""

    @abstractmethod
    def commit(self, parts: Sequence[Any]) -> None:
        """Publish the output, given each rank's result of `finish`."""

    @abstractmethod
    def abort(self) -> None:
        """Discard what was written. Any rank may call it before `commit`, and rank 0 if that fails."""


class Output:
    """Takes rows in any Arrow shape, and hands a writer plain batches of its schema."""

    def __init__(self, writer: BaseWriter) -> None:
        self._writer = writer

    def write(self, rows: pa.RecordBatch | pa.Table) -> None:
        schema = self._writer.schema
        if not rows.num_rows:
            return
        if rows.schema != schema:
            if sorted(rows.schema.names) != sorted(schema.names):
                raise RecError(f"the output has the columns {schema.names}, but got {rows.schema.names}")
            try:
                rows = rows.select(schema.names).cast(schema)
            except (pa.ArrowException, ValueError) as error:
                raise RecError(f"rows do not fit the output's column types: {error}") from None
        for batch in rows.to_batches() if isinstance(rows, pa.Table) else [rows]:
            if batch.num_rows:
                self._writer.write(batch)


@contextmanager
def open_writer(config: WriterConfig, schema: pa.Schema, world: World | None = None) -> Iterator[Output]:
    """Write an output, which appears when every rank has left the block without an error."""
    world = world or World()
    for name in schema.names:
        if len(schema.get_all_field_indices(name)) > 1:
            raise RecError(f"the output would have two columns named {name!r}", remedy="Leave one out.")
    writer: BaseWriter = config.component(config, schema, world)

    def begin() -> Any:
        refuse_writing_into_table(config.uri)
        return writer.begin()

    may_abort = True
    try:
        shared = world.from_leader(begin)
        _on_every_rank(world, lambda: writer.open(shared))
        # A rank that fails in the block tells no one, for the others may be waiting in a collective of
        # the model's. Its exit fails them in turn.
        yield Output(writer)
        parts = _on_every_rank(world, writer.finish)
        # Only rank 0 may abort now: a part discarded while it is published would leave half an output.
        may_abort = world.rank == 0
        world.from_leader(lambda: writer.commit(parts))
    except BaseException:
        if may_abort:
            with suppress(Exception):  # The first cause is the one to show.
                writer.abort()
        raise


def _on_every_rank(world: World, work: Callable[[], T]) -> list[T]:
    """Every rank's result. If one rank fails, all do."""
    try:
        result = work()
    except Exception as error:
        world.gather((None, portable(error, f"On rank {world.rank}")))
        raise
    outcomes: list[tuple[T, Exception | None]] = world.gather((result, None))
    for rank, (_, failure) in enumerate(outcomes):
        if failure is not None:
            raise failure.within(f"rank {rank}") if isinstance(failure, RecError) else failure
    return [result for result, _ in outcomes]


def resolve_sink(value: Any, plugins: Plugins) -> WriterConfig:
    """The writer's options for a URI or `{uri, type, <writer options>}`."""
    if isinstance(value, WriterConfig):
        return value
    options = dict(value) if isinstance(value, dict) else {"uri": value}
    uri = options.get("uri")
    if not isinstance(uri, str | Path) or not uri:
        raise RecError("an output needs one path or URI", remedy="Give one, or `{uri: ..., type: ...}`.")
    name = options["type"] = options.get("type") or _writer_name(str(uri), plugins)
    if not isinstance(name, str):
        raise RecError(f"`type` must be the name of a writer, not {name!r}")
    config: WriterConfig = configure(plugins.load(WRITERS, name), options, plugins)
    return config


Sink = Annotated[
    SerializeAsAny[WriterConfig],
    BeforeValidator(lambda value, info: resolve_sink(value, plugins_of(info))),
    WithJsonSchema({GROUP_KEYWORD: WRITERS}),
]
"""The type of an option that takes a URI, or `{uri, type, <writer options>}`."""


def _writer_name(uri: str, plugins: Plugins) -> str:
    writers = plugins.names(WRITERS)
    scheme = uri.partition("://")[0].lower() if "://" in uri else ""
    if scheme and (scheme in writers or not is_file_system(scheme)):
        return scheme
    if suffix := format_suffix(PurePosixPath(uri.partition("?")[0] if scheme else uri).name):
        return suffix.split(".")[1].lower()
    raise RecError(
        "no file extension tells the format",
        where=without_credentials(uri),
        remedy=f"End the name in one of: {', '.join('.' + name for name in writers)}.",
    )

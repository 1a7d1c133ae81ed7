"""What reading is on either route: sessions, row ranges, counted rows and resuming."""

from abc import abstractmethod
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from multiprocessing.pool import ThreadPool
from typing import Any, ClassVar, TypeVar

import pyarrow as pa

from rec import BaseReader, Chunk, RecError, Split, World
from rec_odps.address import Address, addresses
from rec_odps.columns import any_column, arrow_schema
from rec_odps.config import OdpsReaderConfig
from rec_odps.connection import Connection
from rec_odps.planning import Session, cut
from rec_odps.retries import Refused

T = TypeVar("T")
R = TypeVar("R")

_CALLS_AT_ONCE = 8
_START_OVER = (
    "start a new run from the newest weights: add `model_dir=NEW train.warm_start=OLD/checkpoints/step-N`."
)


class SessionReader(BaseReader):
    """Has one session for each table or partition. A cursor is a row number within it."""

    Config = OdpsReaderConfig
    config: OdpsReaderConfig
    splits_keep_rows = True
    route: ClassVar[str]
    default_quota: ClassVar[str | None] = None

    def __init__(self, config: OdpsReaderConfig, **selection: Any) -> None:
        super().__init__(config, **selection)
        self._named = [address for uri in config.uri for address in addresses(uri)]
        self._connection = Connection(config.quota_name or self.default_quota, config.retry_seconds)
        self._planned: dict[str, str] = {}
        """The contents just before the sessions were opened."""

    @abstractmethod
    def _open_session(self, address: Address, columns: list[str]) -> Session:
        """A new session that is ready to be read."""

    @abstractmethod
    def _session_columns(self, address: Address, session: str) -> list[str] | None:
        """The columns that a session can give, or None if it has ended. One try."""

    @abstractmethod
    def _stream(
        self, address: Address, session: str, start: int, stop: int
    ) -> Generator[pa.RecordBatch, None, None]:
        """One try at a range of rows, which may end early."""

    def _check_table(self, address: Address, table: Any) -> None:
        """Refuse a table that this route cannot read."""

    def _keep_alive(self, sessions: dict[str, Address]) -> None:
        """These sessions are needed for as long as this reader lives."""

    def read_schema(self) -> pa.Schema:
        """That of the first table."""
        return arrow_schema(self._tables[_table(self._named[0])].table_schema.columns)

    def plan_splits(self, parts: int) -> list[Split]:
        self._check_columns()
        self._planned = self.contents()
        sessions = _each(lambda address: self._open_session(address, self._stored(address)), self._covered())
        self._keep_alive({session.id: session.address for session in sessions})
        return cut(sessions, parts, route=self.route, ordered=self.config.ordered)

    def contents(self) -> dict[str, str]:
        covered = self._covered()
        found = zip(covered, _each(self._connection.fingerprint, covered), strict=True)
        known = {str(address): fingerprint for address, fingerprint in found if fingerprint}
        return known if len(known) == len(covered) else {}

    def is_outdated(self) -> bool:
        return bool(self._planned) and self.contents() != self._planned

    def check_plan(self, splits: Sequence[Split], parts: int) -> None:
        if (route := splits[0].extent.get("route")) != self.route:
            what = f"this epoch was begun on {route or 'another kind of source'}, not on {self.route}"
            raise RecError(what, where=splits[0].origin, remedy=f"Read it as before, or {_START_OVER}")
        saved, covered = dict.fromkeys(split.origin for split in splits), self._covered()
        if list(saved) != (now := list(map(str, covered))):
            raise _other_source(list(saved), now)
        by_uri = dict(zip(now, covered, strict=True))
        sessions = {split.extent["session"]: by_uri[split.origin] for split in splits}
        _each(lambda session: self._check_session(sessions[session], session), list(sessions))
        self._keep_alive(sessions)

    def read_split(self, split: Split, cursor: int | None) -> Iterator[Chunk]:
        address, session, stop = _address(split.origin), split.extent["session"], split.extent["stop"]
        row = split.extent["start"] if cursor is None else cursor
        constants = [(key, value) for key, value in address.partition if key in self.columns]

        def chunks_from(row: int) -> Generator[Chunk, None, None]:
            if row >= stop:
                return
            with closing(self._stream(address, session, row, stop)) as stream:
                for rows in filter(len, stream):
                    row += rows.num_rows
                    if row > stop:
                        raise RecError("MaxCompute sent more rows than were asked for", where=split.origin)
                    for key, value in constants:
                        rows = rows.append_column(key, pa.repeat(value, rows.num_rows))
                    yield Chunk(rows, row)
            if row < stop:  # A stream that is cut between two batches looks complete.
                raise ConnectionError(f"the stream ended {stop - row:,} rows early")

        chunks = chunks_from(row)

        def next_chunk() -> Chunk | None:
            """Each chunk is retried by itself, so the time for retries starts anew after any progress."""
            nonlocal chunks
            try:
                return next(chunks, None)
            except Exception:
                chunks = chunks_from(row)
                raise

        try:
            while chunk := self._connection.call(address, next_chunk):
                row += chunk.rows.num_rows
                yield chunk
        except Refused:
            self._check_session(address, session)
            raise
        finally:
            chunks.close()

    def to_batches(self, batch_size: int, **options: Any) -> Generator[pa.RecordBatch, None, None]:
        world: World = options.get("world", World())
        if world.size > 1 and not world.group:
            raise RecError(
                "readers that each open their own MaxCompute session cannot share its rows exactly",
                remedy="Use `rec.create_dataloader`, which plans once for all ranks and workers.",
            )
        return super().to_batches(batch_size, **options)

    @cached_property
    def _tables(self) -> dict[Address, Any]:
        tables = list(dict.fromkeys(map(_table, self._named)))
        return dict(zip(tables, _each(self._connection.description, tables), strict=True))

    def _covered(self) -> list[Address]:
        """The tables and partitions that the URIs name, each once."""
        found: list[Address] = []
        for address in self._named:
            keys = [key.name for key in self._tables[_table(address)].table_schema.partitions or ()]
            found += self._connection.partitions(address, keys)
        return list(dict.fromkeys(found))

    def _stored(self, address: Address) -> list[str]:
        """The columns to fetch. Partition keys are not among them, and rows need at least one."""
        stored = [column for column in self.columns if column not in address.keys]
        return stored or [any_column(self._connection.definition(address))]

    def _check_columns(self) -> None:
        declared = {field.name for field in self.config.input_fields or () if field.arrow_type is not None}
        for table, description in self._tables.items():
            self._check_table(table, description)
            definition = description.table_schema
            schema = arrow_schema(definition.columns)
            for field in self.selected_schema:
                where = f"{table}, column {field.name!r}"
                if field.name not in schema.names:
                    raise RecError(
                        "the column is missing", where=where, remedy="Give every table the column."
                    )
                if (kind := schema.field(field.name).type) == pa.null():
                    what = f"the type {definition[field.name].type.name} cannot be read"
                    raise RecError(what, where=where, remedy="Leave the column out.")
                if kind != field.type and field.name not in declared:
                    what = f"it is {kind} here, but {field.type} in the first table"
                    raise RecError(what, where=where, remedy="Declare one type for it in `input_fields`.")

    def _check_session(self, address: Address, session: str) -> None:
        try:
            columns = self._connection.call(address, lambda: self._session_columns(address, session))
        except Refused as refusal:
            if refusal.status not in (404, 410) and "expire" not in refusal.what.lower():
                raise
            if refusal.status in (401, 403) and "session" not in refusal.what.lower():
                raise  # It is the credentials that have expired.
            columns = None
        if columns is None:
            raise RecError(
                f"MaxCompute has expired the read session {session}, and a new one may have another order",
                where=str(address),
                remedy=f"Run the command again. If that is refused too, {_START_OVER}",
            ) from None
        if missing := [column for column in self._stored(address) if column not in columns]:
            what = f"this epoch was begun without the column {missing[0]!r}"
            raise RecError(what, where=str(address), remedy=f"Leave it out, or {_START_OVER}")


def _table(address: Address) -> Address:
    return replace(address, partition=())


def _address(origin: str) -> Address:
    return addresses(origin)[0]


def _each(call: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """A session can take seconds to open, and a source may have hundreds."""
    if len(items) == 1:
        return [call(items[0])]
    # Unlike an executor, this pool lets a signal end the process while an outage holds up its threads.
    with ThreadPool(_CALLS_AT_ONCE) as pool:
        return list(pool.imap(call, items))


def _other_source(saved: list[str], now: list[str]) -> RecError:
    if gone := set(saved) - set(now):
        where, what = min(gone), "it has gone from the source"
    elif added := set(now) - set(saved):
        where, what = min(added), "it was added to the source"
    else:
        where, what = now[0], "the source has changed its order"
    return RecError(
        f"{what} since this epoch began",
        where=where,
        remedy=f"Name the same tables and partitions as before, or {_START_OVER}",
    )

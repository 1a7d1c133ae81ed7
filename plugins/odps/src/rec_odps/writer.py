"""Rows to a MaxCompute table, through the Storage API."""

import itertools
from collections.abc import Sequence
from typing import Any

import pyarrow as pa
from odps.apis.storage_api import SessionRequest, SessionStatus, TableBatchWriteRequest, WriteRowsRequest

from rec import BaseWriter, RecError, World
from rec_odps import target
from rec_odps.address import addresses
from rec_odps.config import OdpsWriterConfig
from rec_odps.connection import COMPRESSIONS, OPEN_STORAGE_QUOTA, Connection
from rec_odps.storage import open_session

BLOCK_BYTES = 64 << 20
"""A block is held in memory until the service has it, so that it can be sent again."""


class OdpsWriter(BaseWriter):
    """Writes a MaxCompute table or partition.

    All ranks upload their rows to one write session, which rank 0 commits.
    """

    Config = OdpsWriterConfig
    config: OdpsWriterConfig

    def __init__(self, config: OdpsWriterConfig, schema: pa.Schema, world: World) -> None:
        super().__init__(config, schema, world)
        [self._address] = addresses(config.uri)
        target.check_storable(self._address, schema)
        self._lifecycle = config.lifecycle_days
        self._connection = Connection(config.quota_name or OPEN_STORAGE_QUOTA, config.retry_seconds)
        self._block: tuple[pa.BufferOutputStream, pa.RecordBatchStreamWriter] | None = None
        self._receipts: list[str] = []

    def begin(self) -> tuple[str, pa.Schema]:
        connection, address = self._connection, self._address
        stored = target.prepare(connection, address, self.schema, self._lifecycle)
        if self.config.mode == "new" and (rows := open_session(connection, address, stored.names[:1]).rows):
            raise RecError(
                f"it already has {rows:,} row(s)",
                where=str(address),
                remedy="Write elsewhere, or name it as `{uri: ..., mode: overwrite}` or `mode: append`.",
            )
        request = TableBatchWriteRequest(
            partition_spec=address.spec(), overwrite=self.config.mode == "overwrite"
        )
        reply = connection.call(address, lambda: connection.storage(address).create_write_session(request))
        self._session: str = reply.session_id
        self._wait_for(SessionStatus.NORMAL, through=SessionStatus.INIT)
        return self._session, stored

    def open(self, shared: tuple[str, pa.Schema]) -> None:
        self._session, self._stored = shared

    def write(self, rows: pa.RecordBatch) -> None:
        try:
            rows = rows.rename_columns([name.lower() for name in rows.schema.names])
            rows = rows.select(self._stored.names).cast(self._stored)
        except pa.ArrowException as error:
            raise RecError(f"a value does not fit its column: {error}", where=str(self._address)) from None
        if self._block is None:
            options = pa.ipc.IpcWriteOptions(compression=COMPRESSIONS[self.config.compression].to_string())
            buffer = pa.BufferOutputStream()
            self._block = buffer, pa.ipc.new_stream(buffer, self._stored, options=options)
        buffer, stream = self._block
        stream.write_batch(rows)
        if buffer.tell() >= BLOCK_BYTES:
            self._send_block()

    def finish(self) -> list[str]:
        self._send_block()
        return self._receipts

    def commit(self, parts: Sequence[list[str]]) -> None:
        def request() -> None:
            # The reply to an earlier try may have been lost.
            if self._status() == SessionStatus.NORMAL:
                client = self._connection.storage(self._address)
                client.commit_write_session(SessionRequest(self._session), [*itertools.chain(*parts)])

        self._connection.call(self._address, request)
        self._wait_for(SessionStatus.COMMITTED, through=SessionStatus.COMMITTING)

    def abort(self) -> None:
        """The service drops a session that is never committed."""
        self._block = None

    def _send_block(self) -> None:
        if self._block is None:
            return
        (buffer, stream), self._block = self._block, None
        stream.close()
        body, attempts = buffer.getvalue(), itertools.count()
        number = len(self._receipts) * self.world.size + self.world.rank

        def send() -> str:
            request = WriteRowsRequest(self._session, block_number=number, attempt_number=next(attempts))
            upload = self._connection.storage(self._address).write_rows_stream(request)
            upload.write(body)
            receipt, is_taken = upload.finish()
            if not is_taken:
                raise ConnectionError(f"block {number} was not acknowledged")
            return str(receipt)

        self._receipts.append(self._connection.call(self._address, send))

    def _status(self) -> Any:
        client = self._connection.storage(self._address)
        return client.get_write_session(SessionRequest(self._session)).session_status

    def _wait_for(self, wanted: Any, *, through: Any) -> None:
        status = self._connection.poll(self._address, self._status, lambda status: status == through)
        if status != wanted:
            raise RecError(
                f"the write session is {status.value}, so no row was written",
                where=str(self._address),
                remedy="Run again. An output must be finished before the service expires its session.",
            )

"""Reading through the Storage API."""

import weakref
from collections.abc import Generator
from contextlib import suppress
from functools import partial
from typing import Any

import pyarrow as pa
from odps import errors
from odps.apis.storage_api import ReadRowsRequest, SessionRequest, SessionStatus, SplitOptions
from odps.apis.storage_api import TableBatchScanRequest as ScanRequest

from rec import RecError
from rec_odps.address import Address
from rec_odps.columns import holds_json
from rec_odps.config import OdpsReaderConfig
from rec_odps.connection import COMPRESSIONS, OPEN_STORAGE_QUOTA, Connection
from rec_odps.keeper import Keeper
from rec_odps.planning import Session
from rec_odps.reader import SessionReader
from rec_odps.retries import may_pass


class OdpsReader(SessionReader):
    """Reads MaxCompute tables through the Storage API."""

    route = "the Storage API"
    default_quota = OPEN_STORAGE_QUOTA

    def __init__(self, config: OdpsReaderConfig, **selection: Any) -> None:
        super().__init__(config, **selection)
        self._keeper = Keeper(partial(_refresh, self._connection), self._connection.login)
        weakref.finalize(self, self._keeper.stop)

    def _check_table(self, address: Address, table: Any) -> None:
        is_view = table.is_virtual_view or table.type == table.Type.VIRTUAL_VIEW
        if is_view or table.type == table.Type.EXTERNAL_TABLE or table.storage_handler:
            raise RecError(
                f"the Storage API cannot read {'a view' if is_view else 'an external table'}",
                where=str(address),
                remedy="Copy its rows into a table, with CREATE TABLE ... AS SELECT. The other route is the "
                "tunnel (`type: odps_tunnel`), but MaxCompute may refuse it there too.",
            )
        for column in table.table_schema.simple_columns:
            if column.name in self.columns and holds_json(column.type):
                raise RecError(
                    "the Storage API cannot read JSON columns",
                    where=f"{address}, column {column.name!r}",
                    remedy="Leave the column out, or read through the tunnel, with `type: odps_tunnel`.",
                )

    def _open_session(self, address: Address, columns: list[str]) -> Session:
        return open_session(self._connection, address, columns)

    def _session_columns(self, address: Address, session: str) -> list[str] | None:
        reply = self._connection.storage(address).get_read_session(SessionRequest(session))
        if reply.session_status != SessionStatus.NORMAL:
            return None
        with suppress(errors.BaseODPSError, OSError):  # The session is alive, and the keeper tries again.
            _refresh(self._connection, address, session)  # It may be near its end after a pause.
        return [column.name for column in reply.data_schema.data_columns]

    def _stream(
        self, address: Address, session: str, start: int, stop: int
    ) -> Generator[pa.RecordBatch, None, None]:
        compression = COMPRESSIONS[self.config.compression]
        request = ReadRowsRequest(session, row_index=start, row_count=stop - start, compression=compression)
        # pyodps's own reader copies every byte twice more, and never closes the response.
        with self._connection.storage(address).read_rows_stream(request)._raw_reader as response:
            stream = pa.ipc.open_stream(response.raw)
            # The service may send partition columns unasked, and the caller adds its own.
            unasked = [key for key in address.keys if key in stream.schema.names]
            for rows in stream:
                yield rows.drop_columns(unasked) if unasked else rows

    def _keep_alive(self, sessions: dict[str, Address]) -> None:
        self._keeper.keep(sessions)


def open_session(connection: Connection, address: Address, columns: list[str]) -> Session:
    request = ScanRequest(
        required_data_columns=columns,
        required_partitions=[address.spec()] if address.partition else [],
        split_options=SplitOptions.get_default_options(SplitOptions.SplitMode.ROW_OFFSET),
    )
    # A session on a partition that is not there might pass for an empty one.
    if address.partition and not connection.has_partition(address):
        raise RecError("there is no such partition", where=str(address), remedy="Check the URI.")
    session = connection.call(address, lambda: connection.storage(address).create_read_session(request))
    reply = connection.poll(
        address,
        lambda: connection.storage(address).get_read_session(SessionRequest(session.session_id)),
        lambda reply: reply.session_status == SessionStatus.INIT,
    )
    if reply.session_status != SessionStatus.NORMAL or reply.record_count is None or reply.record_count < 0:
        raise RecError(
            f"the Storage API cannot read it by row ranges (its session is {reply.session_status.value})",
            where=str(address),
            remedy="Try the tunnel, with `type: odps_tunnel`.",
        )
    return Session(address, session.session_id, reply.record_count)


def _refresh(connection: Connection, address: Address, session: str) -> None:
    """The service may refuse to refresh a session that is still young, which does the session no harm."""
    try:
        connection.storage(address).get_read_session(SessionRequest(session, refresh=True))
    except errors.BaseODPSError as error:
        if may_pass(error) or error.status_code == 401:
            raise

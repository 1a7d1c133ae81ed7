"""Reading through the tunnel, which every project has."""

from collections.abc import Generator
from contextlib import closing
from typing import Any

import pyarrow as pa
from odps.models import Projects
from odps.tunnel import CompressOption, TableDownloadSession, TableTunnel
from odps.tunnel.io.reader import ArrowStreamReader
from odps.tunnel.retry import NoRetryPolicy, TunnelRetryHandler

from rec import RecError
from rec_odps.address import Address
from rec_odps.columns import arrow_schema
from rec_odps.planning import Session
from rec_odps.reader import SessionReader


class _OneTry(TunnelRetryHandler):  # type: ignore[misc]
    """pyodps would wait for ever on a full quota, and say nothing."""

    def get_retry_policy(self, status_code: int | None) -> Any:
        return NoRetryPolicy()


class _Download(TableDownloadSession):  # type: ignore[misc]
    retry_handler = _OneTry()

    def batches(
        self, start: int, stop: int, columns: list[str], compress: bool
    ) -> Generator[pa.RecordBatch, None, None]:
        """Not `open_arrow_reader`, which moves times to the local zone and misreads some types."""
        # The stream has no schema. Its columns come in the table's order, whatever was asked.
        schema = arrow_schema([column for column in self.schema.simple_columns if column.name in columns])
        body = self._build_input_stream(start, stop - start, compress, schema.names, arrow=True)
        with closing(body):
            yield from pa.ipc.open_stream(ArrowStreamReader(body, schema))


class OdpsReaderV1(SessionReader):
    """Reads MaxCompute tables through the tunnel."""

    route = "the tunnel"
    plan_seconds = 600  # Its sessions cannot be refreshed.

    def _open_session(self, address: Address, columns: list[str]) -> Session:
        download = self._connection.call(address, lambda: self._download(address, None))
        if download.status != _Download.Status.Normal:
            raise RecError(f"the tunnel's session is {download.status.value}", where=str(address))
        return Session(address, download.id, download.count)

    def _session_columns(self, address: Address, session: str) -> list[str] | None:
        download = self._download(address, session)
        if download.status != _Download.Status.Normal:
            return None
        return [column.name for column in download.schema.simple_columns]

    def _stream(
        self, address: Address, session: str, start: int, stop: int
    ) -> Generator[pa.RecordBatch, None, None]:
        download = self._download(address, session)
        return download.batches(start, stop, self._stored(address), self.config.compression != "none")

    def _download(self, address: Address, session: str | None) -> _Download:
        connection, compression = self._connection, self.config.compression
        client = TableTunnel(
            connection.project(address),
            endpoint=connection.login.tunnel_endpoint,
            quota_name=connection.quota_name,
        ).tunnel_rest
        project = Projects(client=client)[address.project]
        return _Download(
            client,
            (project.schemas[address.schema] if address.schema else project).tables[address.table],
            address.spec(",") or None,
            download_id=session,
            compress_option=None if compression == "none" else CompressOption(compression),
            quota_name=connection.quota_name,
        )

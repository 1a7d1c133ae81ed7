"""Closing the connections of clients that stall. uvicorn closes only those that are idle after an answer."""

import asyncio
from typing import TYPE_CHECKING, Any

from rec_serve.limits import Limits

if TYPE_CHECKING:
    from uvicorn.protocols.http.h11_impl import H11Protocol as AutoHTTPProtocol
else:
    from uvicorn.protocols.http.auto import AutoHTTPProtocol


class Connection(AutoHTTPProtocol):
    """It always has a deadline, which more bytes of the same request do not put off."""

    def __init__(self, limits: Limits, **options: Any) -> None:
        super().__init__(**options)
        self._limits = limits
        self._deadline: asyncio.TimerHandle | None = None
        self._is_idle = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._allow(self._limits.upload_seconds)

    def data_received(self, data: bytes) -> None:
        if self._is_idle:
            self._allow(self._limits.upload_seconds)
        super().data_received(data)

    def on_response_complete(self) -> None:
        if self.cycle.more_body:  # The request was answered before its body had arrived.
            self._allow(self._limits.upload_seconds)
        else:
            self._allow(self._limits.idle_seconds, is_idle=True)
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._deadline:
            self._deadline.cancel()
        super().connection_lost(exc)

    def _allow(self, seconds: float, *, is_idle: bool = False, is_answering: bool = False) -> None:
        if self._deadline:
            self._deadline.cancel()
        self._is_idle = is_idle
        self._deadline = self.loop.call_later(seconds, self._expire, is_answering)

    def _expire(self, was_answering: bool) -> None:
        is_answering = self.cycle is not None and not self.cycle.response_complete
        # The time that scoring takes is not the client's fault, but an answer that it does not read is.
        if is_answering and not (was_answering and self.flow.write_paused):
            self._allow(self._limits.idle_seconds, is_answering=True)
        else:
            self.transport.abort()  # Closing would wait for the client to read what is left.

"""Refusing a request whose body is still on its way."""

import asyncio
from contextlib import suppress

from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

_IDLE_SECONDS = 1


def closes_after(request: Request) -> bool:
    return request.scope["http_version"] == "1.0" or "close" in request.headers.get("connection", "").lower()


class Lingering(Response):
    """Answers at once, and then discards the rest of the body before the connection is closed.

    A client that is still sending would otherwise get a broken pipe, and never read the cause.
    """

    def __init__(self, response: Response, seconds: float) -> None:
        super().__init__(response.body, response.status_code, response.headers)
        self._seconds = seconds

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        await send({"type": "http.response.body", "body": self.body, "more_body": True})
        with suppress(TimeoutError):
            async with asyncio.timeout(self._seconds):
                while (await asyncio.wait_for(receive(), _IDLE_SECONDS)).get("more_body"):
                    pass
        await send({"type": "http.response.body"})

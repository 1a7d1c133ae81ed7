"""The way of a scoring request: admitted and received on the event loop, then answered on another thread."""

import asyncio
import hashlib
import hmac
import logging
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
from fastapi import Request, Response
from fastapi.responses import JSONResponse
from starlette.requests import ClientDisconnect

import rec
from rec_serve import arrow_body
from rec_serve.answers import as_json
from rec_serve.limits import Limits, Refusal
from rec_serve.lingering import Lingering, closes_after
from rec_serve.metrics import Metrics
from rec_serve.version import Version
from rec_serve.watcher import Watcher

logger = logging.getLogger("rec.serve")

Compute = Callable[[Version, bytes, bool], pa.Table]

_MOST_CHARACTERS = 1000


class Endpoints:
    """They share one queue and one scoring thread. More threads would only compete for the interpreter."""

    def __init__(self, watcher: Watcher, limits: Limits, metrics: Metrics, token: str | None) -> None:
        self._watcher, self._limits, self._metrics = watcher, limits, metrics
        self._token = token and _digest(token.encode())
        self._scorer = ThreadPoolExecutor(1, "rec-serve-score")
        self._admitted = 0

    def of(self, name: str, compute: Compute) -> Callable[[Request], Awaitable[Response]]:
        seconds = self._metrics.seconds.labels(name)

        async def endpoint(request: Request) -> Response:
            started = time.perf_counter()
            try:
                response = await self._answer(request, compute)
            except Refusal as refusal:
                response = _refused(refusal.status, str(refusal), refusal.headers)
                if closes_after(request):
                    response = Lingering(response, self._limits.upload_seconds)
            except rec.RecError as error:
                response = _refused(422, str(error).replace("\n  ", ". "))
            except (pa.ArrowException, UnicodeError) as error:
                response = _refused(422, f"a value cannot be read ({error})")
            except MemoryError:
                response = _refused(413, "the request needs more memory than there is")
            except Exception:
                logger.exception("A request failed.")
                response = _refused(500, "the server failed, and its log says why")
            self._metrics.requests.labels(name, response.status_code).inc()
            seconds.observe(time.perf_counter() - started)
            return response

        return endpoint

    async def _answer(self, request: Request, compute: Compute) -> Response:
        headers = request.headers
        if not self.is_authorized(request):
            raise Refusal(401, "the bearer token is missing or wrong", {"WWW-Authenticate": "Bearer"})
        self._limits.check_body(int(headers.get("content-length", 0)))
        if self._admitted >= self._limits.queue:
            cause = f"the queue is full, with {self._limits.queue} requests (--max-queue)"
            raise Refusal(503, cause, {"Retry-After": "1"})
        is_arrow = headers.get("content-type", "").lower().startswith((arrow_body.STREAM, arrow_body.FILE))
        wants_arrow = arrow_body.STREAM in headers.get("accept", "")
        self._admitted += 1
        self._metrics.queue.set(self._admitted)
        try:
            body = await self._receive(request)
            return await asyncio.get_running_loop().run_in_executor(
                self._scorer, self._score, compute, body, is_arrow, wants_arrow
            )
        finally:
            self._admitted -= 1
            self._metrics.queue.set(self._admitted)

    def is_authorized(self, request: Request) -> bool:
        if not self._token:
            return True
        scheme, _, token = request.headers.get("authorization", "").encode("latin-1").partition(b" ")
        return scheme.lower() == b"bearer" and hmac.compare_digest(_digest(token.strip()), self._token)

    async def _receive(self, request: Request) -> bytes:
        chunks, size = [], 0
        try:
            # A client that stalls would otherwise hold its place in the queue for ever.
            async with asyncio.timeout(self._limits.upload_seconds):
                async for chunk in request.stream():
                    self._limits.check_body(size := size + len(chunk))
                    chunks.append(chunk)
        except (TimeoutError, ClientDisconnect):
            cause = f"the body did not arrive within {self._limits.upload_seconds:g} s"
            raise Refusal(408, cause, {"Connection": "close"}) from None
        return b"".join(chunks)

    def _score(self, compute: Compute, body: bytes, is_arrow: bool, wants_arrow: bool) -> Response:
        version = self._watcher.current
        table, headers = compute(version, body, is_arrow), version.headers
        if wants_arrow:
            return Response(arrow_body.write_table(table), headers=headers, media_type=arrow_body.STREAM)
        return Response(as_json(table), headers=headers, media_type="application/json")


def _digest(token: bytes) -> bytes:
    """Digests have one length, so comparing them does not even reveal the token's."""
    return hashlib.sha256(token).digest()


def _refused(status: int, cause: str, headers: dict[str, str] | None = None) -> Response:
    return JSONResponse(
        {"detail": cause[:_MOST_CHARACTERS].encode(errors="replace").decode()}, status, headers
    )

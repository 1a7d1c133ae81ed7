"""The process that serves."""

import gc
import ipaddress
import logging
import signal
import socket
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
import uvicorn
from starlette.types import ASGIApp

import rec
from rec_serve.app import create_app
from rec_serve.connections import Connection
from rec_serve.limits import Limits
from rec_serve.metrics import Metrics
from rec_serve.version import Source
from rec_serve.watcher import Watcher
from rec_serve.workers import Workers

logger = logging.getLogger("rec.serve")


def run(
    source: Source,
    host: str,
    port: int,
    *,
    limits: Limits,
    token: str | None,
    poll: float,
    threads: int,
    workers: int,
) -> None:
    # uvicorn raises the signal again once it has finished the open requests. Exiting then tidies up.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    gc.freeze()  # A full collection would walk all that torch has imported, while requests wait.

    def load(metrics: Metrics) -> Watcher:
        torch.set_num_threads(threads)
        return Watcher(source, metrics)

    def serve(watcher: Watcher, metrics: Metrics, ready: Callable[[str], None]) -> None:
        with watcher.watching(poll):
            ready(watcher.current.name)
            http_server(create_app(watcher, limits, metrics, token), limits).run([listener])

    def announce(name: str) -> None:
        address, port, *_ = listener.getsockname()
        if token is None and not ipaddress.ip_address(address).is_loopback:
            logger.warning("Whoever can reach this address can use the model. Set REC_SERVE_TOKEN.")
        url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
        logger.info("Serving %s at %s, described at %s/docs", name, url, url)

    if workers == 1:
        watcher = load(metrics := Metrics())
        with listen(host, port) as listener:
            serve(watcher, metrics, announce)
        return
    with listen(host, port) as listener, tempfile.TemporaryDirectory(prefix="rec-serve-") as folder:
        team = Workers(lambda metrics, ready: serve(load(metrics), metrics, ready), Path(folder))
        try:
            announce(team.start(workers))
            team.replace_dead()
        finally:
            listener.close()  # New connections are refused while the open requests finish.
            team.stop()


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        what = f"cannot listen on {host}:{port} ({str(error.strerror).partition(' (while')[0]})"
        raise rec.RecError(what, remedy="Choose another --port or --host.") from None
    # Connections inherit it. An answer's body would otherwise wait for its headers to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def http_server(app: ASGIApp, limits: Limits = Limits()) -> uvicorn.Server:  # noqa: B008
    config = uvicorn.Config(
        app,
        http=cast(Any, partial(Connection, limits)),
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        ws="none",
        timeout_keep_alive=limits.idle_seconds,
        timeout_graceful_shutdown=30,
    )
    return uvicorn.Server(config)

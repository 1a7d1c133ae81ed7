"""`rec serve`. Every `rec` command imports this module, so it loads nothing heavy."""

import os
from pathlib import Path
from typing import Annotated

import typer

import rec
from rec_serve.limits import Limits

_TOKEN_VARIABLE = "REC_SERVE_TOKEN"


@rec.hookimpl
def rec_add_commands(app: typer.Typer) -> None:
    app.command("serve")(serve)


def serve(
    export: Annotated[str, typer.Argument(metavar="EXPORT", help="An export's folder or URI.")],
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="Where to listen.")] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="The port to listen on. 0 picks a free one.")
    ] = 8000,
    items: Annotated[
        str | None, typer.Option(metavar="URI", help="A table of items, which is reloaded when it changes.")
    ] = None,
    item_id: Annotated[
        str | None,
        typer.Option(
            metavar="COLUMN", help="The id column of --items. By default, item_id_field or the first column."
        ),
    ] = None,
    token_file: Annotated[
        Path | None,
        typer.Option(help=f"A file with the bearer token that requests need. Or set {_TOKEN_VARIABLE}."),
    ] = None,
    poll: Annotated[
        float,
        typer.Option(
            min=0,
            max=86400,
            metavar="SECONDS",
            help="How often to look for a new export or table. 0 is never.",
        ),
    ] = 1,
    max_body: Annotated[
        int, typer.Option(min=1, metavar="BYTES", help="The largest request.")
    ] = Limits.body_bytes,
    max_rows: Annotated[
        int, typer.Option(min=1, help="The most rows, items or results in one request.")
    ] = Limits.rows,
    max_queue: Annotated[int, typer.Option(min=1, help="The most requests in progress.")] = Limits.queue,
    threads: Annotated[int, typer.Option(min=1, help="torch's threads for one request.")] = 1,
    workers: Annotated[int, typer.Option(min=1, max=256, help="Processes that share the port.")] = 1,
    trust_plugins: Annotated[
        bool, typer.Option("--trust-plugins", help="Allow the Python files in the export to run.")
    ] = False,
) -> None:
    """Serve scores and recommendations over HTTP, and reload the export when it is replaced."""
    if item_id is not None and items is None:
        raise rec.RecError("it has no effect without --items", where="--item-id")
    token = _read_token(token_file)

    from rec_serve.server import run
    from rec_serve.version import Source

    source = Source(export, items, item_id, trust_plugins)
    run(
        source,
        host,
        port,
        limits=Limits(max_body, max_rows, max_queue),
        token=token,
        poll=poll,
        threads=threads,
        workers=workers,
    )


def _read_token(file: Path | None) -> str | None:
    where = "--token-file" if file else _TOKEN_VARIABLE
    try:
        token = (
            file.expanduser().read_text("utf-8-sig", "replace") if file else os.environ.get(_TOKEN_VARIABLE)
        )
    except OSError as error:
        # Without the file's name, which may be the token itself by mistake.
        raise rec.RecError(f"the file cannot be read ({error.strerror})", where=where) from None
    if token is None:
        return None
    token = token.strip()
    if not (token and token.isascii() and token.isprintable()):
        raise rec.RecError("the token is empty, or not one line of ASCII", where=where)
    return token

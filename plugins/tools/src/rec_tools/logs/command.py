"""`rec split-log`. Every `rec` command imports this module, so it loads nothing heavy."""

from typing import Annotated

import typer

import rec


@rec.hookimpl
def rec_add_commands(app: typer.Typer) -> None:
    app.command("split-log")(split_log)


def split_log(
    log: Annotated[str, typer.Argument(metavar="LOG", help="The events: a URI, or {uri: ..., option: ...}.")],
    train: Annotated[str, typer.Option(metavar="URI", help="Where the training rows go.")],
    valid: Annotated[str, typer.Option(metavar="URI", help="Where the rows for choosing a model go.")],
    test: Annotated[str | None, typer.Option(metavar="URI", help="Where the latest rows go.")] = None,
    user: Annotated[str, typer.Option(metavar="COLUMN", help="Who acted.")] = "user",
    item: Annotated[str, typer.Option(metavar="COLUMN", help="On what.")] = "item",
    time: Annotated[
        str, typer.Option(metavar="COLUMN", help="When: numbers, or dates and times.")
    ] = "timestamp",
    valid_from: Annotated[
        str | None, typer.Option(metavar="TIME", help="Split here, not leave-one-out.")
    ] = None,
    test_from: Annotated[str | None, typer.Option(metavar="TIME", help="Where --test begins.")] = None,
    history: Annotated[str, typer.Option(metavar="COLUMN", help="The name of the new column.")] = "history",
    history_length: Annotated[int, typer.Option(min=1, help="The most items in a history.")] = 50,
    delimiter: Annotated[str, typer.Option(help="What separates a history's items.")] = ";",
    memory: Annotated[float, typer.Option(min=0.1, metavar="GIB", help="Beyond this, work on disk.")] = 2,
) -> None:
    """Give each event of a log its user's earlier items, and split the rows in time."""
    from rec_tools.logs.split import LogSplit, write_split

    cuts = [cut for cut in (valid_from, test_from) if cut is not None]
    if cuts and (valid_from is None or (test is None) != (test_from is None)):
        raise rec.RecError(
            "a split in time needs a start for each later part",
            remedy="Give --valid-from, and --test-from exactly when there is a --test.",
        )
    sinks = [train, valid] if test is None else [train, valid, test]
    counts = write_split(
        log, sinks, LogSplit(user, item, time, cuts, history, history_length, delimiter), memory
    )
    for part, count in zip(("train", "valid", "test"), counts, strict=False):
        typer.echo(f"{part}: {count:,} rows")

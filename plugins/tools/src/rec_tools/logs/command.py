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
    items: Annotated[str | None, typer.Option(metavar="URI", help="Where the distinct items go.")] = None,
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
    whole_histories: Annotated[
        bool, typer.Option("--whole-histories", help="Cut no history of --valid or --test, for exclude_seen.")
    ] = False,
    train_every: Annotated[
        int, typer.Option(min=1, metavar="N", help="Keep each user's last training row and every Nth before.")
    ] = 1,
    delimiter: Annotated[str, typer.Option(help="What separates a history's items.")] = ";",
    memory: Annotated[float, typer.Option(min=0.1, metavar="GIB", help="Beyond this, work on disk.")] = 2,
) -> None:
    """Give each event of a log its user's earlier items, and split the rows in time."""
    from rec_tools.logs.options import LogSplit
    from rec_tools.logs.split import write_split

    cuts = [cut for cut in (valid_from, test_from) if cut is not None]
    if cuts and (valid_from is None or (test is None) != (test_from is None)):
        raise rec.RecError(
            "a split in time needs a start for each later part",
            remedy="Give --valid-from, and --test-from exactly when there is a --test.",
        )
    sinks = [train, valid] if test is None else [train, valid, test]
    split = LogSplit(user, item, time, cuts, history, history_length, whole_histories, train_every, delimiter)
    counts = write_split(log, sinks, items, split, memory)
    for output, count in counts.rows.items():
        typer.echo(f"{output}: {count:,} rows")
    if counts.tied:
        typer.echo(
            f"Events with the user and time of an earlier row: {counts.tied:,}. They keep the log's order, "
            "so it must list the oldest first.",
            err=True,
        )
    if counts.repeated:
        typer.echo(
            f"Those with its item too: {counts.repeated:,}. Remove them if they are duplicates, "
            "for their histories give their items away.",
            err=True,
        )

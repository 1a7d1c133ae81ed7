"""`rec split-log`. Every `rec` command imports this module, so it loads nothing heavy."""

from enum import StrEnum
from typing import Annotated

import typer

import rec


class Ties(StrEnum):
    APART = "apart"
    ORDER = "order"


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
    label: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Put only events where this is above 0 in histories.")
    ] = None,
    valid_from: Annotated[
        str | None, typer.Option(metavar="TIME", help="Where --valid begins. Unset, it takes a tenth.")
    ] = None,
    test_from: Annotated[str | None, typer.Option(metavar="TIME", help="Where --test begins.")] = None,
    leave_one_out: Annotated[
        bool, typer.Option("--leave-one-out", help="Hold out each user's last events, as papers do.")
    ] = False,
    ties: Annotated[
        Ties,
        typer.Option(help="Keep events at one time out of each other's histories, or take the log's order."),
    ] = Ties.APART,
    history: Annotated[str, typer.Option(metavar="COLUMN", help="The name of the new column.")] = "history",
    history_length: Annotated[int, typer.Option(min=1, help="The most items in a history.")] = 50,
    whole_histories: Annotated[
        bool, typer.Option("--whole-histories", help="Cut no history of --valid or --test, for exclude_seen.")
    ] = False,
    train_every: Annotated[
        int, typer.Option(min=1, metavar="N", help="Keep each user's last training row and every Nth before.")
    ] = 1,
    delimiter: Annotated[
        str | None, typer.Option(help="Join a history's items with this. Unset, ; or a list of typed ids.")
    ] = None,
    memory: Annotated[float, typer.Option(min=0.1, metavar="GIB", help="Beyond this, work on disk.")] = 2,
) -> None:
    """Give each event of a log its user's earlier items, and split the rows in time."""
    from rec_tools.logs.events import LogSplit
    from rec_tools.logs.split import write_split

    cuts = [cut for cut in (valid_from, test_from) if cut is not None]
    if cuts and leave_one_out:
        raise rec.RecError("--leave-one-out splits at no time", remedy="Remove it, or the times.")
    if cuts and (valid_from is None or (test is None) != (test_from is None)):
        raise rec.RecError(
            "a split in time needs a start for each later part",
            remedy="Give --valid-from, and --test-from exactly when there is a --test.",
        )
    sinks = [train, valid] if test is None else [train, valid, test]
    split = LogSplit(
        user=user,
        item=item,
        time=time,
        label=label,
        cuts=cuts,
        leave_one_out=leave_one_out,
        orders_ties=ties is Ties.ORDER,
        history=history,
        history_length=history_length,
        whole_histories=whole_histories,
        train_every=train_every,
        delimiter=delimiter,
    )
    counts = write_split(log, sinks, items, split, memory)
    for output, count in counts.rows.items():
        start = f", from {counts.starts[output]} on" if output in counts.starts else ""
        typer.echo(f"{output}: {count:,} rows{start}")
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

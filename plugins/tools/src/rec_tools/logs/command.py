"""`rec split-log`. Every `rec` command imports this module, so it loads nothing heavy."""

from contextlib import suppress
from enum import StrEnum
from typing import Annotated, Any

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
    train: Annotated[str | None, typer.Option(metavar="URI", help="Where the training rows go.")] = None,
    valid: Annotated[str | None, typer.Option(metavar="URI", help="Where the validation rows go.")] = None,
    test: Annotated[str | None, typer.Option(metavar="URI", help="Where the test rows go.")] = None,
    items: Annotated[str | None, typer.Option(metavar="URI", help="Where the distinct items go.")] = None,
    latest: Annotated[
        str | None,
        typer.Option(metavar="URI", help="Where each user's present state goes, to recommend from."),
    ] = None,
    user: Annotated[str, typer.Option(metavar="COLUMN", help="The column of user ids.")] = "user",
    item: Annotated[str, typer.Option(metavar="COLUMN", help="The column of item ids.")] = "item",
    time: Annotated[
        str, typer.Option(metavar="COLUMN", help="The column of times: numbers, or dates and times.")
    ] = "timestamp",
    time_format: Annotated[
        str | None, typer.Option(metavar="PATTERN", help="How ambiguous times are spelt, such as %d/%m/%Y.")
    ] = None,
    user_table: Annotated[str | None, typer.Option(metavar="URI", help="A table of users to join.")] = None,
    item_table: Annotated[str | None, typer.Option(metavar="URI", help="A table of items to join.")] = None,
    user_key: Annotated[
        str | None,
        typer.Option(metavar="COLUMN", help="The id column of --user-table. By default, the same as --user."),
    ] = None,
    item_key: Annotated[
        str | None,
        typer.Option(metavar="COLUMN", help="The id column of --item-table. By default, the same as --item."),
    ] = None,
    positive: Annotated[
        str | None, typer.Option(metavar="YAML", help="Which events are positive: {quantity: {min: 1}}.")
    ] = None,
    weight: Annotated[
        str | None, typer.Option(metavar="YAML", help="A column of weights, or {type: {view: 1, buy: 5}}.")
    ] = None,
    label: Annotated[
        str | None,
        typer.Option(metavar="COLUMN", help="Histories hold only the events where this column is above 0."),
    ] = None,
    valid_from: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="The time at which --valid begins. By default it takes a tenth."),
    ] = None,
    test_from: Annotated[
        str | None, typer.Option(metavar="TIME", help="The time at which --test begins.")
    ] = None,
    leave_one_out: Annotated[
        bool, typer.Option("--leave-one-out", help="Hold out each user's last events, as papers do.")
    ] = False,
    ties: Annotated[
        Ties,
        typer.Option(help="Keep simultaneous events out of each other's histories, or take the log's order."),
    ] = Ties.APART,
    history: Annotated[str, typer.Option(metavar="COLUMN", help="The name of the new column.")] = "history",
    history_length: Annotated[int, typer.Option(min=1, help="The most items in a history.")] = 50,
    history_times: Annotated[
        bool, typer.Option("--history-times", help="Add the times of each history's events.")
    ] = False,
    history_column: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN", help="Add a history of this column. Repeatable.")
    ] = None,
    counter: Annotated[
        list[str] | None,
        typer.Option(metavar="YAML", help="Add a counter: {by: item, window: 7d}. Repeatable."),
    ] = None,
    whole_histories: Annotated[
        bool,
        typer.Option(
            "--whole-histories", help="Keep whole histories in --valid and --test, as exclude_seen needs."
        ),
    ] = False,
    train_every: Annotated[
        int,
        typer.Option(
            min=1, metavar="N", help="Keep each user's last training row, and every Nth row before it."
        ),
    ] = 1,
    delimiter: Annotated[
        str | None,
        typer.Option(
            help="Join a history's items with this. By default ';', or a list if the ids are typed."
        ),
    ] = None,
    memory: Annotated[
        float, typer.Option(min=0.1, metavar="GIB", help="The memory to use before spilling to disk.")
    ] = 2,
) -> None:
    """Add the user's history to each event of a log, and split the rows by time."""
    from rec_tools.logs.config import Counter, LogConfig
    from rec_tools.logs.parts import LogSplit
    from rec_tools.logs.split import write_split

    cuts = [cut for cut in (valid_from, test_from) if cut is not None]
    splits = any([train, valid, test, cuts, leave_one_out]) or not latest
    if splits and not (train and valid):
        raise rec.RecError("a split needs --train and --valid", remedy="Give both, or only --latest.")
    if cuts and leave_one_out:
        raise rec.RecError("--leave-one-out splits at no time", remedy="Remove it, or the times.")
    if cuts and (valid_from is None or (test is None) != (test_from is None)):
        raise rec.RecError(
            "a split in time needs a start for each later part",
            remedy="Give --valid-from, and --test-from exactly when there is a --test.",
        )
    sources = {"events": log, "users": user_table, "items": item_table}
    config = _read(
        LogConfig,
        {
            **{name: rec.open_reader(source).config for name, source in sources.items() if source},
            "user": user,
            "item": item,
            "time": time,
            "time_format": time_format,
            "user_key": user_key,
            "item_key": item_key,
            "positive": _yaml(positive, "--positive") if positive else {},
            "weight": _yaml(weight, "--weight") if weight and weight.startswith("{") else weight,
        },
    )
    counters = [_yaml(each, "--counter") for each in counter or ()]
    spans = (str(each.get(key, 0)) for each in counters for key in ("window", "half_life"))
    split = LogSplit(
        label=label,
        cuts=cuts,
        leave_one_out=leave_one_out,
        orders_ties=ties is Ties.ORDER,
        history=history,
        history_length=history_length,
        history_times=history_times,
        history_columns=history_column or (),
        whole_histories=whole_histories,
        train_every=train_every,
        delimiter=delimiter,
        counters=[_read(Counter, each, "--counter") for each in counters],
        needs_dates=any(span[-1:].isalpha() for span in spans),
    )
    uris = {"train": train, "valid": valid, "test": test, "items": items, "latest": latest}
    counts = write_split(config, {name: uri for name, uri in uris.items() if uri}, split, memory)
    for output, count in counts.rows.items():
        start = f", from {counts.starts[output]} on" if output in counts.starts else ""
        typer.echo(f"{output}: {count:,} rows{start}")
    if counts.without_user:
        typer.echo(f"Rows left out because they have no user: {counts.without_user:,}.", err=True)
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


def _yaml(text: str, option: str) -> dict[str, Any]:
    """A mapping whose values are all text, so that `007` and `no` stay as they are written."""
    import yaml

    with suppress(yaml.YAMLError):
        if isinstance(options := yaml.load(text, yaml.BaseLoader), dict):
            return options
    raise rec.RecError(f"{text!r} is not a mapping", where=option, remedy="Write it as {key: value}.")


def _read(kind: Any, options: dict[str, Any], option: str = "") -> Any:
    """The options as the `rec.Config` class `kind`, or the first mistake in them."""
    from pydantic import ValidationError

    try:
        return kind.model_validate(options)
    except ValidationError as error:
        first = error.errors()[0]
        raise rec.RecError(first["msg"].removeprefix("Value error, "), where=option) from None

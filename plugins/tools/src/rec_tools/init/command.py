"""`rec init`. Every `rec` command imports this module, so it loads nothing heavy."""

import shlex
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any

import typer

import rec

_LOG = "For a recommender from an event log"


@rec.hookimpl
def rec_add_commands(app: typer.Typer) -> None:
    app.command("init")(init)


def _log_option(metavar: str, about: str) -> Any:
    return typer.Option(metavar=metavar, help=about, rich_help_panel=_LOG)


def init(
    data: Annotated[str, typer.Argument(metavar="DATA", help="The rows: a URI, or {uri: ..., option: ...}.")],
    label: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN[=VALUE]", help="What to predict. Repeat it, or write a,b, for several."),
    ] = None,
    output: Annotated[Path, typer.Option(metavar="FILE", help="Where the job goes.")] = Path("job.yaml"),
    exclude: Annotated[list[str] | None, typer.Option(metavar="A,B", help="Columns to leave out.")] = None,
    columns: Annotated[
        str | None, typer.Option(metavar="A,B,...", help="Names for all columns of a file with no header.")
    ] = None,
    evaluation: Annotated[
        str | None,
        typer.Option(
            "--eval", metavar="URI", help="Rows to evaluate on. By default, a part of DATA is held out."
        ),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the job file if it exists.")] = False,
    user: Annotated[str | None, _log_option("COLUMN", "In an event log, the column of user ids.")] = None,
    item: Annotated[str | None, _log_option("COLUMN", "In an event log, the column of item ids.")] = None,
    time: Annotated[str | None, _log_option("COLUMN", "In an event log, the column of times.")] = None,
    items: Annotated[str | None, _log_option("URI", "A table with a row for each item.")] = None,
    users: Annotated[str | None, _log_option("URI", "A table with a row for each user.")] = None,
    item_key: Annotated[
        str | None, _log_option("COLUMN", "The id column of --items. By default it is detected.")
    ] = None,
    user_key: Annotated[
        str | None, _log_option("COLUMN", "The id column of --users. By default it is detected.")
    ] = None,
    time_format: Annotated[
        str | None, _log_option("FORMAT", "The format of ambiguous dates, such as %d/%m/%Y.")
    ] = None,
) -> None:
    """Look at your data, and write a job that is ready to run."""
    from rec_tools.init.source import Source

    of_log = _given(
        user=user, item=item, time=time, time_format=time_format, item_key=item_key, user_key=user_key
    )
    tables = _given(items=items, users=users)
    _check_options(_given(label=label, exclude=exclude, eval=evaluation), of_log | tables)
    if output.exists() and not force:
        remedy = "Choose another --output, or replace it with --force."
        raise rec.RecError("the file exists", where=str(output), remedy=remedy)
    train, valid = Source(data, columns), Source(evaluation, columns) if evaluation else None
    joined = {key: Source(uri, None) for key, uri in tables.items()}
    if any(source and source.is_at(output) for source in (train, valid, *joined.values())):
        raise rec.RecError(
            "this is the data, or would be read as part of it",
            where=str(output),
            remedy="Choose another --output.",
        )
    if label:
        from rec_tools.init.draft import draft_job
        from rec_tools.init.layout import job_text, summary

        draft = draft_job(train, valid, label, exclude or [])
        text, said = job_text(draft, output), summary(draft)
    else:
        from rec_tools.init.event_log import draft_recommender

        recommender = draft_recommender({"events": train, **joined}, of_log)
        text, said = recommender.job_text(output), recommender.summary()
    _write(text, output, force)
    typer.echo(f"{said}\nWrote {output}. Next: rec run {shlex.quote(str(output))}")


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value}


def _check_options(of_labels: Collection[str], of_log: Collection[str]) -> None:
    """Refuse options that do not describe exactly one kind of job."""
    remedy = "Give --label to predict a column, or --user, --item and --time to recommend from an event log."
    if of_labels and of_log:
        first, second = (next(iter(names)).replace("_", "-") for names in (of_labels, of_log))
        raise rec.RecError(f"--{first} and --{second} are for different kinds of job", remedy=remedy)
    needed = ("user", "item", "time") if of_log else ("label",)
    if missing := [f"--{name}" for name in needed if name not in {*of_labels, *of_log}]:
        raise rec.RecError(f"the command lacks {' and '.join(missing)}", remedy=remedy)
    for role in ("user", "item"):
        if f"{role}_key" in of_log and f"{role}s" not in of_log:
            raise rec.RecError(f"--{role}-key names a column of a table", remedy=f"Give it with --{role}s.")


def _write(text: str, output: Path, force: bool) -> None:
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with output.open("w" if force else "x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise rec.RecError(
            f"the job cannot be written: {error.strerror}",
            where=str(output),
            remedy="Choose another --output.",
        ) from None

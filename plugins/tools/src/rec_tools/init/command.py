"""`rec init`. Every `rec` command imports this module, so it loads nothing heavy."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

import rec


@rec.hookimpl
def rec_add_commands(app: typer.Typer) -> None:
    app.command("init")(init)


def init(
    data: Annotated[str, typer.Argument(metavar="DATA", help="The rows: a URI, or {uri: ..., option: ...}.")],
    label: Annotated[
        list[str],
        typer.Option(metavar="COLUMN[=VALUE]", help="What to predict. Repeat it, or write a,b, for several."),
    ],
    output: Annotated[Path, typer.Option(metavar="FILE", help="Where the job goes.")] = Path("job.yaml"),
    exclude: Annotated[list[str] | None, typer.Option(metavar="A,B", help="Columns to leave out.")] = None,
    columns: Annotated[
        str | None, typer.Option(metavar="A,B,...", help="Names for all columns of a file with no header.")
    ] = None,
    evaluation: Annotated[
        str | None, typer.Option("--eval", metavar="URI", help="Rows to evaluate on. Unset, some of DATA.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the job file if it exists.")] = False,
) -> None:
    """Look at your data, and write a job that is ready to run."""
    from rec_tools.init.draft import draft_job
    from rec_tools.init.layout import job_text, summary
    from rec_tools.init.source import Source

    if output.exists() and not force:
        remedy = "Choose another --output, or replace it with --force."
        raise rec.RecError("the file exists", where=str(output), remedy=remedy)
    train, valid = Source(data, columns), Source(evaluation, columns) if evaluation else None
    if train.is_at(output) or (valid and valid.is_at(output)):
        raise rec.RecError(
            "this is the data, or would be read as part of it",
            where=str(output),
            remedy="Choose another --output.",
        )
    draft = draft_job(train, valid, label, exclude or [])
    text = job_text(draft, output)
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
    typer.echo(f"{summary(draft)}\nWrote {output}. Next: rec run {shlex.quote(str(output))}")

"""`rec schema`. Every `rec` command imports this module, so it loads nothing heavy."""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

import rec


@rec.hookimpl
def rec_add_commands(app: typer.Typer) -> None:
    app.command("schema")(schema)


def schema(
    files: Annotated[
        list[Path] | None, typer.Argument(metavar="[FILE]...", help="Local plugin files to run and include.")
    ] = None,
) -> None:
    """Print the JSON Schema of jobs for the installed plugins, for editors."""
    from rec_tools.schema.job import job_schema

    # What a plugin prints as it is imported is no part of the schema.
    with redirect_stdout(sys.stderr):
        found = job_schema(rec.Plugins([str(file.resolve()) for file in files or ()]))
    typer.echo(json.dumps(found, indent=2))

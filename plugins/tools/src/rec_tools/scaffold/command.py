"""`rec new-plugin`. Every `rec` command imports this module, so it loads nothing heavy."""

from pathlib import Path
from typing import Annotated

import typer

import rec
from rec_tools.scaffold.kinds import KINDS


@rec.hookimpl
def rec_add_commands(app: typer.Typer) -> None:
    app.command("new-plugin")(new_plugin)


def new_plugin(
    kind: Annotated[str, typer.Argument(metavar="KIND", help=f"One of: {', '.join(KINDS)}.")],
    name: Annotated[str, typer.Argument(metavar="NAME", help="What jobs will call it, such as my_idea.")],
) -> None:
    """Write a package with a working plugin and its test, in the new folder rec-NAME."""
    from rec_tools.scaffold.package import write_package

    folder = write_package(kind, name, Path())
    typer.echo(f"Wrote {folder}. Install it and run its test:\n")
    typer.echo(f"  pip install -e './{folder}[test]'\n  pytest {folder}\n")
    typer.echo(f"Then edit {next(folder.glob('src/*/__init__.py'))}. {folder / 'README.md'} shows its use.")

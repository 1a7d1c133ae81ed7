"""The commands that publish an export, list the published versions, and roll back."""

import logging
from typing import Annotated

import typer

from rec.cli.predict import Export

logger = logging.getLogger(__name__)

Destination = Annotated[str, typer.Argument(metavar="URI", help="The folder or URI that servers read.")]


def publish(
    export: Export,
    uri: Destination,
    replaces: Annotated[
        str | None,
        typer.Option(metavar="VERSION", help="Publish only if `rec versions --current` still prints this."),
    ] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Publish even an older export, or one that was rolled back.")
    ] = False,
) -> None:
    """Publish an export as the new version for servers, unless it is already the current one."""
    from rec.export.publish import publish_export

    publish_export(export, uri, force=force, replaces=replaces)


def versions(
    uri: Destination,
    current: Annotated[
        bool, typer.Option("--current", help="Print only the URI of the version in service, if there is one.")
    ] = False,
) -> None:
    """List the published versions that are kept."""
    from rec.export.publish import list_versions
    from rec.runtime.secrets import without_credentials

    present, kept = list_versions(uri)
    if present is None:
        logger.info("Nothing is published here yet.")
    elif current:
        typer.echo("/".join(filter(None, [without_credentials(uri).rstrip("/"), present.folder])))
    elif not present.folder:
        logger.info("This is a plain export (%s), which has no versions.", present.export_id)
    else:
        typer.echo(f"version  {'export':12}  {'step':>9}  {'published':20}  state")
        for each in kept:
            state = "in service" if each.folder == present.folder else "rolled back" * each.rolled_back
            state = ", ".join(filter(None, [state, "increment" * each.is_increment]))
            typer.echo(
                f"{each.number:7}  {each.export_id}  {each.step:9}  {each.published}  {state}".rstrip()
            )


def rollback(
    uri: Destination,
    to: Annotated[
        str | None,
        typer.Option(
            metavar="VERSION", help="A version number or an export id. By default, the one before the newest."
        ),
    ] = None,
) -> None:
    """Put an earlier published version back into service."""
    from rec.export.publish import roll_back

    roll_back(uri, to)

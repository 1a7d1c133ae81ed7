"""The arguments of `rec compare`. Every command imports this, so it loads nothing heavy."""

import json
from typing import Annotated

import typer

import rec

WORSE = 3
"""The exit status of a gate that has failed."""


@rec.hookimpl
def rec_add_commands(app: typer.Typer) -> None:
    app.command("compare")(compare)


def compare(
    paths: Annotated[
        list[str], typer.Argument(metavar="OLD NEW...", help="Exports, or the model_dir of finished runs.")
    ],
    source: Annotated[
        str | None,
        typer.Option(
            "--input", metavar="URI", help="Labelled rows. Without them, the runs' saved metrics are listed."
        ),
    ] = None,
    metrics: Annotated[
        list[str] | None,
        typer.Option(
            "--metric", metavar="M", help="A metric to use in place of the jobs' metrics. May be repeated."
        ),
    ] = None,
    by: Annotated[
        str | None,
        typer.Option(
            metavar="COLUMN",
            help="The bootstrap resamples rows in groups by this column. By default, the user.",
        ),
    ] = None,
    slice_by: Annotated[
        list[str] | None,
        typer.Option(
            metavar="COLUMN", help="Also compare within each value of this column. May be repeated."
        ),
    ] = None,
    gate: Annotated[
        bool, typer.Option("--gate", help="Exit with status 3 if a later export is significantly worse.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON in place of a table.")] = False,
    seed: Annotated[int | None, typer.Option(min=0, max=2**32 - 1, help="Seeds the bootstrap.")] = None,
    trust_plugins: Annotated[
        bool, typer.Option("--trust-plugins", help="Allow the Python files in the exports to run.")
    ] = False,
) -> None:
    """Compare exports on the same rows, and say whether each is better or worse than the first."""
    if source is None:
        flags = {
            "--gate": gate or None,
            "--metric": metrics,
            "--by": by,
            "--slice-by": slice_by,
            "--seed": seed,
        }
        for flag in (flag for flag, value in flags.items() if value is not None):
            raise rec.RecError("this needs rows to measure on", where=flag, remedy="Give them with --input.")
        from rec_tools.compare.runs import compare_runs, print_runs

        runs = compare_runs(paths)
        if as_json:
            typer.echo(json.dumps(runs, indent=2))
        else:
            print_runs(runs)
        return
    if len(paths) < 2:
        raise rec.RecError("a comparison needs two exports or more", remedy="To measure one, use rec eval.")
    from rec_tools.compare.exports import compare_exports

    result = compare_exports(
        paths,
        source,
        metrics=metrics or (),
        by=by,
        slice_by=slice_by or (),
        gate=gate,
        seed=seed or 0,
        trust_plugins=trust_plugins,
    )
    if as_json:
        typer.echo(json.dumps(result.as_json(), indent=2))
    else:
        result.print()
    if result.gate == "undecided":
        raise result.why_undecided()
    if result.gate == "failed":
        raise typer.Exit(WORSE)

"""`rec tune`. Every command imports this, so it loads nothing heavy."""

import math
import time
from pathlib import Path
from typing import Annotated, Literal

import typer

import rec

_USUAL_TRIALS = 30
_FOLDERS_OF_A_RUN = ("checkpoints", "export", "fitted", "inputs")


@rec.hookimpl
def rec_add_commands(app: typer.Typer) -> None:
    app.command("tune")(tune)


def tune(
    job_file: Annotated[Path, typer.Argument(metavar="JOB", help="The job file.")],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="Overrides, such as train.num_epochs=3."),
    ] = None,
    trials: Annotated[
        int | None,
        typer.Option(
            min=1,
            metavar="N",
            help=f"The most trials to run. Without --minutes, the default is {_USUAL_TRIALS}.",
        ),
    ] = None,
    minutes: Annotated[
        float | None,
        typer.Option(metavar="M", help="The time limit, including the repeats and the final run."),
    ] = None,
    jobs: Annotated[int, typer.Option(min=1, metavar="N", help="Trials to run at once.")] = 1,
    metric: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="The metric to optimize. By default, that of early stopping, or else the first.",
        ),
    ] = None,
    direction: Annotated[
        Literal["max", "min"] | None,
        typer.Option(help="Which way is better, for a metric that does not say."),
    ] = None,
    leaders: Annotated[
        int, typer.Option(min=1, metavar="N", help="How many of the best trials to repeat with other seeds.")
    ] = 3,
    seeds: Annotated[
        int, typer.Option(min=1, metavar="N", help="How many seeds each of those trials is judged on.")
    ] = 3,
    prune: Annotated[bool, typer.Option(help="End the trials that fall behind.")] = True,
    study: Annotated[
        str, typer.Option(metavar="NAME", help="Names the study, and its folder in model_dir.")
    ] = "tune",
    storage: Annotated[
        str | None,
        typer.Option(
            metavar="URL",
            envvar="REC_TUNE_STORAGE",
            help="A database through which machines share the study.",
        ),
    ] = None,
) -> None:
    """Search for the settings that do best on data.eval, and write and run the winning job."""
    since = time.time()
    if minutes is not None and not 0 < minutes < math.inf:
        raise rec.RecError("this must be a number above 0", where="--minutes")
    if not study.replace("-", "").replace("_", "").isalnum() or study in _FOLDERS_OF_A_RUN:
        remedy = "Choose another, of letters, digits, - and _."
        raise rec.RecError("this cannot name a folder in model_dir", where="--study", remedy=remedy)
    from rec_tools.tune.search import Options, run_search

    options = Options(
        trials=trials or (None if minutes else _USUAL_TRIALS),
        minutes=minutes,
        jobs=jobs,
        metric=metric,
        direction=direction,
        leaders=leaders,
        seeds=seeds,
        prune=prune,
        study=study,
        storage=storage,
    )
    for line in run_search(job_file, overrides or [], options, since):
        typer.echo(line)

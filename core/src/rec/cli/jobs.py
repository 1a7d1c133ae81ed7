"""The commands that take a job. Each loads torch only once the job has been read."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rec.cli.predict import TrustPlugins
from rec.cli.ranks.scaling import Nproc, on_ranks
from rec.errors import RecError

if TYPE_CHECKING:
    from rec.job.schema import Job
    from rec.plugins.hooks import Evaluation

JobFile = Annotated[Path, typer.Argument(metavar="JOB", help="The job file.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Overrides, such as train.num_epochs=3.")
]

logger = logging.getLogger(__name__)


def run(
    context: typer.Context,
    job_file: JobFile,
    overrides: Overrides = None,
    nproc: Nproc = 1,
    profile: Annotated[bool, typer.Option("--profile", help="Trace 20 steps into profile.json.")] = False,
) -> None:
    """Train, evaluate and export a job. An interrupted run resumes from its last checkpoint."""
    with on_ranks(context, nproc) as is_leader:
        from rec.job.load import load_job

        job = load_job(job_file, overrides or ())
        from rec.task.commands import run

        result = run(job, profile=profile)
        if is_leader:
            for name, value in result.metrics.items():
                typer.echo(f"{name}: {value:.6f}")


def evaluate(
    context: typer.Context,
    target: Annotated[
        str, typer.Argument(metavar="JOB_OR_EXPORT", help="A job file, or an export's folder or URI.")
    ],
    overrides: Overrides = None,
    source: Annotated[
        str | None, typer.Option("--input", metavar="URI", help="The rows to measure an export on.")
    ] = None,
    metrics: Annotated[
        list[str] | None,
        typer.Option("--metric", metavar="M", help="A metric in place of the export's own. May be repeated."),
    ] = None,
    trust_plugins: TrustPlugins = False,
    nproc: Nproc = 1,
) -> None:
    """Print, as JSON, the metrics of a run's weights on data.eval, or those of an export on --input."""
    with on_ranks(context, nproc) as is_leader:
        if "://" in target or Path(target).expanduser().is_dir() or (source and not Path(target).is_file()):
            evaluation = _evaluate_export(target, overrides, source, metrics, trust_plugins)
        elif source or metrics or trust_plugins:
            raise RecError(
                "--input, --metric and --trust-plugins are for an export, and this is a file",
                where=target,
                remedy="Give an export's folder. For a job, use overrides such as data.eval=URI.",
            )
        else:
            job = load_training_job(Path(target), overrides)
            from rec.task.commands import evaluate

            evaluation = evaluate(job)
        from rec.checkpoint.model_dir import evaluation_json

        for note in evaluation.notes:
            logger.info("%s", note)
        if is_leader:
            typer.echo(evaluation_json(evaluation), nl=False)


def _evaluate_export(
    export: str, overrides: list[str] | None, source: str | None, metrics: list[str] | None, trusted: bool
) -> "Evaluation":
    if overrides:
        remedy = "Give the rows with --input, and other metrics with --metric."
        raise RecError(
            f"an export takes no overrides, such as {overrides[0].partition('=')[0]}", remedy=remedy
        )
    if not source:
        raise RecError("an export has no rows of its own", remedy="Add --input URI, or give a job file.")
    from rec.runtime.installation import require_torch

    require_torch()
    from rec.export.load import loaded_on_ranks
    from rec.task.commands import evaluate

    with loaded_on_ranks(export, trust_plugins=trusted) as model:
        return evaluate(model, source, metrics=metrics or None)


def export(job_file: JobFile, overrides: Overrides = None) -> None:
    """Export a run's best checkpoint, or its newest if the job has no early stopping."""
    job = load_training_job(job_file, overrides)
    from rec.task.commands import export

    typer.echo(export(job))


def load_training_job(job_file: Path, overrides: list[str] | None) -> "Job":
    from rec.job.load import load_job
    from rec.job.schema import Job

    job = load_job(job_file, overrides or ())
    if not isinstance(job, Job):
        raise RecError("this job has no model, and only encodes", where=str(job_file), remedy="Use rec run.")
    return job

"""The commands that take a job. Each loads torch only once the job has been read."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rec.cli.ranks.scaling import Nproc, on_ranks
from rec.errors import RecError

if TYPE_CHECKING:
    from rec.job.schema import Job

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
    """Train, evaluate and export. Picks up from the last checkpoint."""
    with on_ranks(context, nproc) as is_leader:
        from rec.job.load import load_job

        job = load_job(job_file, overrides or ())
        from rec.task.commands import run

        result = run(job, profile=profile)
        if is_leader:
            for name, value in result.metrics.items():
                typer.echo(f"{name}: {value:.6f}")


def evaluate(
    context: typer.Context, job_file: JobFile, overrides: Overrides = None, nproc: Nproc = 1
) -> None:
    """Print the metrics of a run's weights on data.eval, as JSON."""
    with on_ranks(context, nproc) as is_leader:
        job = load_training_job(job_file, overrides)
        from rec.checkpoint.model_dir import evaluation_json
        from rec.task.commands import evaluate

        evaluation = evaluate(job)
        for note in evaluation.notes:
            logger.info("%s", note)
        if is_leader:
            typer.echo(evaluation_json(evaluation), nl=False)


def export(job_file: JobFile, overrides: Overrides = None) -> None:
    """Export a run's best checkpoint, or without early stopping its newest."""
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

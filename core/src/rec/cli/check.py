"""The command that tries a job on its data. Plugins add to what it prints through the hook `rec_check`."""

import logging
from typing import TYPE_CHECKING, Annotated

import typer

from rec.cli.jobs import JobFile, Overrides

if TYPE_CHECKING:
    from rec.job.schema import EncodeJob, Job

logger = logging.getLogger(__name__)


def check(
    job_file: JobFile,
    overrides: Overrides = None,
    rows: Annotated[int, typer.Option(min=1, help="The most rows to count in each source.")] = 65536,
) -> None:
    """Validate a job and try it on its data. With rec-tools, show statistics for each feature."""
    from rec.job.load import load_job
    from rec.job.schema import EncodeJob

    job = load_job(job_file, overrides or ())
    if isinstance(job, EncodeJob):
        _check_encoding(job, rows)
    else:
        _check_training(job, rows)
    typer.echo("The job is ready to run.")


def _check_encoding(job: "EncodeJob", rows: int) -> None:
    from rec.job.encode import try_encoding
    from rec.job.prepared import PreparedFeatures

    prepared = PreparedFeatures(job)
    if job.data.train:
        prepared.prepare(limit=rows)
    encoded = try_encoding(prepared)
    job.registry.hooks().rec_check(
        job=job, feature_rows=prepared.feature_rows(rows), table_bytes={}, limit=rows
    )
    typer.echo(f"{encoded:,} rows of data.train were encoded")


def _check_training(job: "Job", rows: int) -> None:
    from rec.task.commands import check

    checked = check(job, rows)
    table_bytes = {
        tuple(feature.name for feature in table.features): checked.training_bytes[table.name]
        for table in checked.tables
    }
    if checked.feature_rows:
        job.registry.hooks().rec_check(
            job=job, feature_rows=checked.feature_rows, table_bytes=table_bytes, limit=rows
        )
    if checked.layer_parameters is not None:
        weights = sum(table.rows * table.width * 4 for table in checked.tables)
        typer.echo(
            f"{len(checked.tables)} tables of {weights / 2**20:,.1f} MiB in all, "
            f"and {sum(checked.training_bytes.values()) / 2**20:,.1f} MiB with their optimizer's state"
        )
        typer.echo(f"{checked.layer_parameters:,} parameters in layers")
    for source, tried in checked.rows.items():
        typer.echo(f"{tried:,} rows of data.{source} went through the model")
    if checked.unused_features:
        logger.warning("The model does not use these features: %s", ", ".join(checked.unused_features))
    if checked.misfit:
        raise checked.misfit

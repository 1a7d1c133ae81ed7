"""The command that tries a job on its data, and says how well the features suit it."""

import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated

import typer

from rec.cli.jobs import JobFile, Overrides

if TYPE_CHECKING:
    from rec.job.figures import Figures
    from rec.job.schema import EncodeJob, Job

logger = logging.getLogger(__name__)


def check(
    job_file: JobFile,
    overrides: Overrides = None,
    rows: Annotated[int, typer.Option(min=1, help="The most rows to count in each source.")] = 65536,
) -> None:
    """Validate a job, try it on its data, and show figures for each feature."""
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
    from rec.job.figures import feature_figures
    from rec.job.fitting import with_fitted
    from rec.runtime.world import World

    job = with_fitted(job, World(), limit=rows) if job.data.train else job
    encoded = try_encoding(job)
    _show(feature_figures(job, rows), {}, rows)
    typer.echo(f"{encoded:,} rows of data.train were encoded")


def _check_training(job: "Job", rows: int) -> None:
    from rec.train.check import check

    checked = check(job, rows)
    memory: dict[str, str] = {}
    for table in checked.tables:
        first, *others = (feature.name for feature in table.features)
        memory |= {first: _size(checked.training_bytes[table.name])} | dict.fromkeys(others, f"in {first}")
    _show(checked.figures, memory, rows)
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


def _show(figures: "Figures", memory: Mapping[str, str], limit: int) -> None:
    lines = [("feature", "nulls", "distinct", "collisions", "unknown", "table rows", "memory")]
    lines += [
        (
            each.name,
            _share(each.nulls),
            _count(each.distinct),
            _share(each.collisions),
            _share(each.unknown),
            _count(each.table_rows),
            memory.get(each.name, "-"),
        )
        for each in figures.features
    ]
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    for name, *cells in lines:
        typer.echo("  ".join([name.ljust(first), *map(str.rjust, cells, widths)]))
    counted = ", ".join(
        f"{'the first' if rows == limit else 'all'} {rows:,} rows of {source}"
        for source, rows in figures.rows.items()
    )
    typer.echo(f"Counted in {counted}.{' --rows sets how many.' if limit in figures.rows.values() else ''}\n")


def _share(share: float | None) -> str:
    """Only none is 0.0%, and only all is 100.0%."""
    if share is None:
        return "-"
    return "<0.1%" if 0 < share < 0.001 else ">99.9%" if 0.999 < share < 1 else f"{share:.1%}"


def _count(count: int | None) -> str:
    return "-" if count is None else f"{count:,}"


def _size(size: int) -> str:
    power = min(max((size.bit_length() - 1) // 10, 1), 3)
    return f"{size / 1024**power:,.1f} {'KMG'[power - 1]}iB"

"""`rec plan`, and the table that `rec check` shows. Every command imports this, so it loads nothing heavy."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import rec

if TYPE_CHECKING:
    from rec_tools.feature_stats import Stats


@rec.hookimpl
def rec_add_commands(app: typer.Typer) -> None:
    app.command("plan")(plan)


def plan(
    job_file: Annotated[Path, typer.Argument(metavar="JOB", help="The job file.")],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="Overrides, such as train.num_epochs=3."),
    ] = None,
    nodes: Annotated[int, typer.Option(min=1, help="Machines.")] = 1,
    nproc: Annotated[int, typer.Option(min=1, help="Ranks on each machine.")] = 1,
    memory: Annotated[float, typer.Option(min=0.1, metavar="GIB", help="Each machine's memory.")] = 256,
    gpu_memory: Annotated[
        float | None,
        typer.Option(min=0.1, metavar="GIB", help="Each GPU's memory. Without it, ranks use CPUs."),
    ] = None,
) -> None:
    """Print where TorchRec's planner would put each table. No table is allocated."""
    job = rec.load_job(job_file, overrides or ())
    if not isinstance(job, rec.Job):
        remedy = "Use rec run."
        raise rec.RecError("this job has no model, and only encodes", where=str(job_file), remedy=remedy)
    from rec import plan_tables

    typer.echo(
        plan_tables(job, nodes=nodes, nproc=nproc, memory_gib=memory, gpu_memory_gib=gpu_memory), nl=False
    )


@rec.hookimpl
def rec_check(
    job: "rec.Job | rec.EncodeJob",
    feature_rows: "Mapping[str, rec.FeatureRows]",
    table_bytes: Mapping[tuple[str, ...], int],
    limit: int,
) -> None:
    from rec_tools.feature_stats import feature_stats

    stats = feature_stats(job, feature_rows)
    memory: dict[str, str] = {}
    for (first, *others), size in table_bytes.items():
        memory |= {first: _size(size)} | dict.fromkeys(others, f"in {first}")
    _print_table(stats, memory)
    counted = ", ".join(
        f"{'the first' if rows == limit else 'all'} {rows:,} rows of {source}"
        for source, rows in stats.rows.items()
    )
    typer.echo(f"Counted in {counted}.{' --rows sets how many.' if limit in stats.rows.values() else ''}\n")


def _print_table(stats: "Stats", memory: Mapping[str, str]) -> None:
    from rich.console import Console
    from rich.table import Table

    table = Table("feature", box=None, pad_edge=False)
    for header in ("nulls", "distinct", "collisions", "unknown", "table rows", "memory"):
        table.add_column(header, justify="right")
    for each in stats.features:
        table.add_row(
            each.name,
            _share(each.nulls),
            _count(each.distinct),
            _share(each.collisions),
            _share(each.unknown),
            _count(each.table_rows),
            memory.get(each.name, "-"),
        )
    # Names are the user's text, so they are neither read as markup nor cut to fit the terminal.
    Console(width=sys.maxsize, markup=False, emoji=False, highlight=False).print(table)


def _share(share: float | None) -> str:
    """A share as a percentage. Rounding never turns it into 0.0% or 100.0%."""
    if share is None:
        return "-"
    return "<0.1%" if 0 < share < 0.001 else ">99.9%" if 0.999 < share < 1 else f"{share:.1%}"


def _count(count: int | None) -> str:
    return "-" if count is None else f"{count:,}"


def _size(size: int) -> str:
    power = min(max((size.bit_length() - 1) // 10, 1), 3)
    return f"{size / 1024**power:,.1f} {'KMG'[power - 1]}iB"

"""The command that sizes a job for a cluster that need not exist."""

from typing import Annotated

import typer

from rec.cli.jobs import JobFile, Overrides, load_training_job


def plan(
    job_file: JobFile,
    overrides: Overrides = None,
    nodes: Annotated[int, typer.Option(min=1, help="Machines.")] = 1,
    nproc: Annotated[int, typer.Option(min=1, help="Ranks on each machine.")] = 1,
    memory: Annotated[float, typer.Option(min=0.1, metavar="GIB", help="Each machine's memory.")] = 256,
    gpu_memory: Annotated[
        float | None, typer.Option(min=0.1, metavar="GIB", help="Each GPU's. Unset, CPUs.")
    ] = None,
) -> None:
    """Print where TorchRec's planner would put each table. No table is allocated."""
    job = load_training_job(job_file, overrides)
    from rec.job.assemble import create_layout, create_parser
    from rec.job.fitting import with_fitted
    from rec.runtime.world import World
    from rec.train.placement import Cluster, Placement

    job = with_fitted(job, World(), scale=False)
    device, gpu_bytes = ("cuda", int(gpu_memory * 2**30)) if gpu_memory else ("cpu", None)
    cluster = Cluster(device, nodes * nproc, nproc, int(memory * 2**30), gpu_bytes)
    placement = Placement(job, create_layout(job, create_parser(job, "train").specs).tables, cluster)
    typer.echo(placement.describe(placement.plan()), nl=False)

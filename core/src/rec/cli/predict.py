"""The command that scores a source with an export."""

import logging
import time
from contextlib import ExitStack
from typing import Annotated

import typer

from rec.cli.ranks.scaling import Nproc, on_ranks

logger = logging.getLogger(__name__)

Export = Annotated[str, typer.Argument(metavar="EXPORT", help="An export's folder or URI.")]
BatchSize = Annotated[int, typer.Option(min=1, help="Rows scored at a time.")]
TrustPlugins = Annotated[
    bool, typer.Option("--trust-plugins", help="Allow the Python files in the export to run.")
]


def predict(
    context: typer.Context,
    export: Export,
    source: Annotated[str, typer.Option("--input", metavar="URI", help="The rows to score.")],
    sink: Annotated[str, typer.Option("--output", metavar="URI", help="Where the scores go.")],
    keep: Annotated[str, typer.Option(metavar="A,B", help="Input columns to copy, or ALL_COLUMNS.")] = "",
    batch_size: BatchSize = 8192,
    trust_plugins: TrustPlugins = False,
    nproc: Nproc = 1,
) -> None:
    """Write the kept columns and a score for each row. A URI may also be {uri: ..., option: ...}."""
    with on_ranks(context, nproc), ExitStack() as held:
        from rec.runtime.installation import require_torch

        require_torch()
        from rec.cli.endpoints import read_endpoints, read_keep, require_export_kept
        from rec.export.load import loaded_on_ranks
        from rec.export.sinks import Route, write_results

        model = held.enter_context(loaded_on_ranks(export, trust_plugins=trust_plugins))
        reader, writer = read_endpoints(source, sink, model.job.registry)
        require_export_kept(export, writer)
        started = time.perf_counter()
        rows = write_results(model, model.scoring(), Route(reader, writer, read_keep(keep), batch_size))
        seconds = time.perf_counter() - started
        logger.info("Scored %s rows in %.1f s, %s rows/s", f"{rows:,}", seconds, f"{rows / seconds:,.0f}")

"""The command that generates features ahead of training."""

import logging
from typing import Annotated

import typer

from rec.cli.jobs import JobFile, Overrides
from rec.cli.ranks.scaling import Nproc, on_ranks

logger = logging.getLogger(__name__)


def encode(
    context: typer.Context,
    job_file: JobFile,
    source: Annotated[str, typer.Option("--input", metavar="URI", help="The raw rows.")],
    sink: Annotated[str, typer.Option("--output", metavar="URI", help="Where the encoded rows go.")],
    overrides: Overrides = None,
    keep: Annotated[str, typer.Option(metavar="A,B", help="Input columns to copy, or ALL_COLUMNS.")] = "",
    to: Annotated[
        str, typer.Option(metavar="MODE", help="The fg_mode that will read the output: none or bucketize.")
    ] = "",
    nproc: Nproc = 1,
) -> None:
    """Generate the features, and write them with the labels and kept columns. No model is needed."""
    with on_ranks(context, nproc):
        from rec.cli.endpoints import read_endpoints, read_keep
        from rec.config.base import validate
        from rec.io.overlap import refuse_replacing
        from rec.job.load import load_for_encoding
        from rec.job.schema import EncodeConfig

        job, inputs = load_for_encoding(job_file, overrides or ())
        options = {"to": to or job.encode.to, "keep": read_keep(keep) or job.encode.keep}
        job = job.model_copy(update={"encode": validate(EncodeConfig, options, job.registry)})
        from rec.job.encode import encode

        reader, writer = read_endpoints(source, sink, job.registry)
        refuse_replacing(writer.uri, inputs)
        logger.info("Encoded %s rows.", f"{encode(job, reader, writer):,}")

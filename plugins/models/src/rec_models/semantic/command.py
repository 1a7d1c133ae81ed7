"""`rec resolve-codes`. Every `rec` command imports this module, so it loads nothing heavy."""

import logging
from contextlib import ExitStack
from typing import Annotated

import typer

import rec

logger = logging.getLogger("rec.models")


@rec.hookimpl
def rec_add_commands(app: typer.Typer) -> None:
    app.command("resolve-codes")(resolve_codes)


def resolve_codes(
    export: Annotated[str, typer.Argument(metavar="EXPORT", help="An export of rq_kmeans or rq_vae.")],
    source: Annotated[str, typer.Option("--input", metavar="URI", help="All the items, each once.")],
    item_id: Annotated[str, typer.Option(metavar="COLUMN", help="The column of the items' ids.")],
    sink: Annotated[
        str | None, typer.Option("--output", metavar="URI", help="Where each item's codes go.")
    ] = None,
    groups: Annotated[
        str | None, typer.Option(metavar="URI", help="Where the list of each semantic id's items goes.")
    ] = None,
    max_items: Annotated[int, typer.Option(min=1, max=2**31, help="The most items for one semantic id.")] = 1,
    random_seed: Annotated[
        int | None,
        typer.Option(
            min=0, help="Move surplus items to random codes, with this seed, and not to nearby ones."
        ),
    ] = None,
    trust_plugins: Annotated[
        bool, typer.Option("--trust-plugins", help="Allow the Python files in the export to run.")
    ] = False,
) -> None:
    """Give items semantic ids with a limit on how many share one, and report the ids' quality."""
    import numpy as np

    from rec_models.semantic import collisions
    from rec_models.semantic.exported import CodeExport
    from rec_models.semantic.quality import numbered, spread_of

    model = rec.load_model(export, trust_plugins=trust_plugins)
    if not isinstance(model, CodeExport):
        remedy = "Train rq_kmeans or rq_vae."
        raise rec.RecError(f"{model.job.model.type} gives no codes", where=export, remedy=remedy)
    reader = rec.open_reader(source, columns=[], text_columns=[item_id]).config
    _require_apart(export, reader, [rec.sink_config(each).uri for each in (sink, groups) if each])
    items = collisions.code_items(model, reader, item_id)
    codes = collisions.resolve(items, model.sizes[-1], max_items, random_seed)
    with ExitStack() as outputs:
        for uri, table in zip(
            (sink, groups), collisions.tables_of(model, items.ids, item_id, codes), strict=True
        ):
            if uri:
                writer = outputs.enter_context(rec.open_writer(uri, table.schema))
                for rows in table.to_batches(65536):
                    writer.write(rows)

    before, after = spread_of(items.codes, model.sizes), spread_of(codes, model.sizes)
    typer.echo(f"{'':16}{'nearest':>12}{'resolved':>12}\n{'mse':16}{items.mse:12.4g}")
    for name in before:
        typer.echo(f"{name:16}{before[name]:12.4g}{after[name]:12.4g}")
    typer.echo(f"Moved {np.count_nonzero(codes != items.codes):,} of {len(codes):,} items.")
    if excess := int((np.bincount(numbered(codes)) - max_items).clip(min=0).sum()):
        logger.warning(
            "%s item(s) found no room at the last level, and keep a code that is over --max-items. The "
            "column position tells them apart. To avoid this, train with a larger model.codebook.",
            f"{excess:,}",
        )


def _require_apart(export: str, source: "rec.ReaderConfig", outputs: list[str]) -> None:
    folder = export.rstrip("/")
    taken = [*source.uri, *(f"{folder}/{name}" for name in rec.export_files(folder))]
    for uri in outputs:
        if rec.overlaps(uri, taken):
            raise rec.RecError(
                "this would replace the input, the export or the other output",
                where=rec.without_credentials(uri),
                remedy="Write somewhere else.",
            )
        taken.append(uri)

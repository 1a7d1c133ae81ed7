"""The commands for an export that recommends."""

import csv
import logging
import sys
from contextlib import ExitStack
from enum import StrEnum
from typing import Annotated

import typer

from rec.cli.narrowing import Cap, Exclude, Items, Narrowing, Only, Where
from rec.cli.predict import BatchSize, Export, TrustPlugins
from rec.cli.ranks.scaling import Nproc, on_ranks
from rec.errors import RecError

logger = logging.getLogger(__name__)

Output = Annotated[str, typer.Option("--output", metavar="URI", help="Where the results go.")]
Keep = Annotated[
    str | None, typer.Option(metavar="A,B", help="Input columns to copy, or ALL_COLUMNS. By default, the id.")
]


class Index(StrEnum):
    EXACT = "exact"
    FAISS = "faiss"


class Tower(StrEnum):
    USER = "user"
    ITEM = "item"


def recommend(
    context: typer.Context,
    export: Export,
    source: Annotated[str, typer.Option("--input", metavar="URI", help="A row for each user.")],
    sink: Output,
    k: Annotated[int, typer.Option("-k", min=1, help="Items for each user.")] = 10,
    keep: Keep = None,
    exclude_seen: Annotated[
        bool | None,
        typer.Option(
            "--exclude-seen/--include-seen",
            help="Leave out the items that a user has seen. By default, the job decides.",
        ),
    ] = None,
    index: Annotated[
        Index | None,
        typer.Option(
            help="faiss is faster on a large catalogue, but may miss items. By default the model "
            "searches in its own way: exactly, or for tdm by beam search."
        ),
    ] = None,
    probes: Annotated[
        int | None,
        typer.Option(
            min=1,
            help="Clusters that faiss searches (128 by default), or the width of tdm's beam.",
        ),
    ] = None,
    only: Only = None,
    exclude: Exclude = None,
    where: Where = None,
    cap: Cap = None,
    items: Items = None,
    events: Annotated[
        str | None, typer.Option(metavar="URI", help="Events since the export, for a recommender.")
    ] = None,
    explain: Annotated[
        bool, typer.Option("--explain", help="Say which source of a recommender proposed each item.")
    ] = False,
    batch_size: BatchSize = 8192,
    trust_plugins: TrustPlugins = False,
    nproc: Nproc = 1,
) -> None:
    """Write each user's best items: the kept columns, rank, the item's id and score."""
    with on_ranks(context, nproc), ExitStack() as held:
        from rec.runtime.installation import require_torch

        require_torch()
        from rec.cli.endpoints import read_endpoints, read_keep, require_export_kept
        from rec.export.load import loaded_on_ranks, recommendation_query
        from rec.export.sinks import Route, write_results

        model = held.enter_context(loaded_on_ranks(export, trust_plugins=trust_plugins))
        reader, writer = read_endpoints(source, sink, model.job.registry)
        require_export_kept(export, writer)
        flags = Narrowing(model, writer)
        model, options = flags.fresh_model(items), flags.options(only, exclude, where, cap)
        options |= {"exclude_seen": exclude_seen, "index": index and index.value, "probes": probes}
        options |= {"events": events and flags.table(events, "--events"), "explain": explain or None}
        query = recommendation_query(model, k, options)
        route = Route(reader, writer, read_keep(_or_id(keep, model.user_id_field)), batch_size)
        rows = write_results(model, query, route, "user(s) have seen every item that qualifies")
        logger.info("Searched %s items for %s users.", f"{len(model.item_ids):,}", f"{rows:,}")


def similar(
    export: Export,
    item: Annotated[
        list[str] | None,
        typer.Option(metavar="A,B", help="The items to find neighbours for. By default, all."),
    ] = None,
    source: Annotated[
        str | None,
        typer.Option("--input", metavar="URI", help="A table of the items to find neighbours for."),
    ] = None,
    sink: Annotated[
        str | None,
        typer.Option(
            "--output", metavar="URI", help="Where the results go. Without it, those for --item are printed."
        ),
    ] = None,
    k: Annotated[int, typer.Option("-k", min=1, help="Neighbours of each item.")] = 10,
    only: Only = None,
    exclude: Exclude = None,
    where: Where = None,
    cap: Cap = None,
    items: Items = None,
    batch_size: BatchSize = 8192,
    trust_plugins: TrustPlugins = False,
) -> None:
    """Write the items most similar to each item: similar_to, rank, the neighbour's id and score."""
    if item and source:
        raise RecError("it cannot go with --input", where="--item", remedy="Give one of them.")
    if not (item or sink):
        raise RecError("there is nowhere to write", remedy="Give --output, or name an item with --item.")
    from rec.runtime.installation import require_torch

    require_torch()
    import pyarrow as pa

    from rec.cli.endpoints import read_endpoints, require_export_kept
    from rec.export.load import load_model, similarity_query
    from rec.export.sinks import Route, write_neighbours, write_results
    from rec.features.item_index import ItemIndex
    from rec.io.endpoints import uri_or_options
    from rec.io.writer import resolve_sink

    loaded = load_model(export, trust_plugins=trust_plugins)
    writer = resolve_sink(uri_or_options(sink, "--output"), loaded.job.registry) if sink else None
    if writer:
        require_export_kept(export, writer)
    flags = Narrowing(loaded, writer)
    model, options = flags.fresh_model(items), flags.options(only, exclude, where, cap)
    query, ids = similarity_query(model, k, options), model.item_ids
    if source and sink:
        route = Route(*read_endpoints(source, sink, model.job.registry), [], batch_size)
        write_results(model, query, route, "item(s) are unknown or have no neighbour that qualifies")
        return
    if item:
        ids = pa.array(map(str, flags.ids(item, "--item") or ()), pa.string())
        for unknown in ids.filter(ItemIndex(model.item_ids, model.job.data.conventions).find(ids) < 0):
            raise RecError(f"the model does not know the item {unknown.as_py()!r}", where="--item")
    if writer:
        write_neighbours(model, query, ids, writer, batch_size)
        return
    found = model.similar(ids, k, **options).drop_columns("row")
    columns = [column.to_numpy() for column in found.columns]
    csv.writer(sys.stdout, lineterminator="\n").writerows([found.column_names, *zip(*columns, strict=True)])


def vectors(
    context: typer.Context,
    export: Export,
    sink: Output,
    source: Annotated[
        str | None,
        typer.Option(
            "--input", metavar="URI", help="Rows of users or of new items. By default, the catalogue."
        ),
    ] = None,
    tower: Annotated[
        Tower | None, typer.Option(help="Whether the input's rows are users (the default) or items.")
    ] = None,
    keep: Keep = None,
    batch_size: BatchSize = 8192,
    trust_plugins: TrustPlugins = False,
    nproc: Nproc = 1,
) -> None:
    """Write the vectors of the catalogue's items, or of the input's rows."""
    if source is None and (keep is not None or tower is Tower.USER):
        flag = "--tower user" if keep is None else "--keep"
        raise RecError("this needs rows to read", where=flag, remedy="Give them with --input.")
    with on_ranks(context, nproc), ExitStack() as held:
        from rec.runtime.installation import require_torch

        require_torch()
        from rec.cli.endpoints import read_endpoints, read_keep, require_export_kept
        from rec.export.load import loaded_on_ranks
        from rec.export.sinks import Route, write_catalogue, write_results
        from rec.io.endpoints import uri_or_options
        from rec.io.writer import resolve_sink

        model = held.enter_context(loaded_on_ranks(export, trust_plugins=trust_plugins))
        plugins = model.job.registry
        writer = resolve_sink(uri_or_options(sink, "--output"), plugins)
        require_export_kept(export, writer)
        if source is None:
            tower = Tower.ITEM
            rows = write_catalogue(model, writer, batch_size)
        else:
            tower = tower or Tower.USER
            query = model.embedding(tower.value)
            id_field = model.user_id_field if tower is Tower.USER else model.item_id_field
            route = Route(
                *read_endpoints(source, sink, plugins),
                read_keep(_or_id(keep, id_field)),
                batch_size,
            )
            rows = write_results(model, query, route)
        logger.info("Wrote the vectors of %s %ss.", f"{rows:,}", tower.value)


def _or_id(keep: str | None, id_field: str | None) -> str:
    if keep is None and id_field is None:
        logger.warning("The job has no retrieval.user_id_field, so name the users' column with --keep.")
    return id_field or "" if keep is None else keep

"""From a loaded model to a later export's, by its increments and without reading the tables again."""

import os

from rec.errors import RecError
from rec.export.fetch import Download, LocalCopy, current_manifest
from rec.export.format import Export, Link, checksum_of, damaged, pieces_of
from rec.export.increments import read_rows
from rec.export.load import ExportedModel, open_copy
from rec.export.network import NetworkExport
from rec.export.precision import StoredTable
from rec.io.file_systems import reporting
from rec.runtime.secrets import without_credentials


def update_model(
    model: ExportedModel, path: str | os.PathLike[str], *, trust_plugins: bool = False
) -> ExportedModel | None:
    """Apply the new increments at `path` to a model that was loaded with `copy=True`, and return a new model.

    The two models share their unchanged rows, and `model` still scores as before. The result is None if the
    export has no increment. Increments that are damaged, or that do not continue from `model`, raise a
    `RecError`.
    """
    uri = os.fspath(path)
    manifest, earlier = current_manifest(uri), model._copy
    if not (manifest.increment and earlier and isinstance(model, NetworkExport)):
        return None
    links = manifest.links_after(model.export_id)
    if not links:
        raise RecError(
            f"the increments of step {manifest.step} do not lead on from step {model.step}",
            where=without_credentials(uri),
            remedy="Load the export in full.",
        )
    local = LocalCopy(uri, manifest)
    with local.filling(), reporting("the increments cannot be read", uri):
        tables = _fill(local, Download(uri, manifest, local.folder), links, earlier, model)
    return open_copy(local, Export(local.folder, manifest, model._input_tile, tables), trust_plugins)


def _fill(
    local: LocalCopy, download: Download, links: list[Link], earlier: LocalCopy, model: NetworkExport
) -> dict[str, StoredTable]:
    """Write the new export's files, except those of tables that `model` holds. Gives those tables by file."""
    held = {table.file: model._stored_tables[name] for name, table in earlier.manifest.tables.items()}
    tables = {}
    for name, checksum in local.manifest.checksums.items():
        whole, changes = pieces_of(name, links)
        if not (whole or changes) and earlier.manifest.checksums.get(name) != checksum:
            raise damaged(local.folder / name)
        if name in held and not whole:
            tables[name] = held[name]
            for piece in changes:
                with download.briefly(piece) as file:
                    tables[name] = tables[name].with_rows(*read_rows(file))
            continue
        if not whole:
            earlier.copy_file(name, local.folder / name)
        download.build(name, whole, changes)
        if checksum_of(local.folder / name) != checksum:
            raise damaged(local.folder / name)
    return tables

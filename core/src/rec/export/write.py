"""Making an export from saved weights."""

import json
import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path, PurePosixPath

import fsspec
import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn

from rec.data.retrieval import RetrievalColumns, RetrievalConfig
from rec.embedding.tables import Table
from rec.errors import RecError
from rec.export.format import (
    ITEM_IDS,
    ITEM_VECTORS,
    JOB,
    LAYERS,
    MANIFEST,
    ExportedNetwork,
    ExportedTable,
    Manifest,
    checksum_of,
)
from rec.export.network import open_network, open_tables
from rec.export.portable import write_portable
from rec.export.precision import narrowed
from rec.job.assemble import create_layout, create_network, create_parser
from rec.job.catalogue import catalogue_vectors, with_catalogue
from rec.job.compare import needed_plugins
from rec.job.dump import dump_job
from rec.job.fitting import fitted_file
from rec.job.parsing import tower_parser
from rec.job.schema import Job, ModelJob, Precision
from rec.loading.config import EncodingConfig
from rec.migrations import EXPORT_FORMAT
from rec.model.network import LAYER_PREFIXES
from rec.model.towers import MatchNetwork
from rec.runtime.files import move_into_place, naming

ReadTensors = Callable[[Callable[[str], bool]], dict[str, Tensor]]
"""Gives the saved tensors whose names pass a test."""


def write_export(job: Job, folder: Path, step: int, read: ReadTensors) -> None:
    """Replace the export in `folder` once the new one is whole. One table at a time is in memory.

    A link is followed, and files that were put beside the old export stay.
    """
    folder = folder.resolve()
    partial, previous = _beside(folder)
    repair_export(folder)
    try:
        (partial / "tables").mkdir(parents=True)
        with naming(folder):
            _write_files(job, partial, step, read)
        if folder.exists():
            _require_no_clash(folder, partial)
            shutil.copymode(folder, partial)
        move_into_place(str(partial), str(folder), aside=str(previous))
    finally:
        repair_export(folder)


def repair_export(folder: Path) -> None:
    """Clear up after an export. One that died between its two renames gives way to the one before."""
    folder = folder.resolve()
    partial, previous = _beside(folder)
    if previous.exists() and not folder.exists():
        previous.rename(folder)
    if previous.exists():
        for name in _others_in(previous, _written_in(previous) or _written_in(folder)):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (previous / name).rename(folder / name)
        # The manifest goes last, since it tells which files are the export's.
        for name in _written_in(previous) - {MANIFEST}:
            (previous / name).unlink(missing_ok=True)
    for leftover in (partial, previous):
        shutil.rmtree(leftover, ignore_errors=True)


def _beside(folder: Path) -> tuple[Path, Path]:
    return folder.with_name(f".{folder.name}.partial"), folder.with_name(f".{folder.name}.previous")


def _written_in(folder: Path) -> set[str]:
    """The files of the export in `folder`, or none if its manifest is damaged."""
    try:
        listed = json.loads((folder / MANIFEST).read_bytes())["checksums"]
        return {MANIFEST, *listed} & {path.relative_to(folder).as_posix() for path in folder.rglob("*")}
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return set()


def _others_in(folder: Path, written: set[str]) -> list[str]:
    """The files, links and whole folders in `folder` that hold nothing of `written`."""
    own = {Path(), *(part for name in written for part in (Path(name), *Path(name).parents))}
    found = (path.relative_to(folder) for path in folder.rglob("*"))
    others = [path.as_posix() for path in found if path not in own and path.parent in own]
    # An export of a model without tables has this folder all the same.
    return [name for name in others if name != "tables" or any((folder / name).iterdir())]


def _require_no_clash(old: Path, new: Path) -> None:
    for name in _others_in(old, _written_in(old) or _written_in(new)):
        if (new / name).exists():
            raise RecError(
                "the new export would replace this, which rec did not write",
                where=str(old / name),
                remedy="Move it away, and run the same command again.",
            )


def _write_files(job: Job, folder: Path, step: int, read: ReadTensors) -> None:
    layout = create_layout(job, create_parser(job, "predict").specs)
    tables = {
        table.name: _write_table(table, folder, f"tables/{index}.safetensors", read, job.export.tables)
        for index, table in enumerate(layout.tables)
    }
    layers = read(lambda name: name.startswith(LAYER_PREFIXES))
    create_network(job, layout, nn.Identity(), torch.device("cpu")).load_layer_state(layers, "checkpoint")
    _save_tensors(layers, folder / LAYERS)
    network = _write_network(job, folder, tables) if job.export.network else None
    if job.retrieval:
        _write_items(with_catalogue(job), folder, tables)

    of_training = {*type(job).model_fields, *(f"data.{key}" for key in type(job.data).model_fields)}
    of_model = {*ModelJob.model_fields, *(f"data.{key}" for key in EncodingConfig.model_fields)} - {"plugins"}
    of_training |= {f"retrieval.{key}" for key in RetrievalConfig.model_fields}
    of_model |= {f"retrieval.{key}" for key in RetrievalColumns.model_fields}
    (folder / JOB).write_text(
        dump_job(job, without=of_training - of_model, assets=_carry_into(folder)), encoding="utf-8"
    )
    for name, content in fitted_file(job).items():
        (folder / name).write_bytes(content)

    plugins = []
    for index, (file, code) in enumerate(needed_plugins(job).items()):
        plugins.append(f"plugins/{index}/{Path(file).name}")
        (folder / plugins[-1]).parent.mkdir(parents=True)
        (folder / plugins[-1]).write_bytes(code)

    files = sorted(path for path in folder.rglob("*") if path.is_file())
    for path in files:  # safetensors makes its files private, whatever the umask.
        shutil.copymode(folder / JOB, path)
    checksums = {path.relative_to(folder).as_posix(): checksum_of(path) for path in files}
    manifest = Manifest(
        format_version=EXPORT_FORMAT,
        step=step,
        tables=tables,
        network=network,
        plugins=plugins,
        checksums=checksums,
    )
    (folder / MANIFEST).write_text(manifest.model_dump_json(indent=1), encoding="utf-8")


def _carry_into(folder: Path) -> Callable[[str], str]:
    copies: dict[str, str] = {}

    def carry(asset: str) -> str:
        if asset not in copies:
            copies[asset] = f"assets/{len(copies)}/{PurePosixPath(asset.partition('?')[0]).name}"
            (folder / copies[asset]).parent.mkdir(parents=True)
            with fsspec.open(asset, "rb") as original, (folder / copies[asset]).open("wb") as copy:
                shutil.copyfileobj(original, copy)
        return copies[asset]

    return carry


def _write_table(
    table: Table, folder: Path, file: str, read: ReadTensors, precision: Precision
) -> ExportedTable:
    _save_tensors(narrowed(table, read(table.key.__eq__)[table.key], precision), folder / file)
    return ExportedTable(file=file, dim=table.dim, first_order=table.first_order, precision=precision)


def _write_network(job: Job, folder: Path, tables: dict[str, ExportedTable]) -> ExportedNetwork:
    device = torch.device("cpu")
    network = open_network(folder, tables, job, create_parser(job, "predict"), device)
    return write_portable(job, network, open_tables(folder, tables, device), folder)


def _write_items(job: Job, folder: Path, tables: dict[str, ExportedTable]) -> None:
    """The vectors come from the files just written, which are mapped rather than read."""
    parser, device, items = tower_parser(job, training=False), torch.device("cpu"), job.catalogue
    network = open_network(folder, tables, job, parser, device)
    assert isinstance(network, MatchNetwork)
    vectors, ids = catalogue_vectors(network, parser.items, items.rows, device), items.rows[items.id_field]
    if len(broken := (~vectors.isfinite().all(1)).nonzero()):
        raise RecError(
            f"the vector of the item {ids[int(broken[0])].as_py()!r} is NaN or infinite",
            remedy="Look for extreme values among its features, or train with a lower rate.",
        )
    _save_tensors({"vectors": vectors}, folder / ITEM_VECTORS)
    (folder / ITEM_IDS).write_bytes(items.dump())


def _save_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    try:
        save_file(tensors, path)
    except SafetensorError as error:
        # The library gives the system's error only as text.
        if found := re.search(r"os error (\d+)|Os \{ code: (\d+)", str(error)):
            code = int(found[1] or found[2])
            raise OSError(code, os.strerror(code)) from None
        raise

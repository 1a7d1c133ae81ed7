"""The network of an export's weights."""

from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import load_file

from rec.embedding.plain_lookups import PlainLookups
from rec.export.format import LAYERS, MANIFEST, ExportedTable, damaged
from rec.export.precision import StoredTable
from rec.job.assemble import create_layout, create_network
from rec.job.schema import ModelJob
from rec.model.network import Network
from rec.parsing.parser import DataParser


def open_tables(
    folder: Path, tables: Mapping[str, ExportedTable], device: torch.device
) -> dict[str, StoredTable]:
    """On a CPU, the files are mapped rather than read."""
    return {name: StoredTable(load_file(folder / table.file)).to(device) for name, table in tables.items()}


def open_network(
    folder: Path, tables: Mapping[str, ExportedTable], job: ModelJob, parser: DataParser, device: torch.device
) -> Network:
    layout = create_layout(job, parser.specs)
    if any(table.name not in tables for table in layout.tables):
        raise damaged(folder / MANIFEST)
    weights = {
        name: stored.weight if tables[name].precision == "fp32" and stored.weight is not None else stored
        for name, stored in open_tables(folder, tables, device).items()
    }
    network = create_network(job, layout, PlainLookups(layout.tables, weights), device).eval()
    network.load_layer_state(load_file(folder / LAYERS), str(folder))
    return network


def twin_of(network: Network, job: ModelJob, device: torch.device) -> Network:
    """The same tables under a copy of the layers, which may keep things in themselves during a call."""
    twin = create_network(job, network.head.layout, network.lookups, device).eval()
    twin.id_maps = network.id_maps
    twin.head.load_state_dict(network.layer_state())
    return twin

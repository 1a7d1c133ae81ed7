"""A network's tables and layers in an export: writing them, and scoring with them."""

import logging
from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from rec.embedding.plain_lookups import PlainLookups
from rec.export.format import LAYERS, MANIFEST, Export, ExportedTable, damaged
from rec.export.load import Answer, ExportedModel, Query, Results
from rec.export.portable import write_portable
from rec.export.precision import StoredTable, narrowed
from rec.export.tensors import save_tensors
from rec.model.network import LAYER_PREFIXES, Network
from rec.model.unknown import UnknownCounts, count_unknown
from rec.parsing.batch import Batch
from rec.runtime.ranks import local_device

if TYPE_CHECKING:
    from rec.task.network import NetworkTask

logger = logging.getLogger(__name__)

ReadTensors = Callable[[Callable[[str], bool]], dict[str, Tensor]]
"""Gives the saved tensors whose names pass a test."""


class NetworkExport(ExportedModel):
    """An export that scores rows with a network. `large_files` will also be held on its device."""

    def __init__(self, task: "NetworkTask", export: Export, large_files: Collection[str] = ()) -> None:
        super().__init__(task.job, export, task.fitted)
        self._task, tables = task, export.manifest.tables
        files = [*(table.file for table in tables.values()), *large_files]
        if held := export.held_tables:
            self.device: torch.device = next(next(iter(held.values())).buffers()).device
        else:
            self.device = _device_for(sum(export.file(name).stat().st_size for name in files))
        export.file(LAYERS)
        unread = {name: table for name, table in tables.items() if table.file not in held}
        self._stored_tables = open_tables(export.folder, unread, self.device)
        self._stored_tables |= {
            name: held[table.file] for name, table in tables.items() if table.file in held
        }
        self.network = _network_over(task, export.folder, self._stored_tables, self.device)
        self.targets = self.network.targets
        self.schema = pa.schema((target.qualify("score"), target.score_type) for target in self.targets)
        self._scoring = Query(
            task.parser("predict", export.input_tile),
            self.schema,
            partial(self._score, self.network),
            second=self._second,
        )

    def scoring(self) -> Query:
        return self._scoring

    def count_unknown(self, batch: Batch) -> UnknownCounts:
        return count_unknown(batch, self.network)

    @torch.inference_mode()
    def _score(self, network: Network, batch: Batch, columns: Any) -> Results:
        predictions = network.predictions(batch if self.device.type == "cpu" else batch.to(self.device))
        scored = zip(network.targets, predictions, strict=True)
        return None, pa.record_batch([x.to_column(scores.cpu(), batch) for x, scores in scored], self.schema)

    def _second(self) -> Answer | None:
        """A scorer with the same tables and a copy of the layers, which may keep state during a call."""
        if self.device.type != "cpu" or torch.get_num_threads() == 1:
            return None
        twin = self._task.create_network(self.network.lookups, self.device).eval()
        twin.id_maps = self.network.id_maps
        twin.head.load_state_dict(self.network.layer_state())
        return partial(self._score, twin)


def write_network(task: "NetworkTask", read: ReadTensors, folder: Path) -> dict[str, Any]:
    """Write the weights, one table at a time, and give their entries for the manifest."""
    form, cpu, tables = task.job.export, torch.device("cpu"), {}
    (folder / "tables").mkdir()
    for index, table in enumerate(task.layout.tables):
        file = f"tables/{index}.safetensors"
        save_tensors(narrowed(table, read(table.key.__eq__)[table.key], form.tables), folder / file)
        tables[table.name] = ExportedTable(
            file=file, dim=table.dim, first_order=table.first_order, precision=form.tables
        )
    layers = read(lambda name: name.startswith(LAYER_PREFIXES))
    task.create_network(nn.Identity(), cpu).load_layer_state(layers, "checkpoint")
    save_tensors(layers, folder / LAYERS)
    if not form.network:
        return {"tables": tables}
    network = open_network(task, folder, tables, cpu)
    return {
        "tables": tables,
        "network": write_portable(task, network, open_tables(folder, tables, cpu), folder),
    }


def open_tables(
    folder: Path, tables: Mapping[str, ExportedTable], device: torch.device
) -> dict[str, StoredTable]:
    """On a CPU, the files are mapped rather than read."""
    return {name: StoredTable(load_file(folder / table.file)).to(device) for name, table in tables.items()}


def open_network(
    task: "NetworkTask", folder: Path, tables: Mapping[str, ExportedTable], device: torch.device
) -> Network:
    """Build the network of an export, and load its weights from the export's folder."""
    return _network_over(task, folder, open_tables(folder, tables, device), device)


def _network_over(
    task: "NetworkTask", folder: Path, tables: Mapping[str, StoredTable], device: torch.device
) -> Network:
    if any(table.name not in tables for table in task.layout.tables):
        raise damaged(folder / MANIFEST)
    weights = {name: stored.for_lookups() for name, stored in tables.items()}
    network = task.create_network(PlainLookups(task.layout.tables, weights), device).eval()
    network.load_layer_state(load_file(folder / LAYERS), str(folder))
    return network


def _device_for(table_bytes: int) -> torch.device:
    device = local_device()
    if device.type == "cuda" and table_bytes > 0.8 * torch.cuda.mem_get_info(device)[0]:
        logger.info("The tables do not fit in the GPU's memory, so scoring runs on the CPU.")
        return torch.device("cpu")
    return device

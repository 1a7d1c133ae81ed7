"""A network in a form that can be traced, which a plugin writes as a file for other runtimes."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from rec.embedding.plain_lookups import PlainLookups
from rec.errors import RecError
from rec.export.format import ExportedNetwork
from rec.export.precision import StoredTable, narrowed
from rec.features.spec import FeatureSpec
from rec.model.histories import are_at_odds
from rec.model.network import Network
from rec.parsing.batch import BASE_DATA_GROUP
from rec.parsing.collate import Collator
from rec.parsing.containers import Lists

if TYPE_CHECKING:
    from rec.task.network import NetworkTask

_TRIAL_ROWS = 64


class PortableNetwork(nn.Module):
    """A ranking model and its tables as one module, which maps the tensors of `DataParser.parse` to scores.

    It uses only torch's own operators, so that the hook `rec_write_network` can trace it.
    """

    specs: list[FeatureSpec]
    """The features that the model uses."""
    inputs: list[str]
    """The names of the tensors that it takes."""
    outputs: list[str]
    """The names of the scores that it gives."""
    table_rows: dict[str, int]
    """For each feature that has ids, the number of rows in its table."""
    history_features: set[str]
    """The sequences that encoders read. Those of one history must be equally long in each row."""

    def __init__(self, network: Network, tables: Mapping[str, StoredTable]) -> None:
        super().__init__()
        self.head, layout = network.head, network.head.layout
        self.tables = nn.ModuleList(tables[table.name] for table in layout.tables)
        self.specs = [spec for spec in layout.specs.values() if spec.name not in layout.unused]
        self.inputs = [f"{spec.name}.{part}" for spec in self.specs for part in _parts_of(spec)]
        self.outputs = [target.qualify("score") for target in network.targets]
        self.table_rows = {
            spec.name: min(table.rows, tables[table.name].shape[0])
            for table in layout.tables
            for spec in table.features
        }
        self.history_features = {name for sequence in layout.sequences.values() for name in sequence.history}
        self._collator = Collator(self.specs, {}, None)
        self._predictions = network.predictions
        self.eval().requires_grad_(False)

    def forward(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """The scores of one row or more."""
        batch, looked_up = self._collator.collate_apart(tensors), {}
        for table, stored in zip(self.head.layout.tables, self.tables, strict=True):
            for spec in table.features:
                ids = batch.sparse_features[BASE_DATA_GROUP][spec.name]
                # ONNX would count a negative id from the table's end. One past the end is an error.
                rows = ids.values().masked_fill(ids.values() < 0, table.rows)
                looked_up[spec.name] = Lists(stored(rows), lengths=ids.lengths())
        outputs = self.head(batch, [looked_up]).per_target
        return {
            name: self._nan_if_histories_differ(target.predictions(output), tensors)
            for name, target, output in zip(self.outputs, self.head.targets, outputs, strict=True)
        }

    def usual_scores(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The scores that `rec predict` gives for the same tensors. The written file must match them."""
        return dict(zip(self.outputs, self._predictions(self._collator.collate(tensors)), strict=True))

    def _nan_if_histories_differ(self, scores: Tensor, tensors: Mapping[str, Tensor]) -> Tensor:
        """A graph cannot raise the error that `Embedded.history` does."""
        layout = self.head.layout
        for sequence in layout.sequences.values():
            lead = tensors[f"{layout.lead_of(sequence.history)}.lengths"]
            for name in sequence.history:
                at_odds = are_at_odds(lead, tensors[f"{name}.lengths"])
                scores = scores.masked_fill(at_odds.sum() > 0, torch.nan)
        return scores


def _parts_of(spec: FeatureSpec) -> list[str]:
    """The suffixes under which `DataParser.parse` gives a feature."""
    has_ids = spec.embedding is not None
    present = {
        "values": True,
        "lengths": has_ids or spec.is_sequence,
        "weights": has_ids and spec.is_weighted,
        "key_lengths": has_ids and spec.is_sequence and spec.value_dim != 1,
    }
    return [part for part, is_present in present.items() if is_present]


def try_portable(task: "NetworkTask") -> None:
    """Before training, write the job's network with small random tables, and throw it away."""
    if not (job := task.job).export.network:
        return
    layout = task.layout
    with torch.random.fork_rng(devices=[]), tempfile.TemporaryDirectory() as folder:
        torch.manual_seed(0)
        tables = {
            table.name: StoredTable(narrowed(table, 10 * table.draw(_TRIAL_ROWS, ""), job.export.tables))
            for table in layout.tables
        }
        weights = {name: table(torch.arange(_TRIAL_ROWS)) for name, table in tables.items()}
        network = task.create_network(PlainLookups(layout.tables, weights), torch.device("cpu"))
        write_portable(task, network, tables, Path(folder))


def write_portable(
    task: "NetworkTask", network: Network, tables: Mapping[str, StoredTable], folder: Path
) -> ExportedNetwork:
    job = task.job
    for name in network.id_maps.by_table:
        what = f"a portable network cannot hold the zero-collision table {name!r}"
        raise RecError(what, where="export.network", remedy="Remove it, or use a vocabulary.")
    portable, file = PortableNetwork(network, tables), f"network.{job.export.network}"
    if not job.registry.hooks().rec_write_network(job=job, network=portable, file=folder / file):
        what = f"no installed package writes a network as {job.export.network}"
        package = "'rec-core[onnx]'" if job.export.network == "onnx" else "rec-serve"
        raise RecError(what, where="export.network", remedy=f"Run `pip install {package}`.")
    return ExportedNetwork(file=file, inputs=portable.inputs, outputs=portable.outputs)

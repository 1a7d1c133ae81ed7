"""A network as one graph of torch's own operators, for any number of rows and ids."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torchrec import JaggedTensor, KeyedTensor

from rec.export.open_sizes import open_sizes
from rec.export.precision import StoredTable
from rec.export.signature import used_specs
from rec.model.embedded import Embedded
from rec.model.histories import are_at_odds
from rec.model.network import Head
from rec.parsing.batch import BASE_DATA_GROUP, Batch


def trace(head: Head, tables: Mapping[str, StoredTable], example: dict[str, Tensor]) -> ExportedProgram:
    sizes = {name: {0: Dim.DYNAMIC} for name in example}
    scorer = _Scorer(head, tables).eval().requires_grad_(False)
    program = torch.export.export(scorer, (example,), dynamic_shapes=(sizes,))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It quotes source files, with their paths.
    return program


class _Scorer(nn.Module):
    """From the parser's tensors to each task's scores."""

    def __init__(self, head: Head, tables: Mapping[str, StoredTable]) -> None:
        super().__init__()
        self.model, self._layout, self._tasks = head.model, head.layout, head.tasks
        self.losses, self.label_scales = head.losses, head.label_scales
        self.tables = nn.ModuleList(tables[table.name] for table in head.layout.tables)

    def forward(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        with open_sizes():
            batch, ids = self._gather(tensors)
            looked_up = {
                spec.name: JaggedTensor(stored(ids[spec.name].values()), lengths=ids[spec.name].lengths())
                for table, stored in zip(self._layout.tables, self.tables, strict=True)
                for spec in table.features
            }
            features = Embedded(self._layout, batch, [looked_up], self.model.sequence_encoders)
            outputs = self.model.predict(features)
            scores = {}
            for task, output in zip(
                self._tasks, [outputs] if isinstance(outputs, Tensor) else outputs, strict=True
            ):
                score = task.predictions(output.reshape(batch.size, task.loss.outputs).float())
                scores[task.qualify("score")] = self._spoiled_by_unequal_histories(score, tensors)
            return scores

    def _gather(self, tensors: Mapping[str, Tensor]) -> tuple[Batch, dict[str, JaggedTensor]]:
        """What `Collator` does, but each feature's ids stay apart."""
        specs, ids = used_specs(self._layout), {}
        per_row = [tensors.get(f"{spec.name}.lengths", tensors[f"{spec.name}.values"]) for spec in specs]
        batch = Batch(size=per_row[0].shape[0])
        for spec, lengths in zip(specs, per_row, strict=True):
            torch._check(lengths.shape[0] == batch.size)
            name, values = spec.name, tensors[f"{spec.name}.values"]
            if spec.embedding:
                if (key_lengths := tensors.get(f"{name}.key_lengths")) is not None:
                    batch.sequence_key_lengths[name] = JaggedTensor(key_lengths, lengths=lengths)
                # ONNX would count a negative id from the table's end. One past the end is an error.
                values = values.masked_fill(values < 0, spec.embedding.rows)
                ids[name] = JaggedTensor(values, tensors.get(f"{name}.weights"), lengths)
            elif spec.is_sequence:
                batch.sequence_dense_features[name] = JaggedTensor(values, lengths=lengths)
            else:
                batch.dense_features[name] = KeyedTensor([name], [spec.value_dim], values)
        batch.sparse_features[BASE_DATA_GROUP] = ids
        return batch, ids

    def _spoiled_by_unequal_histories(self, scores: Tensor, tensors: Mapping[str, Tensor]) -> Tensor:
        """A graph cannot raise the error that `Embedded.history` does."""
        for sequence in self._layout.sequences.values():
            lead = tensors[f"{self._layout.lead_of(sequence.history)}.lengths"]
            for name in sequence.history:
                at_odds = are_at_odds(lead, tensors[f"{name}.lengths"])
                scores = scores.masked_fill(at_odds.sum() > 0, torch.nan)
        return scores

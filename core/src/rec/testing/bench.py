"""A model with small tables and a few rows around it, and no trainer."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa
import torch
from torch import Tensor

from rec.embedding.plain_lookups import PlainLookups
from rec.features.engine.wiring import Side
from rec.model.base import BaseModel, MultiTaskRank
from rec.model.embedded import Embedded
from rec.model.layout import Layout
from rec.model.loss import AuxiliaryOutputs
from rec.model.match import MatchModel
from rec.parsing.batch import Batch
from rec.parsing.parser import DataParser

_IDS = {"type": "id", "num_buckets": 8, "embedding_dim": 8}
_FEATURES: list[Mapping[str, Any]] = [
    {"name": "user", **_IDS},
    {"name": "item", **_IDS},
    {"name": "tags", **_IDS},
    {"name": "price", "type": "raw"},
    {"name": "history", "sequence_length": 4, "embedding_name": "item", **_IDS},
]
_ON_REQUEST: list[Mapping[str, Any]] = [
    {"name": "candidates", "expression": "item", "sequence_delim": ";", "embedding_name": "item", **_IDS},
    {"name": "numbers", "type": "raw", "expression": "history", "sequence_length": 4},
]
"""A model has these only if it reads them by name."""
ROWS = pa.table(
    {
        "user": [0, 1, 2, 3, 4, None],
        "item": [0, 1, 2, 3, 4, 5],
        "tags": [[1], [2, 3], [], [4], [5, 6, 7], []],
        "price": [0.5, -1.0, 2.0, 0.25, -0.5, None],
        "history": [[1, 2, 3], [2], [3, 4, 5, 6], [4, 0], [7, 6], []],
    }
)
"""The last row has nothing but its item."""


class Bench:
    def __init__(self, config: Any, feature_groups: Mapping[str, Sequence[str]], outputs: int) -> None:
        self.config, self.outputs = config, outputs
        self.is_match = issubclass(config.component, MatchModel)
        named = config.component.reads(config)
        self._parser = DataParser.from_config([*_FEATURES, *(x for x in _ON_REQUEST if x["name"] in named)])
        sides: dict[str, Side] = {x.name: "item" if x.name == "item" else "user" for x in self._parser.specs}
        self.layout = Layout(
            self._parser.specs,
            config.component.groups(config),
            feature_groups,
            outputs,
            config.sequences,
            sides if self.is_match else None,
            (getattr(config, "history", None) or ()) if self.is_match else (),
            config.component.item_groups if self.is_match else (),
            named,
        )
        self.tables = {
            table.name: (0.3 * torch.randn(table.rows, table.width)).requires_grad_()
            for table in self.layout.tables
        }
        self._lookups = PlainLookups(self.layout.tables, self.tables)
        self.batch = self.parse(ROWS)

    def new_model(self) -> BaseModel:
        sizes: list[Any] = [] if self.is_match else [self.outputs]
        if issubclass(self.config.component, MultiTaskRank):
            sizes = [{task.name: self.outputs for task in self.config.tasks}]
        model: BaseModel = self.config.component(self.config, self.layout, *sizes)
        return model

    def parse(self, rows: pa.Table) -> Batch:
        return self._parser.to_batch(self._parser.parse(rows))

    def embed(self, model: BaseModel, batch: Batch) -> Embedded:
        return Embedded(self.layout, batch, self._lookups(batch), model)

    def predict(self, model: BaseModel, batch: Batch | None = None) -> list[Tensor]:
        """Each task's outputs, or the users' vectors and the items'."""
        outputs = model.predict(self.embed(model, batch or self.batch))
        tensors = [outputs] if isinstance(outputs, Tensor) else outputs
        return [each.unsqueeze(1) if each.ndim == 1 else each for each in tensors]

    def loss_terms(self, model: BaseModel) -> Mapping[str, Tensor]:
        """The model's extra terms. Any label that it asks for is 0 and 1 in turn, and any weight is 1."""
        labels, ones = torch.arange(ROWS.num_rows) % 2, torch.ones(ROWS.num_rows)
        batch = replace(
            self.batch, labels=defaultdict(lambda: labels), sample_weights=defaultdict(lambda: ones)
        )
        features = self.embed(model, batch)
        terms = model.loss_terms(features.with_labels(), model.predict(features))
        return {
            name: (term.outputs - labels.unsqueeze(1)).square().mean(dim=1)
            if isinstance(term, AuxiliaryOutputs)
            else term
            for name, term in terms.items()
        }

"""The work of the built-in engine for one feature."""

from collections.abc import Sequence

import numpy as np

from rec.columns.ragged import Ragged, ones
from rec.columns.rows import RowCells, computed
from rec.columns.values import Values
from rec.errors import RecError
from rec.features.base import BaseFeature
from rec.features.engine.decoder import Decoder
from rec.features.engine.encoder import Encoder
from rec.features.engine.wiring import Source
from rec.features.engine.workspace import Workspace, common_rows
from rec.features.weights import with_weights, without_weights


class Decode:
    """Reads a column that is already encoded."""

    def __init__(self, feature: BaseFeature, multival_sep: str) -> None:
        self._config = feature.config
        self.decoder = Decoder(feature, multival_sep)

    def run(self, workspace: Workspace) -> tuple[RowCells, int]:
        mask = workspace.mask if self._config.use_mask else None
        return self.decoder.decode(workspace.column(self._config.name), mask), 0


class Generate:
    """Runs the operator, or unless `operates` reads its output from a column, and encodes the result."""

    def __init__(
        self, feature: BaseFeature, sources: Sequence[Source], *, operates: bool, training: bool
    ) -> None:
        self.encoder = Encoder(feature, normalize=operates, training=training)
        self._feature = feature
        self._sources = sources
        self._operates = operates
        self._masked_input = next((i for i in range(len(sources)) if i not in feature.map_inputs), 0)

    def run(self, workspace: Workspace) -> tuple[RowCells, int]:
        """Its finished cells, and how many ids were outside the table."""
        values, items = self.operate(workspace)
        cells, strays = self.encoder.encode(values)
        if self.encoder.counts_unknown and (unknown := self.encoder.count_unknown(values)):
            workspace.unknown[self._feature.config.name] = unknown
        if self._feature.items_from_values:
            return RowCells(Ragged(cells.values, ones(len(cells.values))), cells.lengths), strays
        return RowCells(cells, items), strays

    def operate(self, workspace: Workspace) -> RowCells:
        """What the operator gives."""
        inputs = [workspace.read(source) for source in self._sources]
        if workspace.mask is not None and self._feature.config.use_mask:
            inputs[self._masked_input] = inputs[self._masked_input].nulled(workspace.mask)
        if len(inputs) == 1 and inputs[0].items is None:
            return RowCells(self._compute([inputs[0].cells]))
        rows = common_rows([given.rows for given in inputs])
        result = computed(inputs, rows, self._compute)
        if result.items is None or not self._feature.keeps_missing:
            return result
        # An empty history was given one empty item, which only a default can fill.
        counts = [np.broadcast_to(given.items, rows) for given in inputs if given.items is not None]
        is_empty = np.maximum.reduce(counts) == 0
        return result.nulled(is_empty) if is_empty.any() else result

    def _compute(self, inputs: list[Ragged[Values]]) -> Ragged[Values]:
        feature = self._feature
        if not self._operates:
            return with_weights(inputs[0]) if feature.is_weighted else without_weights(inputs[0])
        result = feature.compute(*inputs)
        if len(result) != len(inputs[0]):
            raise RecError(f"{type(feature).__name__} gave {len(result)} cells for {len(inputs[0])}")
        if not feature.is_weighted:
            return result if result.paired is None else Ragged(result.values, result.lengths)
        if result.paired is None:
            raise RecError(f"{type(feature).__name__} is weighted, but gave no weights")
        return result

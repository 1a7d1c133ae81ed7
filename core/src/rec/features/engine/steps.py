"""The built-in engine's work for each feature, and the workspace that a batch's features share."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from threading import Lock
from typing import Any, TypeVar

import numpy as np

from rec.columns.column import ArrowColumn, Column, shortened
from rec.columns.limits import MAX_VALUES_PER_BATCH, check_size, most_values_in_all
from rec.columns.ragged import Ragged, ones, sum_runs
from rec.columns.rows import RowCells, computed
from rec.columns.text import Mask, Text
from rec.columns.values import Conventions, Values
from rec.errors import RecError
from rec.features.base import BaseFeature
from rec.features.engine.decoder import Decoder
from rec.features.engine.encoder import Encoder
from rec.features.engine.wiring import Operand
from rec.features.operators.pairs import with_weights, without_weights

T = TypeVar("T")


class Workspace:
    """The inputs and outputs of one batch. Names in `shared` have several readers, and are cut only once."""

    def __init__(
        self,
        columns: Mapping[str, ArrowColumn],
        mask: Mask | None,
        shared: Collection[str],
        conventions: Conventions,
    ) -> None:
        self.mask = mask
        self.outputs: dict[str, RowCells] = {}
        """By feature, its finished cells."""
        self.unknown: dict[str, int] = {}
        """See `Generated.unknown`."""
        self._columns = columns
        self._shared = shared
        self._conventions = conventions
        self._results: dict[Hashable, Any] = {}
        self._locks: dict[Hashable, Lock] = {}
        self._sizes: list[int] = []

    def count(self, output: RowCells) -> None:
        """Refuse a batch whose features are each within their limit, but are too much together."""
        self._sizes.append(len(output.cells.values))
        if (values := sum(self._sizes)) > MAX_VALUES_PER_BATCH:
            columns = self._columns.values()
            limit = most_values_in_all(max(map(len, columns)), sum(column.nbytes for column in columns))
            check_size(values, limit, "values, with the features before it,")

    def column(self, name: str) -> Column:
        if name not in self._shared:
            return Column.read(self._columns[name], self._conventions)
        return self._once(name, lambda: Column.read(self._columns[name], self._conventions))

    def read(self, source: Operand) -> RowCells:
        if source.name not in self._shared:
            return self._cut(source)
        return self._once(source, lambda: self._cut(source))

    def _once(self, key: Hashable, work: Callable[[], T]) -> T:
        with self._locks.setdefault(key, Lock()):
            if key not in self._results:
                self._results[key] = work()
        result: T = self._results[key]
        return result

    def _cut(self, source: Operand) -> RowCells:
        if source.kind == "feature":
            return _cut_output(self.outputs[source.name], source)
        if source.kind == "const":
            column = Column.of_text(Text.of([source.name]))
        elif (array := shortened(self._columns[source.name], source.limit)) is not self._columns[source.name]:
            column = Column.read(array, self._conventions)
        else:
            column = self.column(source.name)
        if source.delimiter:
            return column.sequences(source.delimiter, source.separator, gaps=source.gaps, limit=source.limit)
        return RowCells(column.cells(source.separator, gaps=source.gaps))


def common_rows(counts: Collection[int]) -> int:
    """The size of a batch whose columns have these sizes. A single row stands for any number."""
    if len(sizes := set(counts) - {1}) > 1:
        raise RecError(f"its columns have {' and '.join(map(str, sorted(sizes)))} rows")
    return sizes.pop() if sizes else 1


def _cut_output(output: RowCells, source: Operand) -> RowCells:
    """Another feature's text is cut like a column's."""
    if not source.delimiter:
        return RowCells(_parts(output.merged(), source.separator).cells(None, gaps=source.gaps))
    if output.items is None:
        items = _parts(output.cells, source.delimiter)
        return items.sequences(source.delimiter, source.separator, gaps=source.gaps).head(source.limit)
    cells, lengths = output.head(source.limit)
    return RowCells(_parts(cells, source.separator).cells(None, gaps=source.gaps), lengths)


def _parts(cells: Ragged[Values], separator: str | None) -> Column:
    text = cells.values
    if separator and isinstance(text, Text) and cells.paired is None and text.may_hold(separator):
        parts, counts = text.split(separator)
        return Column.of_text(parts, sum_runs(counts, cells.lengths))
    return Column(cells.values, None, (cells.lengths,), cells.paired)


class Decode:
    """Reads a column that is already encoded."""

    def __init__(self, feature: BaseFeature, multival_sep: str) -> None:
        self._config = feature.config
        self.decoder = Decoder(feature, multival_sep)

    def run(self, workspace: Workspace) -> tuple[RowCells, int]:
        mask = workspace.mask if self._config.use_mask else None
        return self.decoder.decode(workspace.column(self._config.encoded_name), mask), 0


class Generate:
    """Runs the operator and encodes the result. Without `operates`, a column holds the operator's output."""

    def __init__(
        self, feature: BaseFeature, sources: Sequence[Operand], *, operates: bool, training: bool
    ) -> None:
        self.encoder = Encoder(feature, normalize=operates, training=training)
        self._feature = feature
        self._sources = sources
        self._operates = operates
        self._masked_input = next((i for i in range(len(sources)) if i not in feature.map_inputs), 0)

    def run(self, workspace: Workspace) -> tuple[RowCells, int]:
        """Give the feature's finished cells, and how many ids were outside the table."""
        values, items = self.operate(workspace)
        cells, out_of_range = self.encoder.encode(values)
        if self.encoder.counts_unknown and (unknown := self.encoder.count_unknown(values)):
            workspace.unknown[self._feature.config.name] = unknown
        if self._feature.items_from_values:
            return RowCells(Ragged(cells.values, ones(len(cells.values))), cells.lengths), out_of_range
        return RowCells(cells, items), out_of_range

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

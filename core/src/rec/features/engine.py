"""Runs a job's features over a batch of columns, in one of the fg modes."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rec.errors import RecError
from rec.features.base import BaseFeature
from rec.features.columns import ArrowColumn, Column
from rec.features.decoder import Decoder
from rec.features.encoder import Encoder
from rec.features.outputs import FeatureData, feature_data
from rec.features.ragged import Ragged
from rec.features.text import Lengths
from rec.features.values import Values

FG_MODES = ("dag", "normal", "bucketize", "none")


class Generated(NamedTuple):
    """An engine's result for one batch."""

    features: dict[str, FeatureData]
    """By name, in the job's order."""
    out_of_range: dict[str, int]
    """By feature, how many ids fell outside its table, where any did."""


class FeatureEngine:
    """Arrow columns in, numpy arrays out. It keeps no state, so threads may share it."""

    def __init__(
        self, features: Sequence[BaseFeature], *, fg_mode: str, multival_sep: str, training: bool
    ) -> None:
        self._steps: dict[str, _Step] = {}
        for feature in features:
            try:
                if fg_mode == "none":
                    step: _Step = _Decode(feature, multival_sep)
                else:
                    step = _Generate(feature, operate=fg_mode != "bucketize", training=training)
            except RecError as error:
                raise error.within(f"feature {feature.spec.name!r}") from None
            self._steps[feature.spec.name] = step
        self.columns = list(dict.fromkeys(name for step in self._steps.values() for name in step.columns))

    def run(self, columns: Mapping[str, ArrowColumn]) -> Generated:
        """`columns` holds at least `self.columns`, all of one length."""
        result = Generated({}, {})
        for name, step in self._steps.items():
            try:
                result.features[name], strays = step.run([Column.read(columns[key]) for key in step.columns])
            except RecError as error:
                raise error.within(
                    f"feature {name!r}, column {' or '.join(map(repr, step.columns))}"
                ) from None
            if strays:
                result.out_of_range[name] = strays
        return result


class _Step(ABC):
    """The work for one feature."""

    columns: list[str]

    @abstractmethod
    def run(self, columns: list[Column]) -> tuple[FeatureData, int]:
        """Its output, and how many ids were outside the table."""


class _Decode(_Step):
    def __init__(self, feature: BaseFeature, multival_sep: str) -> None:
        self.columns = [feature.spec.name]
        self._decoder = Decoder(feature, multival_sep)

    def run(self, columns: list[Column]) -> tuple[FeatureData, int]:
        return self._decoder.decode(columns[0]), 0


class _Generate(_Step):
    """Runs the operator, or unless `operate` reads its output from a column, and encodes the result."""

    def __init__(self, feature: BaseFeature, *, operate: bool, training: bool) -> None:
        self.columns = [source.column for source in feature.inputs] if operate else [feature.spec.name]
        self._holds_items = (
            [source in feature.sequence_inputs for source in feature.inputs] if operate else [True]
        )
        self._feature = feature
        self._operate = operate
        self._separator = feature.separator
        self._encoder = Encoder(feature, normalize=operate, training=training)

    def run(self, columns: list[Column]) -> tuple[FeatureData, int]:
        spec, items = self._feature.spec, None
        if spec.is_sequence:
            inputs, items = self._item_cells(columns)
        else:
            inputs = [column.cells(self._separator) for column in columns]
        values = self._feature.compute(*inputs) if self._operate else inputs[0]
        if len(values) != len(inputs[0]):
            raise RecError(f"{type(self._feature).__name__} gave {len(values)} cells for {len(inputs[0])}")
        cells, strays = self._encoder.encode(values)
        return feature_data(spec, cells, items), strays

    def _item_cells(self, columns: list[Column]) -> tuple[list[Ragged[Values]], Lengths]:
        """Each input as a cell for each item, and the items per row."""
        sequences = {i: self._sequence(column) for i, column in enumerate(columns) if self._holds_items[i]}
        items, *others = (lengths for _, lengths in sequences.values())
        if not all(np.array_equal(items, lengths) for lengths in others):
            raise RecError("a row's sequences differ in length", remedy="Give each the same number of items.")
        return [
            sequences[i][0]
            if i in sequences
            else column.cells(self._separator).take(np.repeat(np.arange(len(items)), items))
            for i, column in enumerate(columns)
        ], items

    def _sequence(self, column: Column) -> tuple[Ragged[Values], Lengths]:
        config = self._feature.config
        cells, items = column.sequences(config.sequence_delim or ";", self._separator).head(
            config.sequence_length
        )
        # A row with no item gets one empty item, which will take the default.
        rows = Ragged(cells.lengths, items).fill(np.zeros(1, np.int32))
        return Ragged(cells.values, rows.values), rows.lengths

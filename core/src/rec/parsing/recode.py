"""Generated features as Arrow columns that `fg_mode: none` or `bucketize` reads back."""

from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rec.columns.ragged import Ragged, ones
from rec.columns.text import Lengths, Text, offsets_of
from rec.columns.values import Numbers, Values
from rec.errors import RecError
from rec.features.base import BaseFeature
from rec.features.engine.base import Cells, DenseData, FeatureData, SequenceDenseData, SequenceSparseData
from rec.parsing.parser import DataParser

Target = Literal["none", "bucketize"]


class Recoder:
    """Makes a column for each feature. Its type follows from the feature alone, so batches agree."""

    def __init__(self, parser: DataParser, target: Target, *, multival_sep: str, as_text: bool) -> None:
        """`as_text` joins lists with the separators that reading splits at, for a sink that has no lists."""
        self._parser, self._target, self._multival_sep, self._as_text = parser, target, multival_sep, as_text
        by_name = {feature.spec.name: feature for feature in parser.features}
        self._features = {spec.name: by_name[spec.name] for spec in parser.specs}

    def recode(self, rows: pa.RecordBatch) -> dict[str, pa.Array]:
        columns = {name: rows[name] for name in self._parser.engine.columns}
        if self._target == "none":
            generated = self._parser.engine.run(columns).features
            results = {name: _cells_of(data) for name, data in generated.items()}
            # The run that reads these features fits their scaling, and needs their full precision.
            scalable = [name for name, feature in self._features.items() if feature.is_scalable]
            results.update(self._parser.engine.unscaled(columns, scalable))
        else:
            results = dict(self._parser.engine.operate(columns))
        recoded: dict[str, pa.Array] = {}
        for name, feature in self._features.items():
            try:
                column = self._column(feature, *results[name])
            except RecError as error:
                raise error.within(f"feature {name!r}") from None
            # A feature that reads only constants has one row.
            column = column if len(column) == len(rows) else column.take(np.zeros(len(rows), np.int64))
            shared = recoded.setdefault(feature.config.encoded_name, column)
            if shared is not column and not shared.equals(column):
                what = "it gives other values than the feature whose encoded column it shares"
                raise RecError(what, where=f"feature {name!r}", remedy="Remove encoded_column.")
        return recoded

    def _column(self, feature: BaseFeature, cells: Ragged[Values], items: Lengths | None) -> pa.Array:
        values = self._values(feature, cells)
        if feature.spec.value_dim == 1 and not feature.spec.is_weighted and not feature.spec.is_sequence:
            if cells.lengths.max(initial=0) <= 1:
                return values.take(pa.array(cells.offsets[:-1], mask=cells.lengths == 0))
            raise RecError("a cell has several values, and value_dim is 1", remedy="Set value_dim: 0.")
        separator = self._multival_sep if self._target == "none" else feature.config.separator
        column = self._nested(values, cells.lengths, separator)
        if items is None:
            return column
        if self._as_text and feature.keeps_missing:  # A lone empty item would read as an empty history.
            column = pc.if_else(pc.equal(column, ""), "nan" if feature.gives_numbers else separator, column)
        return self._nested(column, items, feature.config.sequence_delim or ";")

    def _values(self, feature: BaseFeature, cells: Ragged[Values]) -> pa.Array:
        values = _to_arrow(cells.values)
        if self._target == "bucketize":
            values = values.cast(pa.float64() if feature.gives_numbers else pa.string(), safe=False)
        if feature.spec.is_weighted and cells.paired is not None:
            return pc.binary_join_element_wise(
                values.cast(pa.string()), _to_arrow(cells.paired).cast(pa.string()), ":"
            )
        return values

    def _nested(self, values: pa.Array, lengths: Lengths, separator: str) -> pa.Array:
        offsets = offsets_of(lengths).astype(np.int32)
        if not self._as_text:
            return pa.ListArray.from_arrays(offsets, values)
        text = values.cast(pa.string())
        if separator == "[]":
            return pc.binary_join_element_wise("[", self._nested(text, lengths, ","), "]", "")
        if (clash := pc.index(pc.match_substring(text, separator), True).as_py()) >= 0:
            raise RecError(
                f"{text[clash].as_py()!r} holds the separator {separator!r}",
                remedy="Choose another separator, or write a format that has lists, such as Parquet.",
            )
        return pc.binary_join(pa.ListArray.from_arrays(offsets, text), separator)


def _cells_of(data: FeatureData) -> Cells:
    if isinstance(data, DenseData | SequenceDenseData):
        count, width = data.values.shape
        vectors: Ragged[Numbers] = Ragged(data.values.ravel(), np.full(count, width, np.int32))
        return vectors.to_vectors(), getattr(data, "lengths", None)
    if isinstance(data, SequenceSparseData):
        per_item = ones(len(data.values)) if data.key_lengths is None else data.key_lengths
        return Ragged(data.values, per_item), data.lengths
    return Ragged(data.values, data.lengths, data.weights), None


def _to_arrow(values: Values) -> pa.Array:
    if not isinstance(values, Text):
        return pa.array(values)
    try:
        return values.to_arrow().cast(pa.string())
    except pa.ArrowInvalid:
        raise RecError("a value is not UTF-8 text", remedy="Encode it to ids, with --to none.") from None

"""The values that features have in some rows, before their defaults and bucketizers."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa

from rec.columns.column import Column
from rec.columns.ragged import Ragged
from rec.columns.text import offsets_of
from rec.columns.values import Values, as_float32, as_integers, as_numbers, as_text
from rec.errors import RecError
from rec.features.base import BaseFeature
from rec.features.engine.builtin import BuiltinEngine
from rec.features.engine.encoder import IdRange
from rec.features.operators.pairs import with_weights
from rec.loading.config import EncodingConfig


@dataclass(frozen=True)
class FeatureRows:
    """Some rows of one source, and the fitted features that read them. Rows are read only on demand."""

    features: Sequence[BaseFeature]
    read: Callable[[list[str]], Iterable[pa.RecordBatch]]
    """Given the names of columns, it reads the rows."""
    training: bool = False
    """Whether these are training rows, in which an id outside its table is an error."""

    def values(self, data: EncodingConfig) -> Iterator[dict[str, pa.LargeListArray]]:
        """For each batch and each feature that is not a stub, the list of its values in each row.

        `data` is the job's block. A row that would take the default has an empty list. Values are float32
        numbers, int64 ids or the bytes of text, and are equal where the feature treats them as one, as it
        does `42` and `42.0`.
        """
        values = FeatureValues(self.features, data, training=self.training)
        yield from map(values, self.read(values.columns))


class FeatureValues:
    """Gives the lists of `FeatureRows.values` for one batch."""

    def __init__(
        self, features: Sequence[BaseFeature], data: EncodingConfig, *, training: bool = False
    ) -> None:
        self._features = {feature.config.name: feature for feature in features}
        separator = data.fg_encoded_multival_sep
        self._engine = BuiltinEngine(
            None, features, fg_mode=data.fg_mode, multival_sep=separator, training=training, threads=1
        )
        self.columns = self._engine.columns

    def __call__(self, rows: pa.RecordBatch | pa.Table) -> dict[str, pa.LargeListArray]:
        engine, lists, is_encoded = self._engine, {}, self._engine.fg_mode == "none"
        operated = {} if is_encoded else engine.operate({name: rows[name] for name in engine.columns})
        for name in (spec.name for spec in engine.specs):
            try:
                feature = self._features[name]
                cells = (
                    _encoded_cells(feature, rows[feature.config.encoded_name], engine.multival_sep)
                    if is_encoded
                    else operated[name].broadcast(len(rows)).merged()
                )
                values = _comparable(feature, cells.values, is_encoded, engine.training)
            except RecError as error:
                raise error.within(f"feature {name!r}") from None
            lists[name] = pa.LargeListArray.from_arrays(offsets_of(cells.lengths), values)
        return lists


def _encoded_cells(feature: BaseFeature, array: pa.Array, separator: str) -> Ragged[Values]:
    column = Column.read(array, feature.conventions)
    if feature.spec.is_sequence:
        return column.sequences(feature.config.sequence_delim or ";", separator).merged()
    return with_weights(column.cells(separator)) if feature.spec.is_weighted else column.cells(separator)


def _comparable(feature: BaseFeature, values: Values, is_encoded: bool, training: bool) -> pa.Array:
    """The values in a form in which two are equal exactly if the feature treats them as one."""
    bucketizer = feature.bucketizer
    if bucketizer and (is_encoded or not bucketizer.is_bounded):
        ids = as_integers(values) if is_encoded else bucketizer(values)
        IdRange.of(feature, training=training, is_encoded=is_encoded).confine(ids, values)
        return pa.array(ids)
    if feature.gives_numbers:
        return pa.array(as_float32(as_numbers(values)))
    return as_text(values, feature.conventions).to_arrow()

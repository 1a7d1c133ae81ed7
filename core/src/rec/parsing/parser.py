"""From Arrow columns to tensors, and from tensors to a batch."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from copy import copy
from typing import Annotated, Any, Literal, Self, TypeAlias

import numpy as np
import pyarrow as pa
import torch

from rec.columns.column import ArrowColumn
from rec.columns.values import Numbers
from rec.config.base import Component, ComponentConfig, Config, validate
from rec.errors import RecError, suggest
from rec.features.config import Conventions
from rec.features.engine.base import FG_MODES, BaseEngine, conventions_of
from rec.features.engine.encoder import IdRange
from rec.features.engine.wiring import number_columns
from rec.features.fitting.fit import Fitted
from rec.features.graph import build_features
from rec.features.spec import FeatureSpec
from rec.parsing.batch import Batch
from rec.parsing.collate import TILE_SIZE, Collator, spread
from rec.parsing.labels import LabelRange, named_labels, read_labels, read_weights
from rec.plugins.registry import Plugins

Columns: TypeAlias = Mapping[str, ArrowColumn] | pa.RecordBatch | pa.Table
"""The raw columns that a parser takes: an Arrow table, a record batch, or arrays by name."""

SAMPLE_MASK = "__sample_mask__"
"""A boolean column that, where present, marks the rows whose `use_mask` features take their default."""
SAMPLE_SEED = "__sample_seed__"
"""A column that, where present, seeds the batch's draws."""


class _Components(Config):
    features: list[Annotated[Any, Component("rec.features")]] = []
    fg_engine: Annotated[Any, Component("rec.fg_engines")] = "builtin"


class DataParser:
    """Turns raw Arrow columns into a model's input, in training, evaluation and serving.

    `parse` generates the features as named tensors, and `to_batch` gathers them into a `Batch`. Several
    threads may share one parser.

    Examples:
        >>> import pyarrow as pa
        >>> import rec
        >>> parser = rec.DataParser.from_config([{"name": "tags", "type": "id", "num_buckets": 10}])
        >>> tensors = parser.parse(pa.table({"tags": [[3, 5], [7]]}))
        >>> tensors["tags.values"].tolist(), tensors["tags.lengths"].tolist()
        ([3, 5, 7], [2, 1])
    """

    takes_seed = False
    """Whether it draws at random, and so wants `SAMPLE_SEED`."""

    def __init__(
        self,
        features: Sequence[ComponentConfig],
        *,
        conventions: Conventions | None = None,
        fg_mode: str = "dag",
        fg_engine: ComponentConfig | None = None,
        fg_threads: int = 1,
        fg_encoded_multival_sep: str = "\x03",
        fitted: Fitted | None = None,
        input_tile: Literal[2, 3] | None = None,
        label_fields: Sequence[str] = (),
        label_ranges: Mapping[str, LabelRange] | None = None,
        label_values: Mapping[str, Mapping[str, float]] | None = None,
        sample_weight_fields: Sequence[str] = (),
        training: bool = True,
    ) -> None:
        """Unless `training`, an id outside its table takes the row for unknown values and is counted.

        By default, `conventions` are those that the engine implies, or else `rec`.

        With `input_tile`, a user's one row stays one row in the batch: that of dense features with 2, and
        that of sparse ones too with 3.
        """
        fg_mode = fg_mode.lower().removeprefix("fg_")
        if fg_mode not in FG_MODES:
            raise RecError(f"{fg_mode!r} is not a mode", where="fg_mode", remedy=suggest(fg_mode, FG_MODES))
        if len(fg_encoded_multival_sep) != 1:
            raise RecError(
                f"{fg_encoded_multival_sep!r} is not one character", where="fg_encoded_multival_sep"
            )
        if input_tile not in (None, 2, 3):
            raise RecError(
                f"{input_tile!r} is not a kind of tiling", where="input_tile", remedy="Use 2 or 3."
            )
        fg_engine = fg_engine or validate(_Components, {}, Plugins()).fg_engine
        self.conventions = conventions_of(fg_engine, conventions)
        self.features = build_features(features, fitted, self.conventions)
        self.engine: BaseEngine = fg_engine.component(
            fg_engine,
            self.features,
            fg_mode=fg_mode,
            multival_sep=fg_encoded_multival_sep,
            training=training,
            threads=fg_threads,
        )
        self.specs = list(self.engine.specs)
        self._separator = fg_encoded_multival_sep
        self._input_tile = input_tile
        # Encoded ids are parsed as they stand, and are checked against their tables only in `to_batch`.
        unchecked = {
            feature.spec.name: IdRange.of(feature, training=training, is_encoded=True)
            for feature in self.features
            if feature.bucketizer and fg_mode == "none"
        }
        self._collator = Collator(self.specs, unchecked, input_tile)
        self.columns, self.text_columns = list(self.engine.columns), {*self.engine.columns}
        self.number_columns = number_columns(self.features, fg_mode)
        self._use_labels(label_fields, label_ranges, label_values, sample_weight_fields)

    def with_labels(
        self,
        label_fields: Sequence[str] = (),
        label_ranges: Mapping[str, LabelRange] | None = None,
        label_values: Mapping[str, Mapping[str, float]] | None = None,
        sample_weight_fields: Sequence[str] = (),
    ) -> Self:
        """A copy of a parser without labels, which reads these labels and weights too."""
        other = copy(self)
        other._use_labels(label_fields, label_ranges, label_values, sample_weight_fields)
        return other

    def _use_labels(
        self,
        label_fields: Sequence[str],
        label_ranges: Mapping[str, LabelRange] | None,
        label_values: Mapping[str, Mapping[str, float]] | None,
        sample_weight_fields: Sequence[str],
    ) -> None:
        self.label_fields = list(label_fields)
        self.sample_weight_fields = list(sample_weight_fields)
        self._label_ranges, self._label_values = label_ranges or {}, label_values or {}
        check_specs(self.specs, self.label_fields, self.engine.columns)
        self.columns = list(dict.fromkeys([*self.columns, *label_fields, *sample_weight_fields]))
        self.text_columns = {*self.text_columns, *self._label_values}
        if self._separator == ",":  # A label of `1,0` is then a list, not a decimal.
            self.text_columns.update(label_fields)
        self.number_columns = self.number_columns.difference(label_fields)
        self._collator = self._collator.with_labels(self.label_fields, self.sample_weight_fields)

    @classmethod
    def from_config(
        cls,
        features: Sequence[Mapping[str, Any]],
        *,
        fg_engine: str | Mapping[str, Any] = "builtin",
        **options: Any,
    ) -> "DataParser":
        """Build a parser from features and an engine in a job's form. `options` go to the constructor."""
        components = validate(_Components, {"features": features, "fg_engine": fg_engine}, Plugins())
        return cls(components.features, fg_engine=components.fg_engine, **options)

    def parse(self, columns: Columns) -> dict[str, torch.Tensor]:
        """Generate the features, as tensors named `<feature>.values`, `<feature>.lengths` and so on.

        Labels and weights keep the names of their columns. A column with one row gives its value to every
        row.
        """
        arrays, rows = self._select(columns)
        mask = np.asarray(arrays.pop(SAMPLE_MASK)) if SAMPLE_MASK in arrays else None
        generated = self.engine.run(arrays, mask)
        features, tile_size = spread(generated.features, self.specs, rows, self._input_tile)
        tensors = {
            f"{name}.{part}": _tensor(array)
            for name, data in features.items()
            for part, array in vars(data).items()
            if array is not None
        }
        if self._input_tile:
            tensors[TILE_SIZE] = torch.tensor(tile_size)
        for name, count in generated.out_of_range.items():
            tensors[f"{name}.out_of_range"] = torch.tensor(count)
        for name, count in generated.unknown.items():
            tensors[f"{name}.unknown"] = torch.tensor(count)
        for name in self.sample_weight_fields:
            try:
                tensors[name] = _tensor(read_weights(_in_full(arrays[name], rows), self.conventions))
            except RecError as error:
                raise error.within(f"sample weight column {name!r}") from None
        for name in self.label_fields:
            tensors |= self._parse_label(name, _in_full(arrays[name], rows))
        return tensors

    def to_batch(self, tensors: Mapping[str, torch.Tensor]) -> Batch:
        """Gather the tensors from `parse` into a `Batch`. Every id in the result is inside its table."""
        return self._collator.collate(tensors)

    def _parse_label(self, name: str, column: ArrowColumn) -> dict[str, torch.Tensor]:
        try:
            if name in self._label_values:
                column = named_labels(column, self._label_values[name], self.conventions)
            labels, lengths = read_labels(column, self._separator, self.conventions)
            if name in self._label_ranges:
                self._label_ranges[name].check(labels)
        except RecError as error:
            raise error.within(f"label column {name!r}") from None
        if lengths is None:
            return {name: _tensor(labels)}
        return {f"{name}.values": _tensor(labels), f"{name}.lengths": _tensor(lengths)}

    def _select(self, columns: Columns) -> tuple[dict[str, ArrowColumn], int]:
        if isinstance(columns, pa.RecordBatch):  # This takes half as long as `.columns`.
            columns = dict(zip(columns.schema.names, columns.to_struct_array().flatten(), strict=True))
        elif isinstance(columns, pa.Table):
            columns = dict(zip(columns.schema.names, columns.columns, strict=True))
        for name in self.columns:
            if name not in columns:
                raise RecError(f"there is no column {name!r}", remedy=suggest(name, columns))
        names = [*self.columns, SAMPLE_MASK] if SAMPLE_MASK in columns else self.columns
        # Any column may tell the number of rows, since the features may read only the user's one.
        sizes = {len(columns[name]): name for name in names} or {1: ""}
        if sizes.keys() == {1}:
            sizes |= {len(column): name for name, column in columns.items()}
        rows, *others = (size for size in sizes if size != 1 or len(sizes) == 1)
        if others:
            raise RecError(
                f"column {sizes[others[0]]!r} has {others[0]} rows, but {sizes[rows]!r} has {rows}"
            )
        return {name: columns[name] for name in names}, rows


def _in_full(column: ArrowColumn, rows: int) -> ArrowColumn:
    return column if len(column) == rows else column.take(np.zeros(rows, np.int64))


def _tensor(array: Numbers) -> torch.Tensor:
    # A view may be of the caller's own column, which a write to the tensor must not reach.
    return torch.from_numpy(array if array.flags.owndata or array.ndim > 1 else array.copy())


def check_specs(specs: Sequence[FeatureSpec], label_fields: Sequence[str], inputs: Collection[str]) -> None:
    for name, count in Counter(spec.name for spec in specs).items():
        if count > 1:
            remedy = "Rename one. Its `expression` can still name the same column."
            raise RecError(f"{count} features are named {name!r}", where="features", remedy=remedy)
    remedy = "Remove the feature: a model that is shown its label learns nothing."
    for label in label_fields:
        if any(spec.name == label for spec in specs):
            raise RecError(f"{label!r} is both a feature and a label", where="features", remedy=remedy)
        if label in inputs:
            raise RecError(f"a feature reads the label {label!r}", where="features", remedy=remedy)
    _check_shared_tables(specs)


def _check_shared_tables(specs: Sequence[FeatureSpec]) -> None:
    first_claims: dict[tuple[str, str], tuple[str, str]] = {}
    for spec in specs:
        if not (table := spec.embedding):
            continue
        claims = {
            "shape": f"{table.rows} rows and embedding_dim {table.dim or 'unset'}",
            "zch": f"zch {table.zch}" if table.zch else "no zch",
        }
        if table.pretrained:
            claims["pretrained"] = f"pretrained {table.pretrained}"
        if table.init:
            claims["init"] = f"init {table.init.model_dump(exclude_defaults=True)}"
        for aspect, claim in claims.items():
            first, first_claim = first_claims.setdefault((table.table, aspect), (spec.name, claim))
            if claim != first_claim:
                raise RecError(
                    f"{first!r} has {first_claim}, but {spec.name!r} has {claim}",
                    where=f"shared table {table.table!r}",
                    remedy="Give both the same bucketizer and embedding_dim, or tables of their own.",
                )


def blank_batch(parser: DataParser) -> Batch:
    """Make a batch of one row that has no ids, and so touches no table."""
    tensors = {}
    for spec in parser.specs:
        if spec.embedding or spec.is_sequence:
            tensors[f"{spec.name}.lengths"] = torch.zeros(1, dtype=torch.int32)
        if spec.embedding is None:
            tensors[f"{spec.name}.values"] = torch.zeros(0 if spec.is_sequence else 1, spec.value_dim)
            continue
        tensors[f"{spec.name}.values"] = torch.zeros(0, dtype=torch.int64)
        if spec.is_weighted:
            tensors[f"{spec.name}.weights"] = torch.zeros(0)
        if spec.is_sequence and spec.value_dim != 1:
            tensors[f"{spec.name}.key_lengths"] = torch.zeros(0, dtype=torch.int32)
    return parser.to_batch(tensors)

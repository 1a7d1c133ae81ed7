"""The contract for an engine, which runs a job's features over a batch of columns."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, cast, get_args

import numpy as np
from numpy.typing import NDArray

from rec.columns.column import ArrowColumn
from rec.columns.ragged import Ragged
from rec.columns.text import Lengths, Mask
from rec.columns.values import Values
from rec.config.base import ComponentConfig
from rec.errors import RecError, suggest
from rec.features.base import BaseFeature
from rec.features.config import Conventions
from rec.features.engine.wiring import Wiring
from rec.features.normalizers import Scaling
from rec.features.spec import FeatureSpec


@dataclass
class SparseData:
    """An engine's output for a sparse feature: a list of ids for each row."""

    values: NDArray[np.int64]
    lengths: NDArray[np.int32]
    """Ids per row."""
    weights: NDArray[np.float32] | None = None


@dataclass
class DenseData:
    """An engine's output for a dense feature: a vector for each row."""

    values: NDArray[np.float32]
    """[rows, value_dim]. A missing vector is NaN, if the spec `marks_missing`."""


@dataclass
class SequenceSparseData:
    """An engine's output for a sparse sequence: ids for each item of each row."""

    values: NDArray[np.int64]
    lengths: NDArray[np.int32]
    """Items per row."""
    key_lengths: NDArray[np.int32] | None = None
    """Ids per item. None where `value_dim` is 1."""


@dataclass
class SequenceDenseData:
    """An engine's output for a dense sequence: a vector for each item of each row."""

    values: NDArray[np.float32]
    """[items, value_dim]."""
    lengths: NDArray[np.int32]
    """Items per row."""


FeatureData = SparseData | DenseData | SequenceSparseData | SequenceDenseData
Cells = tuple[Ragged[Values], Lengths | None]
"""A feature's cells and, in a sequence, the number of items in each row."""


def feature_data(
    spec: FeatureSpec, cells: Ragged[Any], items: NDArray[np.int32] | None, scaling: Scaling | None = None
) -> FeatureData:
    """Finished cells in the form that `spec` calls for. In a sequence, `items` counts them by row."""
    if spec.embedding is None:
        numbers = (scaling(cells.values) if scaling else cells.values).astype(np.float32, copy=False)
        filled = Ragged(numbers, cells.lengths).fill(np.full(spec.value_dim, np.nan, np.float32))
        vectors = filled.values.reshape(-1, spec.value_dim)
        return DenseData(vectors) if items is None else SequenceDenseData(vectors, items)
    if items is None:
        return SparseData(cells.values, cells.lengths, cast("NDArray[np.float32] | None", cells.paired))
    return SequenceSparseData(cells.values, items, None if spec.value_dim == 1 else cells.lengths)


FG_MODES = ("dag", "normal", "bucketize", "none")


class Generated(NamedTuple):
    """An engine's result for one batch."""

    features: dict[str, FeatureData]
    """By name, in the order of the engine's `specs`."""
    out_of_range: dict[str, int]
    """By feature, how many ids fell outside its table, where any did."""
    unknown: Mapping[str, int] = {}
    """By feature, how many values were outside its vocabulary, where their ids do not show it."""


class BaseEngine(ABC):
    """The base class of feature engines, which turn Arrow columns into numpy arrays.

    A subclass implements `run`.
    """

    Config: ClassVar[type[ComponentConfig]] = ComponentConfig

    implied_conventions: ClassVar[Conventions | None] = None
    """The only conventions that it can follow, if it cannot follow both. A job then takes these."""
    applies_default_scaling: ClassVar[bool] = False
    """Whether `run` applies each feature's `default_scaling`. Only then does a run fit one."""

    def __init__(
        self,
        config: Any,
        features: Sequence[BaseFeature],
        *,
        fg_mode: str,
        multival_sep: str,
        training: bool,
        threads: int,
    ) -> None:
        """`features` includes stubs and the members of groups. Cycles are refused here."""
        self.config = config
        self.features = list(features)
        self.conventions: Conventions = self.features[0].conventions if self.features else "rec"
        """The conventions that its features follow."""
        self.fg_mode = fg_mode
        self.multival_sep = multival_sep
        self.training = training
        self.threads = threads
        self._wiring = Wiring(self.features, fg_mode)
        self.specs = self._wiring.specs
        """What `run` gives, in the job's order. Stubs are left out."""
        self.columns = self._wiring.columns
        """The names of the columns that `run` is given."""

    @abstractmethod
    def run(self, columns: Mapping[str, ArrowColumn], mask: Mask | None = None) -> Generated:
        """Generate one batch. Several threads, and forked processes, may call this at once.

        A column has the batch's rows, or one that stands for them all. A feature that reads only such
        columns may come out with one row. In the rows that `mask` marks, features with `use_mask` take
        their defaults.
        """

    def operate(self, columns: Mapping[str, ArrowColumn]) -> Mapping[str, Cells]:
        """Stop before the bucketizer, for `rec encode --to bucketize`.

        Give the normalized values of each feature in `specs`. A cell that takes the default stays empty.
        """
        raise RecError(
            "this engine cannot stop before the bucketizer",
            where="data.fg_engine",
            remedy="Use the builtin engine, or encode with --to none.",
        )

    def unscaled(self, columns: Mapping[str, ArrowColumn], names: Sequence[str]) -> Mapping[str, Cells]:
        """Give these dense features in float64, before any default scaling, with missing cells empty.

        `rec encode` writes these numbers. For a feature that is left out, it writes what `run` gives.
        """
        return {}


def conventions_of(engine: ComponentConfig, asked: Conventions | None) -> Conventions:
    """The conventions that were asked for, or else those that the engine implies, or else rec's."""
    implied: Conventions | None = engine.component.implied_conventions
    if asked and asked not in get_args(Conventions):
        remedy = suggest(asked, get_args(Conventions))
        raise RecError(f"there are no conventions {asked!r}", where="conventions", remedy=remedy)
    if asked and implied and asked != implied:
        raise RecError(
            f"the engine {engine.type} follows only the conventions {implied}",
            where="conventions",
            remedy="Remove this key, or set fg_engine: builtin.",
        )
    return asked or implied or "rec"

"""The contract for a type of feature."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from rec.columns.ragged import Ragged
from rec.columns.text import Text
from rec.columns.values import Values
from rec.errors import RecError
from rec.features.bucketizers import (
    UNKNOWN_ROW,
    Boundaries,
    Bucketizer,
    UnfittedBoundaries,
    UnfittedVocabulary,
    Vocabulary,
    not_fitted,
)
from rec.features.config import Conventions, FeatureConfig, Input
from rec.features.normalizers import Normalizer, Scaling, UnfittedNormalizer
from rec.features.options import NumberOptions
from rec.features.spec import EmbeddingSpec, FeatureSpec


class BaseFeature(ABC):
    """The base class of feature types. A subclass implements `inputs` and `compute`.

    The engine handles the rest: sequences, defaults, normalizers, bucketizers and masks.
    """

    Config: ClassVar[type[FeatureConfig]] = FeatureConfig

    map_inputs: Collection[int] = ()
    """The indices of the inputs that are maps, which a sample mask leaves alone."""
    items_from_values: bool = False
    """Whether each value of a row's cell becomes one item of a sequence."""
    is_weighted: bool = False
    """Whether `compute` gives a weight for each value, in `paired`."""
    passes_input_through: bool = False
    """Whether `compute` returns the values of its only input unchanged, so that an engine may skip it.

    A subclass that overrides `compute` does not inherit this.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        nearest = next(
            base for base in cls.__mro__ if vars(base).keys() & {"compute", "passes_input_through"}
        )
        if "passes_input_through" not in vars(nearest):
            cls.passes_input_through = False

    def __init__(self, config: Any) -> None:
        self.config: FeatureConfig = config
        self.bucketizer: Bucketizer | None = next(iter(self.config.bucketizers().values()), None)
        self.normalizer: Normalizer | None = self.config.make_normalizer()
        self.default_scaling: Scaling | None = None
        """The scaling that was fitted if it `is_scalable`. Other features read the unscaled number."""

    @property
    def conventions(self) -> Conventions:
        """The job's `data.conventions`."""
        return self.config.conventions

    @property
    @abstractmethod
    def inputs(self) -> Sequence[Input]:
        """The inputs that `compute` receives, in order."""

    @abstractmethod
    def compute(self, *inputs: Ragged[Values]) -> Ragged[Values]:
        """Compute one output cell for each input cell. Leave a cell empty to give it the default.

        A cell is a row, or one item of a sequence. Several threads may call this at once. A `RecError` that
        it raises needs to name only the bad value.
        """

    @property
    def sequence_inputs(self) -> Sequence[Input]:
        """The inputs that hold a sequence's items if `sequence_fields` is unset. Empty means all columns."""
        return [source for source in self.inputs if source.side == "item"]

    @property
    def separator(self) -> str | None:
        """Where the text of a cell is cut into values, if anywhere."""
        return self.config.separator

    def separator_of(self, index: int) -> str | None:
        """Where the text of one input is cut."""
        return self.separator

    def keeps_places(self, index: int) -> bool:
        """Whether a value's position in a cell of this input has a meaning, as in a vector.

        If so, a missing value among others reaches `compute` as NaN or as empty text. Otherwise it is
        left out. Either way, a cell with nothing but missing values is empty.
        """
        return False

    @property
    def gives_numbers(self) -> bool:
        """Whether its values are quantities, with `value_dim` in each cell, and not ids."""
        if self.bucketizer:
            return self.bucketizer.takes_numbers
        return not self.config.stub_type or isinstance(self.config, NumberOptions)

    @property
    def reads_single_numbers(self) -> bool:
        """Whether it can make one number only from one number in each input, never from a list or a word.

        If so, a reader of text parses its columns as numbers, with the file's decimal mark and nulls.
        """
        return self.passes_input_through

    @property
    def value_dim(self) -> int:
        """How many numbers a cell has, or how many of its ids are kept; 0 is any number."""
        if self.config.value_dim is not None:
            return self.config.value_dim
        return 1 if self.gives_numbers or self.config.is_sequence else 0

    @property
    def keeps_missing(self) -> bool:
        """Whether a missing value stays apart from `0`: neither the job nor the type gives it a default."""
        return self.config.keeps_missing and type(self).default_cell is BaseFeature.default_cell

    @property
    def is_scalable(self) -> bool:
        """Whether it is dense, and the job leaves it to rec to scale large numbers."""
        config = self.config
        is_dense = self.bucketizer is None and not config.stub_type
        return self.conventions == "rec" and is_dense and getattr(config, "normalizer", "none") in (None, "")

    @property
    def spare_row(self) -> int | None:
        """The row after the bucketizer's own, for a missing number or an id outside `num_buckets`.

        It does not depend on `default_value`, so that features with one bucketizer can always share a table.
        """
        if self.conventions == "pyfg" or not self.bucketizer:
            return None
        has_one = self.bucketizer.takes_numbers or getattr(self.config, "num_buckets", None)
        return self.bucketizer.rows if has_one else None

    def default_cell(self) -> Values:
        """What an empty cell takes, as `compute` would give it. One number is repeated to `value_dim`."""
        return Text.of([word for word in self.config.default.split(self.config.separator) if word])

    @property
    def unfitted_parts(self) -> list[str]:
        """What it has yet to learn from the training data: `vocab`, `quantiles` or a normalizer's method."""
        kinds = {"vocab": UnfittedVocabulary, "quantiles": UnfittedBoundaries}
        names = [name for name, kind in kinds.items() if isinstance(self.bucketizer, kind)]
        return [*names, self.normalizer.method] if isinstance(self.normalizer, UnfittedNormalizer) else names

    def fitted_options(self) -> dict[str, Any]:
        """What it has learned from the training data, as options that give the same output with no fitting.

        They replace `vocab`, `{quantiles: N}` and a normalizer without constants. Calling this before the
        feature is fitted is an error.
        """
        if parts := self.unfitted_parts:
            raise not_fitted(" and ".join(parts))
        config, bucketizer = self.config, self.bucketizer
        scaling = self.normalizer or self.default_scaling
        options: dict[str, Any] = {}
        if isinstance(bucketizer, Vocabulary) and getattr(config, "vocab", None):
            words, rows = bucketizer.entries
            ids: dict[str, int] = {}
            try:
                for word, row in zip(words.to_arrow().to_pylist(), rows.tolist(), strict=True):
                    ids.setdefault(word.decode(), row)
            except UnicodeDecodeError as error:
                raise RecError(f"its vocabulary has {error.object!r}, which is not UTF-8") from None
            options = {"vocab_dict": ids or {"<OOV>": UNKNOWN_ROW}, "default_bucketize_value": UNKNOWN_ROW}
        if isinstance(bucketizer, Boundaries) and hasattr(getattr(config, "boundaries", None), "quantiles"):
            # A list cannot be empty, so with no cuts there is one that no measurement reaches.
            options["boundaries"] = bucketizer.boundaries.tolist() or [float(np.finfo(np.float32).max)]
        if isinstance(scaling, Scaling):
            options["normalizer"] = scaling.option
        return options

    @cached_property
    def spec(self) -> FeatureSpec:
        """The shape of its output. Only an engine's `specs` trace `is_user` through other features."""
        config, embedding, spare_rows = self.config, None, int(self.spare_row is not None)
        is_sequence = config.is_sequence or self.items_from_values
        names_items = is_sequence and len(self.inputs) <= 1  # A cross or a look-up does not name items.
        if self.bucketizer:
            table = config.embedding_name or config.name
            embedding = EmbeddingSpec(
                table,
                self.bucketizer.rows + spare_rows,
                config.embedding_dim,
                config.pooling,
                config.pretrained,
                config.trainable,
                getattr(config, "zch", None),
                spare_rows,
                self._unknown_row(),
                config.init,
            )
        return FeatureSpec(
            config.name,
            embedding,
            value_dim=1 if self.items_from_values else self.value_dim,
            is_sequence=is_sequence,
            is_weighted=self.is_weighted,
            is_user=all(source.side == "user" for source in self.inputs),
            marks_missing=embedding is None and self.keeps_missing,
            keeps_empty=is_sequence and self.conventions == "rec",
            skips_unknown=names_items and self.conventions == "rec" and self._unknown_row() is not None,
            number_vector=(config.number_vector, config.embedding_dim or 0) if config.number_vector else None,
        )

    def _unknown_row(self) -> int | None:
        bucketizer = self.bucketizer
        if isinstance(bucketizer, Vocabulary):
            return None if bucketizer.shares_unknown_row else bucketizer.unknown
        if bucketizer and getattr(self.config, "zch", None):
            return bucketizer.rows - 1
        return None if self.gives_numbers else self.spare_row

"""Each learner watches the values of the features that share one table, or of one dense feature."""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rec.columns.text import Text
from rec.columns.values import Values, as_numbers, as_text
from rec.errors import RecError
from rec.features.base import BaseFeature
from rec.features.bucketizers import UnfittedBoundaries
from rec.features.fitted import Fitted, Learned
from rec.features.fitting.sketches import Moments, NumberSketch, Sample, WordCounts, quantile_cuts
from rec.features.normalizers import Scaling, UnfittedNormalizer
from rec.features.options import IdOptions, VocabConfig

logger = logging.getLogger(__name__)

EXACT_WORDS = 2_000_000
"""Counts are exact up to this many distinct values, or twice `max_size` if that is more."""


class Learner(ABC):
    """`previous` holds what its features learned in an earlier run, which stays."""

    watched: list[str]
    """The features whose values it has to see."""

    def __init__(self, features: Sequence[BaseFeature], previous: Fitted) -> None:
        self.features = {feature.config.name: feature for feature in features}
        self.previous = {name: previous[name] for name in self.features if name in previous}
        self.where = f"feature {' and '.join(map(repr, self.features))}"

    @abstractmethod
    def add(self, name: str, values: Values) -> None:
        """Take a batch of one feature's operator output."""

    @abstractmethod
    def finish(self) -> Fitted: ...

    def _inherited(self, part: str) -> Any:
        first, *others = [getattr(state, part) for state in self.previous.values()] or [None]
        if any(other != first for other in others):
            what = f"they share a table now, but were fitted with different {part}"
            raise RecError(what, where=self.where, remedy="Restore their embedding_name.")
        return first


def vocab_of(feature: BaseFeature) -> VocabConfig | None:
    return feature.config.vocab if isinstance(feature.config, IdOptions) else None


class WordLearner(Learner):
    """One vocabulary, counted over all its features."""

    def __init__(self, features: Sequence[BaseFeature], previous: Fitted, options: VocabConfig) -> None:
        super().__init__(features, previous)
        self.watched = list(self.features)
        self._options = options
        self._conventions = features[0].conventions
        self._old_words = self._inherited("words")
        self._counts = WordCounts(max(EXACT_WORDS, 2 * (options.max_size or 0)))
        # A default has row 0, and empty text is no value.
        self._reserved = {
            name: pa.concat_arrays(
                [as_text(feature.default_cell(), self._conventions).to_arrow(), Text.of([""]).to_arrow()]
            )
            for name, feature in self.features.items()
        }

    def add(self, name: str, values: Values) -> None:
        words = as_text(values, self._conventions).to_arrow()
        self._counts.add(words.filter(pc.invert(pc.is_in(words, self._reserved[name]))))

    def finish(self) -> Fitted:
        words, size = self._counts.most_frequent(self._options.min_count), self._options.max_size
        if (old := self._old_words) is not None:
            # Old words are compared in their usual text, so that a saved `True` keeps its row.
            known = as_text(Text.from_arrow(old), self._conventions).to_arrow()
            words = pa.concat_arrays([old, words.filter(pc.invert(pc.is_in(words, known)))])
            size = size and max(size, len(old))
        words = pa.concat_arrays([words[:size]])  # A slice would keep all the rest alive.
        if not len(words):
            logger.warning("%s: no value reaches min_count, so every value will be unknown", self.where)
        if not self._counts.is_exact:
            message = "%s: over %d distinct values, so counts are approximate and rare values are left out"
            logger.warning(message, self.where, self._counts.capacity)
        return dict.fromkeys(self.features, Learned(words=words))


class NumberLearner(Learner):
    """A scaling for each feature that fits one, and one set of boundaries over their normalized values.

    One pass serves both: a scaling keeps the order, so the quantiles of raw values can be scaled afterwards.
    """

    def __init__(self, features: Sequence[BaseFeature], previous: Fitted, *, normalize: bool) -> None:
        super().__init__(features, previous)
        bucketizer = features[0].bucketizer
        self._normalize = normalize
        self._boundaries = self._inherited("boundaries")
        needs_cuts = isinstance(bucketizer, UnfittedBoundaries) and self._boundaries is None
        self._buckets = bucketizer.rows if bucketizer and needs_cuts else 0
        self._methods = {
            name: feature.normalizer.method
            for name, feature in self.features.items()
            if isinstance(feature.normalizer, UnfittedNormalizer) and name not in self.previous
        }
        if self._methods and not normalize:
            raise RecError(
                "fg_mode bucketize reads values that are normalized already, so it cannot fit a normalizer",
                where=self.where,
                remedy="Give the normalizer's constants, or train on raw columns in fg_mode dag.",
            )
        self.watched = list(self.features if needs_cuts else self._methods)
        self._sketches = {name: NumberSketch() for name in self.watched}

    def add(self, name: str, values: Values) -> None:
        numbers, normalizer = as_numbers(values), self.features[name].normalizer
        if normalizer and self._normalize and name not in self._methods:
            numbers = normalizer(numbers.astype(np.float64))
        self._sketches[name].add(numbers)

    def finish(self) -> Fitted:
        scalings = {name: state.scaling for name, state in self.previous.items()}
        samples = []
        for name, sketch in self._sketches.items():
            moments, (numbers, weights) = sketch.moments, sketch.sample
            if not moments.size:
                logger.warning("feature %r: the training data has no number to fit it on", name)
            if method := self._methods.get(name):
                scalings[name] = scaling = _scaling(method, moments)
                numbers = scaling(numbers)
            samples.append(Sample(numbers, weights))
        boundaries = quantile_cuts(samples, self._buckets) if self._buckets else self._boundaries
        return {name: Learned(boundaries=boundaries, scaling=scalings.get(name)) for name in self.features}


def _scaling(method: str, moments: Moments) -> Scaling:
    if moments.high <= moments.low:
        return Scaling(method, moments.low if moments.size else 0.0, 1.0)
    if method == "minmax":
        return Scaling(method, moments.low, moments.high - moments.low)
    return Scaling(method, moments.mean, math.sqrt(moments.variance) or 1.0)

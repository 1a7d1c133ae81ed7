"""The scaling of dense features that have large values and no normalizer."""

from collections.abc import Collection

import numpy as np

from rec.columns.values import Numbers, as_numbers
from rec.errors import RecError
from rec.features.engine.builtin import BuiltinEngine
from rec.features.fitted import Fitted, Learned
from rec.features.fitting.fit import Read
from rec.features.normalizers import DEFAULT_METHOD, Scaling

LARGE = 1000
"""A feature is scaled if a training value lies further from 0 than this."""

_SAMPLE_SIZE = 1 << 15


def fit_scalings(engine: BuiltinEngine, read: Read, previous: Fitted, exempt: Collection[str] = ()) -> Fitted:
    """Fit each feature that `is_scalable`, in one pass. A scaling in `previous` is kept, unless `exempt`."""
    names = [feature.config.name for feature in engine.features if feature.is_scalable]
    kept = {name: previous[name] for name in names if name in previous and previous[name].is_default_scaling}
    kept |= {name: Learned(scaling=None) for name in names if name in exempt}
    samples = {name: _Sample() for name in names if name not in kept}
    if not samples:
        return kept
    columns = engine.columns_of(samples) or engine.columns[:1]
    for rows in read(columns):
        arrays = {name: rows[name] for name in columns}
        try:
            if engine.fg_mode == "none":
                found = {name: each.cells for name, each in engine.unscaled(arrays, list(samples)).items()}
            else:
                found = engine.raw_values(arrays, samples)
        except RecError:
            continue  # Training refuses these rows, and can say in which file they are.
        for name, cells in found.items():
            samples[name].add(as_numbers(cells.values))
    return kept | {name: Learned(scaling=sample.scaling()) for name, sample in samples.items()}


class _Sample:
    """The largest magnitude in a stream, and evenly spaced numbers from it. Sorting all would be slow."""

    def __init__(self) -> None:
        self._peak = 0.0
        self._numbers: Numbers = np.empty(0)
        self._seen, self._stride = 0, 1

    def add(self, numbers: Numbers) -> None:
        if not len(numbers):
            return
        peak = max(float(numbers.max()), -float(numbers.min()))
        if peak > float(np.finfo(np.float32).max):
            return  # Training refuses these too.
        self._peak = max(self._peak, peak)
        self._numbers = np.concatenate([self._numbers, numbers[-self._seen % self._stride :: self._stride]])
        self._seen += len(numbers)
        while len(self._numbers) > _SAMPLE_SIZE:
            # A prime, so that the sample is unlikely to fall into step with the elements of a vector.
            self._numbers, self._stride = self._numbers[::7].copy(), 7 * self._stride

    def scaling(self) -> Scaling | None:
        if self._peak <= LARGE:
            return None
        median = float(np.median(self._numbers))
        # Without those at the median, a column of mostly zeros takes its unit from its other values.
        distances = np.abs(self._numbers[self._numbers != median] - median)
        return Scaling(DEFAULT_METHOD, median, float(np.median(distances)) if len(distances) else self._peak)

"""The sketches against exact answers, and against the bounds that they state."""

import math
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest

from rec.features.fitting.sketches import NumberSketch, WordCounts, quantile_cuts


def count(words, capacity, batches):
    counts = WordCounts(capacity)
    for batch in np.array_split(words, batches):
        counts.add(pa.array(batch.tolist(), pa.large_binary()))
    return counts


def sketch(numbers, batches=1, **options):
    result = NumberSketch(**options)
    for batch in np.array_split(np.asarray(numbers), batches):
        result.add(batch)
    return result


@pytest.mark.parametrize("batches", [1, 7, 300])
def test_counts_are_exact_up_to_the_capacity(batches):
    words = np.random.default_rng(0).integers(0, 50, 1000).astype("S")
    truth = Counter(words.tolist())
    counts = count(words, 50, batches)
    expected = sorted((word for word in truth if truth[word] >= 20), key=lambda word: (-truth[word], word))
    assert counts.most_frequent(20).to_pylist() == expected
    assert counts.is_exact


@pytest.mark.parametrize("order", [np.array, np.sort, lambda ids: np.sort(ids)[::-1]])
def test_counts_beyond_the_capacity_keep_to_their_bound(order):
    words = order(np.random.default_rng(0).zipf(1.2, 20_000)).astype("S")
    truth, counts, error = Counter(words.tolist()), count(words, 200, 400), 20_000 / 201
    assert len(counts.most_frequent(1)) == 200
    assert not counts.is_exact
    for least in (1, 50, 500):
        found = set(counts.most_frequent(least).to_pylist())
        assert {word for word in truth if truth[word] >= least + error} <= found
        assert all(truth[word] >= least for word in found)


@pytest.mark.parametrize(
    ("numbers", "buckets", "cuts"),
    [
        (range(8), 4, (2, 4, 6)),
        ([0] * 97 + [1, 2, 3], 4, (1,)),
        ([1, 2] + [5] * 20 + [8, 9], 4, (5, 8)),
        ([3, 1], 10, (3,)),
        ([7, 7, 7], 4, ()),
        ([math.inf, 1, 2, math.nan, 1e300], 2, (2,)),
        ([], 4, ()),
    ],
)
def test_quantiles_of_little_data(numbers, buckets, cuts):
    assert quantile_cuts([sketch(numbers).sample], buckets) == cuts


@pytest.mark.parametrize("order", [np.sort, np.random.default_rng(0).permutation])
def test_quantiles_of_much_data_keep_to_their_bound_however_it_is_cut(order):
    size, block = 100_003, 512
    numbers = order(np.arange(size))
    sample = sketch(numbers, 1, block=block).sample
    assert sample.weights.sum() == size
    assert len(sample.numbers) <= block * (math.log2(size / block) + 2)
    cuts = quantile_cuts([sample], 20)
    assert cuts == pytest.approx(
        size * np.arange(1, 20) // 20, abs=size * math.log2(size / block) / (2 * block)
    )
    assert quantile_cuts([sketch(numbers, 333, block=block).sample], 20) == cuts


def test_moments_survive_a_large_mean_however_the_data_is_cut():
    numbers = 1e9 + np.sort(np.random.default_rng(0).normal(size=5000))
    moments = sketch(numbers, 1, block=64).moments
    assert moments.mean - 1e9 == pytest.approx(numbers.mean() - 1e9, abs=1e-5)
    assert moments.variance == pytest.approx(numbers.var(), rel=1e-5)
    assert (moments.size, moments.low, moments.high) == (5000, numbers[0], numbers[-1])
    assert sketch(numbers, 77, block=64).moments == moments

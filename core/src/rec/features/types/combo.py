"""The cross of several columns."""

from itertools import accumulate
from typing import Annotated, Self

import numpy as np
from numpy import uint64
from pydantic import Field, model_validator

from rec.columns.jit import Bytes, BytesOut, Ints, IntsOut, Kernel
from rec.columns.limits import MAX_TEXT_BYTES_PER_BATCH, MAX_VALUES_PER_BATCH, check_size
from rec.columns.ragged import Ragged
from rec.columns.text import Int64s, Text
from rec.columns.values import Values, as_text
from rec.errors import RecError
from rec.features.base import BaseFeature
from rec.features.config import Expression, Input
from rec.features.operators.keys import for_joined_text
from rec.features.options import IdOptions

MAX_COMBINATIONS = 10_000
"""The most that one cell may give, so that one odd row cannot exhaust memory."""
_UNDERSCORE = ord("_")


class ComboConfig(IdOptions):
    """The options of a `combo` feature."""

    expression: Annotated[list[Expression], Field(min_length=2)] | None = None
    """The inputs to cross."""

    @model_validator(mode="after")
    def _check_combo(self) -> Self:
        if self.num_buckets:
            raise ValueError("a combination is text, which num_buckets cannot take: use hash_bucket_size")
        if (self.value_dim or 0) > MAX_COMBINATIONS:
            raise ValueError(f"value_dim must be at most {MAX_COMBINATIONS}")
        return self

    def _check_dense(self) -> None:
        raise ValueError("a combo feature needs hash_bucket_size, zch or a vocabulary")


class ComboFeature(BaseFeature):
    """Crosses several inputs: each combination of one value from each input becomes an id.

    The values are joined by `_`, and the last input varies fastest.
    """

    Config = ComboConfig
    config: ComboConfig

    def __init__(self, config: ComboConfig) -> None:
        super().__init__(config)
        self.bucketizer = for_joined_text(self.bucketizer, self.conventions)

    @property
    def inputs(self) -> list[Input]:
        return [Input.parse(expression) for expression in self.config.expression or ()]

    @property
    def gives_numbers(self) -> bool:
        return False

    def compute(self, *inputs: Ragged[Values]) -> Ragged[Values]:
        counts = self._count(inputs)
        parts = [as_text(cells.values, self.conventions).decoded() for cells in inputs]
        return Ragged(_crossed(parts, [cells.offsets for cells in inputs], counts), counts.astype(np.int32))

    def _count(self, inputs: tuple[Ragged[Values], ...]) -> Int64s:
        """How many combinations each cell keeps. Those beyond `value_dim` are never built."""
        counts = np.ones(len(inputs[0]), np.int64)
        for cells in inputs:
            counts = np.minimum(counts * cells.lengths, self.value_dim or MAX_COMBINATIONS + 1)
        if counts.max(initial=0) > MAX_COMBINATIONS:
            sizes = " x ".join(str(cells.lengths[counts.argmax()]) for cells in inputs)
            raise RecError(
                f"a cell has {sizes} combinations, and the limit is {MAX_COMBINATIONS}",
                remedy="Set value_dim to keep only the first ones, or shorten the inputs.",
            )
        check_size(int(counts.sum()), max(MAX_VALUES_PER_BATCH, len(counts)), "combinations")
        return counts


def _crossed(parts: list[Text], offsets: list[Int64s], counts: Int64s) -> Text:
    """The text is measured first, and then written once, with no array of indices for each input."""
    first_bytes = [0, *accumulate(len(part.data) for part in parts[:-1])]
    first_spans = [0, *accumulate(len(part) for part in parts[:-1])]
    inputs = (
        np.concatenate([part.data for part in parts]),
        np.concatenate([part.starts + first for part, first in zip(parts, first_bytes, strict=True)]),
        np.concatenate([part.ends + first for part, first in zip(parts, first_bytes, strict=True)]),
        np.concatenate([own + first for own, first in zip(offsets, first_spans, strict=True)]),
    )
    picks, bounds = np.empty(len(parts), np.int64), np.zeros(counts.sum() + 1, np.int64)
    size = _cross(*inputs, counts, picks, np.empty(0, np.uint8), bounds[1:])
    check_size(size, max(MAX_TEXT_BYTES_PER_BATCH, 2 * len(inputs[0])), "bytes of text")
    packed = np.empty(size, np.uint8)
    _cross(*inputs, counts, picks, packed, bounds[1:])
    return Text(packed, bounds[:-1], bounds[1:])


@Kernel
def _cross(
    data: Bytes,
    starts: Ints,
    ends: Ints,
    offsets: Ints,
    counts: Ints,
    picks: IntsOut,
    packed: BytesOut,
    packed_ends: IntsOut,
) -> int:
    """Write each cell's first `counts` combinations, joined by `_`, and return their size in bytes.

    `offsets` has a run of `len(counts) + 1` for each input, and `picks` has an entry for each input. If
    `packed` is empty, they are only measured.
    """
    size, done, run, writes = 0, 0, len(counts) + 1, len(packed) > 0
    for cell in range(len(counts)):
        for source in range(len(picks)):
            picks[source] = offsets[source * run + cell]
        for _ in range(counts[cell]):
            for source in range(len(picks)):
                start, end = starts[picks[source]], ends[picks[source]]
                if writes:
                    if source:
                        packed[uint64(size)] = _UNDERSCORE
                    for at in range(start, end):
                        packed[uint64(size + (source > 0) + at - start)] = data[uint64(at)]
                size += (source > 0) + end - start
            if writes:
                packed_ends[uint64(done)] = size
            done += 1
            for source in range(len(picks) - 1, -1, -1):  # The picks advance as an odometer does.
                picks[source] += 1
                if picks[source] < offsets[source * run + cell + 1]:
                    break
                picks[source] = offsets[source * run + cell]
    return size

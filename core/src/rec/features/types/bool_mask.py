"""A column of categories, filtered by another."""

from typing import Annotated

import numpy as np
from pydantic import Field

from rec.columns.ragged import Ragged
from rec.columns.text import Mask
from rec.columns.values import Values, as_numbers_with_gaps, is_present, show
from rec.errors import RecError
from rec.features.base import BaseFeature
from rec.features.config import Expression, Input
from rec.features.operators.pairs import without_weights
from rec.features.options import IdOptions

_REMEDY = "A mask holds true, false, 1 or 0."


class BoolMaskConfig(IdOptions):
    """The options of a `bool_mask` feature."""

    expression: Annotated[list[Expression], Field(min_length=2, max_length=2)] | None = None
    """Two inputs: the values, and then the mask."""

    def _check_dense(self) -> None:
        raise ValueError("a bool_mask feature needs hash_bucket_size, num_buckets, zch or a vocabulary")


class BoolMaskFeature(BaseFeature):
    """Keeps the values of one input whose entry in a second input, the mask, is true."""

    Config = BoolMaskConfig
    config: BoolMaskConfig

    @property
    def inputs(self) -> list[Input]:
        return [Input.parse(expression) for expression in self.config.expression or ()]

    @property
    def gives_numbers(self) -> bool:
        return False

    def keeps_places(self, index: int) -> bool:
        return True

    def compute(self, *inputs: Ragged[Values]) -> Ragged[Values]:
        cells, masks = map(without_weights, inputs)
        flags = _as_flags(masks.values)
        both = (cells.lengths > 0) & (masks.lengths > 0)
        if (uneven := both & (cells.lengths != masks.lengths)).any():
            cell = uneven.argmax()
            raise RecError(
                f"the cell that starts with {show(cells.values, cells.offsets[cell])} has "
                f"{cells.lengths[cell]} values, but its mask has {masks.lengths[cell]}",
                remedy="Give the mask one entry for each value.",
            )
        kept = np.repeat(both, cells.lengths)
        kept[kept.nonzero()] = flags[np.repeat(both, masks.lengths)]
        return cells.keep(kept & is_present(cells.values))


def _as_flags(values: Values) -> Mask:
    """A missing entry is false."""
    try:
        numbers = as_numbers_with_gaps(values)
    except RecError as error:
        raise RecError(error.what, remedy=_REMEDY) from None
    flags: Mask = numbers == 1
    if (others := ~flags & (numbers != 0) & is_present(numbers)).any():
        raise RecError(f"{show(values, others.argmax())} is neither true nor false", remedy=_REMEDY)
    return flags

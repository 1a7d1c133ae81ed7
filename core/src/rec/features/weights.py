"""Weighted ids, which arrive as a map or as `id:weight` text."""

from rec.columns.ragged import Ragged
from rec.columns.text import Text
from rec.columns.values import Values, as_finite_float32, as_numbers, show
from rec.errors import RecError
from rec.features.operators.pairs import split_pairs


def with_weights(cells: Ragged[Values]) -> Ragged[Values]:
    """Ids that are `paired` with float32 weights."""
    pairs = split_pairs(cells)
    assert pairs.paired is not None
    for part, kind in ((pairs.paired, "weight"), (pairs.values, "id")):
        if isinstance(part, Text) and not (filled := part.is_filled()).all():
            what = f"{show(cells.values, filled.argmin())} has no {kind}"
            raise RecError(what, remedy="Write each value as id:weight, or give a map.")
    return Ragged(pairs.values, pairs.lengths, as_finite_float32(as_numbers(pairs.paired)))


def without_weights(cells: Ragged[Values]) -> Ragged[Values]:
    """Refuse a map, whose values would be lost."""
    if cells.paired is not None:
        raise RecError("it is a map", remedy="Use a lookup feature, or an id with weighted: true.")
    return cells

"""Reading several sequences side by side, when one of them is empty in a row.

Text cannot tell an empty history from one item with a missing value. So a row in which a sequence has no
items counts as missing for each item, and one of the sequences, `first`, says which items there are.
"""

import torch
from torch import Tensor

from rec.errors import RecError
from rec.nn.jagged import Jagged


def are_at_odds(first: Tensor, other: Tensor) -> Tensor:
    """[rows]: where two sequences of these lengths cannot be over the same items."""
    return (other != 0) & (other != first.clamp(min=1))


def needs_aligning(first: Jagged, other: Jagged, names: tuple[str, str]) -> bool:
    """Whether their lengths differ in some row. Lengths that are at odds are an error."""
    if torch.compiler.is_exporting():  # A graph can neither branch nor raise.
        return True
    first, other = first.on_host(), other.on_host()
    if torch.equal(first.lengths, other.lengths):
        return False
    if len(unequal := are_at_odds(first.lengths, other.lengths).nonzero()):
        row = int(unequal[0])
        raise RecError(
            f"a row has {first.lengths[row]} items of {names[0]!r} and {other.lengths[row]} of {names[1]!r}",
            where="model.sequences",
            remedy="The features of one history need the same items, and the same sequence_length.",
        )
    return True


def aligned_with(first: Jagged, other: Jagged, *, is_flagged: bool) -> Tensor:
    """The vector of `other` for each item of `first`. A missing one is zeros, but for a last flag of 1."""
    blank = other.values.new_zeros(1, other.values.shape[1])
    if is_flagged:
        blank = torch.cat([blank[:, 1:], blank[:, :1] + 1], dim=1)
    starts = other.lengths.cumsum(0) - other.lengths
    is_present = first.positions < first.spread(other.lengths)
    indices = (first.spread(starts) + first.positions + 1) * is_present
    return torch.cat([blank, other.values]).index_select(0, indices)

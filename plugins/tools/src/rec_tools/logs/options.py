"""What to make of a log."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class LogSplit:
    user: str
    item: str
    time: str
    label: str | None
    """Where set, only events in which this column is above 0 enter a history."""
    cuts: Sequence[str]
    """Where each part after the first begins. With none, each of those takes a tenth of the events."""
    leave_one_out: bool
    """Each part after the first takes one event of every user instead."""
    orders_ties: bool
    """Of a user's events at one time, those that the log lists first count as earlier."""
    history: str
    history_length: int
    whole_histories: bool
    """`history_length` holds only for the first part."""
    train_every: int
    delimiter: str | None
    """Unset, a history is a list where that keeps the type of its ids, and otherwise joined by `;`."""

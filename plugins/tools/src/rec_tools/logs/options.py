"""What to make of a log."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class LogSplit:
    user: str
    item: str
    time: str
    cuts: Sequence[str]
    """Where each part after the first begins. With none, each of those takes one event of every user."""
    history: str
    history_length: int
    whole_histories: bool
    """`history_length` holds only for the first part."""
    train_every: int
    delimiter: str

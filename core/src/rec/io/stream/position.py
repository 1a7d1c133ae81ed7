"""How far an epoch has come, in terms that name no rank, worker or batch size."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rec.errors import RecError
from rec.io.split import Cursor, Plan, Split
from rec.migrations import upgraded_position

_FORMAT = 2


class Offset(NamedTuple):
    """A row of a split: `skip` rows after `cursor`. Of two offsets, the later has the greater `order`."""

    row: int = 0
    cursor: Cursor = None
    skip: int = 0
    done: bool = False

    def after(self, rows: int) -> "Offset":
        return Offset(self.row + rows, self.cursor, self.skip + rows)

    @property
    def order(self) -> tuple[int, bool]:
        return self.row, self.done


class Round(NamedTuple):
    """Splits whose rows are shuffled together, in the order of the keys that `seed` gives them."""

    seed: int
    splits: frozenset[int]
    part: tuple[int, int] = (0, 1)
    """Where ranks share the rows of these splits: which part it is, and of how many."""


class Taken(NamedTuple):
    """Which rows of a split are consumed, as a bit for each from the row `first` on."""

    first: int
    bits: bytes

    def marks(self, start: int, stop: int) -> NDArray[np.bool_]:
        """Whether each row from `start` to `stop` is consumed. Rows past the last bit are left out."""
        start, stop = start - self.first, stop - self.first
        bits = np.unpackbits(np.frombuffer(self.bits, np.uint8)[start // 8 : stop // 8 + 1])
        return bits[start % 8 :][: stop - start].astype(np.bool_)


@dataclass
class Advance:
    """What consuming one batch adds to a position."""

    offsets: dict[int, Offset] = field(default_factory=dict)
    rounds: dict[Round, int] = field(default_factory=dict)
    fraction: float | None = None


@dataclass
class Position:
    """The rows still to come are those from `offsets` on, except those that `rounds` and `taken` name."""

    plan: Plan
    offsets: dict[int, Offset] = field(default_factory=dict)
    """How far each split is consumed. A split that is absent is at its start."""
    rounds: dict[Round, int] = field(default_factory=dict)
    """The rounds that are partly consumed, each with its last consumed key."""
    taken: dict[int, Taken] = field(default_factory=dict)
    """By split, consumed rows that no key describes. Only an upgraded position has any."""
    fraction: float | None = None
    """An estimate of how much of the epoch is consumed, from 0 to 1."""
    contents: dict[str, str] = field(default_factory=dict)
    """The reader's `contents` when the epoch began, if they were asked for."""

    @property
    def is_begun(self) -> bool:
        return bool(self.offsets) or self.is_shuffled

    @property
    def is_shuffled(self) -> bool:
        """Whether consumed rows lie among those that are left, which only a shuffled pass can leave out."""
        return bool(self.rounds or self.taken)

    def advance(self, advance: Advance) -> None:
        """Count a batch as consumed, given its `checkpoint_meta`."""
        self.offsets.update(advance.offsets)
        self.rounds.update(advance.rounds)
        if advance.offsets:
            self._forget_finished()
        if advance.fraction is not None:
            self.fraction = advance.fraction

    def _forget_finished(self) -> None:
        self.taken = {split: taken for split, taken in self.taken.items() if not self.offset(split).done}
        self.rounds = {
            each: key
            for each, key in self.rounds.items()
            if not all(self.offset(split).done for split in each.splits)
        }

    def offset(self, split: int) -> Offset:
        return self.offsets.get(split, Offset())

    def copy(self) -> "Position":
        return replace(self, offsets=dict(self.offsets), rounds=dict(self.rounds))

    def cursors(self) -> list[tuple[Split, Cursor]]:
        """For each split, a cursor before which every row is consumed."""
        return [(split, self.offset(index).cursor) for index, split in enumerate(self.plan.splits)]

    @classmethod
    def merge(cls, positions: Sequence["Position"]) -> "Position":
        """All that any of the ranks has consumed."""
        merged = positions[0].copy()
        for position in positions[1:]:
            for split, offset in position.offsets.items():
                merged.offsets[split] = max(merged.offset(split), offset, key=lambda each: each.order)
            for each, key in position.rounds.items():
                merged.rounds[each] = max(merged.rounds.get(each, key), key)
        merged._forget_finished()
        fractions = [position.fraction for position in positions if position.fraction is not None]
        merged.fraction = sum(fractions) / len(fractions) if fractions else None
        return merged

    def to_json(self) -> dict[str, Any]:
        """Plain values, ready for `json.dumps`."""
        return {
            "format": _FORMAT,
            "parts": self.plan.parts,
            "is_small": self.plan.is_small,
            "splits": [asdict(split) for split in self.plan.splits],
            "places": {str(split): list(offset) for split, offset in sorted(self.offsets.items())},
            "rounds": [
                {"seed": each.seed, "splits": sorted(each.splits), "part": list(each.part), "key": key}
                for each, key in self.rounds.items()
            ],
            "taken": {
                str(split): [first, base64.b64encode(bits).decode()]
                for split, (first, bits) in self.taken.items()
            },
            "fraction": self.fraction,
            "contents": self.contents,
        }

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> "Position":
        saved = upgraded_position(saved)
        if saved.get("format") != _FORMAT:
            raise RecError(
                f"the saved data position has format {saved.get('format')!r}, and this rec reads {_FORMAT}",
                remedy="Resume with the version of rec that saved it.",
            )
        return cls(
            Plan(tuple(Split(**split) for split in saved["splits"]), saved["parts"], saved["is_small"]),
            {int(split): Offset(*offset) for split, offset in saved["places"].items()},
            {
                Round(each["seed"], frozenset(each["splits"]), tuple(each["part"])): each["key"]
                for each in saved["rounds"]
            },
            {
                int(split): Taken(first, base64.b64decode(bits))
                for split, (first, bits) in saved["taken"].items()
            },
            saved["fraction"],
            saved["contents"],
        )

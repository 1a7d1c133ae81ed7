"""How far an epoch has come, in terms that name no rank, worker or batch size."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from rec.data.split import Cursor, Plan, Split
from rec.errors import RecError

_FORMAT = 1


class Place(NamedTuple):
    """A row of a split: `skip` rows after `cursor`. Of two places, the later has the greater `order`."""

    row: int = 0
    cursor: Cursor = None
    skip: int = 0
    done: bool = False

    def after(self, rows: int) -> "Place":
        return Place(self.row + rows, self.cursor, self.skip + rows)

    @property
    def order(self) -> tuple[int, bool]:
        return self.row, self.done


class Stretch(NamedTuple):
    """Consecutive rows of a split."""

    split: int
    start: Place
    rows: int


class Window(NamedTuple):
    """Rows that are shuffled together: all that it takes to read and shuffle them again."""

    stretches: tuple[Stretch, ...]
    seed: int
    taken: int = 0
    """How many of the shuffled rows have been consumed."""

    @property
    def key(self) -> tuple[int, int]:
        """Its first row, which no other window has."""
        return self.stretches[0].split, self.stretches[0].start.row

    @property
    def size(self) -> int:
        return sum(stretch.rows for stretch in self.stretches)


@dataclass
class Advance:
    """What consuming one batch adds to a position."""

    places: dict[int, Place] = field(default_factory=dict)
    windows: list[Window] = field(default_factory=list)
    fraction: float | None = None


@dataclass
class Position:
    """The rows still to come are those from `places` on, and the untaken rows of `windows`."""

    plan: Plan
    places: dict[int, Place] = field(default_factory=dict)
    """By split. One that is absent has not been started."""
    windows: dict[tuple[int, int], Window] = field(default_factory=dict)
    """Those partly consumed, by key. They lie before `places`."""
    fraction: float | None = None
    """An estimate of how much of the epoch is consumed, from 0 to 1."""
    contents: dict[str, str] = field(default_factory=dict)
    """The reader's `contents` when the epoch began, if they were asked for."""

    def advance(self, advance: Advance) -> None:
        """Count a batch as consumed, given its `checkpoint_meta`."""
        self.places.update(advance.places)
        for window in advance.windows:
            if window.taken < window.size:
                self.windows[window.key] = window
            else:
                self.windows.pop(window.key, None)
        if advance.fraction is not None:
            self.fraction = advance.fraction

    def place(self, split: int) -> Place:
        return self.places.get(split, Place())

    def copy(self) -> "Position":
        return Position(self.plan, dict(self.places), dict(self.windows), self.fraction, self.contents)

    def cursors(self) -> list[tuple[Split, Cursor]]:
        """For each split, a cursor before which every row is consumed."""
        places = dict(self.places)
        for window in self.windows.values():
            for split, start, _ in window.stretches:
                places[split] = min(places[split], start, key=lambda place: place.order)
        return [(split, places.get(index, Place()).cursor) for index, split in enumerate(self.plan.splits)]

    @classmethod
    def merge(cls, positions: Sequence["Position"]) -> "Position":
        """All that any of the ranks has consumed."""
        merged = cls(positions[0].plan, contents=positions[0].contents)
        for position in positions:
            for split, place in position.places.items():
                merged.places[split] = max(merged.place(split), place, key=lambda each: each.order)
            for key, window in position.windows.items():
                merged.windows[key] = max(merged.windows.get(key, window), window, key=lambda w: w.taken)
        # After a resume every rank holds a copy of every window, but only one rank sees it finish.
        for key in list(merged.windows):
            if any(position._has_finished(key) for position in positions):
                del merged.windows[key]
        fractions = [position.fraction for position in positions if position.fraction is not None]
        merged.fraction = sum(fractions) / len(fractions) if fractions else None
        return merged

    def _has_finished(self, key: tuple[int, int]) -> bool:
        split, row = key
        return key not in self.windows and self.place(split).row > row

    def to_json(self) -> dict[str, Any]:
        """Plain values, ready for `json.dumps`."""
        return {
            "format": _FORMAT,
            "parts": self.plan.parts,
            "splits": [asdict(split) for split in self.plan.splits],
            "places": {str(split): list(place) for split, place in sorted(self.places.items())},
            "windows": [
                {
                    "stretches": [[split, list(start), rows] for split, start, rows in window.stretches],
                    "seed": window.seed,
                    "taken": window.taken,
                }
                for _, window in sorted(self.windows.items())
            ],
            "fraction": self.fraction,
            "contents": self.contents,
        }

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> "Position":
        if saved.get("format") != _FORMAT:
            raise RecError(
                f"the saved data position has format {saved.get('format')!r}, and this rec reads {_FORMAT}",
                remedy="Resume with the version of rec that saved it.",
            )
        windows = [
            Window(
                tuple(Stretch(split, Place(*start), rows) for split, start, rows in window["stretches"]),
                window["seed"],
                window["taken"],
            )
            for window in saved["windows"]
        ]
        return cls(
            Plan(tuple(Split(**split) for split in saved["splits"]), saved["parts"]),
            {int(split): Place(*place) for split, place in saved["places"].items()},
            {window.key: window for window in windows},
            saved["fraction"],
            saved.get("contents", {}),
        )

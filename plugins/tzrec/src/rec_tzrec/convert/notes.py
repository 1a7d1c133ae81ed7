"""What a user must know about a conversion."""

import math
import textwrap
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum


class Kind(Enum):
    """Each value is the heading of its notes."""

    MODEL = "Not carried over, and changes the model or what it learns"
    LEARNING = "Changes only what the model learns"
    """It is listed with `MODEL`. Trained weights still give the same scores."""
    MEASURE = "Changes only what is measured"
    RUNTIME = "Not carried over, and has no effect or concerns only TorchEasyRec's runtime"
    CHECK = "Check before you run"


@dataclass(frozen=True)
class Note:
    """About one key of a config, which has no line if it was left at its default."""

    kind: Kind
    key: str
    reason: str
    line: int | None = None

    @property
    def changes_scores(self) -> bool:
        """Whether the same weights might score otherwise."""
        root, *path = self.key.split(".")
        return (
            self.kind is Kind.MODEL and root in ("feature_configs", "model_config") and "losses" not in path
        )


def report(notes: Iterable[Note]) -> list[str]:
    """Lines of text. A note that holds for a key in several places stands once, with all its lines."""
    places: dict[Kind, dict[tuple[str, str], list[int]]] = {kind: defaultdict(list) for kind in Kind}
    for note in sorted(dict.fromkeys(notes), key=lambda note: note.line or math.inf):
        heading = Kind.MODEL if note.kind is Kind.LEARNING else note.kind
        places[heading][note.key, note.reason] += [note.line] if note.line else []
    text = []
    for kind, entries in places.items():
        text += [f"{kind.value}:"] if entries else []
        for (key, reason), lines in entries.items():
            place = f" (line{'s' * (len(lines) > 1)} {', '.join(map(str, lines))})" if lines else ""
            text += bullet(f"{key}{place}: {reason}")
    return text


def bullet(text: str) -> list[str]:
    """Fit for a comment: no character of a user's text can end the line."""
    printable = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
    return textwrap.wrap(
        printable,
        width=108,
        initial_indent="  - ",
        subsequent_indent="    ",
        break_long_words=False,
        break_on_hyphens=False,
    )

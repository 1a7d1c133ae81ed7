"""The columns that an export reads, as a caller needs to know them."""

from collections import defaultdict
from typing import Literal, NamedTuple

from rec.features.engine.wiring import Sides, Wiring
from rec.parsing.parser import DataParser

Kind = Literal["number", "values", "sequence", "map"]


class InputColumn(NamedTuple):
    """A column that a model reads."""

    name: str
    side: Literal["user", "item"]
    """`user` if no feature reads it as the item's. The context counts as the user's."""
    kind: Kind
    """What a cell holds: a `number`, one or more `values`, a `sequence` or a `map`. Each may come as text."""
    separators: tuple[str, ...]
    """Where its text is cut, outermost first. Empty if nowhere, or if its features disagree."""


def inputs_of(parser: DataParser) -> dict[str, InputColumn]:
    """Describe each column that a parser reads, by its name."""
    features = {feature.config.name: feature for feature in parser.features}
    mode = parser.engine.fg_mode
    kinds: dict[str, Kind] = dict.fromkeys(parser.number_columns, "number")
    cuts: dict[str, set[tuple[str, ...]]] = defaultdict(set)
    for name, sources in Wiring(parser.features, mode).sources.items():
        feature = features[name]
        for index, source in enumerate(sources):
            if source.kind != "column":
                continue
            cuts[source.name].add(tuple(cut for cut in (source.delimiter, source.separator) if cut))
            if source.delimiter:
                kinds[source.name] = "sequence"
            elif feature.is_weighted or (index in feature.map_inputs and mode in ("dag", "normal")):
                kinds.setdefault(source.name, "map")
    of_items = Sides(parser.features, mode).columns([spec.name for spec in parser.specs], "item")
    return {
        name: InputColumn(
            name,
            "item" if name in of_items else "user",
            kinds.get(name, "values"),
            cuts[name].pop() if len(cuts[name]) == 1 and mode != "none" else (),
        )
        for name in parser.columns
    }

"""Where each feature's inputs come from in an fg mode, and what follows: their order, sides and types."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from typing import Literal, NamedTuple

from rec.columns.column import Gaps
from rec.errors import RecError, suggest
from rec.features.base import BaseFeature
from rec.features.config import Input

_NOT_COLUMNS = ("feature", "const")


class Operand(NamedTuple):
    """An input and how it is cut. Features with equal operands share the work of reading them."""

    kind: Literal["column", "feature", "const"]
    name: str
    separator: str | None
    delimiter: str | None = None
    """Set where it holds the items of a sequence."""
    limit: int | None = None
    """The most items that are kept."""
    gaps: Gaps = "drop"


class Wiring:
    """The dependency graph of a job's features."""

    def __init__(self, features: Sequence[BaseFeature], fg_mode: str) -> None:
        _check_names(features, fg_mode)
        self._features = {feature.config.name: feature for feature in features}
        self._is_isolated = fg_mode == "normal"
        self._is_encoded = fg_mode in ("bucketize", "none")
        self.sources: dict[str, list[Operand]] = {}
        """By feature, in the job's order, what it reads."""
        for name, feature in self._features.items():
            try:
                self.sources[name] = self._operands(feature)
            except RecError as error:
                raise error.within(f"feature {name!r}") from None

        is_user: dict[str, bool] = {}
        for stage in self.stages(self._features):
            is_user |= {name: self._is_user(name, is_user) for name in stage}
        outputs = {name: feature for name, feature in self._features.items() if not feature.config.stub_type}
        self.specs = [replace(feature.spec, is_user=is_user[name]) for name, feature in outputs.items()]
        if self._is_encoded:
            self.sources = {name: [_own_column(feature)] for name, feature in outputs.items()}
        self.columns = self.columns_of(outputs)

    def stages(self, names: Iterable[str]) -> list[list[str]]:
        """These features and all that they depend on, such that each stage needs only earlier ones."""
        sorter = TopologicalSorter(self._dependencies(names))
        try:
            sorter.prepare()
        except CycleError as error:
            cycle = " reads ".join(map(repr, reversed(error.args[1])))
            remedy = "Have one of them read a column instead."
            raise RecError(f"they form a cycle: {cycle}", where="features", remedy=remedy) from None
        stages = []
        while ready := set(sorter.get_ready()):
            stages.append([name for name in self.sources if name in ready])
            sorter.done(*ready)
        return stages

    def columns_of(self, names: Iterable[str]) -> list[str]:
        """The columns that these features read, directly or through others."""
        needed = self._dependencies(names)
        read = (source for name, sources in self.sources.items() if name in needed for source in sources)
        return list(dict.fromkeys(source.name for source in read if source.kind == "column"))

    def _dependencies(self, names: Iterable[str]) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        pending = list(names)
        while pending:
            if (name := pending.pop()) not in found:
                found[name] = [source.name for source in self.sources[name] if source.kind == "feature"]
                pending += found[name]
        return found

    def _operands(self, feature: BaseFeature) -> list[Operand]:
        if not feature.inputs:
            if self._is_encoded:
                return []
            raise RecError("it has no inputs", remedy="Name them: only an encoded column needs none.")
        config, holding_items, sources = feature.config, self._holding_items(feature), []
        for index, given in enumerate(feature.inputs):
            gaps: Gaps = "keep" if feature.keeps_places(index) else "drop"
            source = Operand("column", given.column, feature.separator_of(index), gaps=gaps)
            if given in holding_items:
                source = _as_items(source, feature)
                if config.group and given.side not in _NOT_COLUMNS:
                    source = source._replace(name=f"{config.group.name}__{given.column}")
            if given.side in _NOT_COLUMNS and not self._is_isolated:
                source = source._replace(kind="const" if given.side == "const" else "feature")
            if source.kind == "feature" and source.name not in self._features:
                member = f"{config.group.name}__{source.name}" if config.group else source.name
                remedy = suggest(member if member in self._features else source.name, self._features)
                raise RecError(f"it reads feature:{source.name}, but there is no such feature", remedy=remedy)
            sources.append(source)
        return sources

    def _holding_items(self, feature: BaseFeature) -> Sequence[Input]:
        inputs, fields = feature.inputs, feature.config.sequence_fields
        if not _reads_items(feature):
            if fields:
                raise RecError("sequence_fields has no effect", remedy="Set sequence_length, or remove it.")
            return []
        if fields:
            names = [given.column for given in inputs]
            for field in fields:
                if field not in names:
                    what = f"{field!r} is not one of its inputs"
                    raise RecError(what, where="sequence_fields", remedy=suggest(field, names))
            return [given for given in inputs if given.column in fields]
        sequences = [name for name, other in self._features.items() if other.spec.is_sequence]
        chained = [given for given in inputs if given.side == "feature" and given.column in sequences]
        return (
            [*feature.sequence_inputs, *chained]
            or [given for given in inputs if given.side not in _NOT_COLUMNS]
            or [given for given in inputs if given.side == "feature"]
            or inputs
        )

    def _is_user(self, name: str, known: dict[str, bool]) -> bool:
        """A group's items are the user's history, whichever side they are written with."""
        feature = self._features[name]
        if not feature.inputs:
            return feature.config.group is not None
        return all(
            known[source.name]
            if source.kind == "feature"
            else given.side in ("user", "const") or bool(feature.config.group and source.delimiter)
            for given, source in zip(feature.inputs, self.sources[name], strict=True)
        )


def _reads_items(feature: BaseFeature) -> bool:
    return feature.config.is_sequence and not feature.items_from_values


def _as_items(source: Operand, feature: BaseFeature) -> Operand:
    config = feature.config
    return source._replace(delimiter=config.sequence_delim or ";", limit=config.sequence_length)


def _own_column(feature: BaseFeature) -> Operand:
    """The column that holds what the operator would give."""
    is_one_number = feature.gives_numbers and feature.value_dim == 1
    separator = None if is_one_number else feature.config.separator
    source = Operand(
        "column", feature.config.encoded_name, separator, gaps="keep" if feature.gives_numbers else "drop"
    )
    return _as_items(source, feature) if _reads_items(feature) else source


def _check_names(features: Sequence[BaseFeature], fg_mode: str) -> None:
    for name, count in Counter(feature.config.name for feature in features).items():
        if count > 1:
            remedy = "Rename one. Its `expression` can still name the same column."
            raise RecError(f"{count} features are named {name!r}", where="features", remedy=remedy)
    for feature in features:
        if feature.config.stub_type and fg_mode == "normal":
            raise RecError(
                "fg_mode: normal runs each feature alone, so nothing can read a stub",
                where=f"feature {feature.config.name!r}",
                remedy="Set fg_mode: dag.",
            )


Side = Literal["user", "item", "cross"]
"""What a feature depends on: only the `user`, only the `item`, or both, which is `cross`."""


class Sides:
    """Tells whether each feature reads the user's columns, the item's, or both.

    The context, and the items of a grouped sequence, count as the user's.
    """

    def __init__(self, features: Sequence[BaseFeature], fg_mode: str) -> None:
        self._features = {feature.config.name: feature for feature in features}
        self._wiring = Wiring(features, fg_mode)

    def of(self, name: str) -> Side:
        """The side of the feature `name`."""
        users, items = self.columns([name], "user"), self.columns([name], "item")
        return "cross" if users and items else "item" if items else "user"

    def columns(self, names: Iterable[str], side: Side) -> list[str]:
        """The columns of one side that these features read, directly or through others."""
        found = []
        for feature in self.needed_by(names):
            sources = self._wiring.sources[feature.config.name]
            written = [given.side for given in feature.inputs]
            if len(written) != len(sources):  # One encoded column stands for all the inputs.
                written = ["item" if "item" in written else "user"]
            for given, source in zip(written, sources, strict=True):
                is_items = given == "item" and not (feature.config.group and source.delimiter)
                if source.kind == "column" and is_items == (side == "item"):
                    found.append(source.name)
        return list(dict.fromkeys(found))

    def needed_by(self, names: Iterable[str]) -> list[BaseFeature]:
        """These features and those that they read, in the job's order."""
        needed = {name for stage in self._wiring.stages(names) for name in stage}
        return [feature for name, feature in self._features.items() if name in needed]


def number_columns(features: Sequence[BaseFeature], fg_mode: str) -> set[str]:
    """The columns that features read as one number, and in no other way."""
    by_name = {feature.config.name: feature for feature in features}
    numbers: set[str] = set()
    others: set[str] = set()
    for name, sources in Wiring(features, fg_mode).sources.items():
        found = numbers if _takes_single_numbers(by_name[name], fg_mode) else others
        found.update(source.name for source in sources if source.kind == "column")
    return numbers - others


def _takes_single_numbers(feature: BaseFeature, fg_mode: str) -> bool:
    if not feature.gives_numbers or feature.value_dim != 1 or feature.spec.is_sequence:
        return False
    if fg_mode in ("bucketize", "none"):  # The column holds what the feature gives.
        return fg_mode == "bucketize" or not feature.bucketizer
    return feature.reads_single_numbers

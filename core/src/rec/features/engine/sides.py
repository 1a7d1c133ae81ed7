"""Whether a feature describes the user, the item, or the pair."""

from collections.abc import Iterable, Sequence
from typing import Literal

from rec.features.base import BaseFeature
from rec.features.engine.wiring import Wiring

Side = Literal["user", "item", "cross"]


class Sides:
    """What each feature reads. The context, and the items of a grouped sequence, count as the user's."""

    def __init__(self, features: Sequence[BaseFeature], fg_mode: str) -> None:
        self._features = {feature.config.name: feature for feature in features}
        self._wiring = Wiring(features, fg_mode)

    def of(self, name: str) -> Side:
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
